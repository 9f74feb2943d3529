"""Telling whether an input names a table, and at which version: FOLDER, FOLDER@v12 or an Iceberg metadata file."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from rayrec.data.table_folders import is_table
from rayrec.data.tables.part import TableFile
from rayrec.errors import UserError
from rayrec.storage import Location

_VERSIONED = re.compile(r"(?P<path>.+?)/?@v(?P<version>\d{1,19}(\.\d{1,9})?)")
_ICEBERG_METADATA = re.compile(r".*/metadata/[^/]*\.metadata\.json(\.gz)?")


class _Format(NamedTuple):
    title: str
    marker: str
    """The entry of a folder that shows it to be such a table."""
    extra: str
    """The extra of rayrec that installs its library, and the module here that uses it."""
    library: str


_DELTA = _Format("a Delta Lake table", "_delta_log", "delta", "deltalake")
_ICEBERG = _Format("an Iceberg table", "metadata", "iceberg", "pyiceberg")


@dataclass(frozen=True)
class Table:
    """A table that an input names."""

    format: _Format
    location: Location
    """Its folder, or one of Iceberg's metadata files."""
    version: str | None = None
    """None for the latest."""

    @classmethod
    def in_folder(cls, folder: Location, version: str | None = None) -> "Table | None":
        """The table whose folder this is, if it is one's."""
        for table_format in (_DELTA, _ICEBERG):
            if is_table(folder, table_format.marker):
                return cls(table_format, folder, version)
        return None

    @classmethod
    def named(cls, location: Location) -> "Table | None":
        """The table that an input names. None if it names anything else."""
        if _ICEBERG_METADATA.fullmatch(location.path):
            return cls(_ICEBERG, location) if location.exists() else None
        if location.info().is_file:
            return None
        if (versioned := _VERSIONED.fullmatch(location.path)) and not location.exists():
            return cls.in_folder(replace(location, path=versioned["path"]), versioned["version"])
        return cls.in_folder(location)

    def files(self) -> list[TableFile]:
        """The data files at this version, sorted by path."""
        with self._reading() as module:
            return sorted(module.list_files(self.location, self.version), key=lambda file: file.location)

    def pinned(self) -> str:
        """A name for the present rows that will still mean those once the table has moved on."""
        if self.version is None and _ICEBERG_METADATA.fullmatch(self.location.path):
            return str(self.location)
        version = self.version
        if version is None:
            with self._reading() as module:
                version = module.latest_version(self.location)
        return str(replace(self.location, path=f"{self.location.path}@v{version}"))

    @contextmanager
    def _reading(self) -> Iterator[ModuleType]:
        """Yield the module for this format, and put the table's name to whatever goes wrong in it."""
        title, _, extra, library = self.format
        try:
            module = import_module(f"rayrec.data.tables.{extra}")
        except ModuleNotFoundError:
            raise UserError(
                f"{self.location} is {title}, as its {self.format.marker} shows. Reading it needs {library}: "
                f"pip install 'rayrec[{extra}]'"
            ) from None
        try:
            yield module
        except module.ERRORS as error:
            at_version = f" at version {self.version}" if self.version else ""
            reason = " ".join(str(error).split())[:500]
            raise UserError(
                f"{self.location} is {title}, as its {self.format.marker} shows, but it cannot be read{at_version}: "
                f"{reason}"
            ) from None


def without_version(name: str) -> str:
    """The name of an input without the `@v12` that `Table.pinned` adds."""
    location = Location.of(name)
    versioned = _VERSIONED.fullmatch(location.path)
    return str(replace(location, path=versioned["path"])) if versioned else name


def table_folder(name: str) -> Location:
    """The folder of the table that a version or a metadata file belongs to. Any other input stays as it is."""
    location = Location.of(without_version(name))
    return location.parent.parent if _ICEBERG_METADATA.fullmatch(location.path) else location
