"""Guessing the layout of delimited text when no columns are expected, as when a config is drafted."""

import re
from collections import Counter
from typing import NamedTuple

from rayrec.data.formats.base import fold
from rayrec.data.formats.text import TextReader
from rayrec.data.formats.text_layout import Layout, Record, bom_bytes, decoded, first_records
from rayrec.errors import UserError

_DATA_VALUE = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?|true|false|(?=.*\d)[\da-f]{8,}|\d+[-/]\d+[-/]\d+.*")


class _Shape(NamedTuple):
    num_full_lines: int
    width: int


def _shape(sample: list[Record]) -> _Shape:
    """The greatest number of cells that more than a tenth of the lines have, and how many lines have it."""
    counts = Counter(len(record.cells) for record in sample)
    width = max(counts, key=lambda candidate: (counts[candidate] > len(sample) // 10, candidate))
    return _Shape(counts[width], width)


class GuessingReader(TextReader):
    """Reads all the columns of delimited text, and records the layout that it guessed."""

    separator: str | None = None
    has_header = has_short_rows = False

    def _find_layout(self, head: bytes) -> Layout | None:
        samples = first_records(head, self.name, self.config)
        shapes = {separator: _shape(sample) for separator, sample in samples.items() if sample}
        if not shapes:
            return None
        # A space separates only if nothing else does, since cells may hold several words.
        separator = max(shapes, key=lambda mark: (shapes[mark].width > 1, mark != " ", *shapes[mark]))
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
        return Layout(separator, self.config.quotes, names, {name: at for at, name in enumerate(names)}, start)

    def _column_names(self, first: Record, full_records: list[Record]) -> list[str]:
        """Decide whether `first` is a header, and name the columns from it, from `data.columns` or by number."""
        names = [name.strip() for name in decoded(first)]
        if self.config.header is None:
            self.has_header = self._is_header(names, full_records)
        else:
            self.has_header = self.config.header
        if not self.has_header:
            names = self.config.columns or [""] * len(names)
        names = [name or f"column{at + 1}" for at, name in enumerate(names)]
        commonest, count = Counter(names).most_common(1)[0]
        if count > 1:
            raise UserError(f"{self.name} has {count} columns named {commonest}.")
        return names

    def _is_header(self, cells: list[str], rows: list[Record]) -> bool:
        """Whether `cells` are names: they hold no number, date or hash, and do not come again in `rows`."""
        if self.config.columns:
            return 2 * len(set(map(fold, cells)) & set(map(fold, self.config.columns))) > len(cells)
        if cells[-len(cells) // 2 :] == list(map(str, range(len(cells))))[-len(cells) // 2 :] and len(cells) > 3:
            return True  # as pandas numbers unnamed columns
        repeats = any(decoded(row)[at].strip() == cell for row in rows[1:] for at, cell in enumerate(cells) if cell)
        return not any(_DATA_VALUE.fullmatch(fold(cell)) for cell in cells) and not (
            repeats and decoded(rows[0]) == cells
        )
