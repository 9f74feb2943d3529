"""Items that training never saw score near the truth, although histories of clicks share the item's table."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rayrec
from rayrec.config.loading import load_config
from rayrec.data.preparation import run_here
from rayrec.training.launch import execute_locally, run_without_folder
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare
from rayrec.training.verify import TrainBriefly, compare_with_reference
from tests.helpers import train, weight_bytes

CLICK_RATE = 0.3
HISTORY = {"holds": "history", "table": "item"}
SHARED = {
    "features": {"label": "label", "fields.seen": HISTORY},
    "model": {"name": "dnn", "mlp": 16},
    "embeddings": {"dim": 8, "optimizer.lr": 0.1},
    "optimizer.lr": 0.01,
    "schedule.decay_epochs": 1,
    "train.batch_size": 256,
    "run.tensorboard": False,
}
TABLES = {
    "vocabulary": {"features.fields.item.ids": "vocabulary"},
    "vocabulary, min_count": {"features.fields.item": {"ids": "vocabulary", "min_count": 5}},
    "vocabulary, rows": {"features.fields.item": {"ids": "vocabulary", "rows": 2000}},
    "vocabulary, bag": {"features.fields": {"item": {"ids": "vocabulary", "min_count": 5}, "seen.holds": "bag"}},
    "hashed": {"features.fields.item.ids": "hashed"},
    "dynamic": {"features.fields.item.ids": "dynamic"},
    "dynamic, min_count": {"features.fields.item.ids": "dynamic", "embeddings.min_count": 5},
    "dynamic, max_rows": {"features.fields.item.ids": "dynamic", "embeddings": {"min_count": 2, "max_rows": 2000}},
}
NEW_ITEMS = np.arange(500) + 10**12


def coin_flips(count):
    """A log in which nothing predicts the label. A history holds only its user's earlier clicks."""
    random = np.random.default_rng(0)
    items = (random.pareto(0.5, count) * 200).astype(np.int64) % 10**9
    labels, clicked, seen = random.random(count) < CLICK_RATE, {}, []
    for user, item, label in zip(random.integers(300, size=count), items.tolist(), labels, strict=True):
        seen.append(clicked.setdefault(user, [])[-10:])
        if label:
            clicked[user].append(item)
    return pa.table({"item": items, "seen": pa.array(seen, pa.list_(pa.int64())), "label": labels})


def stored(rows, path):
    pq.write_table(pa.table(rows), path)
    return str(path)


@pytest.fixture(scope="module")
def log():
    return coin_flips(30_000)


@pytest.mark.parametrize("kind", TABLES)
def test_new_items_score_near_the_click_rate(log, tmp_path, kind):
    run = train(SHARED | TABLES[kind], data__train=stored(log, tmp_path / "log.parquet"), run__dir=tmp_path / "run")
    found = rayrec.load(run["run_dir"]).predict({"item": NEW_ITEMS, "seen": log["seen"][-len(NEW_ITEMS) :]})
    assert found["score"].to_numpy().mean() == pytest.approx(CLICK_RATE, abs=0.03)


def test_the_unknown_row_learns_the_rate_of_new_items_though_every_id_has_a_row(tmp_path):
    random = np.random.default_rng(0)
    is_new = random.random(12_000) < 0.2
    items = np.where(is_new, 100 + np.arange(len(is_new)), random.integers(20, size=len(is_new)))
    labels = random.random(len(items)) < np.where(is_new, 0.1, 0.6)
    data = stored({"item": items, "seen": [[1]] * len(items), "label": labels}, tmp_path / "log.parquet")
    run = train(SHARED | TABLES["vocabulary"], data__train=data, run__dir=tmp_path / "run")
    found = rayrec.load(run["run_dir"]).predict({"item": NEW_ITEMS[:1], "seen": [[1]]})
    assert found["score"][0].as_py() == pytest.approx(0.1, abs=0.04)


def vocabulary_rows(tmp_path, name, rows, fields, **overrides):
    """The row that each of the ids 0 to 9 gets."""
    rows = rows | {"label": [number % 2 for number in range(len(rows["item"]))]}
    settings = SHARED | {"features": {"label": "label", "fields": fields}, "run.dir": tmp_path / name}
    run = train(settings, data__train=stored(rows, tmp_path / f"{name}.parquet"), **overrides)["run_dir"]
    asked = pa.table({"item": range(10), "seen": [[0]] * 10})
    return rayrec.load(run).encoder.encode(asked)[0]["ids"][:, 0].tolist()


FIRST_DAY = {"item": [1, 1, 1, 2, 2, 3], "seen": [[3, 4], [3, 4], [3, 4, 2], [3, 5, 2], [2], [2]]}


@pytest.mark.parametrize(
    "fields",
    [
        {"item": {"ids": "vocabulary", "min_count": 2}, "seen": HISTORY},
        {"item": {"table": "seen"}, "seen": {"holds": "history", "ids": "vocabulary", "min_count": 2}},
    ],
)
def test_a_candidate_enters_by_its_own_count_and_ids_of_histories_alone_come_after(tmp_path, fields):
    assert vocabulary_rows(tmp_path, "run", FIRST_DAY, fields)[1:6] == [1, 2, 0, 3, 0]


def test_a_warm_start_keeps_its_rows_and_adds_none_for_being_clicked(tmp_path):
    fields = {"item": {"ids": "vocabulary", "min_count": 2}, "seen": HISTORY}
    vocabulary_rows(tmp_path, "first", FIRST_DAY, fields)
    second_day = {"item": [6, 7, 7, 4], "seen": [[8], [6, 8], [6], [6]]}
    rows = vocabulary_rows(tmp_path, "second", second_day, fields, train__init_from=str(tmp_path / "first"))
    assert rows == [0, 1, 2, 0, 3, 0, 0, 4, 5, 0]


@pytest.mark.parametrize("kind", ["vocabulary, min_count", "dynamic, min_count"])
def test_ids_that_only_histories_hold_are_learned(tmp_path, kind):
    tastes = np.random.default_rng(0).integers(20, size=6000)
    rows = {"item": np.arange(6000) % 7, "seen": (100 + tastes[:, None]).tolist(), "label": tastes % 2}
    data = {"train": stored(rows, tmp_path / "log.parquet"), "valid": "random:10%"}
    assert train(SHARED | TABLES[kind], data=data, run__dir=tmp_path / "run")["metrics"]["auc"] > 0.99


@pytest.fixture
def small(tmp_path):
    data = stored(coin_flips(1500), tmp_path / "log.parquet")
    return SHARED | {"data.train": data, "run.dir": str(tmp_path / "run"), "schedule.decay_epochs": None}


LIMITED = TABLES["dynamic"] | {"embeddings.min_count": 2, "embeddings.max_rows": 280}


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("tables", [TABLES["vocabulary"], TABLES["dynamic"], TABLES["dynamic, min_count"], LIMITED])
def test_any_number_of_workers_agrees_with_the_reference(ranks, small, tables, size):
    plan = prepare(Plan.of(load_config(small | tables, {"embeddings.optimizer.name": "adam"})), run_here)
    execute = execute_locally if size == 1 else ranks.executor(size)
    checks = compare_with_reference(plan, 8, run_without_folder(TrainBriefly(8), plan, execute))
    assert [check for check in checks if not check.error < 1e-3] == []


@pytest.mark.parametrize("tables", [TABLES["vocabulary"], TABLES["dynamic, min_count"], LIMITED])
def test_a_resumed_run_equals_an_unbroken_one(small, tmp_path, tables):
    train(small | tables, train__max_steps=10, run__dir=tmp_path / "unbroken")
    for steps in (1, 5, 10):
        train(small | tables, train__max_steps=steps)
    assert weight_bytes(tmp_path / "run" / "model") == weight_bytes(tmp_path / "unbroken" / "model")
