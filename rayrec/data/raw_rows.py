"""Rows as a caller in Python or a request to a server gives them: Python values, some of which all rows share.

An encoder that has a quicker way with them than to make a table defines `encode_raw`, which gives what `encode` would.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from rayrec.data.ragged import Ragged
from rayrec.errors import UserError

OneRow = TypeVar("OneRow", pa.Array, Ragged)


class TooLargeToRepeat(UserError):
    """A shared value would take more memory than is allowed, once every row has a copy of it."""

    def __init__(self, column: str) -> None:
        super().__init__(f"Column {column} is too large to be repeated for every row.")
        self.column = column


class RawRows(NamedTuple):
    """The values of some rows, by the names of an encoder's columns. A column that is in neither mapping is missing."""

    num_rows: int
    columns: Mapping[str, Any]
    """A value for each row, as a list, a tuple or an array."""
    shared: Mapping[str, Any]
    """One value for all rows, such as a feature of the user whose candidates they are."""
    to_arrow: Callable[[Any, str], pa.Array | pa.ChunkedArray]
    """Makes an Arrow array of a column's values, given its name."""
    most_repeated_bytes: float = math.inf

    def shared_row(self) -> "RawRows":
        """The shared values, as one row."""
        return RawRows(1, {name: [value] for name, value in self.shared.items()}, {}, self.to_arrow)

    def table(self, names: Iterable[str]) -> pa.Table:
        """Some of the columns, with the shared values repeated for every row."""
        names = list(names)
        return pa.Table.from_arrays([self._array(name) for name in names], names)

    def end_to_end(self, names: Sequence[str]) -> list[Any] | None:
        """The values of columns that are not shared, one column after another. None if one of them is an array."""
        values: list[Any] = []
        for name in names:
            column = self.columns.get(name)
            if column is not None and type(column) not in (list, tuple):
                return None
            values += [None] * self.num_rows if column is None else column
        return values

    def repeated(self, row: OneRow, column: str) -> OneRow:
        """An array of one row, which was made of a shared `column`, for every row."""
        if row.nbytes * self.num_rows > self.most_repeated_bytes:
            raise TooLargeToRepeat(column)
        return row.take(np.zeros(self.num_rows, np.intp))

    def _array(self, name: str) -> pa.Array | pa.ChunkedArray:
        if name in self.columns:
            return self.to_arrow(self.columns[name], name)
        if name in self.shared:
            return self.repeated(self.to_arrow([self.shared[name]], name), name)
        return pa.nulls(self.num_rows)
