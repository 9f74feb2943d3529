"""Cut and corrupted files. Where a format has no checksums, a changed value cannot be told from a real one."""

import random
import re
import struct
import tracemalloc
from contextlib import suppress

import pyarrow as pa
import pytest

from rayrec import UserError
from rayrec.data.config import DataConfig
from rayrec.data.files import find_files
from rayrec.data.formats.registry import open_reader
from tests import writers
from tests.data.formats.test_formats import ROWS, names_for, sample, saved, stored_rows
from tests.helpers import read
from tests.writers import WRITERS

BINARY = ["tfrecord", "ofrecord", "onerec", "mindrecord", "paddle_proto"]
LISTS = [{"v": [at / 2, 1.0], "h": [at, 300 * at, 70_000], "s": f"id{at}", "y": at % 2} for at in range(150)]
KINDS = {"v": "numbers", "h": "ids", "s": "id", "y": "label"}


def read_lists(folder, kind, content):
    (folder / "part-00000").write_bytes(content)
    columns = {"columns": list(KINDS)} if kind == "paddle_proto" else {}
    try:
        return read_all(folder / "part-00000", format=kind, block_mb=0.05, **columns)
    except UserError as error:
        assert re.search(r"byte \d+|has no column", str(error)), error
        raise


def read_all(path, **settings):
    return stored_rows(path, KINDS, **settings)


def record_ends(kind):
    return [] if kind == "mindrecord" else [len(WRITERS[kind](LISTS[:count])) for count in range(1, len(LISTS) + 1)]


@pytest.mark.parametrize("kind", BINARY)
def test_a_cut_is_named(tmp_path, kind):
    rng, content, ends = random.Random(0), WRITERS[kind](LISTS), record_ends(kind)
    for cut in {*range(1, 12), *rng.sample(range(60, len(content)), 40), len(content) - 1} - set(ends):
        with pytest.raises(UserError, match=r"part-00000.* byte \d+") as error:
            read_lists(tmp_path, kind, content[:cut])
        if ends and cut > ends[0]:
            assert f"byte {max(end for end in ends if end < cut)} " in str(error.value)


@pytest.mark.parametrize("kind", BINARY)
def test_a_cut_in_a_compressed_file_is_named(tmp_path, kind):
    content = pa.compress(WRITERS[kind](ROWS), "gzip", asbytes=True)
    with pytest.raises(UserError, match="part-00000 cannot be read"):
        read(saved(tmp_path, content[: len(content) * 3 // 4]), names_for(kind))


@pytest.mark.parametrize("kind", ["tfrecord", "onerec"])
def test_every_changed_bit_is_found_where_there_are_checksums(tmp_path, kind):
    rng, content, ends = random.Random(1), WRITERS[kind](LISTS), record_ends(kind)
    for _ in range(100):
        changed, at = bytearray(content), rng.randrange(len(content))
        changed[at] ^= 1 << rng.randrange(8)
        if kind == "onerec" and any(end - 16 < at < end - 8 for end in ends):
            continue  # perhaps padding, which nothing covers
        with pytest.raises(UserError, match=f"byte {max([0, *(end for end in ends if end <= at)])} "):
            read_lists(tmp_path, kind, changed)


@pytest.mark.parametrize("kind", BINARY)
def test_any_damage_gives_an_error_or_changes_only_the_rows_that_it_touches(tmp_path, kind):
    rng, content, errors = random.Random(2), WRITERS[kind](LISTS), 0
    whole = read_lists(tmp_path, kind, content)
    for _ in range(150):
        at, size = rng.randrange(len(content) - 8), rng.choice([1, 1, 2, 8])
        damage = rng.choice([rng.randbytes(size), bytes(size), b"\xff" * size])
        try:
            rows = read_lists(tmp_path, kind, content[:at] + damage + content[at + size :])
        except UserError:
            errors += 1
        else:
            assert sum(row != right for row, right in zip(rows, whole, strict=True)) <= 2
    assert errors > 30


@pytest.mark.parametrize("kind", ["tfrecord", "onerec"])
def test_nonsense_under_a_right_checksum_is_survived(tmp_path, kind):
    rng, errors = random.Random(3), 0
    frame = writers.tfrecord_frame if kind == "tfrecord" else writers.onerec_frame
    payload = writers.tfrecord(LISTS[:1])[12:-4] if kind == "tfrecord" else writers.onerec_example(LISTS[0])
    for _ in range(300):
        changed = bytearray(payload[: rng.choice([None, rng.randrange(1, len(payload))])])
        changed[rng.randrange(len(changed))] = rng.choice([0, 127, 128, 255, rng.randrange(256)])
        errors += 1
        with suppress(UserError):
            assert len(read_all(saved(tmp_path, frame(payload) + frame(bytes(changed))))) == 2
            errors -= 1
    assert errors > 100


@pytest.mark.parametrize("codec", [None, "gzip"])
@pytest.mark.parametrize("kind", BINARY)
@pytest.mark.parametrize("length", [2**25, 2**31 - 1])
def test_a_length_field_allocates_nothing(tmp_path, kind, codec, length):
    content = WRITERS[kind](LISTS)
    read_lists(tmp_path, kind, content)
    at = {"onerec": 12}.get(kind, 0)
    content = (
        content[:at]
        + (writers.varint(length) if kind == "paddle_proto" else struct.pack("<I", length))
        + content[at + 4 :]
    )
    tracemalloc.start()
    try:
        with pytest.raises(UserError):
            read_lists(tmp_path, kind, pa.compress(content, codec, asbytes=True) if codec else content)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", ["tfrecord", "ofrecord", "onerec", "paddle_proto"])
def test_zeros_after_a_crash_are_no_rows(tmp_path, kind):
    content = WRITERS[kind](LISTS)
    with pytest.raises(UserError, match=f"byte {len(content)} "):
        read_lists(tmp_path, kind, content + bytes(4096))


@pytest.mark.parametrize("number", ["-", "1-2", "1.2.3", "1.", ".5", "+1", "1e", "1.e3", "e", "007", "12Infinity"])
def test_what_json_takes_for_no_number_is_a_bad_row(tmp_path, number):
    (file,) = find_files(str(saved(tmp_path, b'{"s": -0.50E+07}\n{"s": %b}\n' % number.encode())))
    (chunk,) = open_reader(file, {"s": "id"}, DataConfig()).chunks(0)
    found = chunk.inspect()
    assert (found.table.to_pylist(), [row.place for row in found.bad_rows]) == ([{"s": b"-0.50E+07"}], [17])


def test_a_key_that_starts_with_a_zero_byte_is_no_other_key(tmp_path):
    path = saved(tmp_path, writers.jsonl([{"\0a": "first", "b": "second"}]))
    assert stored_rows(path, {"b": "id"}) == [{"b": b"second"}]


def test_keys_that_differ_in_every_row_do_not_take_quadratic_memory(tmp_path):
    path = saved(tmp_path, writers.jsonl([{f"item{number}": 1} for number in range(10_000)]))
    with pytest.raises(UserError, match="part-00000: Its rows name 10,000 different columns"):
        sample(path)
    assert len(stored_rows(path, {"item7": "number"})) == 10_000


def test_a_mindrecord_page_is_not_read_in_place_of_another(tmp_path):
    content = writers.mindrecord([{"v": [at / 2]} for at in range(4)], group_rows=2)
    assert stored_rows(saved(tmp_path, content), {"v": "numbers"}) == [{"v": [at / 2]} for at in range(4)]
    with pytest.raises(UserError, match="pages and fields do not agree"):
        stored_rows(saved(tmp_path, content.replace(b'"page_id": 2', b'"page_id": 0')), {"v": "numbers"})
