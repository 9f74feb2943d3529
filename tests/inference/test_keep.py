"""Input columns beside the predictions, from files and from rows in memory."""

import datetime
import json

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

import rayrec
from tests.commands import cli
from tests.helpers import NAMES, lines, table, train, write
from tests.tasks.session.test_models import SESSIONS
from tests.writers import WRITERS

TYPED = {
    "ad": pa.array([{"id": 1, "tags": ["a"]}, None, {"id": 3, "tags": []}]),
    "raw": pa.array([b"\xff", b"", None]),
    "at": pa.array([datetime.datetime(2026, 1, day) for day in (1, 2, 3)], pa.timestamp("ms", "UTC")),
    "props": pa.array([[("a", 1)], [], None], pa.map_(pa.string(), pa.int8())),
}


def rows_with(**columns):
    rows = table(3)
    return pa.table([*rows.columns, *columns.values()], [*rows.column_names, *columns])


def write_days(folder, *days):
    for day, rows in enumerate(days):
        (folder / f"day={day}").mkdir(parents=True)
        pq.write_table(rows, folder / f"day={day}" / "part.parquet")
    return folder


@pytest.mark.parametrize("out", ["scores.parquet", "scores"])
def test_all_columns_keep_their_types(small_model, tmp_path, out):
    rows = rows_with(**TYPED, score=pa.array([7, 8, 9]))
    cli("predict", small_model, write_days(tmp_path / "new", rows), "-o", tmp_path / out, "--keep", "*")
    expected = pq.read_table(tmp_path / "new" / "day=0" / "part.parquet", partitioning=None)
    expected = expected.rename_columns({"score": "input/score"}).append_column("day", pa.array(["0"] * 3))
    assert pq.read_table(tmp_path / out) == expected.append_column("score", rayrec.load(small_model).predict(rows)[0])


@pytest.mark.parametrize("out", ["scores.parquet", "scores"])
def test_files_that_differ_give_one_schema(small_model, tmp_path, out):
    early = rows_with(count=pa.array([1, 2, 3], pa.int8()), note=pa.nulls(3), ad=pa.array([{"id": 1}] * 3))
    late = rows_with(note=pa.array(list("abc")), count=pa.array([2**40] * 3), ad=TYPED["ad"], raw=TYPED["raw"])
    data = write_days(tmp_path / "new", early, late)
    cli("predict", small_model, data, "-o", tmp_path / out, "--keep", "*")
    expected = pa.concat_tables([early, late], promote_options="permissive")
    found = pq.read_table(tmp_path / out)
    assert found.select(expected.column_names).to_pylist() == expected.to_pylist()
    assert found["day"].to_pylist() == list("000111")


def test_a_delta_table_gives_its_present_schema(small_model, tmp_path):
    early = rows_with(day=pa.array([1] * 3), ad=pa.array([{"id": 1}] * 3))
    late = rows_with(day=pa.array([2] * 3), ad=TYPED["ad"], raw=TYPED["raw"], row=pa.array([0, 1, 2]))
    for rows in (early, late):
        write_deltalake(tmp_path / "events", rows, mode="append", schema_mode="merge", partition_by="day")
    rayrec.predict(small_model, tmp_path / "events", tmp_path / "out", keep="*")
    found = pq.read_table(tmp_path / "out").drop_columns("score").sort_by("day")
    assert found.to_pylist() == pa.concat_tables([early, late], promote_options="permissive").to_pylist()


def test_all_columns_of_sessions_and_of_their_log(tmp_path):
    run = train(SESSIONS, run__dir=tmp_path / "run", train__max_steps=1, data__valid=None)["run_dir"]
    log = write(tmp_path / "log.csv", ["session,item,time", "a,1,0", "a,2,1", "b,3,2"])
    rayrec.predict(run, log, tmp_path / "out", keep="*", top_k=2)
    assert pq.read_table(tmp_path / "out")["session"].to_pylist() == ["a", "b"]
    rayrec.predict(run, pa.table({"items": [[1, 2]], "user": [7]}), tmp_path / "out", keep="*", top_k=2)
    assert pq.read_table(tmp_path / "out").column_names == ["input/items", "user", "items", "scores"]


def test_all_columns_of_a_frame_and_of_a_renamed_file(small_model, tmp_path):
    rows = rows_with(**TYPED)
    rayrec.predict(small_model, rows, tmp_path / "scores", keep="*")
    assert pq.read_table(tmp_path / "scores").drop_columns("score").to_pylist() == rows.to_pylist()
    pq.write_table(table(3).rename_columns([f"_c{at}" for at in range(len(NAMES))]), tmp_path / "spark.parquet")
    renaming = {"data.columns": NAMES}
    rayrec.predict(small_model, tmp_path / "spark.parquet", tmp_path / "scores", keep="*", overrides=renaming)
    assert pq.read_table(tmp_path / "scores").drop_columns("score") == table(3)


def test_all_columns_of_text(small_model, tmp_path):
    def kept(*data):
        rayrec.predict(small_model, data, tmp_path / "out.parquet", keep="*")
        return pq.read_table(tmp_path / "out.parquet").drop_columns("score")

    assert kept(write(tmp_path / "bare.tsv", lines(3))).to_pylist() == table(3).to_pylist()
    unlabelled = write(tmp_path / "unlabelled.tsv", [row.partition("\t")[2] for row in lines(3)])
    assert kept(unlabelled).column_names == NAMES[1:]
    plain = write(tmp_path / "a.csv", [",".join(NAMES), *lines(2, separator=",")])
    wider = write(tmp_path / "b.csv", [",".join(["zip", *NAMES]), *(f"007,{row}" for row in lines(1, separator=","))])
    assert kept(plain, wider)["zip"].to_pylist() == [None, None, "007"]
    records = write(tmp_path / "c.jsonl", [json.dumps(row | {"ad": {"id": "x"}}) for row in table(2).to_pylist()])
    assert kept(records)["ad.id"].to_pylist() == ["x", "x"]


@pytest.mark.parametrize("kind", ["jsonl", "tfrecord"])
def test_records_keep_keys_and_lists_that_come_late(small_model, tmp_path, kind):
    rows = [row | {"tags": ["a"]} for row in table(2000).to_pylist()]
    rows[-1] |= {"coupon": "c7", "tags": ["a", "b"]}
    (tmp_path / "rows").write_bytes(WRITERS[kind](rows))
    rayrec.predict(small_model, tmp_path / "rows", tmp_path / "scores", keep="*")
    found = pq.read_table(tmp_path / "scores")
    assert found["coupon"].to_pylist() == [row.get("coupon") for row in rows]
    assert found["tags"].to_pylist() == [row["tags"] for row in rows]


def test_what_cannot_be_kept_is_refused(small_model, tmp_path):
    for number, (days, message) in enumerate(
        [
            ([rows_with(x=pa.array([1, 2, 3])), rows_with(x=TYPED["ad"])], "Column x cannot be kept: it is int64"),
            ([rows_with(x=pa.array([1, 2, 3]), X=pa.array([4, 5, 6]))], "count as one name"),
            ([rows_with(), rows_with().drop_columns("C1")], "no column C1"),
        ]
    ):
        data = write_days(tmp_path / str(number), *days)
        assert message in cli("predict", small_model, data, "-o", tmp_path / "out.parquet", "--keep", "*", code=2)


@pytest.mark.parametrize(
    "convert",
    [
        lambda rows: rows,
        lambda rows: rows.to_batches()[0],
        pa.Table.to_pandas,
        pa.Table.to_pydict,
        pa.Table.to_pylist,
        pl.from_arrow,
        lambda rows: pl.from_arrow(rows).with_columns(pl.col("C1").cast(pl.Categorical)).lazy(),
    ],
)
def test_every_kind_of_input_in_memory(small_model, convert):
    model = rayrec.load(small_model)
    rows = rows_with(request=pa.array([5, 6, 7]), ad=TYPED["ad"])
    expected = model.predict(rows)["score"]
    found = model.predict(convert(rows), keep=["request", "ad"])
    assert found.to_pydict() == rows.select(["request", "ad"]).to_pydict() | {"score": expected.to_pylist()}
    assert model.predict(convert(rows), keep="*").column_names == [*rows.column_names, "score"]
    with pytest.raises(rayrec.UserError, match="no column reqest"):
        model.predict(convert(rows), keep="reqest")


def test_rows_that_leave_a_kept_key_out_and_a_key_named_score(small_model):
    model = rayrec.load(small_model)
    first, second = table(2).to_pylist()
    found = model.predict([first, second | {"score": 3}], keep="*")
    assert found["input/score"].to_pylist() == [None, 3]
    np.testing.assert_array_equal(found["score"], model.predict([first, second])["score"])
    with pytest.raises(rayrec.UserError, match="two columns"):
        model.predict([first | {"score": 3}], keep="score")


def test_an_optional_column_may_be_absent_as_from_a_file(small_model):
    model = rayrec.load(small_model, overrides={"data.optional_columns": ["C1"]})
    without = table(3).drop_columns("C1")
    assert model.predict(without) == model.predict(without.append_column("C1", pa.nulls(3, pa.string())))
