"""An Arrow column of any type as the text of its ids, so that one value is one id however it was stored."""

from typing import TypeAlias
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import cells
from rayrec.data.ids.canonical import canonical_spelling, is_rounded
from rayrec.data.ids.config import Spelling
from rayrec.data.ids.scanning import tidy
from rayrec.data.rows import Problem
from rayrec.errors import UserError

Column: TypeAlias = pa.Array | pa.ChunkedArray

_ROUNDED = (
    "is an id that a float or a spreadsheet has rounded, so that different ids look alike. Export the column as text "
    "or as integers (in pandas, the nullable Int64), or set features.spelling=verbatim if this is the id's own text"
)
_BINARY = pa.binary()
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def id_text(
    column: Column, name: str, spelling: Spelling = "canonical", problems: list[Problem] | None = None
) -> pa.Array:
    """The text of each id, as binary without nulls. A missing id is empty.

    Cells that cannot be ids are added to `problems`. Without that list, the first of them is an error.
    """
    if spelling == "verbatim":
        return cells.id_text(column, name)
    text = column = cells.plain(column)
    if column.type != _BINARY or column.null_count:  # otherwise it is as text files give it
        column = _without_extension(column)
        text = _printed(column, name)
        if pa.types.is_integer(column.type):
            return text
    canonical, rounded = _respelt(text, as_id=True)
    if len(rounded) and not pa.types.is_decimal(column.type):
        rounding_problems = cells.problems(text, np.isin(np.arange(len(text)), rounded), name, _ROUNDED)
        if problems is None:
            raise UserError(f"Column {name}: {rounding_problems[0].reason}.")
        problems += rounding_problems
    return canonical


def value_text(column: Column, name: str, spelling: Spelling) -> pa.Array:
    """The text that a user's transform gets. It is as `id_text`, but a timestamp keeps its zone and time of day."""
    if spelling == "verbatim":
        return cells.id_text(column, name)
    return _respelt(_printed(_without_extension(cells.plain(column)), name), as_id=False)[0]


def _without_extension(column: pa.Array) -> pa.Array:
    """An extension type's values, as a plain type that prints as they do."""
    if not isinstance(column.type, pa.BaseExtensionType):
        return column
    kind = column.type.extension_name
    if kind == "arrow.bool8":
        return column.storage.cast(pa.bool_())
    if kind == "arrow.uuid":
        return pa.array([cell and str(UUID(bytes=cell)) for cell in column.storage.to_pylist()], pa.string())
    if kind.startswith("pandas."):  # periods and intervals
        return pa.array(list(map(str, column.to_pandas())), pa.string())
    return cells.plain(column.storage)


def _printed(column: pa.Array, name: str) -> pa.Array:
    """The values as binary text, in some spelling that `canonical_spelling` knows."""
    if column.type == pa.float16():  # Arrow would print the digits of the float32
        column = pa.array(column.to_numpy(zero_copy_only=False).astype(str))
    elif pa.types.is_duration(column.type):
        per_second = _TICKS_PER_SECOND[column.type.unit]
        ticks = column.cast(pa.int64()).to_pylist()
        column = pa.array([None if tick is None else _duration(tick, per_second) for tick in ticks], pa.string())
    return cells.id_text(column, name)


def _duration(ticks: int, per_second: int) -> str:
    """A duration as pandas prints it."""
    seconds, rest = divmod(ticks, per_second)
    days, seconds = divmod(seconds, 86_400)
    return f"{days} days {seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{rest * 10**9 // per_second:09}"


def _respelt(text: pa.Array, as_id: bool) -> tuple[pa.Array, np.ndarray]:
    """`text` in its canonical spelling, and the rows that hold a rounded number."""
    text, doubtful = tidy(text)
    if not len(doubtful):
        return text, doubtful
    coded = pc.dictionary_encode(text.take(doubtful))
    distinct = coded.dictionary.to_pylist()
    codes = coded.indices.to_numpy()
    spellings = pa.array([canonical_spelling(cell, as_id) for cell in distinct], pa.binary())
    sources = np.arange(len(text))
    sources[doubtful] = len(text) + codes
    rounded = np.array([is_rounded(cell) for cell in distinct])
    return pa.concat_arrays([text, spellings]).take(sources), doubtful[rounded[codes]]
