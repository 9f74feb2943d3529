"""What a table's log says about one of its Parquet files: the names of its columns, its partition and its deletes."""

import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rayrec.data.digest import digest
from rayrec.storage import Location, is_uri

_FIELD_ID = b"PARQUET:field_id"


class TableField(NamedTuple):
    """A column of a table, or a member of a struct, with the ways in which a file may refer to it."""

    name: str
    id: int | None
    """If set, a file that numbers its fields is matched by this alone."""
    stored_names: tuple[str, ...]
    members: tuple["TableField", ...] = ()
    """Those of the struct that it is, or that its lists or maps hold."""


@dataclass(frozen=True)
class TableSchema:
    """The columns of a table at one version."""

    arrow: pa.Schema
    fields: tuple[TableField, ...]
    defaults: Mapping[str, pa.Scalar] = field(default_factory=dict)
    """The values of columns in the files that were written before those were added. Any other is null there."""

    def renamed(self, stored: pa.Schema) -> pa.Schema:
        """A file's schema under the table's present names. A dropped column gets a name that nobody can ask for."""
        return pa.schema(_renamed_fields(list(stored), self.fields))


@dataclass(frozen=True)
class TablePart:
    """One file's place in a table."""

    schema: TableSchema
    partition: Mapping[str, pa.Scalar]
    """The columns that have one value in all of the file."""
    deleted: bytes = b""
    """A bit for each row up to the last deleted one, compressed, since it travels to every task that reads the file."""

    def deleted_rows(self) -> np.ndarray:
        """The numbers of the file's deleted rows, ascending."""
        bits = zlib.decompress(self.deleted) if self.deleted else b""
        return np.flatnonzero(np.unpackbits(np.frombuffer(bits, np.uint8)))

    def fingerprint(self) -> str:
        """A text that changes whenever the same file would give other rows."""
        constants = {name: str(value) for name, value in {**self.schema.defaults, **self.partition}.items()}
        return digest(repr(self.schema.fields), constants, self.deleted.hex())


class TableFile(NamedTuple):
    """A data file of a table."""

    location: Location
    size: int
    part: TablePart


def location_of(path: str, folder: Location) -> Location:
    """Where a file is that the log of the table in `folder` names, by a relative path or by one of Hadoop's URIs."""
    path = re.sub(r"^s3[an]://", "s3://", re.sub(r"^file:/+", "/", path))
    if not path.startswith("/") and not is_uri(path):
        return folder / path
    location = Location.of(path)
    is_same_store = location.root == folder.root.replace("://anonymous@", "://")
    return replace(folder, path=location.path) if is_same_store else location


def pack_deleted(rows: np.ndarray) -> bytes:
    """The numbers of deleted rows, in any order, as `TablePart.deleted`."""
    if not len(rows):
        return b""
    is_deleted = np.zeros(rows.max() + 1, bool)
    is_deleted[rows] = True
    return zlib.compress(np.packbits(is_deleted).tobytes())


def _renamed_fields(stored: Sequence[pa.Field], fields: Sequence[TableField]) -> list[pa.Field]:
    by_id = {known.id: known for known in fields if known.id is not None}
    by_name = {name.casefold(): known for known in fields for name in known.stored_names}
    by_name |= {name: known for known in fields for name in known.stored_names}
    renamed = []
    for number, column in enumerate(stored):
        stored_id = (column.metadata or {}).get(_FIELD_ID)
        if by_id and stored_id is not None:
            known = by_id.get(int(stored_id))
        else:
            known = by_name.get(column.name) or by_name.get(column.name.casefold())
        if known is None:
            renamed.append(column.with_name(f"\0{number}"))
        else:
            renamed.append(column.with_name(known.name).with_type(_renamed_type(column.type, known.members)))
    return renamed


def _renamed_type(stored: pa.DataType, members: Sequence[TableField]) -> pa.DataType:
    if not members:
        return stored
    if pa.types.is_struct(stored):
        return pa.struct(_renamed_fields(list(stored), members))
    if pa.types.is_map(stored):
        return pa.map_(stored.key_field, stored.item_field.with_type(_renamed_type(stored.item_type, members)))
    if pa.types.is_list(stored):
        return pa.list_(stored.value_field.with_type(_renamed_type(stored.value_type, members)))
    if pa.types.is_large_list(stored):
        return pa.large_list(stored.value_field.with_type(_renamed_type(stored.value_type, members)))
    return stored
