"""Listing a Delta Lake table with `deltalake`."""

import os
from collections.abc import Iterable
from urllib.parse import parse_qsl, unquote

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError
from pyarrow import fs as arrow_fs

from rayrec.data.tables.part import TableField, TableFile, TablePart, TableSchema, location_of, pack_deleted
from rayrec.storage import Location

ERRORS = (DeltaError, OSError, ValueError, OverflowError, pa.ArrowException)

# The features of the protocol that a reader must know of, and that are honoured here.
_READER_FEATURES = {
    "columnMapping",
    "deletionVectors",
    "timestampNtz",
    "typeWidening",
    "typeWidening-preview",
    "v2Checkpoint",
    "vacuumProtocolCheck",
    "variantType",
    "variantType-preview",
}


def latest_version(folder: Location) -> str:
    return str(_open(folder, None).version())


def list_files(folder: Location, version: str | None) -> list[TableFile]:
    """The files that hold the table's rows at a version, each with its partition values and deleted rows."""
    table = _open(folder, version)
    if unknown := sorted(set(table.protocol().reader_features or ()) - _READER_FEATURES):
        raise ValueError(f"it uses the table feature {', '.join(unknown)}, which rayrec does not support.")
    arrow_schema = pa.schema(table.schema().to_arrow())
    mapping = table.metadata().configuration.get("delta.columnMapping.mode", "none").lower()
    schema = TableSchema(arrow_schema, _fields(arrow_schema, mapping))
    actions = pa.table(table.get_add_actions())
    deleted = _deleted_rows(table, folder) if "deletion_vector" in actions.column_names else {}
    partition_columns = table.metadata().partition_columns
    files = []
    for number, path in enumerate(map(unquote, actions["path"].to_pylist() if len(actions) else [])):
        partition = {name: actions["partition"][number][name] for name in partition_columns}
        location = location_of(path, folder)
        vector = deleted.get(_identity(location), b"")
        descriptor = actions["deletion_vector"][number].as_py() if "deletion_vector" in actions.column_names else None
        part = TablePart(schema, partition, vector)
        if descriptor and descriptor["cardinality"] != len(part.deleted_rows()):
            raise ValueError(f"deltalake does not give the deletion vector that the log has for {path}.")
        files.append(TableFile(location, actions["size_bytes"][number].as_py(), part))
    return files


def _open(folder: Location, version: str | None) -> DeltaTable:
    if version is not None and not version.isdigit():
        raise ValueError("a version is a whole number.")
    scheme, _, bucket = folder.root.rpartition("://")
    uri = f"{scheme}://{bucket.removeprefix('anonymous@')}{folder.path}" if scheme else folder.path
    options = _s3_options(folder) if scheme == "s3" else None
    return DeltaTable(uri, version=None if version is None else int(version), storage_options=options)


def _s3_options(folder: Location) -> dict[str, str]:
    """Settings with which `deltalake` reaches the store that Arrow does. Both take credentials from the environment."""
    given = dict(parse_qsl(folder.options.removeprefix("?")))
    options = {"AWS_REGION": arrow_fs.FileSystem.from_uri(folder.store)[0].region or "us-east-1"}
    endpoint = given.get("endpoint_override") or os.environ.get("AWS_ENDPOINT_URL_S3", os.getenv("AWS_ENDPOINT_URL"))
    if endpoint:
        options["AWS_ENDPOINT_URL"] = endpoint if "://" in endpoint else f"{given.get('scheme', 'https')}://{endpoint}"
        options["AWS_ALLOW_HTTP"] = str(options["AWS_ENDPOINT_URL"].startswith("http://")).lower()
    if folder.root.startswith("s3://anonymous@"):
        options["AWS_SKIP_SIGNATURE"] = "true"
    return options


def _fields(fields: Iterable[pa.Field], mapping: str) -> tuple[TableField, ...]:
    """How files name these columns under a mode of column mapping: `none`, `name` or `id`."""
    described = []
    for field in fields:
        metadata = field.metadata or {}
        stored_name = field.name
        if mapping != "none":
            stored_name = metadata.get(b"delta.columnMapping.physicalName", field.name.encode()).decode()
        stored_id = metadata.get(b"delta.columnMapping.id") if mapping == "id" else None
        inner = field.type
        while inner.num_fields and not pa.types.is_struct(inner):
            inner = inner.item_type if pa.types.is_map(inner) else inner.value_type
        members = _fields(inner, mapping) if inner.num_fields else ()
        described.append(TableField(field.name, stored_id and int(stored_id), (stored_name,), members))
    return tuple(described)


def _identity(file: Location) -> str:
    """A file's path as `deltalake` gives it, which follows symbolic links."""
    return os.path.realpath(file.path) if file.is_local else file.path


def _deleted_rows(table: DeltaTable, folder: Location) -> dict[str, bytes]:
    """The deleted rows of each file that has a deletion vector, by its `_identity`."""
    deleted = {}
    for batch in pa.RecordBatchReader.from_stream(table.deletion_vectors()):
        for uri, is_kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            rows = np.flatnonzero(~is_kept.values.to_numpy(zero_copy_only=False))
            deleted[_identity(location_of(unquote(uri), folder))] = pack_deleted(rows)
    return deleted
