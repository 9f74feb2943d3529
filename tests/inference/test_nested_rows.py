"""Nested rows give one encoding, as JSON Lines and in each form that Python has for them."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from rayrec import UserError, plugins
from rayrec.config.loading import load_config
from rayrec.data.rows import as_plain_arrays
from rayrec.inference.frames import wanted_columns
from tests.data.formats.test_formats import stored_rows
from tests.data.formats.test_nested import SCHEMA, SPARK, random_rows
from tests.helpers import assert_same_arrays, write

FEATURES = {
    "label": "click",
    "dense": {"columns": ["user.age", "context.a.value"], "flag_missing": True},
    "fields": {
        "single": {"columns": ["user.id", "ad.of.item", "page.url", "context.b.c.value"]},
        "several": {"columns": ["user.seen", "cart.sku", "cart.tags", "cart.more.a"], "holds": "bag"},
    },
}
ROWS = random_rows(150)
TABLE = pa.Table.from_pylist(ROWS, SCHEMA)
FORMS = {
    "rows": lambda: ROWS,
    "rows from Arrow": TABLE.to_pylist,
    "lists": lambda: {name: [row[name] for row in ROWS] for name in SCHEMA.names},
    "Arrow arrays": lambda: dict(zip(SCHEMA.names, TABLE.columns, strict=True)),
    "Arrow": lambda: TABLE,
    "pandas": lambda: pd.DataFrame(ROWS),
    "pandas from Arrow": TABLE.to_pandas,
    "pandas with Arrow types": lambda: TABLE.to_pandas(types_mapper=pd.ArrowDtype),
    "Polars": lambda: pl.from_arrow(TABLE),
}


def encoder_of(features):
    return load_config({"features": features, "model": {"name": "dnn"}}).build_task().inputs.encoder("predict")


def encoded(encoder, table):
    rows, problems = encoder.encode(table)
    assert not problems
    return as_plain_arrays(rows)


def from_json_lines(folder, rows, encoder):
    return pa.Table.from_pylist(stored_rows(write(folder / "a.jsonl", map(json.dumps, rows)), encoder.columns))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_encoded_as_json_lines_are(tmp_path, form):
    encoder = encoder_of(FEATURES)
    expected = encoded(encoder, from_json_lines(tmp_path, ROWS, encoder))
    assert_same_arrays(encoded(encoder, wanted_columns(FORMS[form](), encoder.columns)), expected)


def test_a_row_alone_is_encoded_as_among_others():
    encoder = encoder_of(FEATURES)
    for number, row in enumerate(ROWS[:40]):
        expected = encoded(encoder, wanted_columns(TABLE.slice(number, 1), encoder.columns))
        assert_same_arrays(encoded(encoder, wanted_columns([row], encoder.columns)), expected)


@pytest.mark.parametrize("parent", [None, {}, {"context": None}, {"context": {"device_ip": 1}}, {"name": "x"}])
def test_an_absent_member_is_missing(parent):
    assert wanted_columns([{"user": parent}], {"user.context.device_os": "id"}).to_pylist() == [
        {"user.context.device_os": None}
    ]


@pytest.mark.parametrize("row", [{"user": 5}, {"user": {"countri": 1}}, {"users": {"country": 1}}])
def test_a_misspelt_member_is_refused(row):
    with pytest.raises(UserError, match=r"Row 0 \(from 0\) has no column user.country"):
        wanted_columns([row | {"item": 1}], {"item": "id", "user.country": "id"})


def test_a_list_that_holds_itself_is_refused():
    cart = []
    cart.append(cart)
    with pytest.raises(UserError, match="more than 32 levels deep"):
        wanted_columns([{"cart": cart}], {"cart.sku": "ids"})


def vector_forms():
    matrix = np.array([[0.1, 0, 2, 0], [0, 3, 0, 0.7]], np.float32)
    spark = pa.array([(1, None, None, matrix[0].tolist()), (0, 4, [1, 3], matrix[1, [1, 3]].tolist())], SPARK)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(matrix.reshape(2, 2, 2))
    yield {"v": matrix.tolist()}
    yield from ({"v": matrix}, {"v": tensors}, pa.table({"v": tensors}), pl.DataFrame({"v": matrix}))
    yield from (pd.DataFrame({"v": list(matrix)}), pd.DataFrame({"v": list(matrix.reshape(2, 2, 2))}))
    yield from (pa.table({"v": spark}), pa.table({"v": spark}).to_pandas(), pa.table({"v": spark}).to_pylist())


def test_vectors_in_every_form():
    encoder = encoder_of(
        {
            "label": "click",
            "dense": {"columns": ["v[0..3]"]},
            "fields": {"b": {"columns": ["v[0]"], "ids": "buckets", "bounds": [1]}},
        }
    )
    expected, *others = (encoded(encoder, wanted_columns(form, encoder.columns)) for form in vector_forms())
    for other in others:
        assert_same_arrays(other, expected)


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pa.table])
def test_an_optional_column_of_any_kind_may_be_absent(make):
    fields = {"user": {}, "device": {}, "tags": {"holds": "bag"}}
    encoder = encoder_of({"label": "click", "dense": {"columns": ["age", "v[0..1]"]}, "fields": fields})
    with pytest.raises(UserError, match=r"data\.optional_columns"):
        wanted_columns(make({"user": [1, 2]}), encoder.columns)
    optional = ["device", "tags", "age", "v"]
    found = wanted_columns(make({"user": [1, 2]}), encoder.columns, optional)
    empty = pa.table({"user": [1, 2]} | {name: ["", ""] for name in optional})
    assert_same_arrays(encoded(encoder, found), encoded(encoder, empty))


@pytest.fixture
def given_to_a_transform(monkeypatch):
    """A function of a transform's `reads` and a maker of the table, which gives the rows that the transform got."""

    def run(reads, table_for):
        got = []

        def spy(table):
            got.extend(table.to_pylist())
            return {"out": ["x"] * len(table)}

        monkeypatch.setitem(plugins.registry.transforms, "spy", plugins.Transform(spy, reads, ["out"]))
        encoder = encoder_of({"label": "click", "transforms": ["spy"], "fields": {"out": {}}})
        _, problems = encoder.encode(table_for(encoder))
        return got, [problem.reason for problem in problems]

    return run


def in_python(rows):
    return lambda encoder: wanted_columns(rows, encoder.columns)


def test_a_transform_gets_the_same_lists_from_every_format(tmp_path, given_to_a_transform):
    rows = [{"user": {"id": 7}, "cart": [{"sku": 1}, {"sku": None}, {"sku": 3}]}, {"user": None, "cart": None}]
    expected = [{"user.id": "7", "cart.sku": ["1", "", "3"]}, {"user.id": "", "cart.sku": []}]
    printed = write(tmp_path / "a.csv", ["n,user.id,cart.sku", '1,7,"[1, None, 3]"', "2,,"])
    for table_for in (
        in_python(rows),
        in_python(pa.Table.from_pylist(rows)),
        lambda encoder: from_json_lines(tmp_path, rows, encoder),
        lambda encoder: pa.Table.from_pylist(stored_rows(printed, encoder.columns)),
    ):
        assert given_to_a_transform(["user.id", "cart.sku[:]"], table_for) == (expected, [])
    assert given_to_a_transform(["user", "cart"], in_python(pa.Table.from_pylist(rows))) == (rows, [])


def test_a_transform_gets_text_unless_it_asks_for_a_list(given_to_a_transform):
    rows = {"hour": [[14], []], "title": [b"Mis\xe9rables", b"a|b"]}
    expected = [{"hour": "14", "title": r"Mis\xe9rables"}, {"hour": "", "title": "a|b"}]
    assert given_to_a_transform(["hour", "title"], in_python(rows)) == (expected, [])
    _, (reason,) = given_to_a_transform(["hour"], in_python({"hour": [[1, 2]]}))
    assert "if it reads hour[:]" in reason
    with pytest.raises(UserError, match="split it yourself"):
        given_to_a_transform(["title[:]"], in_python(rows))
