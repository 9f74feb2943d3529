"""The rows that a model sees. A query is a user with their features and, except for `predict`, their target items.

One pass through the towers and one softmax then serve all of a user's items.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rayrec.data.columns import cells
from rayrec.data.config import DataConfig
from rayrec.data.digest import digest
from rayrec.data.ragged import Ragged
from rayrec.data.rows import Columns, Problem, Rows, count_rows, slice_rows
from rayrec.data.source import Source
from rayrec.storage import Location
from rayrec.tasks.catalogue.vocabulary import item_text, session_items
from rayrec.tasks.retrieval.known import UNKNOWN, Items, Users, item_sets
from rayrec.tasks.retrieval.log import USER_KEY, Log, TowerEncoders, id_keys, single_ids
from rayrec.tasks.retrieval.towers import first_places

USER, ITEM = "user_number", "item_number"
"""The number that the model has for a row's user or item, or UNKNOWN."""
TARGETS = "targets"
"""The items that a query is to find."""
HISTORY = "history"
"""For `predict`: the items that a row itself lists for its user."""
UNKNOWN_HISTORY = "unknown_history"
"""How many of the items that it lists are unknown, and so not in HISTORY."""
_FILE_ROWS = 2**20
_ROW_GROUP_ROWS = 4096  # the unit of shuffling
_COLUMN = "array{}"  # by its place among the sorted names, which may hold any characters


@dataclass(frozen=True)
class UserEncoder(TowerEncoders):
    """Encodes a row that asks for recommendations as USER, HISTORY, UNKNOWN_HISTORY and the user tower's arrays."""

    users: Users
    items: Items

    @property
    def columns(self) -> Columns:
        return self.with_tower_columns({self.features.user: "id", self.features.history: "ids"})

    def encode(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        features = self.features
        problems: list[Problem] = []
        users = self.users.numbers(id_keys(table, features.user, features.spelling, problems))
        listed = session_items(table[features.history], features.history, features, problems)
        items = self.items.vocabulary.numbers(listed.items)
        rows = {
            USER: users,
            HISTORY: item_sets(listed.rows, items, len(table)),
            UNKNOWN_HISTORY: np.bincount(listed.rows[items == UNKNOWN], minlength=len(table)),
        }
        return rows | self.tower_arrays(table, problems), problems


@dataclass(frozen=True)
class ItemEncoder(TowerEncoders):
    """Encodes a row that describes an item, known or not, as ITEM and the item tower's arrays."""

    items: Items

    @property
    def columns(self) -> Columns:
        return self.with_tower_columns({self.features.item: "id"})

    def encode(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        name = self.features.item
        problems: list[Problem] = []
        ids = item_text(single_ids(table, name, problems), name, self.features.spelling, problems)
        return {ITEM: self.items.vocabulary.numbers(ids)} | self.tower_arrays(table, problems), problems


def queries_to_evaluate(log: Log, users: Users, items: Items, among: np.ndarray | None = None) -> tuple[Rows, pa.Table]:
    """One query for each user of a log, or of its interactions `among` some, with the log's `shown` columns.

    It has the features of the user's first such row, and all their distinct items as targets, UNKNOWN ones too.
    """
    query_numbers, item_numbers = log.query_numbers, log.item_numbers
    if among is not None:
        query_numbers, item_numbers = query_numbers[among], item_numbers[among]
    firsts, rows = first_places(log.queries[USER_KEY][query_numbers])
    targets = item_sets(rows, item_numbers, len(firsts))
    numbers = items.vocabulary.numbers(log.item_ids)[targets.values]
    chosen = query_numbers[firsts]
    queries = with_targets(log, chosen, users, Ragged(targets.offsets, numbers))
    return queries, log.shown.take(chosen) if log.shown.num_columns else log.shown


def with_targets(log: Log, chosen: np.ndarray, users: Users, targets: Ragged) -> Rows:
    """The rows for the `chosen` ones of a log's queries."""
    arrays = {name: array.take(chosen, axis=0) for name, array in log.queries.items()}
    return {USER: users.numbers(arrays.pop(USER_KEY)), TARGETS: targets} | arrays


def write_queries(folder: Location, queries: Rows, further: pa.Table | None = None) -> None:
    """Write queries as Parquet, with `further` columns beside them. `open_queries` reads them back."""
    for start in range(0, count_rows(queries), _FILE_ROWS):
        arrays = slice_rows(queries, start, start + _FILE_ROWS)
        columns = {_COLUMN.format(place): _as_lists(arrays[name]) for place, name in enumerate(sorted(arrays))}
        if further is not None:
            columns |= {name: further[name].slice(start, _FILE_ROWS) for name in further.column_names}
        sink = pa.BufferOutputStream()
        pq.write_table(pa.table(columns), sink, row_group_size=_ROW_GROUP_ROWS)
        (folder / f"{start // _FILE_ROWS:05}.parquet").write(sink.getvalue())


def open_queries(
    folder: Location, like: Rows, data: DataConfig, seed: int | None, further: Iterable[str] = ()
) -> Source:
    """Open what `write_queries` wrote of arrays `like` these. How the user's files are read does not apply to it."""
    config = DataConfig(**data.model_dump(include={"block_mb", "order", "shuffle", "max_bad_rows"}))
    encoder = _StoredQueries({name: _Layout.of(like[name]) for name in sorted(like)})
    return Source([str(folder)], encoder, config, seed, encoder.columns | dict.fromkeys(further, "extra"))


def _as_lists(array: np.ndarray | Ragged) -> pa.Array:
    """Any of a row's arrays as a list in each row."""
    if not isinstance(array, Ragged):
        array = Ragged(np.arange(len(array) + 1) * (array.size // len(array)), array.ravel())
    return pa.ListArray.from_arrays(array.offsets.astype(np.int32), array.values)


@dataclass(frozen=True)
class _Layout:
    """The type of an array, and the shape of each of its rows, which is None if it is Ragged."""

    dtype: str
    shape: tuple[int, ...] | None

    @classmethod
    def of(cls, array: np.ndarray | Ragged) -> "_Layout":
        return cls(array.values.dtype.str, None) if isinstance(array, Ragged) else cls(array.dtype.str, array.shape[1:])

    def read(self, column: pa.Array) -> np.ndarray | Ragged:
        """The inverse of `_as_lists`."""
        values = column.flatten().to_numpy().astype(self.dtype)
        if self.shape is None:
            return Ragged.of_lengths(column.value_lengths().to_numpy(), values)
        return values.reshape(len(column), *self.shape)


@dataclass(frozen=True)
class _StoredQueries:
    """The encoder of files whose columns are encoded already."""

    layouts: Mapping[str, _Layout]

    @property
    def columns(self) -> Columns:
        return {_COLUMN.format(place): "extra" for place in range(len(self.layouts))}

    def encode(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        named = zip(self.layouts, self.columns, strict=True)
        return {name: self.layouts[name].read(cells.plain(table[column])) for name, column in named}, []

    def cache_key(self) -> str:
        return digest(self)
