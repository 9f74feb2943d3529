"""Calling a user's own losses and metrics, and refusing those that break their contracts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from rayrec import plugins
from rayrec.errors import UserError, did_you_mean
from rayrec.tasks.click.objective import Head, Outcomes
from rayrec.tasks.jackknife import finite_or_none

T = TypeVar("T")
TAKEN_NAMES = frozenset(["auc", "gauc", "pr_auc", "logloss", "ne", "calibration", "rmse", "mae"]) | frozenset(
    ["step", "epoch", "loss", "lr", "rows_per_second"]  # which lie beside the metrics in metrics.jsonl
)
_PROBED_ROWS = 12


class Predictions(NamedTuple):
    """What a user's metric is given: arrays with an entry for each row, in no particular order."""

    labels: np.ndarray
    """Booleans, or the numbers of a regression."""
    scores: np.ndarray
    """As `predict` gives them."""
    weights: np.ndarray | None
    groups: np.ndarray | None
    """An integer that is equal within a group, if there is a group column."""


def _registered(known: Mapping[str, T], name: str, key: str) -> T:
    if name not in known:
        raise UserError(f"{key}: {name} is unknown.{did_you_mean(name, known) or plugins.HINT}")
    return known[name]


def metric_directions(names: Sequence[str], head: Head) -> dict[str, bool]:
    """For those of the named metrics that apply to a head, whether higher is better.

    A model predicts without the code of its metrics, so one that is not loaded is refused only when it is measured.
    """
    directions = {}
    for name in names:
        if name in TAKEN_NAMES:
            raise ValueError(f"features.metrics is for your own metrics, and the name {name} is one of rayrec's")
        metric = plugins.registry.metrics.get(name)
        if metric is None or metric.objective in (None, head.label.objective):
            directions[name] = metric is None or metric.higher_is_better
    return directions


def check_metrics_are_loaded(names: Sequence[str]) -> None:
    for name in names:
        _registered(plugins.registry.metrics, name, "features.metrics")


def measure(name: str, head: Head, outcomes: Outcomes) -> float | None:
    """The value of a user's metric, or None where it is undefined."""
    metric = _registered(plugins.registry.metrics, name, "features.metrics")
    if not len(outcomes.labels) or not np.isfinite(outcomes.outputs).all():
        return None
    arrays = outcomes.labels, head.objective.scores(outcomes.outputs), outcomes.weights, outcomes.groups
    copies = [None if array is None else array.copy() for array in arrays]  # which the metric may sort in place
    try:
        value = metric.function(Predictions._make(copies))
        return None if value is None else finite_or_none(float(value))
    except Exception as error:  # the user's code, on the user's data
        raise UserError(f"The metric {name} failed with {type(error).__name__}: {error}") from error


def row_losses(name: str, head: Head, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """A user's loss of each row: outputs [rows], labels [rows] -> [rows]."""
    loss = _registered(plugins.registry.losses, name, "features.loss")
    if loss.label_units and head.label.objective == "regression":
        scale = head.objective.scale
        outputs = outputs.double() * scale.deviation + scale.mean
    else:
        labels = head.objective.targets(labels)
    try:
        losses = loss.function(outputs, labels.to(outputs))
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):  # the device's, which a run handles
            raise
        raise UserError(f"The loss {name} failed with {type(error).__name__}: {error}") from error
    if not isinstance(losses, torch.Tensor) or losses.shape != outputs.shape:
        raise UserError(f'The loss {name} must give a tensor with one value for each row, as reduction="none" does.')
    return losses


def check_loss(name: str, head: Head) -> None:
    """Try a user's loss on a few rows. Refuse one that has no gradient, or in which a row depends on the others."""
    outputs = torch.linspace(-1, 2, _PROBED_ROWS, requires_grad=True)
    labels = (torch.arange(_PROBED_ROWS) % 3 == 0).float()
    if head.label.objective == "regression":
        labels = labels + torch.linspace(0.5, 3, _PROBED_ROWS)
    with torch.enable_grad():
        together = row_losses(name, head, outputs, labels)
    if not together.requires_grad:
        raise UserError(f"The loss {name} has no gradient. Compute it from the outputs, with torch's operations.")
    parts = (slice(0, 0), slice(0, 1), slice(1, 5), slice(5, None))  # a worker may get no rows
    apart = torch.cat([row_losses(name, head, outputs[part], labels[part]) for part in parts])
    if not torch.allclose(together, apart, rtol=1e-4, atol=1e-6, equal_nan=True):
        raise UserError(
            f"The loss {name} of a row depends on the other rows, or on chance, so the run would depend on the number "
            "of workers. Use no mean or other statistic of the batch."
        )
