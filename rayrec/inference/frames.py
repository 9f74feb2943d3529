"""A caller's rows, in any of the forms that `Model.predict` takes, as an Arrow table of the model's columns.

A row's values never depend on the rows beside it.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np
import pyarrow as pa

from rayrec.data.formats.base import find_columns, fold
from rayrec.data.rows import Columns
from rayrec.errors import UserError

_SEQUENCES = (list, tuple, set, frozenset, np.ndarray)
_MISSPELT_FROM = 0.85  # difflib's similarity


def wanted_columns(table: Any, wanted: Columns) -> pa.Table:
    """The `wanted` columns of an Arrow table, a frame, a dict of columns or a list of dicts."""
    if isinstance(table, list):
        columns = _columns_of_rows(table, wanted)
    elif isinstance(table, Mapping) or hasattr(table, "iloc"):
        columns = [table[name] for name in _names_among(table.keys(), wanted)]
    else:
        table = _as_table(table)
        return table.select(_names_among(table.column_names, wanted)).rename_columns(list(wanted))
    try:
        return pa.Table.from_arrays(list(map(_as_arrow, columns)), list(wanted))
    except (pa.ArrowInvalid, TypeError) as error:
        raise UserError(f"Give each column as a list, all of one length: {error}") from None


def _names_among(present: Iterable[Any], wanted: Iterable[str]) -> list[Any]:
    """The wanted columns, as the table spells them."""
    present = list(present)
    if len(distinct := set(present)) == len(present) and distinct.issuperset(wanted):
        return list(wanted)
    return [present[place] for place in find_columns(wanted, list(map(str, present)), "The table").values()]


def _columns_of_rows(rows: Sequence[Any], wanted: Columns) -> list[Sequence[Any]]:
    """The `wanted` columns of a list of dicts. An absent key is a missing value, as JSON writers leave out nulls."""
    keys_by_shape: dict[tuple[Any, ...], list[Any]] = {}
    values = []
    for number, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise UserError(f"Give each row as a dict, with keys such as {next(iter(wanted))}.")
        if (shape := tuple(row)) not in keys_by_shape:
            keys_by_shape[shape] = _keys_of_row(row, wanted, f"Row {number} (from 0)")
        values.append(map(row.get, keys_by_shape[shape]))
    return list(zip(*values, strict=True)) if rows else [[] for _ in wanted]


def _keys_of_row(row: Mapping[Any, Any], wanted: Columns, place: str) -> list[Any]:
    """The row's key for each wanted column. A misspelt key must not pass for one that was left out."""
    if row.keys() >= wanted.keys():
        return list(wanted)
    folded_keys = {fold(str(key)) for key in row}
    present = [name for name in wanted if fold(name) in folded_keys]
    keys = dict(zip(present, _names_among(row, present), strict=True))
    unused = sorted(folded_keys - set(map(fold, present)))
    for name in wanted:
        if name not in keys and unused and (not present or _has_lookalike(fold(name), unused)):
            try:
                find_columns([name], list(map(str, row)), place)
            except UserError as error:
                raise UserError(f"{error}\nIf its value is missing, give it as None.") from None
    return [keys.get(name, name) for name in wanted]


def _has_lookalike(name: str, keys: list[str]) -> bool:
    """Whether one of `keys` may be meant as `name`. C27 is no misspelling of C2."""
    digits = re.findall(r"\d+", name)
    candidates = [key for key in keys if re.findall(r"\d+", key) == digits]
    return name.partition(".")[0] in keys or bool(get_close_matches(name, candidates, 1, _MISSPELT_FROM))


def _as_table(table: Any) -> pa.Table:
    try:
        return table if isinstance(table, pa.Table) else pa.table(table)
    except (TypeError, ValueError):
        kinds = "an Arrow table, a pandas frame, a dict of columns or a list of dicts"
        raise UserError(f"predict takes {kinds}, not {type(table).__name__}.") from None


def _as_arrow(values: Any) -> pa.Array | pa.ChunkedArray:
    """A column as an Arrow array; as text, if no one type holds all its values unchanged."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, str | bytes):
        raise TypeError("one is a single text. For one row, pass [row].")
    try:
        if not _mixes_types(values):
            return pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # such as integers past int64
        pass
    return pa.array(list(map(_as_text, values)))


def _mixes_types(values: Any) -> bool:
    """Whether Arrow would change some of the values to get one type: True beside 1.5, or a time beside a date."""
    if getattr(values, "dtype", object) != object:  # noqa: E721 (a dtype, not a type)
        return False
    kinds = set(map(type, values)) - {type(None)}
    return len(kinds) > 1 and not kinds <= {int, float} and not kinds <= set(_SEQUENCES)


def _as_text(value: Any) -> Any:
    """A value as a CSV file would hold it, which every feature can read. A list stays a list."""
    if isinstance(value, _SEQUENCES):
        return list(map(_as_text, value))
    if isinstance(value, str | bytes) or value is None:
        return value
    text = str(value)
    return None if text in ("nan", "NaT", "<NA>") else text
