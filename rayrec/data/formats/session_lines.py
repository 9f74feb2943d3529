"""Text with one session a line, or one example a line: a prefix, a tab and its target, as in `1,2,3<TAB>4`."""

import codecs
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.files import InputFile
from rayrec.data.formats.base import Chunk, Inspection, fold
from rayrec.data.formats.config import ReadingConfig
from rayrec.data.formats.text import TextReader
from rayrec.data.formats.text_layout import (
    HIVE_SEPARATOR,
    MAX_ROW_BYTES,
    RARE_SEPARATORS,
    Layout,
    bom_bytes,
    check_is_text,
)
from rayrec.data.rows import BadRow
from rayrec.errors import UserError

LAST_ONLY = "last_only"
"""A column that marks a row as one example, whose target is its last item."""
_AS_SPACES = bytes.maketrans(b",;|\t", b"    ")
_ID_NAME = re.compile(rb"(session|user|visitor|customer)[_-]?(id)?|[us]?id|index", re.IGNORECASE)
_ADVICE = "If it is a table, name its column of items in features.items and, without a header, all in data.columns."


def first_lines(file: InputFile) -> list[str]:
    """The whole lines at the start of a text file, less the empty ones."""
    with file.reading(file.codec()) as stream:
        head = stream.read(MAX_ROW_BYTES)
    lines = [line.decode(errors="replace") for line in head.removeprefix(codecs.BOM_UTF8).splitlines()]
    if len(head) == MAX_ROW_BYTES and len(lines) > 1:
        lines.pop()
    return [line for line in lines if line.strip()]


def split_header(line: str, config: ReadingConfig) -> list[str]:
    """A line cut at every separator that a header might have, but for a space."""
    return re.split("|".join(map(re.escape, [config.separator or "\t", *"\t,;|", *RARE_SEPARATORS])), line)


def has_column_of_items(file: InputFile, items: str, config: ReadingConfig) -> bool:
    """Whether a text file is a table with a session in each cell of the column `items`."""
    if fold(items) in map(fold, config.columns or ()):
        return True
    if config.header is False:
        return False
    lines = first_lines(file)[:5]  # a title may stand above the header
    cells = [cell for line in lines for cell in split_header(line, config)] + "".join(lines[:1]).split()
    return fold(items) in (fold(cell).strip('"') for cell in cells)


class SessionLinesReader(TextReader):
    """Reads each line as a list of items, and refuses a file that looks like a table with other columns."""

    def _find_layout(self, head: bytes) -> Layout | None:
        check_is_text(head, self.name)
        if len(self.columns) > 1:
            raise UserError(f"{self.name} holds one session a line, and has no other columns.")
        lines = [line for line in head.splitlines() if line.strip()]
        self.holds_examples = all(line.count(b"\t") == 1 for line in lines) and any(b"," in line for line in lines)
        if self.holds_examples:  # a target is one item, so a list after the tab means that an id stands before it
            has_ids = any(b"," in line.partition(b"\t")[2] for line in lines)
        else:
            has_ids = _has_cells_before_items(lines)
        if has_ids or _has_rare_separators(lines) or any(re.search(rb'\[|"', line) for line in lines):
            raise UserError(
                f"{self.name} should hold nothing but items, one session a line: no ids, brackets or quotes. {_ADVICE}"
            )
        start = bom_bytes(head)
        if lines and self.config.header is not False:
            start = self._after_header(head, start, lines)
        return Layout(" ", False, list(self.columns), {}, start) if head else None

    def _after_header(self, head: bytes, start: int, lines: list[bytes]) -> int:
        """Where the sessions start. A header is skipped only on request, and only if no column seems to hold ids."""
        first, *others = (line.removeprefix(codecs.BOM_UTF8).translate(_AS_SPACES).split() for line in lines)
        names_ids = len(first) > 1 and any(map(_ID_NAME.fullmatch, first[:2]))
        if self.config.header and not names_ids:
            return head.index(lines[0]) + len(lines[0])
        are_numbers = bool(others) and all(item.isdigit() for items in others for item in items)
        if names_ids or (are_numbers and first and not any(item.isdigit() for item in first)):
            (line,) = self.line_numbers([head.index(lines[0])])
            raise UserError(
                f"{self.name}, line {line} looks like a header, but does not name {next(iter(self.columns))}. "
                f"{_ADVICE} If every cell below it is an item, remove it; or set data.header=false if it is a session."
            )
        return start

    def _make_chunk(self, text: bytes, start: int) -> Chunk:
        return _SessionsChunk(self, text, start)


def _has_cells_before_items(lines: list[bytes]) -> bool:
    """Whether lines start with an id, as in `901,11 12 13`.

    They do if all have the same number of cells, of which the first is one value and another is a list.
    """
    for separator in (b"\t", b";", b"|", b","):
        rows = [[cell.translate(_AS_SPACES).split() for cell in line.split(separator)] for line in lines]
        is_table = len({len(row) for row in rows}) == 1 and all(len(row[0]) == 1 for row in rows)
        if is_table and any(len(cell) > 1 for row in rows for cell in row[1:]):
            return True
    return False


def _has_rare_separators(lines: list[bytes]) -> bool:
    """Whether lines are rows as Hive or MovieLens writes them, each of which would pass for one long item."""
    if lines and all(HIVE_SEPARATOR.encode() in line for line in lines):
        return True
    return bool(lines) and all(re.fullmatch(rb"\d+(::[\d.]+){2,}\s*", line) for line in lines)


class _SessionsChunk(Chunk):
    def __init__(self, reader: SessionLinesReader, text: bytes, start: int) -> None:
        self.reader = reader
        self.text = text
        self.start = start
        self.nbytes = len(text)

    def table(self) -> pa.Table | None:
        try:
            return self._table(self.text.translate(_AS_SPACES).splitlines())
        except pa.ArrowInvalid:
            return None

    def inspect(self) -> Inspection:
        good = []
        places = []
        bad_rows = []
        place = self.start
        for line in self.text.splitlines(keepends=True):
            if (text := line.decode(errors="replace")).encode() == line:
                good.append(line.translate(_AS_SPACES))
                places.append(place)
            else:
                bad_rows.append(
                    BadRow(self.reader.name, place, next(iter(self.reader.columns)), "it is not UTF-8", text[:2000])
                )
            place += len(line)
        return Inspection(self._table(good), places, bad_rows)

    def _table(self, lines: list[bytes]) -> pa.Table:
        """Split lines at spaces. An empty line is a session of one empty item, which counts as no item."""
        items = pc.ascii_split_whitespace(pa.array(lines, pa.binary()).cast(pa.string()))
        (name,) = self.reader.columns
        marks = np.full(len(lines), self.reader.holds_examples)
        return pa.table({name: items.cast(pa.list_(pa.binary())), LAST_ONLY: marks})
