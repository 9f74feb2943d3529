"""Lists of ids: stored as text, with missing values, and padded."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pytest

import rayrec
from rayrec import UserError
from rayrec.data.ids.id_lists import read_id_lists
from rayrec.tasks.catalogue.vocabulary import session_items
from rayrec.tasks.features.encoder import ClickEncoder, ClickFeatures
from tests.helpers import train, write

SESSIONS = {"task": "session", "model.dim": 8, "run.tensorboard": False}


def listed(cell, separator):
    read = read_id_lists(pa.array([cell, None, cell]), "tags", separator, "canonical", None)
    assert read.lengths[0] == read.lengths[2] and not read.lengths[1]
    return [value.decode() for value in read.text.filter(read.is_real).to_pylist()][: read.is_real.sum() // 2]


@pytest.mark.parametrize("separator", [",", "|", " "])
@pytest.mark.parametrize(
    "cell",
    [
        "[1, 20]",
        "[ 1 20]",
        "[ 1.\n 20.]",
        "{1,20}",
        "(1, 20)",
        "['1' '20']",
        '["1","20"]',
        "[[1], [20]]",
        "[1, None, 20]",
        "[np.int64(1), np.int64(20)]",
        "[Decimal('1.00'), Decimal('20')]",
        "1{0}\t20 ",
        "1{0}{0}20{0}",
        "'1'{0}\"20\"",
    ],
)
def test_printed_lists(cell, separator):
    assert listed(cell.replace("{0}", separator), separator) == ["1", "20"]


def test_punctuation_inside_ids_stays():
    assert listed("12\"|(not set)|'til", "|") == ['12"', "(not set)", "'til"]
    assert listed("(not set)", "|") == ["(not set)"]
    assert listed("[hip hop]", ",") == ["hip hop"]
    assert listed("[Heat (1995), men's]", ",") == ["Heat (1995)", "men's"]
    values = ["a, b", "it's", 'say "\u00e9"', "x\\y", "]"]
    assert listed(str(values), ",") == listed(json.dumps(values), ",") == listed(str(np.array(values)), ",") == values


def test_an_array_that_numpy_abridged_is_refused():
    with pytest.raises(UserError, match="middle was left out"):
        listed(str(np.arange(2000)), " ")


def histories(cells, **features):
    fields = {"seen": {"holds": "history", "max_length": 3, "ids": "integer", "rows": 10} | features.pop("field", {})}
    rows, problems = ClickEncoder(ClickFeatures(fields=fields, **features), "predict").encode(pa.table({"seen": cells}))
    assert not problems
    return [part.tolist() for part in np.split(rows["ids/seen"].values, rows["ids/seen"].offsets[1:-1])]


@pytest.mark.parametrize("filler", [0, -1])
@pytest.mark.parametrize("step", [1, -1])
def test_padding_is_refused_until_it_is_named(filler, step):
    cells = [[5, 6, *[filler] * 5][::step], [7, 8, 9, *[filler] * 4][::step]]
    with pytest.raises(UserError, match=f"column seen .* features.padding={filler} "):
        histories(cells)
    expected = [[5, 6][::step], [7, 8, 9][::step]]
    assert histories(cells, padding=filler) == histories(cells, field={"padding": str(filler)}) == expected
    assert list(map(len, histories(cells, padding=None))) == [3, 3]


def test_any_id_that_fills_all_lists_to_one_length_is_noticed():
    cells = [[1 + row % 5] * (1 + row % 4) + [9] * (7 - row % 4) for row in range(20)]
    with pytest.raises(UserError, match="features.padding=9"):
        histories(cells)


def test_nulls_take_none_of_a_historys_places():
    assert histories([[1, 2, 3, 4, None, None, None]]) == [[2, 3, 4]]


@pytest.mark.parametrize("name", ["diginetica", "nowplaying"])
def test_real_sessions_do_not_look_padded_even_if_their_items_count_from_zero(shared_data, name):
    file = next((shared_data / name).glob("train*"))
    lines = (gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()).splitlines()
    sessions = pa.array([[int(item) - 1 for item in line.split()] for line in lines[:40_000]])
    for start in range(0, len(sessions), 100):
        assert len(session_items(sessions[start : start + 100], "items").items) >= 200


def assert_same_recommendations(first, second):
    """A matrix product may round two equal rows of one batch differently."""
    assert first["items"] == second["items"]
    assert first["scores"] == pytest.approx(second["scores"], rel=1e-5)


def test_padding_is_never_recommended(tmp_path):
    sessions = [[5, 6, 0, 0, 0, 0], [7, 8, 9, 0, 0, 0], [6, 7, 0, 0, 0, 0]]
    file = write(tmp_path / "sessions.jsonl", [json.dumps({"items": each}) for each in sessions])
    with pytest.raises(UserError, match="features.padding=0"):
        train(SESSIONS, data__train=file, run__dir=tmp_path / "run")
    train(SESSIONS, data__train=file, run__dir=tmp_path / "run", features__padding=0)
    padded, bare = rayrec.load(tmp_path / "run").predict({"items": [[5, 6, 0, 0], [5, 6]]}).to_pylist()
    assert sorted(padded["items"]) == [5, 6, 7, 8, 9]
    assert_same_recommendations(padded, bare)


def test_items_come_back_as_the_user_spelt_them(tmp_path):
    own = ["1.10", "cafe\u0301", "True", "x"]
    file = write(tmp_path / "sessions.jsonl", [json.dumps({"items": [*own, "NULL"]})] * 3)
    train(SESSIONS, data__train=file, run__dir=tmp_path / "run")
    first, second = (
        rayrec.load(tmp_path / "run").predict({"items": [own[:3], ["1.1", "caf\u00e9", "true"]]}).to_pylist()
    )
    assert sorted(first["items"]) == sorted(own)
    assert_same_recommendations(first, second)
