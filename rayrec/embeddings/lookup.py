"""The lookup that a task sees: named ids go in, and a vector for each id comes out.

Sharded, stored and reference tables all serve it through `Tables`. They differ only in how they find a key's row.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from rayrec.data.ragged import Ragged
from rayrec.embeddings.spec import Collection
from rayrec.kernels.jit import serial

NO_STAND_IN = -1


class Ids(NamedTuple):
    """The ids of one feature, or of several side by side. They stay on the host."""

    tables: str | tuple[str, ...]
    """The table of all the ids or, for `values` [rows, columns], the table of each column."""
    values: np.ndarray | Ragged
    """Jagged ids count as all their values, one list after another. `ops.pooling` makes a vector of each list."""
    leading: tuple[int, ...] = ()
    """The columns of candidate ids whose table a history also uses, or `(0,)` if there is only one table.

    A history holds the items that were clicked, and training is shuffled, so later histories may shape an item's row
    before its own click comes up. The row of a rare candidate would give its label away. So in training a leading id
    reads its table's stand-in, as a new item does in scoring, until it has been met a few times."""


class EmbeddingLookup(Protocol):
    """A task's tables, whether they are sharded for training, stored for scoring, or the reference of `verify`."""

    def lookup(self, features: Mapping[str, Ids]) -> dict[str, torch.Tensor]:
        """For each feature, its vectors [*shape of its ids, dim] on the device.

        A step may look up any number of times. Each call is a collective, so all ranks must make the same calls with
        the same features, also when they have no rows. An id outside its table raises ValueError.
        """


class Leading(NamedTuple):
    """The leading ids of a lookup, by their places in its flattened keys."""

    places: np.ndarray
    stand_ins: np.ndarray
    """For each leading id, the place of the fallback key that it reads while it is rare. NO_STAND_IN gives zeros."""


class Keys(NamedTuple):
    """What one lookup asks of one collection."""

    ids: np.ndarray
    """[rows, columns]. No key occurs in two columns, so each column can be de-duplicated by itself."""
    offsets: np.ndarray
    """For each column, the number that is added to its ids to make them keys."""
    tables: np.ndarray | None
    """For each column, the place of its table in the collection. None if one column mixes several tables."""
    leading: Leading | None = None

    def as_array(self) -> np.ndarray:
        """The keys themselves, [rows, columns]."""
        return np.add(self.ids, self.offsets, order="C")


class Query(NamedTuple):
    """The keys that a lookup asks of one collection, and how their vectors divide among its features."""

    collection: str
    keys: Keys
    shapes: dict[str, tuple[int, ...]]
    """Of each feature's ids."""
    sizes: list[int] | None = None
    """If the keys lie end to end in one column: how many each feature has, and then how many are stand-ins."""

    def by_feature(self, vectors: torch.Tensor) -> dict[str, torch.Tensor]:
        """Each feature's part of the `vectors` of the keys, as [*shape of its ids, dim]."""
        parts = [vectors] if self.sizes is None else vectors[:, 0].split(self.sizes)
        return {
            # A needless view would add a node to the backward pass.
            feature: part if part.shape[:-1] == shape else part.view(*shape, part.shape[-1])
            for (feature, shape), part in zip(self.shapes.items(), parts, strict=False)
        }


class CollectionRows(Protocol):
    """The rows of one collection."""

    collection: Collection

    def vectors(self, keys: Keys) -> torch.Tensor:
        """The vector of each key, [rows, columns, dim], on the device."""


RowsT = TypeVar("RowsT", bound=CollectionRows, covariant=True)


class Tables(Generic[RowsT]):
    """An EmbeddingLookup that asks each collection once for all the features that use it."""

    def __init__(self, collections: Iterable[RowsT]) -> None:
        self.collections: Mapping[str, RowsT] = {rows.collection.name: rows for rows in collections}
        self._layouts: dict[str | tuple[str, ...], tuple[str, np.ndarray]] = {}

    def lookup(self, features: Mapping[str, Ids]) -> dict[str, torch.Tensor]:
        vectors: dict[str, torch.Tensor] = {}
        for query in self.queries(features):
            vectors |= query.by_feature(self.collections[query.collection].vectors(query.keys))
        return vectors

    def queries(self, features: Mapping[str, Ids]) -> list[Query]:
        """Check the ids of a lookup, and turn them into one query for each collection that they use."""
        requests: dict[str, dict[str, _Request]] = {}
        for feature, ids in features.items():
            collection, tables = self._layout(ids.tables)
            values = ids.values.values if isinstance(ids.values, Ragged) else ids.values
            request = _Request(values, tables, ids.leading)
            _check_ids(feature, request, self.collections[collection].collection)
            requests.setdefault(collection, {})[feature] = request
        return [_query(self.collections[name].collection, by_feature) for name, by_feature in requests.items()]

    def _layout(self, tables: str | tuple[str, ...]) -> tuple[str, np.ndarray]:
        """The collection that holds the `tables`, and the place of each in it."""
        if tables not in self._layouts:
            names = (tables,) if isinstance(tables, str) else tables
            for name, rows in self.collections.items():
                places = {table.name: place for place, table in enumerate(rows.collection.tables)}
                if places.keys() >= set(names):
                    self._layouts[tables] = name, np.array([places[table] for table in names], np.int64)
                    break
            else:
                raise ValueError(f"The task declares no collection with the tables {', '.join(names)}.")
        return self._layouts[tables]


class _Request(NamedTuple):
    """A feature's Ids, with its tables as places in their collection."""

    values: np.ndarray
    tables: np.ndarray
    leading: tuple[int, ...]


def _check_ids(feature: str, request: _Request, collection: Collection) -> None:
    """Refuse ids that would read and write outside their table. The compiled kernels check no bounds."""
    values, tables = request.values, request.tables
    if len(tables) > 1 and values.shape[-1] != len(tables):
        raise ValueError(
            f"The feature {feature} names {len(tables)} tables, but its ids have the shape {values.shape}."
        )
    if collection.is_dynamic:
        return
    ids = values.reshape(-1, len(tables))
    table_rows = collection.table_rows[tables]
    if not _all_in_range(ids, table_rows):
        row, column = np.argwhere((ids < 0) | (ids >= table_rows))[0]
        table = collection.tables[tables[column]]
        raise ValueError(
            f"The feature {feature} has the id {ids[row, column]}, but the table {table.name} has {table.rows} rows."
        )


@serial
def _all_in_range(ids: np.ndarray, table_rows: np.ndarray) -> bool:
    """Whether every id in [rows, columns] is a row of its column's table."""
    signs = 0  # the sign bit is set by a negative id, and by one past the last row
    for row in range(len(ids)):
        for column in range(len(table_rows)):
            signs |= np.int64(ids[row, column]) | (table_rows[column] - 1 - np.int64(ids[row, column]))
    return signs >= 0


def _query(collection: Collection, by_feature: Mapping[str, _Request]) -> Query:
    """A single query for all the features that use a collection."""
    requests = list(by_feature.values())
    first = requests[0]
    shapes = {feature: request.values.shape for feature, request in by_feature.items()}
    marks_leaders = collection.has_leaders and torch.is_grad_enabled()
    num_tables = len(set(first.tables.tolist()))
    if len(requests) == 1 and not marks_leaders and num_tables in (1, len(first.tables)):
        # The usual click model has one table for all columns or one for each. Its ids are then used without a copy.
        tables = first.tables[:num_tables]
        keys = Keys(first.values.reshape(-1, num_tables), collection.offsets[tables], tables)
        return Query(collection.name, keys, shapes)
    keys, sizes = _keys_in_one_column(collection, requests, marks_leaders)
    return Query(collection.name, keys, shapes, sizes)


def _keys_in_one_column(
    collection: Collection, requests: Sequence[_Request], marks_leaders: bool
) -> tuple[Keys, list[int]]:
    """Lay the keys of all requests end to end, so that a key which several of them use is fetched once."""
    tables = np.unique(np.concatenate([request.tables for request in requests]))
    parts = [(request.values + collection.offsets[request.tables]).ravel() for request in requests]
    sizes = [len(part) for part in parts]
    leading = None
    if marks_leaders:
        leading, stand_in_keys = _leading(collection, requests, sizes)
        parts.append(stand_in_keys)
    column = np.concatenate(parts)[:, None]
    if len(tables) == 1:
        keys = Keys(column - collection.offsets[tables], collection.offsets[tables], tables, leading)
    else:
        keys = Keys(column, np.zeros(1, np.int64), None, leading)
    return keys, [len(part) for part in parts]


def _leading(collection: Collection, requests: Sequence[_Request], sizes: list[int]) -> tuple[Leading, np.ndarray]:
    """The leading ids among the flattened `requests`, and the keys of their stand-ins, which are to follow them."""
    places, stand_ins = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
    stand_in_keys: list[int] = []
    for number, request in enumerate(requests):
        for column in request.leading:
            table = request.tables[column]
            places.append(sum(sizes[:number]) + np.arange(column, sizes[number], len(request.tables)))
            stand_in_row = collection.tables[table].stand_in
            if stand_in_row is None:
                stand_ins.append(np.full(len(places[-1]), NO_STAND_IN))
            else:
                stand_ins.append(np.full(len(places[-1]), sum(sizes) + len(stand_in_keys)))
                stand_in_keys.append(collection.offsets[table] + stand_in_row)
    return Leading(np.concatenate(places), np.concatenate(stand_ins)), np.array(stand_in_keys, np.int64)
