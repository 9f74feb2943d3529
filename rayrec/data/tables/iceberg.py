"""Listing an Iceberg table with `pyiceberg`, from its folder or a metadata file and without a catalog.

A version is the id of a snapshot, as in `8123`. The id of a schema may follow, as in `8123.2`, since a table's schema
changes without a new snapshot.
"""

import io
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.exceptions import ResolveError, ValidationError
from pyiceberg.io import FileIO, InputFile
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.manifest import DataFile, FileFormat
from pyiceberg.schema import Schema
from pyiceberg.serializers import FromInputFile
from pyiceberg.table import DataScan
from pyiceberg.table.deletion_vector import deletion_vectors_from_puffin_file
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.name_mapping import MappedField
from pyiceberg.table.puffin import PuffinFile
from pyiceberg.transforms import IdentityTransform
from pyiceberg.types import ListType, MapType, NestedField, StructType

from rayrec.data.tables.part import TableField, TableFile, TablePart, TableSchema, location_of, pack_deleted
from rayrec.storage import Location

ERRORS = (ValidationError, ResolveError, NotImplementedError, EOFError, OSError, ValueError, pa.ArrowException)

_METADATA_FILE = re.compile(r"v?(?P<number>\d+)(-[^.]*)?(\.gz)?\.metadata\.json(\.gz)?")


def latest_version(folder: Location) -> str:
    metadata = _read_metadata(_current_metadata_file(folder))
    snapshot = metadata.current_snapshot()
    if snapshot is None:
        raise ValueError("it has no snapshot, and so no rows.")
    if snapshot.schema_id == metadata.current_schema_id:
        return str(snapshot.snapshot_id)
    return f"{snapshot.snapshot_id}.{metadata.current_schema_id}"


def list_files(location: Location, version: str | None) -> list[TableFile]:
    """The files that hold the table's rows at a version, each with its partition values and deleted rows."""
    metadata_file = location if location.info().is_file else _current_metadata_file(location)
    metadata = _read_metadata(metadata_file)
    files = _TableFiles(metadata.location, metadata_file.parent.parent)
    snapshot_id, schema = _snapshot_and_schema(metadata, version)
    table_schema = _table_schema(schema, metadata)
    read_deletes = cache(lambda delete_file: _positions_by_file(delete_file, files))
    listed = []
    for task in DataScan(metadata, files, snapshot_id=snapshot_id).plan_files():
        path = task.file.file_path
        if task.file.file_format != FileFormat.PARQUET:
            raise ValueError(f"{path} is {task.file.file_format.name}, and only Parquet data files are supported.")
        positions = [rows for delete_file in task.delete_files for rows in read_deletes(delete_file).get(path, [])]
        deleted = np.concatenate([np.zeros(0, np.int64), *positions])
        if len(deleted) and not 0 <= deleted.min() <= deleted.max() < task.file.record_count:
            raise ValueError(f"a delete file names a row that {path} does not have.")
        part = TablePart(table_schema, _partition(task.file, metadata, schema), pack_deleted(deleted))
        listed.append(TableFile(files.locate(path), task.file.file_size_in_bytes, part))
    return listed


def _current_metadata_file(folder: Location) -> Location:
    """The metadata file with the highest number. Hadoop's `version-hint.text` may lag behind it, and is not used."""
    numbered = defaultdict(list)
    for file in (folder / "metadata").children():
        if name := _METADATA_FILE.fullmatch(file.name):
            numbered[int(name["number"])].append(file)
    newest = numbered[max(numbered, default=0)]
    # Each table's numbers start at 0 or 1, so a repeated first one is from a table that was dropped.
    rivals = next((files for files in (newest, numbered[0]) if len(files) > 1), None)
    if rivals or not newest:
        candidates = f" ({', '.join(file.name for file in rivals[:3])})" if rivals else ""
        raise ValueError(
            f"only its catalog knows which metadata file is current{candidates}. Name that file as the input."
        )
    return newest[0]


def _read_metadata(file: Location) -> TableMetadata:
    return FromInputFile.table_metadata(_File(file.name, file))


def _snapshot_and_schema(metadata: TableMetadata, version: str | None) -> tuple[int | None, Schema]:
    if version is None:
        return None, metadata.schema()
    snapshot_id, _, given_schema = version.partition(".")
    snapshot = metadata.snapshot_by_id(int(snapshot_id))
    if snapshot is None:
        latest = ", ".join(str(known.snapshot_id) for known in metadata.snapshots[-3:])
        raise ValueError(f"it has no snapshot with that id, or that one has expired. The latest ones: {latest}")
    schema_id = int(given_schema) if given_schema else snapshot.schema_id
    schema = metadata.schema() if schema_id is None else metadata.schema_by_id(schema_id)
    if schema is None:
        raise ValueError(f"it has no schema with the id {schema_id}.")
    return snapshot.snapshot_id, schema


def _table_schema(schema: Schema, metadata: TableMetadata) -> TableSchema:
    mapping = metadata.name_mapping()
    defaults = {
        field.name: _scalar(field.initial_default, field)
        for field in schema.fields
        if field.initial_default is not None
    }
    arrow_schema = schema_to_pyarrow(schema, include_field_ids=False)
    return TableSchema(arrow_schema, _fields(schema.fields, mapping.root if mapping else []), defaults)


def _fields(fields: Iterable[NestedField], mapping: Sequence[MappedField]) -> tuple[TableField, ...]:
    """How files refer to these columns: by id or, if they were imported without ids, by the names in `mapping`."""
    by_id = {mapped.field_id: mapped for mapped in mapping}
    described = []
    for field in fields:
        mapped = by_id.get(field.field_id)
        inner, inner_mapping = field.field_type, mapped.fields if mapped else []
        while isinstance(inner, ListType | MapType):
            item = inner.element_field if isinstance(inner, ListType) else inner.value_field
            inner = item.field_type
            inner_mapping = next((entry.fields for entry in inner_mapping if entry.field_id == item.field_id), [])
        members = _fields(inner.fields, inner_mapping) if isinstance(inner, StructType) else ()
        described.append(
            TableField(field.name, field.field_id, tuple(mapped.names) if mapped else (field.name,), members)
        )
    return tuple(described)


def _partition(file: DataFile, metadata: TableMetadata, schema: Schema) -> dict[str, pa.Scalar]:
    """The columns by whose own values a file is partitioned. A file that was imported from Hive lacks them."""
    columns = {field.field_id: field for field in schema.fields}
    values = {}
    for place, partition_field in enumerate(metadata.specs()[file.spec_id].fields):
        if isinstance(partition_field.transform, IdentityTransform) and partition_field.source_id in columns:
            column = columns[partition_field.source_id]
            values[column.name] = _scalar(file.partition[place], column)
    return values


def _scalar(value: Any, field: NestedField) -> pa.Scalar:
    return pa.scalar(value, schema_to_pyarrow(field.field_type))


def _positions_by_file(delete_file: DataFile, files: "_TableFiles") -> dict[str, list[np.ndarray]]:
    """The rows that a file of position deletes or of deletion vectors deletes, by the path of their data file."""
    content = files.locate(delete_file.file_path).read()
    positions = defaultdict(list)
    if delete_file.file_format == FileFormat.PUFFIN:
        for vector in deletion_vectors_from_puffin_file(PuffinFile(content)):
            positions[vector.referenced_data_file].append(vector.to_vector().to_numpy().astype(np.int64))
    else:
        deletes = pq.ParquetFile(pa.BufferReader(content)).read(["file_path", "pos"])
        grouped = deletes.group_by("file_path").aggregate([("pos", "list")])
        for path, rows in zip(grouped["file_path"].to_pylist(), grouped["pos_list"], strict=True):
            positions[path].append(rows.values.to_numpy())
    return positions


class _TableFiles(FileIO):
    """Gives `pyiceberg` a table's files through rayrec's own access to stores, with its settings and its retries."""

    def __init__(self, recorded_folder: str, folder: Location) -> None:
        super().__init__()
        self.recorded_folder = f"{recorded_folder.rstrip('/')}/"
        self.folder = folder

    def locate(self, path: str) -> Location:
        """Where a file is now. Paths are absolute, so those of a table that was copied lead to the original."""
        return location_of(path.removeprefix(self.recorded_folder), self.folder)

    def new_input(self, location: str) -> InputFile:
        return _File(location, self.locate(location))

    def new_output(self, location: str) -> Any:
        raise NotImplementedError("a table is only read")

    def delete(self, location: Any) -> None:
        raise NotImplementedError("a table is only read")


class _File(InputFile):
    """A metadata file or a manifest, which is read whole."""

    def __init__(self, name: str, file: Location) -> None:
        super().__init__(name)
        self.file = file

    def __len__(self) -> int:
        return self.file.info().size

    def exists(self) -> bool:
        return self.file.exists()

    def open(self, seekable: bool = True) -> Any:
        return io.BytesIO(self.file.read())
