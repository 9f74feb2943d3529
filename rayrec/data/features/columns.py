"""From the columns of a file to those that the features name: renamed, constant, places of vectors, or transformed."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rayrec.data.features import cells, lists
from rayrec.data.features.config import Constants
from rayrec.data.rows import Columns, Kind, Problem
from rayrec.errors import UserError
from rayrec.plugins import Transform

_PLACE = re.compile(r"(.+)\[(\d+)]")
Named = dict[str, Any]
"""Arrow arrays, by the names that the features use."""


def add_column(columns: Columns, name: str, kind: Kind) -> None:
    """A column that is wanted both as a number and otherwise is read as it is stored, which serves both."""
    if columns.get(name, "number") == "number":
        columns[name] = kind


class ColumnMap:
    def __init__(
        self, wanted: Columns, rename: Mapping[str, str], constants: Constants, transforms: Sequence[Transform]
    ) -> None:
        self.transforms: list[Transform] = []
        needed = dict(wanted)
        for each in reversed(transforms):
            if any([needed.pop(name, None) for name in each.writes]):  # noqa: C419
                self.transforms.insert(0, each)
                for name in each.reads:
                    add_column(needed, name, "id")
        self.constants = {name: constants[name] for name in needed if name in constants}
        self.stored: Columns = {}
        self._whole: dict[str, str] = {}
        self._places: dict[str, dict[str, int]] = {}
        for name, kind in needed.items():
            if name in constants:
                continue
            if place := _PLACE.fullmatch(own := rename.get(name, name)):
                own, kind = rename.get(place[1], place[1]), "ids" if kind == "id" else "numbers"
                self._places.setdefault(own, {})[name] = int(place[2])
            else:
                self._whole[name] = own
            add_column(self.stored, own, kind)
        self._single = {name for name, kind in needed.items() if kind not in ("ids", "numbers")}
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
        for own, wanted in self._places.items():
            columns, found = lists.places(table[own], own, list(wanted.values()))
            named |= zip(wanted, columns, strict=True)
            problems += found
        named |= {name: pa.repeat(value, len(table)) for name, value in self.constants.items()}
        for each in self.transforms:
            named |= _transformed(each, named, len(table))
        return named, problems


def _transformed(transform: Transform, named: Named, num_rows: int) -> Named:
    name = transform.function.__name__
    try:
        texts = pa.table({column: cells.id_text(named[column], column).cast(pa.string()) for column in transform.reads})
        made = transform.function(texts)
        made = {column: made[column] for column in transform.writes}
    except Exception as error:  # the user's code, on the user's data
        raise UserError(f"The transform {name} failed with {type(error).__name__}: {error}") from error
    if any(len(values) != num_rows for values in made.values()):
        raise UserError(f"The transform {name} must give one value for each row.")
    return {column: pa.array(each) if isinstance(each, list | np.ndarray) else each for column, each in made.items()}
