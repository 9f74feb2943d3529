"""The base of line formats other than delimited text, such as JSON Lines. They share its splits."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile
from rayrec.data.formats.base import Chunk, Inspection
from rayrec.data.formats.keyed import KeyedColumns
from rayrec.data.formats.spans import Spans
from rayrec.data.formats.text import TextReader
from rayrec.data.formats.text_layout import Layout, bom_bytes, check_is_text
from rayrec.data.rows import BadRow, Columns
from rayrec.errors import UserError


class LinesReader(TextReader):
    """Reads one row a line with a compiled scanner. A line that the scanner refuses is a bad row."""

    @abstractmethod
    def spans(self, text: bytes, starts: np.ndarray, stops: np.ndarray) -> Spans:
        """Scan the lines that lie between these offsets of the text."""

    @abstractmethod
    def table(self, spans: Spans) -> pa.Table:
        """Decode the wanted columns, with a row for each line."""

    @abstractmethod
    def fault(self, line: bytes) -> str:
        """Why a line could not be scanned."""

    def holds_no_row(self, line: bytes) -> bool:
        """Whether a line that the scanner refused is to be passed over, rather than be a bad row."""
        return not line.strip()

    def _find_layout(self, head: bytes) -> Layout | None:
        check_is_text(head, self.name)
        start = bom_bytes(head)
        self._head = head[start:]
        return Layout(" ", False, [], {}, start) if self._head.strip() else None

    def _make_chunk(self, text: bytes, start: int) -> "LinesChunk":
        return LinesChunk(self, text, start)


class KeyedLinesReader(LinesReader):
    """A `LinesReader` for lines that name their columns."""

    described_as: str | None = None
    """The name of the format, if its columns are not evident from a look at the file."""

    def __init__(self, file: InputFile, columns: Columns, config: DataConfig) -> None:
        super().__init__(file, columns, config)
        source = f"{self.name}, read as {self.described_as}," if self.described_as and columns else self.name
        self.keys = KeyedColumns(self._first_spans(), columns, config, source)
        self.present = self.keys.present
        del self._head

    def table(self, spans: Spans) -> pa.Table:
        return self.keys.table(spans)

    def _first_spans(self) -> Iterator[Spans]:
        if not self.layout:
            return
        head = self._make_chunk(self._head, self.layout.data_start)
        if (spans := head.spans()).faults.all() and (bad_rows := head.bad_rows(spans)):
            first = bad_rows[0]
            raise UserError(f"{self.name}, line {self.line_numbers([first.place])[0]}: {first.reason}.")
        yield replace(spans, faults=spans.faults[:0])  # these rows are counted when they come again
        for split in range(len(self.split_sizes())):
            yield from (chunk.spans() for chunk in self.chunks(split) if isinstance(chunk, LinesChunk))


class LinesChunk(Chunk):
    """Whole lines, which start at byte `start` of their file."""

    def __init__(self, reader: LinesReader, text: bytes, start: int) -> None:
        self.reader = reader
        self.text = text
        self.start = start
        self.nbytes = len(text)

    def spans(self) -> Spans:
        """Scan the lines that are not empty, and keep their offsets in `starts` and `stops`."""
        data = np.frombuffer(self.text, np.uint8)
        controls = np.flatnonzero(data <= ord("\r"))
        ends = np.concatenate([[-1], controls[np.isin(data[controls], list(b"\r\n"))], [len(data)]])
        filled = np.diff(ends) > 1
        self.starts, self.stops = ends[:-1][filled] + 1, ends[1:][filled]
        return self.reader.spans(self.text, self.starts, self.stops)

    def table(self) -> pa.Table | None:
        spans = self.spans()
        return None if spans.faults.any() else self.reader.table(spans)

    def inspect(self) -> Inspection:
        spans = self.spans()
        good = np.flatnonzero(~spans.faults)
        places = (self.start + self.starts[good]).tolist()
        return Inspection(self.reader.table(spans).take(good), places, self.bad_rows(spans))

    def bad_rows(self, spans: Spans) -> list[BadRow]:
        """The lines that the scanner refused, except those that hold no row."""
        bad_rows = []
        for start, stop in zip(self.starts[spans.faults].tolist(), self.stops[spans.faults].tolist(), strict=True):
            line = self.text[start:stop]
            if not self.reader.holds_no_row(line):
                shown = line[:2000].decode(errors="replace")
                bad_rows.append(BadRow(self.reader.name, self.start + start, "", self.reader.fault(line), shown))
        return bad_rows
