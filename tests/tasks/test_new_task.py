"""The task in pairs_task.py gets training, resuming and the other commands with no change to the package."""

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import stats

import rayrec
from rayrec.config.loading import load_config, to_yaml
from rayrec.training.launch import execute_locally, run_without_folder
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
    trained = run_without_folder(TrainBriefly(4), plan, execute_locally if size == 1 else ranks.executor(size))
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


def test_compare_gives_a_paired_interval(pairs, tmp_path):
    weak = train(pairs, train__max_steps=2, run__dir=tmp_path / "weak")["run_dir"]
    strong = train(pairs, train__epochs=2)["run_dir"]
    rows, file = ratings(90, 2), tmp_path / "fresh.parquet"
    pq.write_table(rows, file)
    result = cli_json("compare", weak, strong, file, "--gate", "--code", CODE)
    assert (result["verdict"], result["metric"], result["groups"]) == ("better", "mse", 90)

    # For a mean, the jackknife's standard error is that of the paired t-test.
    predicted = [rayrec.load(run, code=CODE).predict(rows)["rating"].to_numpy() for run in (weak, strong)]
    a, b = ((values - rows["rating"].to_numpy()) ** 2 for values in predicted)
    mse = result["metrics"]["mse"]
    assert (mse["a"], mse["b"]) == pytest.approx((a.mean(), b.mean()), rel=1e-4)
    assert (mse["low"], mse["high"]) == pytest.approx(stats.ttest_rel(b, a).confidence_interval(), rel=0.01)

    valid = pairs["data"]["valid"]
    assert "B is worse than A by mse" in cli("compare", strong, weak, valid, "--gate", "--code", CODE, code=1)
    assert rayrec.compare(weak, strong, valid, group="user", code=CODE)["groups"] == 30
    assert rayrec.compare(weak, weak, valid, code=CODE)["verdict"] == "not distinguishable"
    for option in ("--weight=rating", "--group=user", "--importance"):
        assert "does not apply" in cli("eval", weak, valid, option, "--code", CODE, code=2)


def test_check_reads_its_rows_and_counts_its_tables(pairs, tmp_path):
    config = tmp_path / "pairs.yaml"
    config.write_text(to_yaml(pairs))
    report = cli("check", config, "features.rows=1048576")
    assert "all 3,000 rows of 1 file" in report
    assert "40.0 MiB  1,048,576 rows of 6 and 1,048,576 rows of 4" in report
    (tmp_path / "bad.csv").write_text("user,item,previous,rating\n1,2,3,good\n")
    assert "line 2, column rating" in cli("check", config, f"data.train={tmp_path / 'bad.csv'}", code=2)


def test_it_exports_if_it_has_a_graph(pairs, tmp_path, monkeypatch):
    run, out = train(pairs, train__max_steps=20)["run_dir"], tmp_path / "pairs.onnx"
    cli("export", run, "-o", out, "--code", CODE)
    model, rows = rayrec.load(run, code=CODE), ratings(50, 3)
    (exported,) = onnxruntime.InferenceSession(out).run(None, model.onnx_inputs(rows))
    np.testing.assert_allclose(exported, model.predict(rows)["rating"], atol=1e-5)

    monkeypatch.delattr(type(model.task), "export_graph")
    assert "A pairs model cannot be exported" in cli("export", run, "-o", out, "--code", CODE, code=2)
