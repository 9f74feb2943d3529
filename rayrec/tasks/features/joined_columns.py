"""Mapping the columns of a file and of its side tables to those that the features name."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from rayrec.data.config import OWN_ROWS, Constants
from rayrec.data.joins.joins import Joins
from rayrec.data.rows import Columns, Problem
from rayrec.errors import UserError
from rayrec.tasks.features.columns import ColumnMap, Named, add_column

Matches = dict[str, np.ndarray]
"""For each side table, the row of it that each row of a chunk names. See `SideTable.match`."""


class JoinedColumnMap:
    """A ColumnMap of which some columns come from side tables. The file gives the keys in their place."""

    def __init__(self, column_map: ColumnMap, joins: Joins, constants: Constants, rename: Mapping[str, str]) -> None:
        self._column_map = column_map
        self._joins = joins
        self.origins = {name: joins.origin_of(name) for name in column_map.stored}
        self.stored: Columns = {}
        for name, origin in self.origins.items():
            if origin.table == OWN_ROWS:
                add_column(self.stored, origin.column, column_map.stored[name])
        used = {origin.table for origin in self.origins.values()}
        self.keys = {table: side.key for table, side in joins.descriptions.items() if table in used}
        """By the name of each side table that is used, its key as the features name it."""
        self._constants = constants
        self._rename = rename
        for key in self.keys.values():
            if key not in constants:
                add_column(self.stored, rename.get(key, key), "id")
        if not self.stored:
            raise UserError("Every feature and key is a constant, so there is nothing to read.")

    def stored_name(self, name: str) -> str:
        """What the file calls a column, for messages. That of a side table keeps its name."""
        name = self._column_map.stored_name(name)
        origin = self._joins.origin_of(name)
        return origin.column if origin.table == OWN_ROWS else name

    def plain_columns(self) -> dict[str, str]:
        """As `ColumnMap.plain_columns`, without those of side tables."""
        origins = {name: self.origins[stored] for name, stored in self._column_map.plain_columns().items()}
        return {name: origin.column for name, origin in origins.items() if origin.table == OWN_ROWS}

    def matches(self, table: pa.Table, problems: list[Problem]) -> Matches:
        """Look the rows' keys up. Cells that cannot be keys are added to `problems`."""
        matches = {}
        for name, key in self.keys.items():
            column = self._rename.get(key, key)
            keys = pa.repeat(self._constants[key], len(table)) if key in self._constants else table[column]
            matches[name] = self._joins.tables[name].match(keys, column, problems)
        return matches

    def apply(self, table: pa.Table, matches: Matches | None = None) -> tuple[Named, list[Problem]]:
        """As `ColumnMap.apply`. It looks the keys up, unless it is given their `matches`."""
        key_problems: list[Problem] = []
        if matches is None:
            matches = self.matches(table, key_problems)
        joined = {
            name: table[column] if side == OWN_ROWS else self._joins.tables[side].take(column, matches[side])
            for name, (side, column) in self.origins.items()
        }
        named, problems = self._column_map.apply(pa.table(joined))
        return named, key_problems + problems
