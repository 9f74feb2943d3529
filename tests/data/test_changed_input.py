import os
import pickle
import shutil

import pyarrow.parquet as pq
import pytest

from rayrec import UserError
from rayrec.data.files import InputFile, find_files
from rayrec.storage import Location
from tests.helpers import lines, source, table, write


def read_all(opened):
    readers = pickle.loads(pickle.dumps(opened.readers))  # as a worker gets them
    splits = [(reader, split) for reader in readers for split in range(len(reader.split_sizes()))]
    return sum(len(chunk.table()) for reader, split in splits for chunk in reader.chunks(split))


def save(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(table(300).take(rows), path)
    else:
        write(path, [lines(1)[0].replace("\t", f"\t{row}", 1) for row in rows])
    return path


def later(path):
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))


@pytest.mark.parametrize("name", ["a.tsv", "a.tsv.gz", "a.parquet"])
@pytest.mark.parametrize("hashed", [False, True])
def test_a_replaced_file_is_noticed(tmp_path, name, hashed):
    opened = source(path := save(tmp_path / name, list(range(10))))
    assert not hashed or opened.fingerprints
    assert read_all(opened) == 10
    later(save(path, list(range(10))[::-1]))
    with pytest.raises(UserError, match=f"{name} changed while it was being read"):
        read_all(opened)


def test_a_chmod_or_a_link_is_no_change_and_nor_is_a_copy_of_hashed_content(tmp_path):
    opened = source(path := save(tmp_path / "a.tsv", range(10)))
    path.chmod(0o600)
    os.link(path, tmp_path / "link")
    assert read_all(opened) == 10
    assert opened.fingerprints
    os.replace(shutil.copy(path, tmp_path / "copy"), path)
    later(path)
    assert read_all(opened) == 10


def test_a_file_overwritten_in_the_middle_of_a_read(tmp_path):
    (file,) = find_files(str(path := save(tmp_path / "a.tsv", range(10))))
    with pytest.raises(UserError, match="changed while"), file.reading(None):
        save(path, range(11))


def test_another_node_may_have_its_own_copy(tmp_path, monkeypatch):
    path = save(tmp_path / "a.tsv", range(10))
    file = InputFile(Location.of(path), path.stat().st_size, 1, 1)
    monkeypatch.setattr("socket.gethostname", lambda: "another node")
    assert file.first_bytes(5) == path.read_bytes()[:5]


def test_on_s3_the_listed_time_may_be_rounded_and_a_new_object_is_noticed(s3):
    (stored := s3 / "changing/a.tsv").write(b"one")
    (listed,) = find_files(str(stored.parent))
    file = InputFile(stored, listed.size, listed.modified_ns + 123_000_000, 0)
    assert file.first_bytes(3) == b"one"
    stored.write(b"one")
    assert file.first_bytes(3) == b"one"
    assert file.is_unchanged()
    stored.write(b"two")
    assert not file.is_unchanged()
    with pytest.raises(UserError, match="changed while"):
        file.first_bytes(3)


def test_prepared_data_may_be_written_again_by_another_trial(tmp_path):
    opened = source(path := save(tmp_path / "prepared" / ("0a" * 16) / "train/a.tsv", range(10)))
    later(save(path, range(10)))
    assert read_all(opened) == 10
