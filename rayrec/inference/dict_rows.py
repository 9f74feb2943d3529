"""Reading a model's columns from rows that are dicts. An absent key is a missing value, as JSON writers omit nulls."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from operator import itemgetter
from typing import Any

from rayrec.data.formats.base import find_columns, fold
from rayrec.errors import UserError
from rayrec.inference.nested_rows import RowFlattener

_MISSPELT_FROM = 0.85  # difflib's similarity
_MOST_SHAPES = 256
_LONGEST_SHAPE = 2**16  # characters of all keys, up to which a shape is remembered between calls
_MOST_KEYS = 4096
_LONGEST_KEY = 256  # characters of a key that are compared
_DIGITS = re.compile(r"\d+")


class UnreadableRow(UserError):
    """A row's keys are not those of the model's columns."""

    def __init__(self, message: str, row: int | None, column: str | None = None) -> None:
        super().__init__(message)
        self.row = row
        self.column = column

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.row, self.column)


class TooManyKeys(UserError):
    """Some rows have more keys that are not the model's than will be searched for misspellings."""


class DictReader:
    """Finds the wanted columns among a row's keys, in any letter case and within nested dicts."""

    def __init__(self, wanted: Iterable[str], most_unknown_keys: float = math.inf) -> None:
        """One call may meet `most_unknown_keys` different keys that are not wanted, unless no column is absent."""
        self._most_unknown_keys = most_unknown_keys
        self._names = list(wanted)
        self._name_set = set(self._names)
        self.flattener = RowFlattener(self._names) if "." in "".join(self._names) else None
        self._keys_by_shape: dict[tuple[Any, ...], list[Any]] = {}
        self._names_like_key: dict[str, set[str]] = {}

    def columns(self, rows: Sequence[Any]) -> dict[str, Sequence[Any]]:
        """The values of each wanted column. One that no row has may be left out."""
        if not {dict}.issuperset(map(type, rows)):
            rows = [self._as_dict(row, number) for number, row in enumerate(rows)]
        if self.flattener:
            rows = list(map(self.flattener.flattened, rows))
        if not rows:
            return {}
        names = [name for name in self._names if name in rows[0]]
        if len(names) == len(self._names) or sum(map(len, rows)) == len(names) * len(rows):
            with suppress(KeyError):  # nearly always, all rows have the same keys, and spell them as the model does
                if len(names) < 2:
                    return {name: [row[name] for row in rows] for name in names}
                return dict(zip(names, zip(*map(itemgetter(*names), rows), strict=True), strict=True))
        self._count_unknown_keys(rows)
        values = [map(row.get, self._keys(row, f"Row {at} (from 0)", at)) for at, row in enumerate(rows)]
        return dict(zip(self._names, zip(*values, strict=True), strict=True))

    def values(self, row: Mapping[Any, Any], place: str, may_be_foreign: bool = False) -> dict[str, Any]:
        """The wanted values that one row has. An error calls it `place`.

        A row is foreign if it has keys, and none of them is wanted.
        """
        flat = self.flattener.flattened(row) if self.flattener else row
        self._count_unknown_keys([flat])
        found = zip(self._names, map(flat.get, self._keys(flat, place, None, may_be_foreign)), strict=True)
        return {name: value for name, value in found if value is not None}

    def _count_unknown_keys(self, rows: Sequence[Mapping[Any, Any]]) -> None:
        """Raise TooManyKeys, which bounds the time of the search for misspellings."""
        if sum(map(len, rows)) <= self._most_unknown_keys:
            return
        incomplete = (row for row in rows if not row.keys() >= self._name_set)
        if (count := len(set().union(*incomplete) - self._name_set)) > self._most_unknown_keys:
            raise TooManyKeys(
                f"Rows that lack a column have {count:,} different keys that the model does not read, over the limit "
                f"of {self._most_unknown_keys:,}."
            )

    def _as_dict(self, row: Any, number: int) -> dict[Any, Any]:
        if not isinstance(row, Mapping):
            raise UnreadableRow(f"Give each row as a dict, with keys such as {self._names[0]}.", number)
        return dict(row)

    def _keys(self, row: Mapping[Any, Any], place: str, number: int | None, may_be_foreign: bool = False) -> list[Any]:
        """The row's key for each wanted column."""
        if self._name_set.issuperset(row) or row.keys() >= self._name_set:
            return self._names
        shape = (may_be_foreign, *row)
        if (keys := self._keys_by_shape.get(shape)) is None:
            keys = self._matched_keys(list(row), place, number, may_be_foreign)
            if len(self._keys_by_shape) >= _MOST_SHAPES:
                self._keys_by_shape.clear()
            if len(repr(shape)) <= _LONGEST_SHAPE:
                self._keys_by_shape[shape] = keys
        return keys

    def _matched_keys(self, keys: list[Any], place: str, number: int | None, may_be_foreign: bool) -> list[Any]:
        """`_keys`, for keys that are spelt otherwise or unknown. A misspelt one must not pass for one left out."""
        texts = list(map(str, keys))
        folded_keys = set(map(fold, texts))
        present = [name for name in self._names if fold(name) in folded_keys]
        try:
            matched = {name: keys[at] for name, at in find_columns(present, texts, place).items()}
        except UserError as error:
            raise UnreadableRow(str(error), number) from None
        unused = sorted(folded_keys - set(map(fold, present)))
        is_foreign = not (present or may_be_foreign or _parents(unused) & _parents(map(fold, self._names)))
        suspects = self._name_set if is_foreign and unused else set().union(*map(self._names_like, unused))
        for name in self._names:
            if name in suspects and name not in matched:
                try:
                    find_columns([name], texts, place)
                except UserError as error:
                    raise UnreadableRow(f"{error}\nIf its value is missing, give it as None.", number, name) from None
        return [matched.get(name, name) for name in self._names]

    def _names_like(self, key: str) -> set[str]:
        """The columns that an unknown key may be meant as. Rows come in countless shapes, but with few such keys."""
        key = key[:_LONGEST_KEY]
        if (names := self._names_like_key.get(key)) is None:
            if len(self._names_like_key) >= _MOST_KEYS:
                self._names_like_key.clear()
            names = self._names_like_key[key] = {name for name in self._names if _may_be_meant_as(key, fold(name))}
        return names


def _parents(names: Iterable[str]) -> set[str]:
    return {name.partition(".")[0] for name in names if "." in name}


def _may_be_meant_as(key: str, name: str) -> bool:
    """Whether `key` looks like a misspelling of `name`. C27 is none of C2, nor device.ip of device.os."""
    parent, dot, member = name.partition(".")
    if dot and key.startswith(parent + dot):
        return _may_be_meant_as(key.removeprefix(parent + dot), member)
    return _is_close(key, name) or bool(dot and _is_close(key, parent))


def _is_close(key: str, name: str) -> bool:
    return _DIGITS.findall(key) == _DIGITS.findall(name) and bool(get_close_matches(name, [key], 1, _MISSPELT_FROM))
