"""Delta Lake and Iceberg tables, against what their own libraries read."""

import json
import shutil
import struct
import sys
import uuid
import zlib

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestContent, ManifestWriterV2
from pyiceberg.typedef import Record
from pyiceberg.types import StringType
from pyroaring import BitMap

import rayrec
from rayrec.api.training import _with_lasting_inputs
from rayrec.config.loading import load_config, read_settings
from rayrec.data.config import DataConfig
from rayrec.data.files import find_files
from rayrec.data.formats.registry import open_reader, without_skipped_partitions
from rayrec.data.formats.sample import first_rows, sample_table
from rayrec.data.tables.iceberg import _positions_by_file, _TableFiles
from rayrec.errors import UserError
from rayrec.storage import Location
from rayrec.training.plan import Plan
from tests.helpers import SMALL, read, table, train

ROWS = pa.table(
    {
        "id": range(6),
        "day": ["a b", "a b", "50%", "50%", None, None],
        "user": [{"age": age, "seen": [{"item": age}]} for age in range(6)],
    }
)


def rows_of(name, columns, where=None):
    config = DataConfig(where=where)
    files = without_skipped_partitions(find_files(str(name)), config)
    tables = [first_rows(open_reader(file, dict.fromkeys(columns, "extra"), config), 10**6) for file in files]
    return sorted(tuple(row[column] for column in columns) for rows in tables for row in rows.to_pylist())


def commit(folder, *actions):
    number = len(list((folder / "_delta_log").glob("*.json")))
    (folder / f"_delta_log/{number:020}.json").write_text("\n".join(map(json.dumps, actions)))


def logged(folder, kind):
    lines = (folder / f"_delta_log/{0:020}.json").read_text().splitlines()
    return [action[kind] for action in map(json.loads, lines) if kind in action]


def delete_by_vector(folder, add, rows):
    """Commit a deletion vector as Spark does. `deltalake` would rewrite the file instead."""
    bitmap = struct.pack("<iqi", 1681511377, 1, 0) + BitMap(rows).serialize()
    path = folder / f"deletion_vector_{uuid.uuid4()}.bin"
    path.write_bytes(b"\1" + struct.pack(">i", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap)))
    vector = {"storageType": "p", "pathOrInlineDv": path.as_uri(), "offset": 1, "sizeInBytes": len(bitmap)}
    removal = {"path": add["path"], "dataChange": True, "deletionTimestamp": 1}
    commit(folder, {"remove": removal}, {"add": add | {"deletionVector": vector | {"cardinality": len(rows)}}})


@pytest.mark.parametrize("mapping", ["none", "name", "id"])
def test_delta_partitions_deletes_added_columns_and_versions(tmp_path, mapping):
    folder = tmp_path / "day=other/a table"
    write_deltalake(folder, ROWS, partition_by=["day"], configuration={"delta.columnMapping.mode": mapping})
    DeltaTable(folder).delete("id = 1")
    columns = ["id", "day", "user.seen.item"]
    assert rows_of(folder, columns) == [
        (0, "a b", [0]),
        (2, "50%", [2]),
        (3, "50%", [3]),
        (4, None, [4]),
        (5, None, [5]),
    ]
    assert len(rows_of(f"{folder}@v0", columns)) == 6
    assert rows_of(folder, ["id"], "day = '50%' and user.age > 2") == [(3,)]
    assert len(without_skipped_partitions(find_files(str(folder)), DataConfig(where="day is null"))) == 1
    if mapping == "none":
        later = ROWS[1:2].append_column("device", pa.array(["tv"]))
        write_deltalake(folder, later, mode="append", schema_mode="merge")
        assert rows_of(folder, ["id", "device"])[:2] == [(0, None), (1, "tv")]
        heads = [sample_table(file, DataConfig(), 1).table for file in find_files(str(folder))]
        assert {tuple(head.column_names) for head in heads} == {("id", "user.age", "user.seen.item", "day", "device")}
    with pytest.raises(UserError, match="has no column devise"):
        rows_of(folder, ["devise"])
    with pytest.raises(UserError, match="cannot be read at version 9"):
        find_files(f"{folder}@v9")


def test_delta_columns_that_swap_names(tmp_path):
    write_deltalake(tmp_path, pa.table({"a": [1], "b": [2]}), configuration={"delta.columnMapping.mode": "name"})
    (metadata,) = logged(tmp_path, "metaData")
    schema = json.loads(metadata["schemaString"])
    schema["fields"][0]["name"], schema["fields"][1]["name"] = "b", "a"
    commit(tmp_path, {"metaData": metadata | {"schemaString": json.dumps(schema)}})
    assert rows_of(tmp_path, ["a", "b"], "a = 2") == [(2, 1)]


def test_delta_deletion_vectors_reach_the_rows_and_the_cache(tmp_path):
    folder = tmp_path / "a 100% table"
    rows = table(500).append_column("id", pa.array(range(500))).append_column("day", pa.array(["a b%"] * 500))
    write_deltalake(folder, rows, partition_by=["day"], configuration={"delta.enableDeletionVectors": "true"})
    run = SMALL | {"data.train": str(folder), "train.epochs": 2, "cache.dir": str(tmp_path / "cache")}
    assert train(run, run__dir=tmp_path / "before")["steps"] == 16
    delete_by_vector(folder, logged(folder, "add")[0], [0, *range(100, 400)])
    (tmp_path / "link").symlink_to(folder)
    expected = [(row,) for row in [*range(1, 100), *range(400, 500)]]
    assert rows_of(folder, ["id"]) == rows_of(tmp_path / "link", ["id"]) == expected
    assert train(run, run__dir=tmp_path / "after")["steps"] == 8


def test_a_run_and_a_sweep_keep_their_version_when_the_table_moves_on(tmp_path):
    folder = tmp_path / "table"
    write_deltalake(folder, table(500))
    run = SMALL | {"data.train": str(folder), "data.valid": "random:20%", "run.dir": str(tmp_path / "run")}
    whole = train(run, run__dir=tmp_path / "whole", train__max_steps=5)
    train(run, train__max_steps=2)
    write_deltalake(folder, table(300, 1), mode="overwrite")
    assert train(run, train__max_steps=5)["digest"] == whole["digest"]
    assert rayrec.load(tmp_path / "run").config.data.train == [f"{folder}@v0"]
    assert train(run, run__dir=tmp_path / "new", train__max_steps=5)["digest"] != whole["digest"]

    sweep = {
        "run.dir": str(tmp_path / "sweep"),
        "tune.space": {"data.train": {"choice": [str(folder), f"{folder}@v0"]}},
    }
    with _with_lasting_inputs(read_settings(run, sweep), "tune", None) as settings:
        assert settings["data"]["train"] == [f"{folder}@v1"]
        assert settings["tune"]["space"]["data.train"]["choice"] == [f"{folder}@v1", f"{folder}@v0"]

    DeltaTable(folder).vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(UserError, match="may have been vacuumed"):
        train(run, train__max_steps=6)


def test_what_cannot_be_read_is_named(tmp_path, monkeypatch):
    write_deltalake(tmp_path, ROWS, partition_by=["day"])
    with pytest.raises(UserError, match="Name that folder itself"):
        find_files(f"{tmp_path}/day=*")
    features = {"readerFeatures": ["fromTheFuture"], "writerFeatures": ["fromTheFuture"]}
    commit(tmp_path, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    with pytest.raises(UserError, match="fromTheFuture"):
        find_files(str(tmp_path))
    monkeypatch.delitem(sys.modules, "rayrec.data.tables.delta")
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(UserError, match=r"pip install 'rayrec\[delta\]'"):
        find_files(str(tmp_path))


def iceberg_table(tmp_path, rows):
    catalog = SqlCatalog("test", uri="sqlite:///:memory:", warehouse=tmp_path.as_uri())
    catalog.create_namespace("db")
    return catalog.create_table("db.t", rows.schema, location=(tmp_path / "t").as_uri())


def test_iceberg_partitions_evolution_snapshots_and_copies(tmp_path, s3):
    iceberg = iceberg_table(tmp_path, ROWS)
    iceberg.update_spec().add_identity("day").commit()
    iceberg.append(ROWS)
    first = iceberg.current_snapshot().snapshot_id
    iceberg.delete("id = 1")
    iceberg.update_schema().rename_column("user.age", "years").rename_column("id", "key").commit()
    iceberg.update_schema().add_column("id", StringType()).commit()
    columns = ["key", "id", "day", "user.years"]
    theirs = iceberg.scan().to_arrow().flatten().select(columns).to_pylist()
    expected = sorted(tuple(row.values()) for row in theirs)
    assert len(expected) == 5 and rows_of(tmp_path / "t", columns) == expected
    assert rows_of(iceberg.metadata_location, columns) == expected
    assert rows_of(tmp_path / f"t@v{first}", ["id", "user.age"], "day = 'a b'") == [(0, 0), (1, 1)]

    with _with_lasting_inputs(read_settings({"data.train": tmp_path / "t", "run.dir": tmp_path}), "train", None) as run:
        iceberg.update_schema().rename_column("key", "other").commit()
        iceberg.delete("other = 2")
        assert rows_of(run["data"]["train"][0], columns) == expected

    for file in filter(lambda path: path.is_file(), (tmp_path / "t").rglob("*")):
        (s3 / f"iceberg/{file.relative_to(tmp_path / 't')}").write(file.read_bytes())
    shutil.rmtree(tmp_path / "t")
    assert rows_of(s3 / "iceberg", ["other"]) == [(0,), (3,), (4,), (5,)]


def test_delta_on_s3(tmp_path, s3):
    write_deltalake(tmp_path, table(100).append_column("day", pa.array(["a b", "c"] * 50)), partition_by=["day"])
    DeltaTable(tmp_path).delete("day = 'c'")
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        (s3 / f"delta/{file.relative_to(tmp_path)}").write(file.read_bytes())
    assert [len(read(f"{s3}/delta{version}")["label"]) for version in ("", "@v0")] == [50, 100]


@pytest.mark.parametrize("content", [DataFileContent.POSITION_DELETES, DataFileContent.EQUALITY_DELETES])
def test_iceberg_delete_files(tmp_path, monkeypatch, content):
    iceberg = iceberg_table(tmp_path, ROWS)
    iceberg.append(ROWS)
    (task,) = iceberg.scan().plan_files()
    path = tmp_path / "t/data/deletes.parquet"
    pq.write_table(pa.table({"file_path": [task.file.file_path] * 2, "pos": [1, 4]}), path)
    deletes = DataFile.from_args(
        content=content,
        file_path=path.as_uri(),
        file_format=FileFormat.PARQUET,
        partition=Record(),
        record_count=2,
        file_size_in_bytes=path.stat().st_size,
    )
    deletes.spec_id = 0
    # pyiceberg writes no delete files, so its writer is told that the next manifest holds some.
    monkeypatch.setattr(ManifestWriterV2, "content", lambda self: ManifestContent.DELETES)
    with iceberg.transaction() as transaction, transaction.update_snapshot().fast_append() as append:
        append.append_data_file(deletes)
    if content == DataFileContent.EQUALITY_DELETES:
        with pytest.raises(UserError, match="PyIceberg does not yet support equality deletes"):
            find_files(str(tmp_path / "t"))
    else:
        assert rows_of(tmp_path / "t", ["id"]) == [(0,), (2,), (3,), (5,)]
        assert iceberg.scan().to_arrow()["id"].to_pylist() == [0, 2, 3, 5]


def test_iceberg_deletion_vectors(tmp_path):
    """pyiceberg cannot write tables that have these, so the Puffin file is made by hand, and read by itself."""
    vector = b"\xd1\xd3\x39\x64" + struct.pack("<qi", 1, 0) + BitMap([1, 70000]).serialize()
    blob = struct.pack(">i", len(vector)) + vector + struct.pack(">I", zlib.crc32(vector))
    entry = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1, "offset": 4}
    entry |= {"length": len(blob), "properties": {"referenced-data-file": "a.parquet", "cardinality": "2"}}
    footer = json.dumps({"blobs": [entry]}).encode()
    (tmp_path / "d.puffin").write_bytes(
        b"PFA1" + blob + b"PFA1" + footer + struct.pack("<ii", len(footer), 0) + b"PFA1"
    )
    deletes = DataFile.from_args(file_path="s3://old/t/d.puffin", file_format=FileFormat.PUFFIN)
    positions = _positions_by_file(deletes, _TableFiles("s3://old/t", Location.of(tmp_path)))
    assert {path: rows.tolist() for path, (rows,) in positions.items()} == {"a.parquet": [1, 70000]}


def test_training_on_one_version_and_scoring_on_another_is_refused(tmp_path):
    folder = tmp_path / "events"
    write_deltalake(folder, table(50))
    DeltaTable(folder).delete("label = 1")  # which moves all other rows to a new file
    (tmp_path / "link").symlink_to(folder)
    for key, name in [("valid", folder), ("test", f"{tmp_path}/link@v1"), ("held_back", folder)]:
        settings = {"data.train": f"{folder}@v0", f"data.{key}": str(name)}
        with pytest.raises(UserError, match=rf"data\.train and data\.{key} are two versions of one table"):
            Plan.of(load_config(SMALL, settings))
    assert Plan.of(load_config(SMALL, settings | {"data.overlap": "allow"})).sources["train"].nbytes
