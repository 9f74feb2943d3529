"""Click models to serve, a server in a process of its own, and wrk's traffic to it."""

import json
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

import rayrec
from benchmarks.common import DATA, criteo_table

_SCRIPT = """
local requests, turn = {}, 0
function init(arguments)
  for body in io.lines(arguments[1]) do
    requests[#requests + 1] = wrk.format("POST", nil, {["Content-Type"] = "application/json"}, body)
  end
end
function request()
  turn = turn % #requests + 1
  return requests[turn]
end
function done(summary, latency)
  local errors = summary.errors
  local failed = errors.connect + errors.read + errors.write + errors.status + errors.timeout
  print("figures", summary.requests / summary.duration * 1e6, latency:percentile(99) / 1000, failed)
end
"""


class Figures(NamedTuple):
    """What wrk measured."""

    per_second: float
    p99_ms: float
    failed: int


def click_model(table_rows: int, seed: int = 0) -> Path:
    """The run folder of `criteo-light` with so many rows in each of its 26 tables, after a few steps. Made once."""
    folder = DATA / f"served-clicks-{table_rows}-{seed}"
    if not (folder / "result.json").exists():
        settings = {"data.train": "synthetic:8192", "features.sparse.rows": table_rows, "seed": seed}
        rayrec.train("criteo-light", settings | {"run.dir": str(folder), "run.tensorboard": False}, local=True)
    return folder


def server(*arguments: object, prefix: Sequence[str] = ()) -> AbstractContextManager[tuple[subprocess.Popen[str], str]]:
    """The process and the URL of `rayrec serve`, once it answers."""
    return listening("rayrec", "serve", *arguments, "--port", 0, prefix=prefix)


@contextmanager
def listening(*arguments: object, prefix: Sequence[str] = ()) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """The process of `python -m` with these arguments, and the URL that it prints first."""
    command = [*prefix, sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout and process.stderr
        try:
            if not (url := re.search(r"http://[\d.]+:\d+", process.stdout.readline())):
                raise RuntimeError(f"The server did not start:\n{process.stderr.read()}")
            yield process, url[0]
        finally:
            process.terminate()


def one_row_requests() -> list[dict[str, object]]:
    return [{"rows": [row]} for row in criteo_table(2000, 7).drop_columns("label").to_pylist()]


class Traffic:
    """wrk, sending some requests over and over: by default 2,000 different ones of one row."""

    def __init__(
        self,
        url: str,
        folder: Path,
        seconds: int,
        connections: int = 32,
        prefix: Sequence[str] = (),
        requests: Sequence[object] = (),
        path: str = "/predict",
    ) -> None:
        (folder / "bodies").write_text(
            "".join(json.dumps(request) + "\n" for request in requests or one_row_requests())
        )
        (folder / "script.lua").write_text(_SCRIPT)
        options = ["-t1", f"-c{connections}", f"-d{seconds}s", "--timeout", "10s", "-s", folder / "script.lua"]
        command = [*prefix, "wrk", *options, url + path, "--", folder / "bodies"]
        self._process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    def stop(self) -> Figures:
        self._process.send_signal(signal.SIGINT)
        return self.wait()

    def wait(self) -> Figures:
        per_second, p99_ms, failed = self._process.communicate()[0].partition("figures")[2].split()
        return Figures(float(per_second), float(p99_ms), int(failed))
