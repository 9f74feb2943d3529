"""Mapping the columns of a file to those that the features name: renamed, constant, transformed, or in a vector."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rayrec.data.columns import lists
from rayrec.data.ids.config import Spelling
from rayrec.data.ids.id_lists import list_without_brackets, split_cells
from rayrec.data.ids.spelling import value_text
from rayrec.data.rows import Columns, Kind, Problem
from rayrec.errors import UserError
from rayrec.plugins import Transform
from rayrec.tasks.features.config import ClickFeatures

_PLACE = re.compile(r"(.+)\[(\d+)]")
_AS_LIST = "[:]"  # after a name in a transform's `reads`
_Places = dict[str, dict[str, int]]  # for each vector, the place that each name stands for
Named = dict[str, Any]
"""Arrow arrays, by the names that the features use."""


def add_column(columns: Columns, name: str, kind: Kind) -> None:
    """Ask for a column. One that is wanted both as a number and otherwise is read as stored, which serves both."""
    if columns.get(name, "number") == "number":
        columns[name] = kind


class ColumnMap:
    """Works out which columns to read from a file (`stored`), and makes the `wanted` ones from them (`apply`)."""

    def __init__(
        self, wanted: Columns, features: ClickFeatures, rename: Mapping[str, str], transforms: Sequence[Transform]
    ) -> None:
        self._spelling = features.spelling
        self._single_valued = {name for name, kind in wanted.items() if kind not in ("ids", "numbers")}
        self._read_as_text: set[str] = set()  # by a transform
        self._stored_names: dict[str, str] = {}  # of the columns that are read whole
        self._stored_places: _Places = {}
        self._transformed_places: _Places = {}
        self._transforms: list[Transform] = []
        self.stored: Columns = {}

        needed = self._plan_transforms(wanted, transforms)
        self._constants = {name: value for name, value in features.constants.items() if name in needed}
        for name, kind in needed.items():
            if name not in self._constants:
                self._plan_reading(name, kind, rename, features.vectors)
        if not self.stored:
            raise UserError("Every feature is a constant, so there is nothing to read.")

    def _plan_transforms(self, wanted: Columns, transforms: Sequence[Transform]) -> Columns:
        """Choose the transforms that lead to a wanted column. Returns the columns that are needed before they run."""
        written = {name for transform in transforms for name in transform.writes}
        needed: Columns = {}
        for name, kind in wanted.items():
            place = _PLACE.fullmatch(name)
            if place and place[1] in written:
                self._transformed_places.setdefault(place[1], {})[name] = int(place[2])
                needed[place[1]] = kind
            else:
                needed[name] = kind
        for transform in reversed(transforms):
            if needed.keys() & transform.writes:
                self._transforms.insert(0, transform)
                needed = {name: kind for name, kind in needed.items() if name not in transform.writes}
                for name in transform.reads:
                    if name.endswith(_AS_LIST):
                        add_column(needed, name.removesuffix(_AS_LIST), "ids")
                    else:
                        add_column(needed, name, "id")
                        self._read_as_text.add(name)
        self._single_valued |= self._read_as_text
        return needed

    def _plan_reading(self, name: str, kind: Kind, rename: Mapping[str, str], vectors: Collection[str]) -> None:
        """Note where a column comes from: a whole column of the file, or one place of a vector, as in `v[3]`."""
        stored_name = rename.get(name, name)
        place = _PLACE.fullmatch(stored_name)
        if place and (name in rename or place[1] in vectors):
            vector = rename.get(place[1], place[1])
            self._stored_places.setdefault(vector, {})[name] = int(place[2])
            add_column(self.stored, vector, "ids" if kind == "id" else "numbers")
        else:
            self._stored_names[name] = stored_name
            add_column(self.stored, stored_name, kind)

    def stored_name(self, name: str) -> str:
        """What the file calls a column, for messages."""
        return self._stored_names.get(name, name)

    def plain_columns(self) -> dict[str, str]:
        """What the file calls each column that is taken from it whole, and that no transform writes."""
        written = {name for transform in self._transforms for name in transform.writes}
        return {name: stored_name for name, stored_name in self._stored_names.items() if name not in written}

    def apply(self, table: pa.Table) -> tuple[Named, list[Problem]]:
        """The wanted columns, made from a table of the `stored` ones, and the cells that did not fit."""
        problems: list[Problem] = []
        named = {name: table[stored_name] for name, stored_name in self._stored_names.items()}
        for name, column in named.items():
            if not (column.type.num_fields and name in self._single_valued and lists.is_list(column)):
                continue
            if name not in self._read_as_text:
                named[name], list_problems = lists.single(column, name)
                problems += list_problems
            elif not _has_members(column.type):
                advice = f" (a transform gets the whole list if it reads {name}{_AS_LIST})"
                named[name], list_problems = lists.single(column, name, advice)
                problems += list_problems
        named |= _places_of(table, self._stored_places, problems)
        named |= {name: pa.repeat(value, len(table)) for name, value in self._constants.items()}
        for transform in self._transforms:
            named |= _transformed(transform, named, len(table), self._spelling)
        return named | _places_of(named, self._transformed_places, problems), problems


def _places_of(vectors: Any, places: _Places, problems: list[Problem]) -> Named:
    """A column for each wanted place of the `vectors`. Cells that do not fit are added to `problems`."""
    named: Named = {}
    for vector, wanted in places.items():
        columns, vector_problems = lists.places(vectors[vector], vector, list(wanted.values()))
        named |= zip(wanted, columns, strict=True)
        problems += vector_problems
    return named


def _transformed(transform: Transform, named: Named, num_rows: int, spelling: Spelling) -> Named:
    """The columns that a user's transform writes, given those that it reads."""
    name = transform.function.__name__
    try:
        inputs = {read.removesuffix(_AS_LIST): _transform_input(read, named, spelling) for read in transform.reads}
        outputs = transform.function(pa.table(inputs))
        outputs = {column: outputs[column] for column in transform.writes}
    except Exception as error:  # the user's code, on the user's data
        raise UserError(f"The transform {name} failed with {type(error).__name__}: {error}") from error
    if any(len(values) != num_rows for values in outputs.values()):
        raise UserError(f"The transform {name} must give one value for each row.")
    return {
        column: pa.array(values) if isinstance(values, list | np.ndarray) else values
        for column, values in outputs.items()
    }


def _transform_input(read: str, named: Named, spelling: Spelling) -> pa.Array | pa.ChunkedArray:
    """One of a transform's `reads`: text, lists of text for `name[:]`, or a whole struct or map as it is stored."""
    name = read.removesuffix(_AS_LIST)
    column = named[name]
    if _has_members(column.type):
        return column
    if name == read:
        return _as_strings(value_text(column, name, spelling))
    lengths, values = split_cells(column, name, None, spelling)
    if example := list_without_brackets(column, name, lengths):
        raise UserError(f"Column {name} is text, as in {example!r}. Read it without {_AS_LIST}, and split it yourself.")
    return pa.ListArray.from_arrays(lists.offsets_of(lengths), _as_strings(value_text(values, name, spelling)))


def _has_members(data_type: pa.DataType) -> bool:
    """Whether a type is a struct or a map, or lists of them."""
    while lists.is_list_type(data_type):
        data_type = data_type.value_type
    return pa.types.is_struct(data_type) or pa.types.is_map(data_type)


def _as_strings(text: pa.Array) -> pa.Array:
    r"""Binary text as strings. A byte that is not UTF-8 is spelt out as in `\xe9`, so that cells stay distinct."""
    try:
        return text.cast(pa.string())
    except pa.ArrowInvalid:
        return pa.array([cell.decode(errors="backslashreplace") for cell in text.to_pylist()], pa.string())
