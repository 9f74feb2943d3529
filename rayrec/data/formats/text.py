"""Delimited text. A split is a byte range of a plain file, or the whole of a compressed one."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from rayrec.data.columns.cells import MISSING, text_buffers
from rayrec.data.config import DataConfig
from rayrec.data.files import TYPICAL_COMPRESSION, InputFile
from rayrec.data.formats.base import Chunk, Inspection, Reader, even_split_sizes, with_empty_columns
from rayrec.data.formats.escapes import Escape, masked, may_hold_escapes, quoting
from rayrec.data.formats.text_layout import (
    LINE_END,
    MAX_ROW_BYTES,
    Layout,
    Record,
    escaped_record,
    find_layout,
    is_blank,
    layout_sample,
    records,
)
from rayrec.data.formats.text_splitter import split_simple
from rayrec.data.rows import BadRow, Columns
from rayrec.errors import UserError

_ESCAPE_SEARCH_BYTES = (MAX_ROW_BYTES, 2**23)  # of a file's start; the first is nearly always enough
_STAND_IN = "\x1f"  # takes the place of a separator of several characters, which the fast parsers cannot take
_QUOTES = re.compile(rb'"+')


class TextReader(Reader):
    """Cuts delimited text into chunks of whole records. A place is a record's byte offset.

    Other line formats reuse the cutting: they override `_find_layout` and `_make_chunk`.
    """

    unit = "line"

    def __init__(self, file: InputFile, columns: Columns, config: DataConfig) -> None:
        self.file = file
        self.name = str(file)
        self.columns = columns
        self.config = config
        self.chunk_bytes = config.chunk_bytes
        self.codec = file.codec()
        with self.file.reading(self.codec) as stream:
            head = stream.read(MAX_ROW_BYTES)
        self.layout = self._find_layout(layout_sample(head))

    def split_sizes(self) -> list[int]:
        if self.layout is None:
            return []
        if self.codec:
            return [self.file.size * TYPICAL_COMPRESSION]
        return even_split_sizes(self.file.size - self.layout.data_start, self.chunk_bytes)

    def chunks(self, split: int) -> Iterator[Chunk]:
        """The records that start in a split. Neighbours find their border from the same bytes, so they agree."""
        assert self.layout
        start = self.layout.data_start + split * self.chunk_bytes
        if self.codec:
            yield from self._decompressed_chunks(start)
        else:
            yield from self._chunk_of(self._window_at(start), start)

    def _find_layout(self, head: bytes) -> Layout | None:
        return find_layout(head, self.name, self.columns, self.config)

    def _make_chunk(self, text: bytes, start: int) -> Chunk:
        assert self.layout
        return TextChunk(self, self.layout, text, start)

    def escape_of(self, text: bytes) -> Escape | None:
        """How some whole lines of the file escape their quotes. None if it may matter, and nothing shows it."""
        assert self.layout
        if not self.layout.quotes or self.config.escape == "quote":
            return "quote"
        if self.config.escape == "backslash":
            return "backslash"
        if not may_hold_escapes(text):
            return "quote"
        return self._escape_at_start or quoting(self.layout.separator).escape_shown_by(text)

    @cached_property
    def _escape_at_start(self) -> Escape | None:
        """The escape that the start of the file shows, if it shows one."""
        assert self.layout
        for size in _ESCAPE_SEARCH_BYTES:
            with self.file.reading(self.codec) as stream:
                head = stream.read(size)
            lines = head if len(head) < size else head[: head.rfind(b"\n") + 1]
            if escape := quoting(self.layout.separator).escape_shown_by(lines[self.layout.data_start :]):
                return escape
        return None

    def _window_at(self, start: int) -> bytes:
        """The bytes of the split at `start`, and enough after it to finish its last record."""
        wanted = min(self.chunk_bytes + MAX_ROW_BYTES, self.file.size - start)
        with self.file.reading(self.codec) as stream:
            window = stream.read_at(wanted, start)
        if len(window) != wanted:
            raise UserError(f"{self.name} changed while it was being read.")
        return window

    def _decompressed_chunks(self, start: int) -> Iterator[Chunk]:
        with self.file.reading(self.codec) as stream:
            stream.read(start)
            window = stream.read(self.chunk_bytes + MAX_ROW_BYTES)
            while window:
                yield from self._chunk_of(window, start)
                window = window[self.chunk_bytes :] + stream.read(self.chunk_bytes)
                start += self.chunk_bytes

    def _chunk_of(self, window: bytes, start: int) -> Iterator[Chunk]:
        """The records that start in the window's first `chunk_bytes`, if there are any."""
        assert self.layout
        first = 0 if start == self.layout.data_start else self._border(window, 0, start)
        last = self._border(window, self.chunk_bytes, start)
        chunks = [self._make_chunk(window[first:last], start + first)] if first < last else []
        return (chunks.pop() for _ in range(len(chunks)))  # lets go of the text as it hands it over

    def line_numbers(self, places: Sequence[int]) -> list[int]:
        numbers = []
        line = 1
        position = 0
        last_byte = b""
        with self.file.reading(self.codec) as stream:
            for place in places:
                while position < place and (text := stream.read(min(place - position, 2**22))):
                    line += text.count(b"\n") + text.count(b"\r") - (last_byte + text).count(b"\r\n")
                    position = position + len(text)
                    last_byte = text[-1:]
                numbers.append(line)
        return numbers

    def _border(self, window: bytes, at: int, window_start: int) -> int:
        """The offset in the window of the first record that starts after `at`."""
        assert self.layout
        limit = min(at + MAX_ROW_BYTES, len(window))
        reaches_end_of_file = limit < at + MAX_ROW_BYTES
        if reaches_end_of_file and not window.endswith((b"\n", b"\r")):  # the last line has no end
            return min(self._border(window + b"\n", at, window_start), limit)
        if line_end := LINE_END.search(window, at, limit):
            return self._record_start(window, line_end.end(), limit)
        if reaches_end_of_file:
            return limit
        (line,) = self.line_numbers([window_start + at])
        raise UserError(f"{self.name}, line {line}: a row may be at most {MAX_ROW_BYTES // 1024} KiB long.")

    def _record_start(self, window: bytes, line_start: int, limit: int) -> int:
        """`line_start`, unless that lies inside a quoted cell: then the start of the next record."""
        assert self.layout
        if not self.layout.quotes or window.find(b'"', line_start, limit) < 0:
            return line_start
        ahead = window[line_start:limit]
        if b'\\"' in ahead and self.escape_of(ahead) == "backslash":
            window = window[:line_start] + masked(ahead)
        cell_end = _open_cell_end(window, line_start, limit, self.layout)
        if not cell_end:
            return line_start
        # If that record does not end within the limit, the quote was ordinary text.
        rest = _rest_of_record(self.layout.separator).match(window, cell_end, limit)
        return rest.end() if rest else line_start


@cache
def _rest_of_record(separator: str) -> re.Pattern[bytes]:
    """The pattern of what lies between the end of a cell and the end of its record."""
    between = re.escape(separator.encode())
    return re.compile(rb'(?:%b(?:"(?:[^"]|"")*+")?+[^%b\r\n]*+)*+(?:\r\n?|\n)' % (between, between))


def _open_cell_end(text: bytes, line_start: int, limit: int, layout: Layout) -> int | None:
    """If `line_start` lies inside a quoted cell, where that cell ends.

    Unpaired quotes open and close cells by turns, and one with ordinary text on a side shows which it does.
    """
    edges = layout.separator.encode() + b"\r\n"
    unpaired = (run for run in _QUOTES.finditer(text, line_start, limit) if len(run[0]) % 2 and run.end() < limit)
    first_end = None
    number = -1
    for number, run in enumerate(unpaired):
        first_end = first_end or run.end()
        may_open, may_close = text[run.start() - 1] in edges, text[run.end()] in edges
        if not (may_open and may_close):
            return first_end if may_open != may_close and may_close == (number % 2 == 0) else None
    return first_end if number % 2 == 0 else None


@dataclass
class TextChunk(Chunk):
    """Whole records of delimited text, which start at byte `start` of their file.

    `table` tries `split_simple`, then Arrow's parser. `inspect` uses Python's `csv` module, which is slow but can say
    what is wrong with each record.
    """

    reader: TextReader
    layout: Layout
    text: bytes
    start: int

    def __post_init__(self) -> None:
        self.nbytes = len(self.text)

    def table(self) -> pa.Table | None:
        quoted = self.layout.quotes and b'"' in self.text
        text = self._standard_text() if quoted else self.text
        table = None if text is None else self._parse(text, quoted)
        if table is None or self._has_blank_row(table):
            return None
        return self._completed(table)

    def _completed(self, table: pa.Table) -> pa.Table:
        """The table with the optional columns that the file lacks."""
        if table.num_columns == len(self.reader.columns):
            return table
        return with_empty_columns(table, self.reader.columns)

    def _standard_text(self) -> bytes | None:
        """The text with quotes as in RFC 4180. None if Arrow, which takes any quoting, might misread it."""
        if self.reader.config.escape == "quote":
            return self.text
        escape = self.reader.escape_of(self.text)
        rules = quoting(self.layout.separator)
        if escape == "backslash":
            return rules.with_doubled_quotes(self.text) if rules.is_well_formed(self.text, escape) else None
        if escape is None and rules.with_doubled_quotes(self.text) != self.text:
            return None
        return None if may_hold_escapes(self.text) and not rules.is_well_formed(self.text, "quote") else self.text

    def _has_blank_row(self, table: pa.Table) -> bool:
        """Whether a line may hold nothing but separators. One full column rules that out, and saves the search."""
        if "label" in self.reader.columns.values():  # the encoder finds the empty label, and asks for `inspect`
            return False
        if len(self.layout.names) < 2 or not all(_has_blank_cell(table[name]) for name in table.column_names):
            return False
        return _blank_line(self.layout.separator).search(b"\n" + self.text.replace(b"\r", b"\n") + b"\n") is not None

    def _parse(self, text: bytes, quoted: bool) -> pa.Table | None:
        """The wanted columns by one of the two fast parsers. None if neither can read every record."""
        layout = self.layout
        kinds = self.reader.columns
        numbers = {name: at for name, at in layout.positions.items() if kinds[name] == "number"}
        # Ids are read as bytes, or 12e45678 would become a number.
        texts = {name: at for name, at in layout.positions.items() if name not in numbers}
        separator = layout.separator
        if len(separator) > 1:
            if _STAND_IN.encode() in text:
                return None
            text = text.replace(separator.encode(), _STAND_IN.encode())
            separator = _STAND_IN
        if not quoted and (columns := split_simple(text, separator, len(layout.names), numbers, texts)):
            return pa.table(columns)
        types = {str(at): pa.float64() for at in numbers.values()} | {str(at): pa.binary() for at in texts.values()}
        try:
            table = arrow_csv.read_csv(
                pa.BufferReader(text),
                arrow_csv.ReadOptions(
                    column_names=list(map(str, range(len(layout.names)))), use_threads=False, block_size=self.nbytes + 1
                ),
                arrow_csv.ParseOptions(delimiter=separator, quote_char='"' if quoted else False),
                arrow_csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=sorted(MISSING)),
            )
        except pa.ArrowInvalid:
            return None
        if quoted and len(table) != len(text.splitlines()):
            return None  # a quote that never closes would swallow lines without a word
        return pa.table({name: table[str(at)] for name, at in layout.positions.items()})

    def inspect(self) -> Inspection:
        good: list[Record] = []
        bad_rows: list[BadRow] = []
        width = len(self.layout.names)
        labelled = "label" in self.reader.columns.values()
        escape = self.reader.escape_of(self.text)
        for record in records(self.text, self.layout.separator, self.layout.quotes, escape):
            # In a file of one column, "" is how a row with a missing value is written.
            if is_blank(record) and (labelled or width > 1 or len(record.cells) > 1):
                continue
            if fault := self._fault(record) or (self._ambiguity(record) if escape is None else None):
                column = self.layout.names[min(fault[0], width - 1)]
                line = self.text[record.start : record.stop][:2000].decode(errors="replace").rstrip("\r\n")
                bad_rows.append(BadRow(self.reader.name, self.start + record.start, column, fault[1], line))
            else:
                record.cells.extend([""] * (width - len(record.cells)))
                good.append(record)
        columns = {
            name: pa.array([record.cells[at].encode("latin-1") for record in good], pa.binary())
            for name, at in self.layout.positions.items()
        }
        return Inspection(self._completed(pa.table(columns)), [self.start + record.start for record in good], bad_rows)

    def _fault(self, record: Record) -> tuple[int, str] | None:
        """The position of the cell at which a record is unreadable, and the reason. None for a good record."""
        num_cells = len(record.cells)
        width = len(self.layout.names)
        if record.error:
            at = next((at for at, cell in enumerate(record.cells) if cell.startswith('"')), 0)
            advice = "data.quotes=false reads quotes as ordinary text, and data.escape says how they are escaped"
            return at, f"broken quoting, {record.error} ({advice})"
        if num_cells < width and not self.reader.config.pad_short_rows:
            return (
                num_cells,
                f"the line ends after {num_cells} of {width} cells (data.pad_short_rows=true reads it as it is)",
            )
        if "".join(record.cells[width:]).strip():
            return width, f"the line has {num_cells} cells, not {width}"
        return None

    def _ambiguity(self, record: Record) -> tuple[int, str] | None:
        """As `_fault`, for the first wanted cell that would read differently if Spark had written the file."""
        if self.text.find(b"\\", record.start, record.stop) < 0:
            return None
        other = escaped_record(self.text, record.start, self.layout.separator)
        if self._fault(other):
            return None
        for at in sorted(self.layout.positions.values()):
            if record.cells[at : at + 1] != other.cells[at : at + 1]:
                return at, (
                    "a backslash in the quoted cell may be an escape or ordinary text (set data.escape=backslash if "
                    "Spark wrote the file, and otherwise data.escape=quote)"
                )
        return None


@cache
def _blank_line(separator: str) -> re.Pattern[bytes]:
    return re.compile(rb'\n[%b" \t]++\n' % re.escape(separator.encode()))


def _has_blank_cell(column: pa.ChunkedArray) -> bool:
    """Whether a number is missing, or a text is empty or starts with white space."""
    cells = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_floating(cells.type):
        return bool(np.isnan(cells.to_numpy(zero_copy_only=False)).any())
    offsets, text = text_buffers(cells)
    return bool((offsets[1:] == offsets[:-1]).any() or (text.take(offsets[:-1]) <= ord(" ")).any())
