"""Delimited text on standard input, read as it arrives."""

import os
import select
from collections.abc import Iterator, Sequence

import numpy as np

from rayrec.data.config import DataConfig
from rayrec.data.formats.base import Chunk
from rayrec.data.formats.escapes import Escape, masked, may_hold_escapes, quoting
from rayrec.data.formats.text import TextReader
from rayrec.data.formats.text_layout import MAX_ROW_BYTES, layout_sample
from rayrec.data.rows import Columns
from rayrec.errors import UserError

_PATIENCE_SECONDS = 0.05


def arriving(descriptor: int, size: int) -> Iterator[bytes]:
    """Read a file descriptor in blocks of `size` bytes.

    A block is shorter if the writer pauses after a line, since it may be waiting for the answer to that line.
    """
    parts = []
    total = 0
    while part := os.read(descriptor, size - total):
        parts.append(part)
        total += len(part)
        if total == size or (part.endswith(b"\n") and not select.select([descriptor], [], [], _PATIENCE_SECONDS)[0]):
            yield b"".join(parts)
            parts = []
            total = 0
    if parts:
        yield b"".join(parts)


class PipeReader(TextReader):
    """Reads standard input as one split, once and in this process only."""

    def __init__(self, head: bytes, rest: Iterator[bytes], columns: Columns, config: DataConfig) -> None:
        self.name = "standard input"
        self.columns = columns
        self.config = config
        self.rest = rest
        self.layout = self._find_layout(layout_sample(head))
        # The text that has arrived and is not yet handed on, and the byte and line at which it starts.
        self.text = head
        self.start = 0
        self.line = 1
        self._escape_at_start: Escape | None = None  # shown by the lines so far

    def split_sizes(self) -> list[int]:
        return [self.config.chunk_bytes]

    def chunks(self, split: int) -> Iterator[Chunk]:
        if not self.layout:
            return
        self._advance(self.layout.data_start)
        while True:
            self._learn_escape()
            if end := self._last_line_end():
                yield self._make_chunk(self.text[:end], self.start)
                self._advance(end)
            if len(self.text) > MAX_ROW_BYTES:
                raise UserError(
                    f"{self.name}, line {self.line}: a row may be at most {MAX_ROW_BYTES // 1024} KiB long."
                )
            if not (more := next(self.rest, b"")):
                break
            self.text += more
        if self.text:
            yield self._make_chunk(self.text, self.start)

    def line_numbers(self, places: Sequence[int]) -> list[int]:
        return [self.line + self.text.count(b"\n", 0, place - self.start) for place in places]

    def _learn_escape(self) -> None:
        assert self.layout
        if self.layout.quotes and self._escape_at_start is None and may_hold_escapes(self.text):
            lines = self.text[: self.text.rfind(b"\n") + 1]
            self._escape_at_start = quoting(self.layout.separator).escape_shown_by(lines)

    def _advance(self, count: int) -> None:
        """Drop `count` bytes from the start of the text."""
        self.line += int(np.count_nonzero(np.frombuffer(self.text, np.uint8, count) == ord("\n")))
        self.text = self.text[count:]
        self.start += count

    def _last_line_end(self) -> int:
        """The offset after the last line end outside quotes, or 0.

        A quote that stays open for longer than a row may be is ordinary text.
        """
        assert self.layout
        last = end = (self.text.rfind(b"\n") + 1) or (self.text.rfind(b"\r") + 1)
        text = masked(self.text) if self.escape_of(self.text) == "backslash" else self.text
        quotes = text.count(b'"', 0, end) if self.layout.quotes and b'"' in text else 0
        while quotes % 2:
            later = end
            end = self.text.rfind(b"\n", 0, end - 1) + 1
            quotes -= text.count(b'"', end, later)
        return end if len(self.text) - end < MAX_ROW_BYTES else last
