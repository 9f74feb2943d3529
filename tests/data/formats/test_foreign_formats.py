"""Table folders and unclear sparse text, which are refused by name."""

import os
import sys

import pytest

from rayrec import UserError
from rayrec.data.config import DataConfig
from rayrec.data.files import find_files
from rayrec.data.formats.registry import format_of
from rayrec.data.formats.sample import sample_table
from rayrec.inference.encode import encode_files
from rayrec.inference.runner import in_this_process
from tests.helpers import read, write

TABLES = {
    "Delta Lake": ("day=1/part-0.parquet", "_delta_log/00000000000000000000.json"),
    "Iceberg": ("data/day=1/00000-0.parquet", "metadata/v1.metadata.json"),
    "Hudi": ("2024/03/01/a_0-1_2024.parquet", ".hoodie/hoodie.properties"),
    "Paimon": ("day=1/bucket-0/data-1.parquet", "snapshot/snapshot-1"),
    "Hive ACID": ("day=1/delta_0000001_0000001_0000/000000_0", "day=1/base_0000002/000000_0"),
    "Spark stream": ("day=1/part-0.csv", "_spark_metadata/0"),
    "Lance": ("data/a.lance", "_versions/1.manifest"),
}


def ways_to(lake, data):
    folder = data.rpartition("/")[0]
    return [
        f"{lake}{way}" for way in ("", "/t", "/*", "/**/*0*" if "0" in data else "/t/*", f"/t/{folder}", f"/t/{data}")
    ]


@pytest.mark.parametrize("kind", TABLES)
def test_a_table_is_refused_however_it_is_reached(tmp_path, kind):
    data, _ = (write(tmp_path / "lake/t" / name, ["1,2"]) for name in TABLES[kind])
    (tmp_path / "link").symlink_to(data.parent)
    for name in [*ways_to(tmp_path / "lake", TABLES[kind][0]), str(tmp_path / "link")]:
        with pytest.raises(UserError, match=kind):
            find_files(name)
    assert list(map(str, find_files(str(write(tmp_path / "current.list", [str(data)]))))) == [str(data)]


@pytest.mark.parametrize("kind", ["Delta Lake", "Iceberg"])
def test_a_table_on_s3(s3, kind):
    lake = s3 / f"lake-{kind[0]}"
    for name in TABLES[kind]:
        (lake / "t" / name).write(b"1,2\n")
    for name in ways_to(lake, TABLES[kind][0]):
        with pytest.raises(UserError, match=kind):
            find_files(name)


def test_folders_with_like_names_are_read(tmp_path):
    names = ["delta_20240301_20240302/a.parquet", "metadata/a.parquet", "snapshot/a.parquet"]
    for name in names:
        write(tmp_path / "plain" / name, ["1,2"])
    write(tmp_path / "table/_delta_log/0.json", ["{}"])
    assert [str(file) for file in find_files(f"{tmp_path}/*/*/*.parquet")] == [f"{tmp_path}/plain/{n}" for n in names]


SPARSE = [
    ("libsvm", ["1 price:0.5 age:3"]),
    ("PaddleRec id:slot", ["1:1 9000000000000000001:20 801:21"]),
    ("Vowpal Wabbit", ["1 |u id1 |n price:0.638", "-1 |u id2"]),
    ("Vowpal Wabbit", ["0 | price:.23 sqft:.25", "1 2 'second | price:.18"]),
    ("Vowpal Wabbit", ["1 'first|f a b"]),
    ("Vowpal Wabbit", ["|u a |i b"]),
]


@pytest.mark.parametrize(("kind", "rows"), SPARSE)
def test_sparse_text_is_refused_by_name(tmp_path, monkeypatch, kind, rows):
    path, message = write(tmp_path / "a.gz", rows), f"is in the {kind} format"
    with pytest.raises(UserError, match=message):
        read(path, {"data.separator": " "})
    with pytest.raises(UserError, match=message):
        sample_table(find_files(str(path))[0], DataConfig(), 10)
    with write(tmp_path / "a.txt", rows).open() as piped, pytest.raises(UserError, match=f"standard input {message}"):
        monkeypatch.setattr(sys, "stdin", piped)
        encode_files("criteo-dnn", [], ["-"], os.fspath(tmp_path / "out.parquet"), False, in_this_process)


@pytest.mark.parametrize(
    "row", ["1|a|b c", "1 | a | b", "1 | 12:30 | b", "1\t12:30\t14:45:10", "1 user:12 item:7", "|new york|x", "1 2 3"]
)
def test_delimited_text_with_bars_and_colons_stays_text(tmp_path, row):
    (file,) = find_files(str(write(tmp_path / "a.txt", [row] * 3)))
    assert format_of(file, {"label": "label", "a": "id", "b": "id"}, DataConfig()) == "text"
