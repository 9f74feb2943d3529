"""Which columns a Parquet file gives: members of nested ones, ones that it lacks, and renamed ones."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayrec.data.config import DataConfig
from rayrec.data.files import find_files
from rayrec.data.formats.registry import open_reader
from rayrec.data.formats.sample import first_rows, sample_table
from rayrec.errors import UserError

NESTED = pa.table(
    {
        "user": [{"id": 1, "bio": "long " * 20, "home": {"city": "a"}}, None],
        "tags": pa.array([[("k", "v" * 50)], [("j", "w")]], pa.map_(pa.string(), pa.string())),
        "seen": [[{"item": 3, "at": 9}, {"item": 4, "at": 8}], []],
        "emb": pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(4.0).reshape(2, 2)),
    }
)


def opened(tmp_path, rows, wanted, **settings):
    pq.write_table(rows, tmp_path / "a.parquet")
    (file,) = find_files(str(tmp_path / "a.parquet"))
    return open_reader(file, dict.fromkeys(wanted, "extra"), DataConfig(**settings))


def test_members_are_columns_and_only_their_leaves_are_read(tmp_path):
    expected = {
        "user.home.city": ["a", None],
        "tags.j": [None, "w"],
        "seen.item": [[3, 4], []],
        "emb": [[0, 1], [2, 3]],
    }
    reader = opened(tmp_path, NESTED, expected)
    assert first_rows(reader, 9).to_pydict() == expected
    assert not any("bio" in path or path.endswith(".at") for path in reader.paths)
    listed = sample_table(reader.file, DataConfig(), 9).table.column_names
    assert listed == ["user.id", "user.bio", "user.home.city", "tags.k", "tags.j", "seen.item", "seen.at", "emb"]
    with pytest.raises(UserError, match="has no column tags.z"):
        opened(tmp_path, NESTED, ["tags.z"])


def test_an_optional_column_may_be_absent(tmp_path):
    with pytest.raises(UserError, match="name it in data.optional_columns"):
        opened(tmp_path, NESTED, ["user.id", "device"])
    for wanted in (["user.id", "device"], ["device"]):
        reader = opened(tmp_path, NESTED, wanted, optional_columns=["device"])
        assert first_rows(reader, 9)["device"].to_pylist() == [None, None]


def test_advice_on_renaming_fits_the_file_and_works(tmp_path):
    rows = pa.table({"_c0": [1], "_c1": [2], "site": [3]})
    with pytest.raises(UserError, match=r"as in data.columns=\[click,user,site\]"):
        opened(tmp_path, rows, ["click", "user", "site"])
    reader = opened(tmp_path, rows, ["user"], columns=["click", "user", "site"])
    assert first_rows(reader, 9).to_pydict() == {"user": [2]}
    with pytest.raises(UserError, match="it has site at other places"):
        opened(tmp_path, rows, ["user"], columns=["click", "site", "user"])
    with pytest.raises(UserError, match="it has 2 names for 3"):
        opened(tmp_path, rows, ["user"], columns=["click", "user"])
    with pytest.raises(UserError) as error:
        opened(tmp_path, rows, ["click", "site"])
    assert "data.columns" not in str(error.value)
