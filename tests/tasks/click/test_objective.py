"""A second objective is one class, with which a click model trains, scores, compares and exports."""

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import brier_score_loss, log_loss

import rayrec
from rayrec.tasks.click.objective import BinaryObjective, Objective
from rayrec.tasks.click.task import ClickTask
from rayrec.tasks.comparison import ComparedMetric
from rayrec.tasks.jackknife import add_up
from tests.commands import cli, cli_json
from tests.helpers import train


class SquaredErrorTally:
    def __init__(self, errors, groups):
        self.errors = errors
        self.totals = add_up(self, groups)

    def sums(self, rows, groups):
        return {"errors": np.bincount(groups, self.errors[rows]), "rows": np.bincount(groups)}

    def metrics(self, sums):
        return {"mse": sums["errors"] / sums["rows"]}

    def merit(self, name, value):
        return -value


class SquaredError(Objective):
    loss_metric = "mse"
    compared_metrics = (ComparedMetric("mse"),)

    def higher_is_better(self, with_groups):
        return {"mse": False}

    def loss(self, outputs, labels, weights):
        return (outputs - labels).square().sum()

    def metrics(self, outcomes):
        return {"mse": float(np.mean((outcomes.outputs - outcomes.labels) ** 2))}

    def tally(self, outcomes, groups):
        return SquaredErrorTally((outcomes.outputs - outcomes.labels) ** 2, groups)


def test_two_labels_with_different_objectives(tmp_path, monkeypatch):
    objectives = {"buy": SquaredError(), "click": BinaryObjective()}
    monkeypatch.setattr(ClickTask, "objective_of", lambda self, label: objectives[label.name])
    random = np.random.default_rng(0)
    site, noise = random.integers(2, size=(2, 4000))
    buy, click = random.random(4000) < 0.1 + 0.6 * site, random.random(4000) < 0.8 - 0.6 * site
    rows, file = pa.table({"site": site, "noise": noise, "buy": buy, "click": click}), tmp_path / "rows.parquet"
    pq.write_table(rows, file)
    settings = {
        "features": {"label": ["buy", "click"], "fields": {"noise": {"rows": 50}, "site": {"rows": 50}}},
        "model": {"name": "mmoe", "expert_mlp": 8, "tower_mlp": 8},
        "embeddings": {"dim": 4, "init_range": 0.3},
        "data.train": file,
        "optimizer.lr": 0.01,
        "train.batch_size": 100,
        "run.tensorboard": False,
    }
    weak = train(settings, train__max_steps=1, run__dir=tmp_path / "weak")["run_dir"]
    strong = train(settings, train__epochs=3, run__dir=tmp_path / "strong")["run_dir"]

    model = rayrec.load(strong)
    predicted = model.predict(rows)
    buys, clicks = (column.to_numpy() for column in predicted.columns)
    assert (buys[site == 1].mean(), clicks[site == 1].mean()) == pytest.approx((0.7, 0.2), abs=0.08)
    result = cli_json("eval", strong, file, "--importance")
    assert result["metrics"]["mse"] == pytest.approx(brier_score_loss(buy, buys), rel=1e-4)
    assert result["metrics"]["logloss/click"] == pytest.approx(log_loss(click, clicks), rel=1e-4)
    assert list(result["importance"]) == ["site", "noise"]

    compared = rayrec.compare(weak, strong, file)
    assert list(compared["gate"]["checks"]) == ["mse", "auc/click", "logloss/click", "calibration/click"]
    assert compared["metrics"]["mse"]["verdict"] == "better"

    cli("export", strong, "-o", tmp_path / "model.onnx")
    exported = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, model.onnx_inputs(rows))
    np.testing.assert_allclose(exported, [buys, clicks], atol=1e-5)
