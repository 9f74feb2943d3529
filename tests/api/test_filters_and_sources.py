"""`data.where`, frames and tables in each call and each task."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from deltalake import write_deltalake

import rayrec
from rayrec.errors import UserError
from tests.helpers import SMALL, table, train

ROWS = table(400).append_column("day", pa.array([row // 10 for row in range(400)]))
SHORT = {"train.max_steps": 2, "run.tensorboard": False}


def test_eval_and_compare_filter_but_predict_does_not(tmp_path):
    write_deltalake(tmp_path / "t", ROWS, partition_by=["day"])
    run = (
        SMALL
        | SHORT
        | {"data.train": str(tmp_path / "t"), "data.test": table(100, 1).append_column("day", ROWS["day"][:100])}
    )
    a = train(run, data__where="day >= 5", run__dir=tmp_path / "a")
    b = train(run, data__where="day < 35", run__dir=tmp_path / "b")["run_dir"]
    assert rayrec.evaluate(a["run_dir"], run["data.test"], local=True)["metrics"] == pytest.approx(a["test_metrics"])
    assert rayrec.evaluate(b, tmp_path / "t", local=True)["rows"]["read"] == 350
    assert rayrec.evaluate(b, tmp_path / "t", overrides=["data.where=null"], local=True)["rows"]["read"] == 400
    assert rayrec.compare(a["run_dir"], b, ROWS, local=True)["rows"]["compared"] == 300
    assert rayrec.predict(b, ROWS.drop_columns("day"), tmp_path / "out.csv", local=True)["rows"] == 400
    assert rayrec.predict(b, tmp_path / "t", tmp_path / "out.parquet", keep="*", local=True)["rows"] == 400
    rayrec.predict(b, tmp_path / "t", tmp_path / "day.parquet", keep="*", overrides=["data.where=day = 37"], local=True)
    everything, day = (pq.read_table(tmp_path / name) for name in ("out.parquet", "day.parquet"))
    assert len(day) == 10
    assert day["score"].to_pylist() == pytest.approx(everything.filter(pc.field("day") == 37)["score"].to_pylist())
    report = rayrec.check(SMALL | {"data.train": str(tmp_path / "t"), "data.where": "day = 13"})
    assert "all 10 rows of 1 file" in str(report)


def test_the_filter_of_the_section_holds_beside_that_of_a_source(tmp_path):
    data = {"where": "day >= 10", "sources": {"web": {"train": ROWS, "where": "day < 15 or day = 0"}}}
    assert train(SMALL | {"data": data}, train__batch_size=10, run__dir=tmp_path)["steps"] == 5


def test_clicks_are_filtered_before_they_are_grouped_into_sessions(tmp_path):
    random = np.random.default_rng(0)
    log = {"session": np.arange(800) // 8, "item": random.integers(9, size=800), "time": np.arange(800)}
    log = pa.table(log | {"kind": random.choice(["view", "cart"], 800), "day": np.arange(800) // 20})
    write_deltalake(tmp_path / "t", log, partition_by=["day"])
    pq.write_table(log.filter(pc.equal(log["kind"], "view")), tmp_path / "views.parquet")
    run = SHORT | {"task": "session", "data.valid": "last:10%", "train.batch_size": 8}
    filtered = train(run, data__train=tmp_path / "t", data__where="kind = 'view'", run__dir=tmp_path / "a")
    assert rayrec.evaluate(tmp_path / "a", log, local=True) == rayrec.evaluate(
        tmp_path / "a", tmp_path / "views.parquet", overrides={"data.where": None}, local=True
    )
    assert filtered["steps"] == 2
    assert "of 40 files" in str(rayrec.check(run | {"data.train": str(tmp_path / "t")}))


def test_a_side_table_may_be_a_frame_or_a_table(tmp_path):
    ids = ROWS["C1"].unique().to_pylist()
    side = pd.DataFrame({"age": np.arange(len(ids))}, index=pd.Index(ids, name="C1"))
    write_deltalake(tmp_path / "t", pa.Table.from_pandas(side.reset_index()))
    run = SMALL | SHORT | {"data.train": ROWS, "features.dense.columns": ["I1", "age"], "data.joins.users.key": "C1"}
    of_frame = train(run, data__joins__users__path=side, run__dir=tmp_path / "a")
    assert train(run, data__joins__users__path=tmp_path / "t", run__dir=tmp_path / "b")["digest"] == of_frame["digest"]
    assert f"{tmp_path}/t@v0" in (tmp_path / "b/config.yaml").read_text()
    with pytest.raises(UserError, match=r"data\.joins\.users\.path holds other rows"):
        train(run, data__joins__users__path=side + 1, run__dir=tmp_path / "a")


def test_stretches_without_a_kept_row_trouble_no_task(tmp_path):
    size = 600
    keep = pa.array([200 <= row < 260 for row in range(size)])
    words = [f"a{row % 5} b{row % 3} c" for row in range(size)]
    inputs = {
        "click": table(size),
        "session": pa.table({"items": [[row % 7, row % 5 + 7, 20] for row in range(size)]}),
        "seq2seq": pa.table({"source": words, "target": words}),
    }
    settings = {
        "click": SMALL | {"features.fields.site": {"columns": ["C1"], "ids": "vocabulary"}},
        "session": {},
        "seq2seq": {"features.source": "source", "features.target": "target", "model.dim": 16, "model.heads": 2},
    }
    settings["seq2seq"] |= {"features.vocabulary.kind": "words", "model.max_decode_length": 3}
    for task, rows in inputs.items():
        rows = rows.append_column("keep", keep)
        data = {"data.train": rows, "data.valid": rows[100:], "data.where": "keep", "data.block_mb": 0.1}
        run = settings[task] | SHORT | data | {"task": task, "train.batch_size": 8, "run.dir": tmp_path / task}
        trained = train(run)
        evaluated = rayrec.evaluate(tmp_path / task, rows, local=True)
        assert evaluated["rows"]["read"] == (120 if task == "session" else 60)  # a session of three has two targets
        assert evaluated["metrics"] == pytest.approx(trained["metrics"], rel=1e-4)
