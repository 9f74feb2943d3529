"""libsvm, libffm and id:slot lines."""

import random

import numpy as np
import pytest
from sklearn.datasets import dump_svmlight_file

from rayrec import UserError
from rayrec.data.config import DataConfig
from rayrec.data.files import find_files
from rayrec.data.formats.registry import open_reader
from tests.data.formats.test_formats import sample, stored_rows
from tests.helpers import write

LIBSVM = {"label": "number", "features": "ids", "features_values": "numbers"}


def inspected(path, kinds, **settings):
    reader = open_reader(find_files(str(path))[0], kinds, DataConfig(**settings))
    parts = [chunk.inspect() for split in range(len(reader.split_sizes())) for chunk in reader.chunks(split)]
    bad_rows = [row for part in parts for row in part.bad_rows]
    numbers = reader.line_numbers([row.place for row in bad_rows])
    return [row for part in parts for row in part.table.to_pylist()], dict(zip(numbers, bad_rows, strict=True))


def test_libsvm_is_read_as_scikit_learn_wrote_it(tmp_path):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(300, 40)).round(4) * (rng.random((300, 40)) < 0.08)
    labels = rng.choice([-1, 1], 300)
    dump_svmlight_file(matrix, labels, str(path := tmp_path / "a"), comment="a: b", query_id=np.arange(300))
    rows, bad_rows = inspected(path, LIBSVM | {"qid": "number"})
    assert not bad_rows
    assert [(row["label"], row["qid"]) for row in rows] == list(zip(labels, range(300), strict=True))
    found = np.zeros_like(matrix)
    for values, row in zip(found, rows, strict=True):
        values[list(map(int, row["features"]))] = row["features_values"] or []
    np.testing.assert_allclose(found, matrix, rtol=1e-12)


def test_each_field_of_libffm_has_its_ids_and_their_values(tmp_path):
    path = write(tmp_path / "a", ["1 0:12:1\t10:30:0.5 10:31:2", "0 0:13:1"])
    assert sample(path).table.column_names == ["label", "field0", "field0_values", "field10", "field10_values"]
    assert stored_rows(path, {"field0": "id", "field10": "ids", "field10_values": "numbers"}) == [
        {"field0": b"12", "field10": [b"30", b"31"], "field10_values": [0.5, 2]},
        {"field0": b"13", "field10": [], "field10_values": None},
    ]
    with pytest.raises(UserError, match=r"read as libsvm or libffm, has no column C1.*field0_values"):
        stored_rows(path, {"C1": "id"})


def test_random_lines_are_read_as_python_reads_them_or_are_bad_rows(tmp_path):
    rng = random.Random(0)
    tokens = ["1:2", "30:0.5", "7:-1e-3"] * 4 + ["5", ":", "1:", ":1", "1::2", ":1:2", "1:2:3:4", "#"]
    lines = ["1 1:1"] + [
        " ".join([rng.choice("0011") + rng.choice(["", "", "", ":2"]), *rng.choices(tokens, k=3)]) for _ in range(300)
    ]
    expected, bad_lines = [], []
    for number, line in enumerate(lines, 1):
        label, *pairs = (token.split(":") for token in line.partition("#")[0].split())
        if len(label) == 1 and all(len(pair) == 2 and all(pair) for pair in pairs):
            indices, values = [pair[0].encode() for pair in pairs], [float(pair[1]) for pair in pairs]
            expected.append(dict(zip(LIBSVM, [float(label[0]), indices, values or None], strict=True)))
        else:
            bad_lines.append(number)
    rows, bad_rows = inspected(write(tmp_path / "a", lines), LIBSVM, format="libsvm")
    assert (rows, list(bad_rows)) == (expected, bad_lines)


@pytest.mark.parametrize(("token", "kind"), [("{id}:{slot}", "id_slot"), ("{slot}:{id}", "slot")])
def test_numbered_slots_are_read_in_either_order(tmp_path, token, kind):
    rows = [[(1, row % 2), (20, 9 * 10**18 + row), (21, row), (21, row + 50)] for row in range(6)]
    path = write(tmp_path / "a", [" ".join(token.format(slot=slot, id=id_) for slot, id_ in row) for row in rows])
    assert sample(path).format == kind
    assert stored_rows(path, {"1": "number", "20": "id", "21": "ids"}) == [
        {"1": row % 2, "20": b"%d" % (9 * 10**18 + row), "21": [b"%d" % row, b"%d" % (row + 50)]} for row in range(6)
    ]
