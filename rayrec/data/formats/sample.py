"""Reading the first rows of a file about which nothing is known."""

from contextlib import suppress

import numpy as np
import pyarrow as pa

from rayrec.data.formats.base import Reader
from rayrec.errors import UserError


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
