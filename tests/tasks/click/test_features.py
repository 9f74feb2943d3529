import math
import random

import numpy as np
import pyarrow as pa
import pytest
import xxhash

from rayrec import UserError
from rayrec.config.loading import load_config
from rayrec.data.blocks import encode_chunk
from rayrec.data.ids.hashing import hash_cells, key_cells
from rayrec.data.source import Source
from rayrec.tasks.features.encoder import ClickEncoder, ClickFeatures


def encode(column, ids="hashed"):
    features = ClickFeatures(dense={"columns": []}, sparse={"columns": "user", "rows": 2**31 - 1, "ids": ids})
    return ClickEncoder(features, "predict").encode(pa.table({"user": column}))[0]["ids"][:, 0].tolist()


@pytest.mark.parametrize("seed", [0, 1, 2**32 - 1])
def test_hashes_equal_xxhash_at_every_length(seed):
    rng = random.Random(seed)
    cells = [bytes(rng.choices(range(58, 256), k=length)) for length in range(130)]
    column = pa.array([b"sliced off", *cells])[1:]
    short, long = np.empty(len(cells), np.int32), np.empty(len(cells), np.int64)
    hash_cells(column, seed, 1_000_001, short)
    key_cells(column, seed, long)
    assert short.tolist() == [xxhash.xxh32_intdigest(cell, seed) % 1_000_001 for cell in cells]
    assert long.view(np.uint64).tolist() == [xxhash.xxh64_intdigest(cell, seed) for cell in cells]


@pytest.mark.parametrize("ids", ["hashed", "dynamic"])
def test_an_id_is_the_same_however_it_is_stored(ids):
    expected = encode(["12", "-7", "", "9007199254740992"], ids)
    assert len(set(expected)) == 4
    for column in (
        pa.array([12, -7, None, 2**53]),
        pa.array([12.0, -7.0, math.nan, 2.0**53]),
        pa.array(["12.0", " -7 ", None, "9007199254740992"], pa.large_string()),
        pa.chunked_array([["12", "-7"], [None, "9007199254740992"]]).dictionary_encode(),
    ):
        assert encode(column, ids) == expected


def test_ids_that_look_alike_stay_apart():
    texts = ["7", "007", "-0", "0", "12e45678", "12e45679", str(2**63 + 1), str(2**63 + 2), str(2**64 + 7), "7.5"]
    assert len(set(encode(texts, "dynamic"))) == len(set(encode(texts))) == len(texts)
    assert encode(pa.array([2**63 + 1, None], pa.uint64()), "dynamic")[0] == encode(texts, "dynamic")[6]


def test_ids_that_floats_have_rounded_are_refused():
    with pytest.raises(UserError, match="rounded"):
        encode([2.0**60, None])


def test_the_log_is_safe():
    features = ClickFeatures(dense={"columns": "x", "flag_missing": True}, sparse={"columns": "id"})
    rows, _ = ClickEncoder(features, "predict").encode(pa.table({"x": [-3, None, 0, 9], "id": [1] * 4}))
    np.testing.assert_allclose(rows["dense"], [[-math.log(4), 0], [0, 1], [0, 0], [math.log(10), 0]], rtol=1e-6)


def paddlerec_row(line):
    cells = line.split("\t")
    lows, ranges = [0, -3, *[0] * 11], [20, 603, 100, 50, 64000, 500, 100, 50, 500, 10, 10, 10, 50]
    dense = [
        (float(cell) - low) / span if cell else 0 for cell, low, span in zip(cells[1:14], lows, ranges, strict=True)
    ]
    return dense, [xxhash.xxh32_intdigest(f"{at}{cells[at]}".encode()) % 1_000_001 for at in range(14, 40)]


def assert_reads_as_paddlerec(path):
    config = load_config("criteo-dnn")
    (reader,) = Source([str(path)], encoder := config.build_task().inputs.encoder(), config.data).readers
    rows = encode_chunk(next(reader.chunks(0)), "", encoder).rows
    dense, ids = zip(*map(paddlerec_row, path.read_text().splitlines()), strict=True)
    np.testing.assert_array_equal(rows["dense"], np.array(dense, np.float32))
    np.testing.assert_array_equal(rows["ids"], ids)
    return rows["ids"]


def test_paddlerecs_published_ids(tmp_path):
    rows = [["1", "", "-5", *"12345678901", first, *[""] * 25] for first in ("68fd1e64", "")]
    (tmp_path / "rows").write_text("".join("\t".join(row) + "\n" for row in rows))
    ids = assert_reads_as_paddlerec(tmp_path / "rows")
    assert (ids[0, 0], ids[1, 0], ids[0, 25]) == (826389, 564868, 411239)


def test_paddlerecs_reader_on_real_rows(criteo):
    assert len(assert_reads_as_paddlerec(criteo / "valid" / "part-0.tsv")) == 6446
