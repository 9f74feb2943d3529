"""The members of dicts within a caller's rows, under the dotted names that JSON Lines gives them."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rayrec.data.formats.base import MAX_DEPTH, fold
from rayrec.errors import UserError

_LISTS = (list, tuple, np.ndarray)


class RowFlattener:
    """Opens those dicts and lists of a row that lead to a wanted column, such as `user` for `user.id`."""

    def __init__(self, wanted: Iterable[str]) -> None:
        self.members: dict[str, list[str]] = {}
        """The wanted columns below each parent, by its folded name."""
        self._wanted = set(map(fold, wanted))
        for name in wanted:
            parent = fold(name)
            while parent := parent.rpartition(".")[0]:
                self.members.setdefault(parent, []).append(name)

    def flattened(self, row: Mapping[Any, Any]) -> dict[Any, Any]:
        """The row with members in place of their parents. A key with a dot in it takes precedence over a member."""
        flat: dict[Any, Any] = {}
        unopened = {}
        for key, value in row.items():
            name = fold(str(key))
            if name in self.members:
                self._open(str(key), value, flat, 0)
            if name in self._wanted or name not in self.members:
                unopened[key] = value
        return flat | unopened

    def _open(self, name: str, value: Any, flat: dict[str, Any], num_lists: int) -> None:
        """Add what a value holds to `flat`. Within lists, all the values of a member make one list."""
        if num_lists > MAX_DEPTH:
            raise UserError(f"Column {name} is nested more than {MAX_DEPTH} levels deep.")
        below = self.members.get(fold(name))
        if below and _is_pairs(value):
            value = dict(value)
        is_list = isinstance(value, _LISTS)
        if below and (is_missing(value) or (is_list and not len(value))):
            for member in below:
                flat.setdefault(name + member[len(name) :], [] if num_lists else None)
        elif below and isinstance(value, Mapping):
            for key, member in value.items():
                self._open(f"{name}.{key}", member, flat, num_lists)
        elif is_list and (below or num_lists):
            for item in value:
                self._open(name, item, flat, num_lists + 1)
        elif not num_lists:
            flat[name] = value
        elif isinstance(flat.get(name), list):
            flat[name].append(value)
        else:
            flat[name] = [value]


def is_missing(value: Any) -> bool:
    """Whether a value is None, or what pandas puts in its place."""
    return value is None or (not isinstance(value, (str, Mapping, *_LISTS)) and str(value) in ("nan", "NaT", "<NA>"))


def _is_pairs(value: Any) -> bool:
    """Whether a value is a map in the form that Arrow gives to Python and pandas: a list of (key, value) tuples."""
    return isinstance(value, list) and bool(value) and all(type(pair) is tuple and len(pair) == 2 for pair in value)
