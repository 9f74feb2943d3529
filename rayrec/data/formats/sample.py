"""Reading the first rows of a file about which nothing is known."""

import codecs
import re
from collections import Counter
from contextlib import suppress

import numpy as np
import pyarrow as pa

from rayrec.data.formats.base import Reader, fold
from rayrec.data.formats.text import TextReader
from rayrec.data.formats.text_layout import Layout, Record, decoded, first_records
from rayrec.errors import UserError

_VALUE = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?|true|false|(?=.*\d)[\da-f]{8,}|\d+[-/]\d+[-/]\d+.*")


def first_rows(reader: Reader, max_rows: int) -> pa.Table:
    tables: list[pa.Table] = []
    for chunk in (chunk for split in range(len(reader.split_sizes())) for chunk in reader.chunks(split)):
        try:
            table = chunk.table()
            tables.append(chunk.inspect().table if table is None else table)
        except UserError as error:
            raise UserError(f"{reader.name}: {error}") from None
        if sum(map(len, tables)) >= max_rows:
            break
    if not tables or not tables[0].num_columns:
        return pa.table({name: pa.array([], pa.binary()) for name in reader.present})
    names = tables[0].column_names
    return pa.table([_joined([table[name].combine_chunks() for table in tables]) for name in names], names)[:max_rows]


def _joined(parts: list[pa.Array]) -> pa.ChunkedArray:
    """Records have no schema, so a column can be a list, or empty, in some chunks only."""
    if any(pa.types.is_list(part.type) for part in parts):
        parts = [part if pa.types.is_list(part.type) else _as_lists(part) for part in parts]
    with suppress(pa.ArrowException):
        return pa.concat_tables([pa.table([part], ["_"]) for part in parts], promote_options="permissive")[0]
    text = pa.list_(pa.string()) if pa.types.is_list(parts[0].type) else pa.string()
    binary = pa.list_(pa.binary()) if pa.types.is_list(parts[0].type) else pa.binary()
    return pa.chunked_array([part if part.type == binary else part.cast(text).cast(binary) for part in parts])


def _as_lists(values: pa.Array) -> pa.Array:
    offsets = np.cumsum([0, *values.is_valid().to_numpy(zero_copy_only=False)], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, values.drop_null())


class GuessingReader(TextReader):
    """All the columns of delimited text."""

    separator: str | None = None
    has_header = has_short_rows = False

    def _find_layout(self, head: bytes) -> Layout | None:
        samples = first_records(head, self.name, self.config)
        shapes = {separator: self._shape(sample) for separator, sample in samples.items() if sample}
        if not shapes:
            return None
        # A space separates only if nothing else does, since cells may hold several words.
        self.separator = separator = max(shapes, key=lambda each: (shapes[each][1] > 1, each != " ", *shapes[each]))
        width = shapes[separator][1]
        full = [record for record in samples[separator] if len(record.cells) == width]
        below = [record for record in samples[separator] if record.start > full[0].start]
        if sum(len(record.cells) < width for record in below) > 2:
            self.has_short_rows, self.config = True, self.config.model_copy(update={"pad_short_rows": True})
        first = next((record for record in full if 2 * sum(map(bool, record.cells)) >= width), full[0])
        names = [name.strip() for name in decoded(first)]
        self.has_header = self.config.header or (self.config.header is None and self._names_columns(names, full))
        if not self.has_header:
            names = [""] * width if not self.config.columns else self.config.columns
        names = [name or f"column{at + 1}" for at, name in enumerate(names)]
        if (repeated := Counter(names).most_common(1)[0])[1] > 1:
            raise UserError(f"{self.name} has {repeated[1]} columns named {repeated[0]}.")
        self.present, self.columns = names, dict.fromkeys(names, "extra")
        start = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8) + first.stop * self.has_header
        return Layout(separator, self.config.quotes, names, {name: at for at, name in enumerate(names)}, start)

    def _shape(self, sample: list[Record]) -> tuple[int, int]:
        """How many lines are as wide as a full line, and that width."""
        widths = Counter(len(record.cells) for record in sample)
        width = max(widths, key=lambda each: (widths[each] > len(sample) // 10, each))
        return widths[width], width

    def _names_columns(self, cells: list[str], rows: list[Record]) -> bool:
        """A header holds no numbers, dates or hashes, and its cells do not come again below."""
        if self.config.columns:
            return 2 * len(set(map(fold, cells)) & set(map(fold, self.config.columns))) > len(cells)
        if cells[-len(cells) // 2 :] == list(map(str, range(len(cells))))[-len(cells) // 2 :] and len(cells) > 3:
            return True  # as pandas numbers unnamed columns
        repeats = any(decoded(row)[at].strip() == cell for row in rows[1:] for at, cell in enumerate(cells) if cell)
        return not any(_VALUE.fullmatch(fold(cell)) for cell in cells) and not (repeats and decoded(rows[0]) == cells)
