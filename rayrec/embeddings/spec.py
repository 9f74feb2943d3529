"""How a task declares its embedding tables."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from rayrec.embeddings.initial_values import GivenRows
from rayrec.optim.config import TableOptimizerConfig

_RESERVED_NAMES = ("dense", "learned")  # of a checkpoint's other files


@dataclass(frozen=True)
class TableSpec:
    """One embedding table."""

    name: str
    rows: int | None
    """None makes the table dynamic: each 64-bit id gets a row when training first meets it."""
    dim: int
    optimizer: TableOptimizerConfig
    collection: str | None = None
    """Tables that name one collection are stored, looked up and updated together, which is quicker than one by one.
    They must agree in `dim` and `optimizer`, and dynamic ones must have no id in common."""
    has_leader: bool = False
    """Whether lookups mark one feature of this table as leading. See `Ids.leading`."""
    stand_in: int | None = None
    """The row that a leading id reads while it is still rare. By default it reads zeros."""
    init_range: float | None = None
    """Its values start uniform between minus and plus this. By default that is `embeddings.init_range`."""
    given_rows: Callable[[int], GivenRows] | None = field(default=None, compare=False)
    """Works out, from the seed, the first values of some rows of a table that is not dynamic. Every rank calls it when
    a run begins, and must get the same result."""


@dataclass(frozen=True)
class Collection:
    """Tables of one width that share their storage. A row's key is its id plus the rows of the earlier tables."""

    name: str
    tables: tuple[TableSpec, ...]
    first_number: int
    """The place of its first table among all of the task's, which seeds the initial values."""

    @property
    def dim(self) -> int:
        return self.tables[0].dim

    @property
    def optimizer(self) -> TableOptimizerConfig:
        return self.tables[0].optimizer

    @property
    def is_dynamic(self) -> bool:
        return self.tables[0].rows is None

    @cached_property
    def has_leaders(self) -> bool:
        return any(table.has_leader for table in self.tables)

    @cached_property
    def table_rows(self) -> np.ndarray:
        """The size of each table. Dynamic ones count as empty, so their ids are their keys."""
        return np.array([table.rows or 0 for table in self.tables], np.int64)

    @cached_property
    def offsets(self) -> np.ndarray:
        """The key of each table's first row."""
        return np.cumsum(self.table_rows) - self.table_rows

    def init_range(self, table: int, default: float) -> float:
        """The bound of the first values of the table at this place."""
        own = self.tables[table].init_range
        return default if own is None else own

    def tables_of(self, keys: np.ndarray) -> np.ndarray:
        """For each key, the place of its table. All keys of a dynamic collection count as the first table's."""
        return np.zeros_like(keys) if self.is_dynamic else self.offsets.searchsorted(keys, "right") - 1


def collections_of(specs: Sequence[TableSpec]) -> list[Collection]:
    """The tables by collection, in the order of their declaration. Raises ValueError if they do not fit together."""
    if len({spec.name for spec in specs}) < len(specs):
        raise ValueError("two embedding tables have the same name")
    members: dict[str, list[TableSpec]] = {}
    for spec in specs:
        members.setdefault(spec.collection or spec.name, []).append(spec)
    collections: list[Collection] = []
    for name, tables in members.items():
        if name in _RESERVED_NAMES or not re.fullmatch(r"\w+", name):
            raise ValueError(f"{name} cannot name a table or a collection, as it becomes part of a file's name")
        if len({(table.dim, table.optimizer, table.rows is None) for table in tables}) > 1:
            raise ValueError(f"the tables of the collection {name} differ in their width, optimizer or kind")
        collections.append(Collection(name, tuple(tables), sum(len(earlier.tables) for earlier in collections)))
    return collections
