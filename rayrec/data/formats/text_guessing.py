"""Guessing the layout of delimited text when no columns are expected, as when a config is drafted."""

import re
from collections import Counter
from typing import NamedTuple

from rayrec.data.columns.cells import MISSING
from rayrec.data.formats.base import fold
from rayrec.data.formats.text import TextReader
from rayrec.data.formats.text_layout import (
    HIVE_SEPARATOR,
    LABELS,
    Layout,
    Record,
    allows_quotes,
    bom_bytes,
    decoded,
    first_records,
)
from rayrec.errors import UserError

_DATA_VALUE = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?|true|false|(?=.*\d)[\da-f]{8,}|\d+[-/]\d+[-/]\d+.*")

_NUMBER = re.compile(r"[-+]?[\d.,]*\d(e[-+]?\d+)?")
_WORD = re.compile(r"(?!(true|false|[\da-f]{4,})$)[^\W\d]")  # not a value, nor a hash
_NO_VALUE = {*map(fold, MISSING), "none", "unknown", "inf"}


class _Shape(NamedTuple):
    num_full_lines: int
    width: int


def _shape(sample: list[Record]) -> _Shape:
    """The greatest number of cells that more than a tenth of the lines have, and how many lines have it."""
    counts = Counter(len(record.cells) for record in sample)
    width = max(counts, key=lambda candidate: (counts[candidate] > len(sample) // 10, candidate))
    return _Shape(counts[width], width)


def _rank(separator: str, shape: _Shape) -> tuple[int, ...]:
    """How well a separator fits. A space is the last choice, since cells may hold several words."""
    return shape.width > 1, separator != " ", shape.num_full_lines, separator == HIVE_SEPARATOR, shape.width


def _has_name_above_numbers(cells: list[str], rows: list[list[str]]) -> bool:
    """Whether a line such as `click,301,302` is a header, although some of its cells are numbers.

    It is if a word stands above labels; or above other numbers, and no cell comes again in its column.
    """
    if len(rows) < 2 or len(set(cells)) < len(cells):
        return False
    columns = [list(map(fold, column)) for column in zip(*rows, strict=True)]
    comes_again = any(fold(cell) in column for cell, column in zip(cells, columns, strict=True))
    for cell, column in zip(cells, columns, strict=True):
        if not _WORD.match(fold(cell)) or fold(cell) in _NO_VALUE or fold(cell) in column:
            continue
        values = [value for value in column if value not in _NO_VALUE]
        nearly_all = 0.9 * len(values)  # a last row may hold totals
        if sum(value in LABELS for value in values) > nearly_all:
            return True
        if not comes_again and sum(bool(_NUMBER.fullmatch(value)) for value in values) > nearly_all:
            return True
    return False


class GuessingReader(TextReader):
    """Reads all the columns of delimited text, and records the layout that it guessed."""

    separator: str | None = None
    has_header = has_short_rows = False

    def _find_layout(self, head: bytes) -> Layout | None:
        samples = first_records(head, self.name, self.config)
        shapes = {separator: _shape(sample) for separator, sample in samples.items() if sample}
        if not shapes:
            return None
        separator = max(shapes, key=lambda mark: _rank(mark, shapes[mark]))
        self.separator = separator
        width = shapes[separator].width
        full = [record for record in samples[separator] if len(record.cells) == width]
        below = [record for record in samples[separator] if record.start > full[0].start]
        if sum(len(record.cells) < width for record in below) > 2:
            self.has_short_rows = True
            self.config = self.config.model_copy(update={"pad_short_rows": True})
        # A title above the header leaves most of its cells empty.
        first = next((record for record in full if 2 * sum(map(bool, record.cells)) >= width), full[0])
        names = self._column_names(first, full)
        self.present = names
        self.columns = dict.fromkeys(names, "extra")
        start = bom_bytes(head)
        if self.has_header:
            start += first.stop
        positions = {name: at for at, name in enumerate(names)}
        return Layout(separator, allows_quotes(separator, self.config), names, positions, start)

    def _column_names(self, first: Record, full_records: list[Record]) -> list[str]:
        """Decide whether `first` is a header, and name the columns from it, from `data.columns` or by number."""
        names = [name.strip() for name in decoded(first)]
        if self.config.header is None:
            self.has_header = self._is_header(names, [row for row in full_records if row.start >= first.start])
        else:
            self.has_header = self.config.header
        if not self.has_header:
            names = self.config.first_columns(len(names)) or self.config.columns or [""] * len(names)
        names = [name or f"column{at + 1}" for at, name in enumerate(names)]
        commonest, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise UserError(f"{self.name} has {count} columns named {commonest}.")
        return names

    def _is_header(self, cells: list[str], rows: list[Record]) -> bool:
        """Whether `cells` are names: unlike the `rows` below, or without a number, date or hash and not repeated."""
        if self.config.columns:
            return 2 * len(set(map(fold, cells)) & set(map(fold, self.config.columns))) > len(cells)
        if cells[-len(cells) // 2 :] == list(map(str, range(len(cells))))[-len(cells) // 2 :] and len(cells) > 3:
            return True  # as pandas numbers unnamed columns
        if _has_name_above_numbers(cells, [decoded(row) for row in rows[1:]]):
            return True
        repeats = any(decoded(row)[at].strip() == cell for row in rows[1:] for at, cell in enumerate(cells) if cell)
        return not any(_DATA_VALUE.fullmatch(fold(cell)) for cell in cells) and not (
            repeats and decoded(rows[0]) == cells
        )
