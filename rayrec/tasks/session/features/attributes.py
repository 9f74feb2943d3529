"""The attributes of items: the categories, such as a brand or a tag, that side tables give them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import cells
from rayrec.data.config import OWN_ROWS
from rayrec.data.ids.config import Spelling
from rayrec.data.ids.id_lists import read_id_lists
from rayrec.data.ids.vocabulary import IdVocabulary
from rayrec.data.joins.index import UNMATCHED
from rayrec.data.joins.joins import Joins
from rayrec.data.joins.table import SideTable
from rayrec.data.preparation import FittedState
from rayrec.data.ragged import Ragged
from rayrec.data.rows import Problem
from rayrec.errors import UserError

_PREFIX = "attributes."
_SEPARATOR = "|"


@dataclass(frozen=True)
class Attributes:
    """Every item's attributes, which are numbered from 0 over all features."""

    names: pa.Array
    """Each attribute as the bytes `FEATURE=VALUE`."""
    of_items: Ragged
    """For each item, the numbers of its attributes."""
    weights: np.ndarray
    """For each of `of_items.values`: 1 over the root of how many values its item has in that feature."""

    @classmethod
    def from_arrays(cls, arrays: FittedState) -> "Attributes":
        """The inverse of `to_arrays`. A state without attributes gives none."""
        if f"{_PREFIX}text" not in arrays:
            nothing = Ragged(np.zeros(1, np.int64), np.zeros(0, np.int32))
            return cls(pa.array([], pa.binary()), nothing, np.zeros(0, np.float32))
        ends, text, offsets, values, weights = (
            arrays[_PREFIX + name] for name in ("text_offsets", "text", "offsets", "values", "weights")
        )
        names = pa.Array.from_buffers(pa.binary(), len(ends) - 1, [None, pa.py_buffer(ends), pa.py_buffer(text)])
        return cls(names, Ragged(offsets, values), weights)

    def to_arrays(self) -> FittedState:
        ends, text = cells.text_buffers(self.names)
        arrays = {"text_offsets": ends - ends[0], "text": text[ends[0] : ends[-1]], "weights": self.weights}
        arrays |= {"offsets": self.of_items.offsets, "values": self.of_items.values}
        return {_PREFIX + name: array for name, array in arrays.items()}

    def __len__(self) -> int:
        return len(self.names)

    def joined(
        self, items: pa.Array, features: Sequence[str], joins: Joins, spelling: Spelling, grow: bool
    ) -> "Attributes":
        """The attributes that the side tables give the `items`. These keep their numbers; new ones need `grow`."""
        known = IdVocabulary(self.names)
        owners, numbers, weights = [], [], []
        for feature in features:
            table = side_table_of(feature, joins)
            owner, values = _values_of_items(table, joins.origin_of(feature).column, items, spelling)
            names = pc.binary_join_element_wise(pa.scalar(feature.encode()), values, pa.scalar(b"="))
            if grow:
                known = known.extended(names.unique())
            number = known.find(names) - 1
            owners.append(owner[number >= 0])
            numbers.append(number[number >= 0])
            weights.append(np.bincount(owners[-1])[owners[-1]] ** -0.5)
        owner = np.concatenate(owners)
        order = np.argsort(owner, kind="stable")
        of_items = Ragged.of_lengths(np.bincount(owner, minlength=len(items)), np.concatenate(numbers)[order])
        return Attributes(known.ids, of_items, np.concatenate(weights)[order].astype(np.float32))


def side_table_of(feature: str, joins: Joins) -> SideTable:
    """The table that has one of `features.item_features`."""
    name = joins.origin_of(feature).table
    if name == OWN_ROWS:
        raise UserError(f"features.item_features: no table in data.joins has a column {feature}.")
    return joins.tables[name]


def _values_of_items(table: SideTable, column: str, items: pa.Array, spelling: Spelling) -> tuple[np.ndarray, pa.Array]:
    """The values that the `items` have in a column of a side table: the item of each, and its text."""
    matches = table.match(items, table.description.key, [])
    matched = np.flatnonzero(matches != UNMATCHED)
    if not len(matched):
        raise UserError(
            f"data.joins.{table.name}: its column {table.description.side_key} holds none of training's items, such as "
            f"{items[0].as_py():.60}. A session model's side tables must have a row for each item."
        )
    problems: list[Problem] = []
    lists = read_id_lists(table.take(column, matches[matched]), column, _SEPARATOR, spelling, None, problems)
    table.refuse([problem._replace(row=int(matches[matched[problem.row]]) - 1) for problem in problems])
    if not lists.is_real.any():
        raise UserError(f"data.joins.{table.name}: its column {column} is empty for all of training's items.")
    return matched[lists.row_numbers()[lists.is_real]], lists.text.filter(lists.is_real)
