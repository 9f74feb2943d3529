"""The objective of a label that is a number, such as watch time or a price."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from rayrec.tasks.base import Curves, Metrics
from rayrec.tasks.click.curves import regression_curves
from rayrec.tasks.click.metrics import ratio, weighted, weights_of
from rayrec.tasks.click.objective import Objective, Outcomes
from rayrec.tasks.comparison import ComparedMetric
from rayrec.tasks.features.labels import Label
from rayrec.tasks.jackknife import Groups, RowIndex, Tally, Values, add_up, finite_or_none

# The log loss curves at most a quarter as much as half the squared error does. At equal weights, the tables and layers
# that the labels share would serve the regressions first, and a binary label's AUC would fall by 0.02 or more.
_WEIGHT_BESIDE_BINARY_LABELS = 0.25


def default_label_weights(labels: Sequence[Label]) -> list[float]:
    """The factor on the loss of each of a model's `labels`. Beside binary labels, the regressions share a small one."""
    num_regressions = sum(label.objective == "regression" for label in labels)
    if num_regressions == len(labels):
        return [1] * len(labels)
    return [1 if label.objective == "binary" else _WEIGHT_BESIDE_BINARY_LABELS / num_regressions for label in labels]


class RegressionObjective(Objective):
    """Least squares, so that a score estimates the label's mean.

    The model's output is in standard deviations from the mean of training. Learning rates and first weights that suit
    logits thus suit any label. Scores and metrics are in the label's own units, and in float64, since
    float32 cannot tell Unix times apart that lie within two minutes.
    """

    label_dtype = np.float64
    loss_metric = "rmse"
    compared_metrics = (ComparedMetric("rmse"), ComparedMetric("mae"))

    def higher_is_better(self, with_groups: bool) -> dict[str, bool]:
        return {"rmse": False, "mae": False}

    def targets(self, labels: Any) -> Any:
        return (labels - self.scale.mean) / self.scale.deviation

    def loss(self, outputs: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
        squares = (outputs - labels).square()
        return (squares if weights is None else squares * weights).sum() / 2

    def link(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.astype(np.float64) * self.scale.deviation + self.scale.mean

    def link_in_graph(self, outputs: torch.Tensor) -> torch.Tensor:
        # As tensors, since the exporter would round plain numbers to float32.
        mean, deviation = (torch.tensor([value], dtype=torch.float64) for value in self.scale)
        return outputs.double() * deviation + mean

    def observed(self, outputs: np.ndarray) -> np.ndarray:
        return self.link(outputs)

    def scores(self, observed: np.ndarray) -> np.ndarray:
        return observed

    def metrics(self, outcomes: Outcomes) -> Metrics:
        tally = RegressionTally(outcomes, Groups(len(outcomes.labels)))
        if not tally.totals:
            return dict.fromkeys(self.higher_is_better(with_groups=False))
        return {name: finite_or_none(value) for name, value in tally.metrics(tally.totals).items()}

    def tally(self, outcomes: Outcomes, groups: Groups) -> Tally:
        return RegressionTally(outcomes, groups)

    def curves(self, outcomes: Outcomes) -> Curves:
        return regression_curves(outcomes.outputs, outcomes.labels, outcomes.weights)


class RegressionTally:
    """The sums behind `rmse` and `mae` for each group of rows, as a Tally for the jackknife."""

    def __init__(self, outcomes: Outcomes, groups: Groups) -> None:
        self.outcomes = outcomes
        self.totals = add_up(self, groups)

    def sums(self, rows: RowIndex, groups: np.ndarray) -> Values:
        errors = np.abs(self.outcomes.outputs[rows] - self.outcomes.labels[rows])
        weights = weights_of(rows, self.outcomes.weights)
        terms = {"rows": np.ones(len(errors)), "absolute": errors, "squared": errors**2}
        with np.errstate(invalid="ignore"):  # a diverged model's infinite error may have no weight
            return {name: np.bincount(groups, weighted(values, weights)) for name, values in terms.items()}

    def metrics(self, sums: Values) -> Values:
        mean_square = ratio(np.maximum(sums["squared"], 0), sums["rows"])  # a total less a part may round below zero
        return {"rmse": np.sqrt(mean_square), "mae": ratio(sums["absolute"], sums["rows"])}

    def merit(self, name: str, value: Any) -> Any:
        return -value
