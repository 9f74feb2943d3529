"""Frames and Arrow tables as the inputs of a run."""

import json
import shutil
import stat
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rayrec
from rayrec.api.frames import have_same_rows, store
from rayrec.api.inputs import as_config, as_inputs
from rayrec.api.training import _with_lasting_inputs
from rayrec.config.loading import read_settings
from rayrec.data.config import DataConfig
from rayrec.data.files import find_files
from rayrec.data.formats.sample import sample_table
from rayrec.data.frames import layout
from rayrec.errors import UserError
from rayrec.storage import Location
from rayrec.sweeps.sweep import Sweep
from tests.helpers import SMALL, assert_same_arrays, read, source, table, train

ROWS = table(600)
FORMS = {
    "arrow": lambda rows: rows,
    "pieces": lambda rows: pa.concat_tables([rows[:7], rows[7:7], rows[7:]]),
    "stream": lambda rows: rows.to_reader(50),
    "pandas": lambda rows: rows.to_pandas(),
    "categories and an index": lambda rows: rows.to_pandas().astype({"C1": "category"}).set_index("C2"),
    "polars": lambda rows: pl.from_arrow(rows).with_columns(pl.col("C1").cast(pl.Categorical)),
    "lazy": lambda rows: pl.from_arrow(rows).lazy(),
}


@pytest.fixture
def run(tmp_path):
    return SMALL | {"run.dir": str(tmp_path / "run"), "train.max_steps": 3}


@pytest.mark.parametrize("form", FORMS)
def test_every_kind_of_frame_gives_the_rows_of_its_parquet(tmp_path, form):
    pq.write_table(ROWS, tmp_path / "a.parquet")
    with as_inputs(FORMS[form](ROWS)) as (name,):
        assert_same_arrays(read(name), read(tmp_path / "a.parquet"))
    assert not Path(name).exists()


def test_a_frame_trains_as_its_parquet_does_and_resumes_from_the_folder_alone(tmp_path, run):
    pq.write_table(ROWS, tmp_path / "a.parquet")
    run |= {"data.valid": "random:20%"}
    of_file = train(run, data__train=tmp_path / "a.parquet", run__dir=tmp_path / "file", train__max_steps=5)
    train(run, data__train=ROWS.to_pandas())
    resumed = rayrec.train(tmp_path / "run/config.yaml", ["train.max_steps=5"], local=True)
    assert (resumed["steps"], resumed["digest"]) == (5, of_file["digest"])
    assert stat.S_IMODE((tmp_path / "run/frames/data.train.frame").stat().st_mode) == 0o700


def test_a_resume_refuses_other_rows_but_takes_another_test_frame(tmp_path, run):
    first = train(run, data__train=ROWS, data__test=table(100, 1))
    for other in (table(600, 2), ROWS.take(np.arange(600)[::-1])):
        with pytest.raises(UserError, match="data.train holds other rows"):
            train(run, data__train=other, data__test=table(100, 1))
    again = train(run, data__train=ROWS.to_pandas(), data__test=table(200, 2))
    assert again["digest"] == first["digest"] and again["test_metrics"] != first["test_metrics"]

    shutil.rmtree(tmp_path / "run/frames")
    with pytest.raises(UserError, match="has changed"):
        train(run, data__train=table(600, 2))
    assert train(run, data__train=ROWS)["digest"] == first["digest"]


def test_a_query_that_is_not_deterministic_resumes_on_the_rows_that_it_gave_first(run):
    def shuffled():
        return pl.from_arrow(ROWS).sample(fraction=1, shuffle=True).lazy()

    first = train(run, data__train=shuffled())
    assert train(run, data__train=shuffled())["digest"] == first["digest"]
    exhausted = ROWS.to_reader()
    assert train(run, data__train=exhausted)["digest"] == train(run, data__train=exhausted)["digest"]


def test_a_refused_run_leaves_no_copy_and_names_the_frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    bad = ROWS.to_pandas().astype({"I2": object})
    bad.loc[3, "I2"] = "many"
    with pytest.raises(UserError, match=r"^data.sources.web.train, row 4, column I2: 'many'"):
        train(SMALL | {"data": {"sources": {"web": {"train": bad}}}})
    with pytest.raises(UserError, match=r"^data.train\(1\) has no column C3"):
        train(SMALL, data__train=[ROWS, ROWS.drop_columns("C3")])
    with pytest.raises(UserError, match="^data.valid holds no rows"):
        train(SMALL, data__train=ROWS, data__valid=ROWS[:0])
    with pytest.raises(UserError, match="is also in data.valid"):
        train(SMALL, data__train=ROWS, data__valid=ROWS)
    with pytest.raises(UserError, match="cache.dir takes no data"):
        train(SMALL, data__train=ROWS, cache__dir=ROWS[1:])
    assert not list(tmp_path.iterdir())


def test_the_parts_of_a_long_frame_number_their_rows_on_and_have_their_own_cache_entries(tmp_path, monkeypatch, run):
    for module in ("rayrec.api.frames", "rayrec.data.frames.layout"):
        monkeypatch.setattr(f"{module}.PART_ROWS", 200)
    labels = ROWS["label"].to_pylist()
    labels[450] = 7
    rows = ROWS.set_column(0, "label", pa.array(labels))
    run |= {"data.train": rows, "data.max_bad_rows": 1, "train.max_steps": None, "train.epochs": 2}
    cached = train(run, cache__dir=str(tmp_path / "cache"))
    assert cached["digest"] == train(run, cache__use=False, run__dir=tmp_path / "other")["digest"]
    assert len(list((tmp_path / "cache").iterdir())) == 3
    rejected = json.loads((tmp_path / "run/rejected.jsonl").read_text())
    assert (rejected["file"], rejected["line"]) == ("data.train", 451)


def test_splits_follow_the_numbers_of_rows_and_not_the_pieces():
    rows = table(9 * layout.BATCH_ROWS)
    sizes = []
    for frame in (rows, rows.to_reader(999)):
        with as_inputs(frame) as (name,):
            sizes.append(source(name).readers[0].split_sizes())
            assert_same_arrays({"label": read(name, ["data.block_mb=9"])["label"]}, {"label": rows[0].to_numpy()})
    assert sizes[0] == sizes[1] and len(sizes[0]) == 2


def test_nested_columns_and_a_config_with_frames():
    frame = pd.DataFrame({"user": [{"id": 1, "tags": ["a"]}, None], 7: [np.ones(2), np.zeros(2)], "x": [object, 1]})
    with as_config({"data.train": frame}, {"data.valid": pl.DataFrame({"u": [{"id": "a"}]})}) as settings:
        first, second = (
            sample_table(find_files(settings["data"][role])[0], DataConfig(), 9).table for role in ("train", "valid")
        )
    assert first.drop_columns("x").to_pydict() == {
        "user.id": [1, None],
        "user.tags": [["a"], None],
        "7": [[1, 1], [0, 0]],
    }
    assert second.to_pydict() == {"u.id": ["a"]}


def test_copies_differ_if_any_one_value_does(tmp_path):
    kinds = {"m": pa.map_(pa.string(), pa.int8())}
    row = {"s": {"a": 1, "b": "x"}, "l": [1.0, 2.0], "t": "", "m": [("k", 1)]}
    changes = [{}, {"s": {"a": 1, "b": "y"}}, {"s": None}, {"l": [2.0, 1.0]}, {"t": None}, {"m": [("k", 2)]}]
    folders = []
    for number, change in enumerate(changes):
        frame = pa.table({name: pa.array([row[name], (row | change)[name]], kinds.get(name)) for name in row})
        folders.append(layout.frame_folder(Location.of(tmp_path), str(number)))
        store(frame, folders[-1])
    store(pa.table({name: pa.array([row[name]] * 2, kinds.get(name)) for name in row}), folders[0].parent / "b.frame")
    assert [have_same_rows(frame, folders[0].parent / "b.frame", other) for other in folders] == [True] + [False] * 5


def test_sessions_and_text_train_from_frames(tmp_path):
    random = np.random.default_rng(0)
    log = pd.DataFrame({"session": np.arange(400) // 4, "item": random.integers(9, size=400), "time": np.arange(400)})
    common = {"train.max_steps": 1, "train.batch_size": 8, "run.tensorboard": False}
    assert train({"task": "session", "data.train": log, "data.valid": "last:10%"} | common, run__dir=tmp_path / "s")
    text = pl.DataFrame({"source": ["a b c", "b c"] * 9, "target": ["x y", "y z"] * 9})
    config = {"task": "seq2seq", "features.source": "source", "features.target": "target", "data.train": text}
    model = {"model.dim": 16, "model.heads": 2}
    assert train(config | common | model, run__dir=tmp_path / "t")["steps"] == 1


def test_a_run_folder_on_s3_keeps_the_copy(s3, run):
    run["run.dir"] = str(s3 / "frame-run")
    first = train(run, data__train=ROWS, data__test=table(50, 1))
    again = train(run, data__train=ROWS.to_pandas(), data__test=table(60, 2))
    assert again["digest"] == first["digest"] and again["test_metrics"] != first["test_metrics"]


def test_a_sweep_stores_its_frames_once_for_all_trials(tmp_path, run):
    space = {"data.train": {"choice": [ROWS, ROWS[:300]]}}
    given = read_settings(run, {"data.train": ROWS, "data.valid": table(50, 1), "tune.space": space})
    with _with_lasting_inputs(given, "tune", None) as settings:
        sizes = [len(read(config.data.train[0])["label"]) for config in Sweep(settings).space.possible_configs()]
        assert set(sizes) == {300, 600} and len(list((tmp_path / "run/frames").iterdir())) == 3
