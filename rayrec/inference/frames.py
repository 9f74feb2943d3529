"""A caller's rows, in any of the forms that `Model.predict` takes, as an Arrow table of the model's columns.

A row's values never depend on the rows beside it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from rayrec.data.columns import cells, lists
from rayrec.data.formats import vectors
from rayrec.data.formats.base import find_unless_optional, fold
from rayrec.data.formats.nested import NestedColumns
from rayrec.data.rows import Columns
from rayrec.errors import UserError
from rayrec.inference.dict_rows import DictReader
from rayrec.inference.nested_rows import RowFlattener, is_missing

_SEQUENCES = (list, tuple, set, frozenset, np.ndarray)
_MAY_BE_VECTORS = (pa.ExtensionArray, pa.StructArray, pa.ChunkedArray)


def wanted_columns(table: Any, wanted: Columns, optional: Collection[str] = ()) -> pa.Table:
    """The `wanted` columns of an Arrow table, a frame, a dict of columns or a list of dicts.

    They may be members of structs or dicts, as in `user.id`. An `optional` column that is absent is all missing.
    """
    if isinstance(table, list):
        columns = _columns_of_rows(table, wanted)
    elif isinstance(table, Mapping) or hasattr(table, "iloc"):
        columns = _columns_of_frame(table, wanted, optional)
    else:
        return _columns_of_table(_as_table(table), wanted, optional)
    try:
        return pa.Table.from_arrays(list(map(as_arrow, columns, wanted)), list(wanted))
    except (pa.ArrowInvalid, TypeError) as error:
        raise UserError(f"Give each column as a list, all of one length: {error}") from None


def _columns_of_table(table: pa.Table, wanted: Columns, optional: Collection[str]) -> pa.Table:
    """The `wanted` columns of an Arrow table. Plain ones take a short cut, which matters in a call for one row."""
    if _has_each_once(table.column_names, wanted):
        selected = table.select(list(wanted))
        if not any(_may_hold_vectors(kind) for kind in selected.schema.types if type(kind) is not pa.DataType):
            return selected
    return NestedColumns(table.schema, wanted, "The table", optional).extract(table)


def _may_hold_vectors(data_type: pa.DataType) -> bool:
    if isinstance(data_type, pa.BaseExtensionType | pa.StructType):
        return True
    return lists.is_list_type(data_type) and _may_hold_vectors(data_type.value_type)


def _has_each_once(present: Collection[Any], wanted: Iterable[str]) -> bool:
    return len(distinct := set(present)) == len(present) and distinct.issuperset(wanted)


def _columns_of_frame(frame: Any, wanted: Columns, optional: Collection[str]) -> list[Any]:
    """The `wanted` columns of a pandas frame or a dict of columns."""
    keys = list(frame.keys())
    if _has_each_once(keys, wanted):
        return [frame[name] for name in wanted]
    folded = {fold(str(key)) for key in keys}
    below = RowFlattener([name for name in wanted if fold(name) not in folded]).members
    columns: dict[str, Any] = {}
    for key in keys:
        if members := [name for name in below.get(fold(str(key)), []) if name not in columns]:
            columns |= _members_of(frame[key], str(key), {name: wanted[name] for name in members}, optional)
    others = [name for name in wanted if name not in columns]
    positions = find_unless_optional(others, list(map(str, keys)), "The table", optional)
    columns |= {name: frame[keys[at]] for name, at in positions.items()}
    if len(columns) == len(wanted):
        return [columns[name] for name in wanted]
    missing = pa.nulls(len(frame[keys[0]]) if keys and isinstance(frame[keys[0]], Sized) else 0)
    return [columns.get(name, missing) for name in wanted]


def _members_of(parents: Any, key: str, wanted: Columns, optional: Collection[str]) -> dict[str, Any]:
    """The `wanted` members of a column whose cells are structs, dicts or lists of them."""
    if isinstance(parents, pa.Array | pa.ChunkedArray):
        table = _columns_of_table(pa.table({key: parents}), wanted, optional)
        return dict(zip(wanted, table.columns, strict=True))
    if isinstance(parents, Mapping | str | bytes) or not isinstance(parents, Iterable):
        raise UserError(f"Give each column as a list, and {key} as a list of dicts. For one row, pass [row].")
    return dict(zip(wanted, _columns_of_rows([{key: cell} for cell in parents], wanted), strict=True))


def _columns_of_rows(rows: Sequence[Any], wanted: Columns) -> list[Sequence[Any]]:
    """The `wanted` columns of a list of dicts."""
    columns = DictReader(wanted).columns(rows)
    return [columns.get(name, [None] * len(rows)) for name in wanted]


def _as_table(table: Any) -> pa.Table:
    try:
        return table if isinstance(table, pa.Table) else pa.table(table)
    except (TypeError, ValueError):
        kinds = "an Arrow table, a pandas frame, a dict of columns or a list of dicts"
        raise UserError(f"predict takes {kinds}, not {type(table).__name__}.") from None


def list_as_arrow(values: Any, name: str) -> pa.Array | pa.ChunkedArray:
    """`as_arrow`, for a column that was gathered from rows, so that only its cells can be at fault."""
    try:
        return as_arrow(values, name)
    except (pa.ArrowException, TypeError) as error:
        raise UserError(f"Column {name} holds values that make no column together: {error}") from None


def as_arrow(values: Any, name: str) -> pa.Array | pa.ChunkedArray:
    """A column as an Arrow array, in which tensors and Spark ML vectors are plain lists."""
    array = as_stored(values)
    if isinstance(array, _MAY_BE_VECTORS) and vectors.is_vector(array.type):
        return vectors.as_lists(cells.plain(array), name)
    return array


def as_stored(values: Any) -> pa.Array | pa.ChunkedArray:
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
    filled = [None if is_missing(value) else value for value in values]
    if all(value is None or isinstance(value, np.ndarray | dict) for value in filled):
        with suppress(pa.ArrowException, OverflowError):  # Arrow takes only arrays of one dimension
            return pa.array([value.ravel() if isinstance(value, np.ndarray) else value for value in filled])
    return pa.array(list(map(_as_text, filled)))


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
    if isinstance(value, Mapping):
        return {key: _as_text(member) for key, member in value.items()}
    return None if is_missing(value) else str(value)
