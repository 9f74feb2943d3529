"""A user's own losses and metrics, and models that take their inputs by name."""

from typing import Literal

import numpy as np
import pytest
import torch
from sklearn.metrics import brier_score_loss
from torch import nn

import rayrec
from rayrec import plugins
from rayrec.config.loading import load_config
from rayrec.errors import UserError
from rayrec.models.click import ClickModelConfig
from rayrec.tasks.click.own_code import row_losses
from tests.helpers import SMALL, table, train


def test_an_own_loss_takes_the_place_of_the_objectives(settings, tmp_path):
    @plugins.loss
    def plain(logits, labels):
        return nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")

    @plugins.loss
    def eager(logits, labels):
        return plain(logits, labels) * (1 + 9 * labels)

    built_in, same, other = (
        train(settings, features__loss=loss, data__keep_negatives=0.7, run__dir=tmp_path / str(loss))["metrics"]
        for loss in (None, "plain", "eager")
    )
    assert same == pytest.approx(built_in, rel=1e-3)
    assert other["calibration"] > 2
    plugins.registry.losses.clear()  # scoring does not need it
    assert len(rayrec.load(tmp_path / "eager").predict(table(5))) == 5


@pytest.mark.parametrize("label_units", [False, True])
def test_the_units_of_a_regressions_loss(label_units):
    @plugins.loss(label_units=label_units)
    def gap(outputs, labels):
        return outputs - labels

    config = load_config(SMALL, {"features.objective": "regression", "features.loss": "gap"})
    (head,) = config.build_task({".label/label": np.array([1e9, 10])}).heads
    losses = row_losses("gap", head, torch.tensor([0.0, 2]), torch.tensor([1e9 + 5, 1e9], dtype=torch.float64))
    assert losses.tolist() == ([-5, 20] if label_units else [-0.5, 2])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda outputs, labels: (outputs - labels).square().mean(), "one value for each row"),
        (lambda outputs, labels: (outputs - outputs.mean() - labels).square(), "depends on the other rows"),
        (lambda outputs, labels: ((outputs > 0) != labels).float(), "has no gradient"),
        (lambda outputs, labels: outputs[:, 0], "failed with IndexError"),
        (None, "features.loss: <lambda> is unknown"),
    ],
)
def test_a_loss_that_breaks_the_contract_is_refused(function, message):
    if function:
        plugins.loss(function)
    with pytest.raises(UserError, match=message):
        load_config(SMALL, {"features.loss": "<lambda>"}).build_task().check_training()


def test_an_own_metric_chooses_the_model_and_is_compared(settings, logs, tmp_path):
    def brier(rows):
        return np.average((rows.scores - rows.labels) ** 2, weights=rows.weights)

    plugins.metric(higher_is_better=False)(brier)
    weak = train(settings, train__max_steps=1, run__dir=tmp_path / "weak")["run_dir"]
    own = settings | {"features.metrics": "brier", "eval.metric": "brier", "eval.every": 10}
    result = train(own)
    rows = table(700, seed=1)
    scores = rayrec.load(result["run_dir"]).predict(rows)["score"]
    assert result["metrics"]["brier"] == pytest.approx(brier_score_loss(rows["label"], scores), rel=1e-5)
    compared = rayrec.compare(result["run_dir"], weak, logs / "valid.tsv")
    assert (compared["metric"], compared["verdict"]) == ("brier", "worse")
    assert compared["metrics"]["brier"]["a"] == pytest.approx(result["metrics"]["brier"])

    plugins.metric(higher_is_better=True)(brier)
    worst = train(own, run__dir=tmp_path / "worst")
    assert worst["metrics"]["brier"] > result["metrics"]["brier"]

    plugins.registry.metrics.clear()
    assert rayrec.load(result["run_dir"]).predict(rows)["score"] == scores
    with pytest.raises(UserError, match=r"brier is unknown.*--code"):
        rayrec.compare(result["run_dir"], weak, logs / "valid.tsv")


def test_a_metric_may_be_for_one_objective():
    @plugins.metric(higher_is_better=False, objective="regression")
    def worst(rows):
        return np.abs(rows.scores - rows.labels).max()

    mixed = {"model": {"name": "mmoe"}, "features": {"label": ["a", "b"], "objective": ["binary", "regression"]}}
    directions = load_config(mixed, {"features.metrics": "worst"}).build_task().higher_is_better
    assert [name for name in directions if "worst" in name] == ["worst/b"]
    with pytest.raises(UserError, match="worst is for another objective"):
        load_config(SMALL, {"features.metrics": "worst"})
    with pytest.raises(UserError, match="the name auc is one of rayrec's"):
        load_config(SMALL, {"features.metrics": "auc"})


def test_a_model_finds_its_inputs_by_name(settings):
    class TwoInputs(nn.Module):
        def __init__(self, shape, config):
            super().__init__()
            self.field, self.column = shape.field(config.field), shape.dense("I2/missing")
            self.output = nn.Linear(shape.dim + 1, 1)

        def forward(self, dense, embedded):
            return self.output(torch.cat([embedded[:, self.field], dense[:, self.column, None]], dim=1))

    @plugins.model
    class TwoInputsConfig(ClickModelConfig):
        name: Literal["two"] = "two"
        field: str = "C5"

        def build(self, shape):
            return TwoInputs(shape, self)

    fields = {"A": {"columns": "C4", "holds": "bag", "separator": "|"}, "C5": {}, "C3": {}}
    named = settings | {
        "model": {"name": "two"},
        "features.sparse": {"columns": ["C1", "C2"]},
        "features.fields": fields,
    }
    named |= {"features.dense.flag_missing": True, "data.columns": table(1).column_names}
    rows = table(300, seed=2)
    scores = rayrec.load(train(named)["run_dir"]).predict(rows)["score"].to_numpy()
    inputs = zip(rows["C5"].to_pylist(), rows["I2"].is_null().to_pylist(), strict=True)
    by_inputs = dict(zip(inputs, scores, strict=True))
    assert len(np.unique(scores.round(6))) == len(by_inputs) == len(set(by_inputs.values()))
    with pytest.raises(UserError, match="field C55, which the features lack. Did you mean C5"):
        load_config(named, {"model.field": "C55"}).build_task().build_model()
