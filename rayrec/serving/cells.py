"""Turning the cells of a request into Arrow arrays, within the limits on lists and nesting."""

import re
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from rayrec.data.columns.time_numbers import depend_on_reading
from rayrec.data.rows import Columns, Kind
from rayrec.inference.frames import list_as_arrow
from rayrec.serving.limits import Limits
from rayrec.serving.requests import OverLimit, RequestError

_LISTED_KINDS = ("ids", "numbers", "list")
_SEPARATORS = re.compile(r"[\s,;|^]+")
_LARGEST_EXACT = 2**53


class CellConverter:
    """The `to_arrow` of the RawRows of requests. Cells that an encoder takes without it are single values."""

    def __init__(self, kinds: Columns, limits: Limits, times_column: str | None) -> None:
        self._kinds = kinds
        self._limits = limits
        self._times_column = times_column

    def of_one_request(self, values: Any, name: str) -> pa.Array | pa.ChunkedArray:
        """Raises OverLimit, with the place of the first cell that is too large."""
        if isinstance(values, list | tuple):
            self._check_sizes(values, name)
        return list_as_arrow(values, name)

    def of_several_requests(self, values: Sequence[Any], name: str) -> pa.Array | pa.ChunkedArray:
        """Also raises RequestError if a cell might be read otherwise beside the others than by itself."""
        self._check_sizes(values, name)
        are_odd_times = name == self._times_column and not _are_plain_times(values)
        if are_odd_times or not _are_read_alike(values, self._kinds[name]):
            raise RequestError("The requests must be encoded apart.")
        return list_as_arrow(values, name)

    def _check_sizes(self, values: Sequence[Any], name: str) -> None:
        kinds = set(map(type, values))
        longest = self._limits.list_length
        splits_text = str in kinds and self._kinds[name] in _LISTED_KINDS
        if not (list in kinds or dict in kinds or splits_text):
            return
        for row, cell in enumerate(values):
            if type(cell) is list or type(cell) is dict:
                count = self._count_values(cell, row, name)
            elif splits_text and type(cell) is str and len(cell) > longest:
                count = len(_SEPARATORS.split(cell.strip(), longest))
            else:
                continue
            if count > longest:
                raise OverLimit(f"it holds more values than the limit of {longest:,}", row, name)

    def _count_values(self, cell: list[Any] | dict[str, Any], row: int, name: str) -> int:
        """The most values at any one level of a cell, as far as it takes to pass the limit. Inner lists are joined."""
        level = list(cell.values()) if isinstance(cell, dict) else cell
        most = 0
        for _ in range(self._limits.depth):
            most = max(most, len(level))
            if most > self._limits.list_length or {list, dict}.isdisjoint(map(type, level)):
                return most
            inner = [each.values() if type(each) is dict else each for each in level if type(each) in (list, dict)]
            level = list(chain.from_iterable(inner))
        raise OverLimit(f"lists and objects are nested deeper than the limit of {self._limits.depth}", row, name)


def _are_read_alike(values: Sequence[Any], kind: Kind) -> bool:
    """Whether giving the values one type, as Arrow must, leaves each of them what it would be by itself.

    That holds for values of one type, integers beside text, integers that a float holds exactly beside floats, and
    lists of any of these.
    """
    types = _types_of(values)
    if types == {list}:
        values = list(chain.from_iterable(filter(None, values)))
        types = _types_of(values)
    elif kind not in ("id", "number"):
        return types <= {str}
    if types == {int, float}:
        return all(abs(value) <= _LARGEST_EXACT for value in values if type(value) is int)
    return types <= {int, str} or types in ({float}, {bool})


def _are_plain_times(values: Sequence[Any]) -> bool:
    """Whether sessions' times are Unix times or counters. How 20240105 is read depends on the numbers beside it."""
    if not _types_of(values) <= {list}:
        return False
    moments = list(chain.from_iterable(filter(None, values)))
    if not _types_of(moments) <= {int, float}:
        return False
    return not depend_on_reading(np.array([moment for moment in moments if moment is not None]))


def _types_of(values: Any) -> set[type]:
    return set(map(type, values)) - {type(None)}
