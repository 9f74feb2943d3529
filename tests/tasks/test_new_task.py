"""The task in pairs_task.py gets training, resuming and the scoring commands with no change to the package."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rayrec
from rayrec.config.loading import load_config
from rayrec.training.launch import execute_locally, without_folder
from rayrec.training.plan import Plan
from rayrec.training.verify import TrainBriefly, compare_with_reference
from tests.commands import cli, cli_json
from tests.helpers import train, weight_bytes

CODE = "tests.tasks.pairs_task"


def ratings(count, seed):
    """Items are good or bad in themselves, and more so after an item of the same parity."""
    random = np.random.default_rng(seed)
    user, item, previous = random.integers(30, size=(3, count))
    rating = np.where(item % 3 == 0, 1, -1) * (1 + 0.5 * (previous % 2)) + random.normal(0, 0.1, count)
    return pa.table({"user": user, "item": item, "previous": previous, "rating": rating})


@pytest.fixture
def pairs(tmp_path):
    for name, count, seed in (("train", 3000, 0), ("valid", 400, 1)):
        pq.write_table(ratings(count, seed), tmp_path / f"{name}.parquet")
    return {
        "task": "pairs",
        "code": CODE,
        "data": {name: str(tmp_path / f"{name}.parquet") for name in ("train", "valid")},
        "optimizer.lr": 0.02,
        "embeddings.init_range": 0.3,
        "train.batch_size": 64,
        "run": {"dir": str(tmp_path / "run"), "tensorboard": False},
    }


@pytest.mark.parametrize(("size", "replicate_below"), [(1, 0), (2, 0), (2, 1000)])
def test_it_matches_the_unsharded_reference(ranks, pairs, size, replicate_below):
    plan = Plan.of(load_config(pairs, {"embeddings.replicate_below": replicate_below}))
    trained = without_folder(TrainBriefly(4), plan, execute_locally if size == 1 else ranks.executor(size))
    checks = list(compare_with_reference(plan, 4, trained))
    assert {"tables.users", "tables.items", "tables.items (lookup 2)"} <= {check.name for check in checks}
    assert [check for check in checks if not check.error < 1e-3] == []


def test_two_tables_of_one_size_start_with_different_values(pairs):
    train(pairs, model__item_dim=6, checkpoint__at_start=True, train__max_steps=1)
    tables = rayrec.load(f"{pairs['run']['dir']}/checkpoints/step-000000000").network.tables.collections
    assert not np.isclose(tables["users"].read(np.arange(211)), tables["items"].read(np.arange(211))).all(1).any()


def test_it_trains_on_two_ranks_resumes_and_scores(ranks, pairs, tmp_path):
    unbroken = ranks.train(2, pairs, train__epochs=2, run__dir=tmp_path / "unbroken")
    assert unbroken["metrics"]["mse"] < 0.05  # without `previous`, 0.07 is the best there is
    ranks.train(2, pairs, train__max_steps=30)
    resumed = ranks.train(2, pairs, train__epochs=2)
    assert (resumed["resumed_from"], resumed["digest"]) == (30, unbroken["digest"])
    assert weight_bytes(tmp_path / "run" / "model") == weight_bytes(tmp_path / "unbroken" / "model") != {}

    run, valid = tmp_path / "run", pairs["data"]["valid"]
    assert cli_json("eval", run, valid, "--code", CODE)["metrics"] == pytest.approx(unbroken["metrics"], rel=1e-4)
    cli("predict", run, valid, "-o", tmp_path / "rated.parquet", "--code", CODE)
    errors = pq.read_table(tmp_path / "rated.parquet")["rating"].to_numpy() - ratings(400, 1)["rating"].to_numpy()
    assert (errors**2).mean() == pytest.approx(unbroken["metrics"]["mse"], rel=1e-4)
