"""From the columns of a file to those that the features name: renamed, constant, places of vectors, or transformed."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rayrec.data.columns import lists
from rayrec.data.ids.config import Spelling
from rayrec.data.ids.spelling import value_text
from rayrec.data.rows import Columns, Kind, Problem
from rayrec.errors import UserError
from rayrec.plugins import Transform
from rayrec.tasks.click.features.config import ClickFeatures

_PLACE = re.compile(r"(.+)\[(\d+)]")
_Places = dict[str, dict[str, int]]  # for each vector, the place that each name stands for
Named = dict[str, Any]
"""Arrow arrays, by the names that the features use."""


def add_column(columns: Columns, name: str, kind: Kind) -> None:
    """A column that is wanted both as a number and otherwise is read as it is stored, which serves both."""
    if columns.get(name, "number") == "number":
        columns[name] = kind


class ColumnMap:
    def __init__(
        self, wanted: Columns, features: ClickFeatures, rename: Mapping[str, str], transforms: Sequence[Transform]
    ) -> None:
        self._single = {name for name, kind in wanted.items() if kind not in ("ids", "numbers")}
        self._spelling = features.spelling
        self._whole: dict[str, str] = {}
        self._stored_places: _Places = {}
        self._made_places: _Places = {}
        self._transforms: list[Transform] = []
        self.stored: Columns = {}
        needed, made = {}, {name for each in transforms for name in each.writes}
        for name, kind in wanted.items():
            place = _PLACE.fullmatch(name)
            if place and place[1] in made:
                self._made_places.setdefault(name := place[1], {})[place[0]] = int(place[2])
            needed[name] = kind
        for each in reversed(transforms):
            if needed.keys() & each.writes:
                self._transforms.insert(0, each)
                needed = {name: kind for name, kind in needed.items() if name not in each.writes}
                for name in each.reads:
                    add_column(needed, name, "id")
                self._single |= set(each.reads)
        self._constants = {name: value for name, value in features.constants.items() if needed.pop(name, None)}
        for name, kind in needed.items():
            place = _PLACE.fullmatch(own := rename.get(name, name))
            if place and (name in rename or place[1] in features.vectors):
                own, kind = rename.get(place[1], place[1]), "ids" if kind == "id" else "numbers"
                self._stored_places.setdefault(own, {})[name] = int(place[2])
            else:
                self._whole[name] = own
            add_column(self.stored, own, kind)
        if not self.stored:
            raise UserError("Every feature is a constant, so there is nothing to read.")

    def stored_name(self, name: str) -> str:
        return self._whole.get(name, name)

    def apply(self, table: pa.Table) -> tuple[Named, list[Problem]]:
        named, problems = {name: table[own] for name, own in self._whole.items()}, []
        for name, column in named.items():
            if column.type.num_fields and name in self._single and lists.is_list(column):
                named[name], found = lists.single(column, name)
                problems += found
        named |= _places_of(table, self._stored_places, problems)
        named |= {name: pa.repeat(value, len(table)) for name, value in self._constants.items()}
        for each in self._transforms:
            named |= _transformed(each, named, len(table), self._spelling)
        return named | _places_of(named, self._made_places, problems), problems


def _places_of(vectors: Any, places: _Places, problems: list[Problem]) -> Named:
    named: Named = {}
    for vector, wanted in places.items():
        columns, found = lists.places(vectors[vector], vector, list(wanted.values()))
        named |= zip(wanted, columns, strict=True)
        problems += found
    return named


def _transformed(transform: Transform, named: Named, num_rows: int, spelling: Spelling) -> Named:
    name = transform.function.__name__
    try:
        texts = pa.table(
            {column: value_text(named[column], column, spelling).cast(pa.string()) for column in transform.reads}
        )
        made = transform.function(texts)
        made = {column: made[column] for column in transform.writes}
    except Exception as error:  # the user's code, on the user's data
        raise UserError(f"The transform {name} failed with {type(error).__name__}: {error}") from error
    if any(len(values) != num_rows for values in made.values()):
        raise UserError(f"The transform {name} must give one value for each row.")
    return {column: pa.array(each) if isinstance(each, list | np.ndarray) else each for column, each in made.items()}
