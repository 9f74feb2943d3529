"""All the side tables of a model: from their files for training, and from the model's own copy for scoring."""

from collections.abc import Callable, Collection, Hashable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import BaseModel

from rayrec import plugins
from rayrec.data.config import OWN_ROWS, JoinConfig
from rayrec.data.digest import digest
from rayrec.data.ids.config import Spelling
from rayrec.data.joins.names import Origin, resolve
from rayrec.data.joins.reading import SideFiles
from rayrec.data.joins.table import Description, SideTable, Version
from rayrec.data.preparation import FittedState, as_record, read_record
from rayrec.data.rows import Columns

STATE_KEY = "data.joins"
"""The name of the joins' record in the fitted state. Each table's rows are there as `data.joins.NAME`."""


class _Layout(BaseModel):
    """Which columns come from which table."""

    origins: dict[str, Origin]
    tables: dict[str, Description]


class _Record(BaseModel):
    layout: _Layout
    versions: dict[str, Version]


class Joins:
    """The side tables that some wanted columns need. Nothing is read or unpacked until it is asked for."""

    def __init__(
        self,
        configs: Mapping[str, JoinConfig],
        wanted: Callable[[], Columns],
        spelling: Spelling,
        fitted_state: FittedState | None = None,
        of_the_rows: Collection[str] = (),
        reread: Collection[str] = (),
    ) -> None:
        """If the `fitted_state` has tables, from `as_fitted_state`, they are used. Otherwise `wanted` chooses them.

        The names `of_the_rows`, such as labels, are not looked for in side tables unless they name one. The
        stored tables named in `reread` are replaced by the same columns of the files that `configs` name.
        """
        self._configs = configs
        self._wanted = wanted
        self._spelling = spelling
        self._of_the_rows = of_the_rows
        self._reread = reread
        self._stored = {key: array for key, array in (fitted_state or {}).items() if key.startswith(STATE_KEY)}
        self._record = read_record(_Record, self._stored[STATE_KEY]) if self._stored else None
        self.encoded: dict[Hashable, Any] = {}
        """A place for a task's encoders to share what they have made of the tables."""

    @property
    def origins(self) -> Mapping[str, Origin]:
        """The origin of each wanted column that is not simply a column of the rows."""
        return self._layout.origins

    @property
    def descriptions(self) -> Mapping[str, Description]:
        """The tables that have a wanted column, by name."""
        return self._layout.tables

    @property
    def unused(self) -> list[str]:
        """The names of the joins that give no wanted column."""
        return [name for name in self._configs if name not in self.descriptions]

    @property
    def uses_plugin_reader(self) -> bool:
        return any(config.format in plugins.registry.readers for config in self._configs.values())

    def origin_of(self, name: str) -> Origin:
        """Where a column is found. Besides the wanted names, it knows the tables' columns as `NAME.column`."""
        table, _, column = name.partition(".")
        if name not in self.origins and table in self.descriptions and column in self.descriptions[table].columns:
            return Origin(table, column)
        return self.origins.get(name, Origin(OWN_ROWS, name))

    @cached_property
    def tables(self) -> dict[str, SideTable]:
        tables = {}
        for name, description in self.descriptions.items():
            if self._record is None or name in self._reread:
                tables[name] = SideTable.read(SideFiles(name, self._configs[name]), description, self._spelling)
            else:
                content = self._stored[f"{STATE_KEY}.{name}"]
                tables[name] = SideTable.unpacked(
                    name, description, self._record.versions[name], content, self._spelling
                )
        self._stored = {}  # so that the packed rows do not travel with every encoder
        return tables

    @property
    def fingerprints(self) -> dict[str, str]:
        """Those of the tables' files, as `Source.fingerprints`."""
        return {file: mark for table in self.tables.values() for file, mark in table.version.fingerprints.items()}

    def cache_key(self) -> str:
        """A text that changes whenever the same rows would be given other columns."""
        return digest(self._layout, [table.version.cache_key for table in self.tables.values()])

    def as_fitted_state(self) -> dict[str, np.ndarray]:
        """The tables as arrays of bytes, to be stored with a model."""
        record = _Record(layout=self._layout, versions={name: table.version for name, table in self.tables.items()})
        packed = {f"{STATE_KEY}.{name}": table.packed() for name, table in self.tables.items()}
        return {STATE_KEY: as_record(record)} | packed

    @cached_property
    def _layout(self) -> _Layout:
        if self._record is None:
            return self._layout_of_files()
        tables = dict(self._record.layout.tables)
        for name in tables.keys() & self._configs.keys():  # a trained model may be told of other names for the keys
            config = self._configs[name]
            side_key = config.key_in_table if name in self._reread else tables[name].side_key
            tables[name] = Description(key=config.key, side_key=side_key, columns=tables[name].columns)
        return _Layout(origins=self._record.layout.origins, tables=tables)

    def _layout_of_files(self) -> _Layout:
        present = {name: SideFiles(name, config).present() for name, config in self._configs.items()}
        wanted = self._wanted()
        names = [name for name in wanted if name not in self._of_the_rows or "." in name]
        origins = resolve(names, self._configs, present)
        tables = {}
        for table, config in sorted(self._configs.items()):
            columns: Columns = {}
            for name, origin in origins.items():
                # A column that is wanted both as a number and otherwise is kept as it is stored, which serves both.
                if origin.table == table and columns.get(origin.column, "number") == "number":
                    columns[origin.column] = "id" if wanted[name] == "label" else wanted[name]
            if columns:
                tables[table] = Description(key=config.key, side_key=config.key_in_table, columns=columns)
        return _Layout(origins=origins, tables=tables)
