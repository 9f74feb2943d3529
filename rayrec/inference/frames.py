"""Rows that a program hands to a model, as an Arrow table of the columns that the model reads."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from rayrec.data.formats.base import Columns, find_columns
from rayrec.errors import UserError


def wanted_columns(table: Any, wanted: Columns) -> pa.Table:
    if isinstance(table, list):
        if not all(isinstance(row, Mapping) for row in table):
            raise UserError(f"Give each row as a dict, with keys such as {next(iter(wanted))}.")
        names = _names_among(dict.fromkeys(chain.from_iterable(table)) if table else wanted, wanted)
        columns = [[row.get(name) for row in table] for name in names]  # a key that a row lacks is missing
    elif isinstance(table, Mapping) or hasattr(table, "iloc"):
        columns = [table[name] for name in _names_among(table.keys(), wanted)]
    else:
        table = _as_table(table)
        return table.select(_names_among(table.column_names, wanted)).rename_columns(list(wanted))
    try:
        return pa.Table.from_arrays(list(map(_as_arrow, columns)), list(wanted))
    except (pa.ArrowInvalid, TypeError) as error:
        raise UserError(f"Give each column as a list, all of one length: {error}") from None


def _names_among(present: Iterable[Any], wanted: Columns) -> list[Any]:
    """The wanted columns, as the table spells them."""
    present = list(present)
    if len(distinct := set(present)) == len(present) and distinct.issuperset(wanted):
        return list(wanted)
    return [present[at] for at in find_columns(wanted, list(map(str, present)), "The table").values()]


def _as_table(table: Any) -> pa.Table:
    try:
        return table if isinstance(table, pa.Table) else pa.table(table)
    except (TypeError, ValueError):
        kinds = "an Arrow table, a pandas frame, a dict of columns or a list of dicts"
        raise UserError(f"predict takes {kinds}, not {type(table).__name__}.") from None


def _as_arrow(values: Any) -> pa.Array | pa.ChunkedArray:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str | bytes):
        raise TypeError("one is a single text. For one row, pass [row].")
    try:
        return pa.array(values, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):  # numbers among text, or integers past int64
        return pa.array(list(map(_as_text, values)))


def _as_text(value: Any) -> Any:
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(_as_text, value))
    return None if value is None or value is np.nan else str(value)
