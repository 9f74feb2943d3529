"""Reading the first rows of a file about which nothing is known."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile
from rayrec.data.formats.base import Reader, fold
from rayrec.data.formats.partitions import partition_values, with_constants
from rayrec.data.formats.registry import FORMATS, format_of, names_columns, open_for_listing
from rayrec.data.formats.text_guessing import GuessingReader
from rayrec.errors import UserError


@dataclass(frozen=True)
class Sample:
    """The first rows of a file with all of its columns, and what was learned about its layout."""

    format: str
    table: pa.Table
    """Values from text are binary. A column with several values in a row is a list."""
    separator: str | None = None
    """None unless the file is delimited text."""
    header: bool = True
    """False if the file does not name its columns: they are then `data.columns`, or numbered."""
    partitions: tuple[str, ...] = ()
    """The table's last columns, which come from the names of folders."""
    short_rows: bool = False
    """Whether many lines lack their last cells, so that the file needs `data.pad_short_rows`."""


def sample_table(file: InputFile, config: DataConfig, max_rows: int) -> Sample:
    """Read all the columns of a file's first rows, whatever their names. Rows that cannot be read are left out."""
    name = format_of(file, {}, config)
    reader = open_for_listing(file, name, config)
    in_file = set(map(fold, reader.present))
    constants = {key: value for key, value in partition_values(file).items() if fold(key) not in in_file}
    if isinstance(reader, GuessingReader):
        table = with_constants(first_rows(reader, max_rows), constants)
        return Sample(name, table, reader.separator, reader.has_header, tuple(constants), reader.has_short_rows)
    reader = FORMATS[name](file, dict.fromkeys(reader.present, "extra"), config)
    table = with_constants(first_rows(reader, max_rows), constants)
    return Sample(name, table, header=names_columns(name), partitions=tuple(constants))


def first_rows(reader: Reader, max_rows: int) -> pa.Table:
    """Up to `max_rows` readable rows from the start of a file, as one table."""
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
    """Join the chunks of one column under a common type.

    Records have no schema, so a column can be a list, or empty, in some chunks only.
    """
    if any(pa.types.is_list(part.type) for part in parts):
        parts = [part if pa.types.is_list(part.type) else _as_lists(part) for part in parts]
    with suppress(pa.ArrowException):
        return pa.concat_tables([pa.table([part], ["_"]) for part in parts], promote_options="permissive")[0]
    text = pa.list_(pa.string()) if pa.types.is_list(parts[0].type) else pa.string()
    binary = pa.list_(pa.binary()) if pa.types.is_list(parts[0].type) else pa.binary()
    return pa.chunked_array([part if part.type == binary else part.cast(text).cast(binary) for part in parts])


def _as_lists(values: pa.Array) -> pa.Array:
    """Each value as a list of one, and each null as an empty list."""
    offsets = np.cumsum([0, *values.is_valid().to_numpy(zero_copy_only=False)], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, values.drop_null())
