"""`metrics.jsonl`: one line for each logged step and each validation."""

import json
from contextlib import suppress
from typing import Any

from rayrec.storage import Location

Line = dict[str, Any]
"""A JSON object. Its keys depend on the task's metrics."""


def read_lines(file: Location) -> list[Line]:
    """The objects of a JSON Lines file, up to the first torn one. A missing file has none."""
    lines = []
    with suppress(FileNotFoundError, json.JSONDecodeError):  # a crash may have torn the last line
        for text in file.read().splitlines():
            lines.append(json.loads(text))
    return lines


def write_lines(file: Location, lines: list[Line], private: bool = False) -> None:
    file.write("".join(json.dumps(line) + "\n" for line in lines).encode(), private)


class History:
    """A run's `metrics.jsonl`, with its lines also kept in memory."""

    def __init__(self, file: Location, step: int) -> None:
        """Open the file of a run at `step`. Later lines are dropped, as the run is about to take those steps again."""
        self._file = file
        self.lines = [line for line in read_lines(file) if line["step"] <= step]
        write_lines(file, self.lines)

    def add(self, line: Line) -> None:
        self.lines.append(line)
        if self._file.is_local:
            with open(self._file.path, "a") as file:
                # A successor begins a new file. So one that was opened before this check is not the successor's.
                self._file.check_fence()
                file.write(json.dumps(line) + "\n")

    def flush(self) -> None:
        """Rewrite the file on an object store, which cannot append. The run calls this with each checkpoint."""
        if not self._file.is_local:
            write_lines(self._file, self.lines)
