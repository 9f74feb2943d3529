"""What a label means: its loss, the link from the model's output to a score, and its metrics."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from rayrec.data.rows import LABEL, WEIGHT, Rows
from rayrec.tasks.base import Curves, Metrics
from rayrec.tasks.click.curves import click_curves
from rayrec.tasks.click.metrics import ClickTally, Weights, click_metrics, gauc, probabilities
from rayrec.tasks.click.precision_recall import pr_auc_without_blocks
from rayrec.tasks.comparison import ComparedMetric
from rayrec.tasks.evaluation import GROUP
from rayrec.tasks.features.label_scale import LabelScale
from rayrec.tasks.features.labels import Label
from rayrec.tasks.jackknife import Difference, Groups, Tally, difference_by_blocks, paired_differences

CALIBRATION_TOLERANCE = 0.1
"""How much further from 1 calibration may move by default. Its paired interval is so narrow that, without this, the
small drift between any two trainings would close the gate about every other time."""


class Outcomes(NamedTuple):
    """A model's outputs for one label, with the truth. Each array has a value for each row."""

    outputs: np.ndarray
    """As `Objective.observed` gives them."""
    labels: np.ndarray
    weights: Weights = None
    groups: np.ndarray | None = None


@dataclass(frozen=True)
class Objective(ABC):
    """A kind of label, for which the model gives one output. Training, scoring, compare and export all ask it."""

    scale: LabelScale = field(default_factory=LabelScale)
    """The label's units, in relation to those of the model's output. Only a regression has any of its own."""

    label_dtype: ClassVar[type] = np.float32
    """How evaluation keeps the labels."""
    column_type: ClassVar[pa.DataType] = pa.float64()
    """The type in which `predict --keep` writes a label's column that was read as text."""
    loss_metric: ClassVar[str]
    """The metric that training minimises, by which `eval --importance` sorts."""
    compared_metrics: ClassVar[Sequence[ComparedMetric]]

    @abstractmethod
    def higher_is_better(self, with_groups: bool) -> dict[str, bool]:
        """For each metric that can choose a model, its direction. The first is the default."""

    def targets(self, labels: Any) -> Any:
        """An array or a tensor of labels, in the units that the model learns."""
        return labels

    @abstractmethod
    def loss(self, outputs: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
        """The summed loss: outputs and the `targets` of the labels [rows, labels], weights [rows, 1]."""

    def link(self, outputs: np.ndarray) -> np.ndarray:
        """The scores that `predict` gives for these outputs."""
        return outputs

    def link_in_graph(self, outputs: torch.Tensor) -> torch.Tensor:
        """`link`, in operations that ONNX has."""
        return outputs

    def observed(self, outputs: np.ndarray) -> np.ndarray:
        """What evaluation keeps of the outputs. It means the same for all models, so that they can be compared."""
        return outputs

    def scores(self, observed: np.ndarray) -> np.ndarray:
        """The scores that belong to what was `observed`."""
        return self.link(observed)

    @abstractmethod
    def metrics(self, outcomes: Outcomes) -> Metrics: ...

    @abstractmethod
    def tally(self, outcomes: Outcomes, groups: Groups) -> Tally:
        """The metrics as functions of sums, for `compare`."""

    def differences(self, a: Outcomes, b: Outcomes, groups: Groups) -> dict[str, Difference]:
        """How B differs from A in each metric."""
        return paired_differences(self.tally(a, groups), self.tally(b, groups), groups)

    def curves(self, outcomes: Outcomes) -> Curves:
        """Curves for the run's report."""
        return {}

    def positives(self, labels: np.ndarray) -> np.ndarray | None:
        """Which rows are positive, if the label has two classes. `check` then reports their share and any leaks."""
        return None


class BinaryObjective(Objective):
    """A label that is true or false. The output is a logit, and the score a probability."""

    label_dtype = bool
    column_type = pa.int64()
    loss_metric = "logloss"
    compared_metrics = (
        ComparedMetric("auc"),
        ComparedMetric("logloss"),
        ComparedMetric("ne", by_default=False),  # it would repeat logloss
        ComparedMetric("calibration", tolerance=CALIBRATION_TOLERANCE),
        ComparedMetric("gauc", needs_groups=True),
        ComparedMetric("pr_auc", by_default=False),  # each further check weakens the others
    )

    def higher_is_better(self, with_groups: bool) -> dict[str, bool]:
        directions = {"auc": True, "logloss": False, "ne": False, "pr_auc": True}
        if with_groups:
            directions["gauc"] = True
        return directions

    def loss(self, outputs: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor | None) -> torch.Tensor:
        return nn.functional.binary_cross_entropy_with_logits(outputs, labels, weights, reduction="sum")

    def link(self, outputs: np.ndarray) -> np.ndarray:
        return probabilities(outputs)

    def link_in_graph(self, outputs: torch.Tensor) -> torch.Tensor:
        # onnxruntime's own Sigmoid is an approximation, which makes ties of small scores.
        return 1 / (1 + (-outputs).exp())

    def metrics(self, outcomes: Outcomes) -> Metrics:
        logits, labels, weights, groups = outcomes
        metrics = click_metrics(logits, labels, weights)
        if groups is not None:
            metrics["gauc"] = gauc(probabilities(logits), labels, groups, weights)
        return metrics

    def tally(self, outcomes: Outcomes, groups: Groups) -> Tally:
        logits, labels, weights, group_keys = outcomes
        return ClickTally(logits, labels, weights, groups, with_gauc=group_keys is not None)

    def differences(self, a: Outcomes, b: Outcomes, groups: Groups) -> dict[str, Difference]:
        differences = super().differences(a, b, groups)
        blocks = groups.blocks(groups.num_blocks)  # average precision is no function of a few sums
        of_a, of_b = (
            pr_auc_without_blocks(probabilities(logits), labels, weights, blocks, groups.num_blocks)
            for logits, labels, weights, _ in (a, b)
        )
        return differences | {"pr_auc": difference_by_blocks(of_a, of_b, higher_is_better=True)}

    def curves(self, outcomes: Outcomes) -> Curves:
        return click_curves(outcomes.outputs, outcomes.labels, outcomes.weights)

    def positives(self, labels: np.ndarray) -> np.ndarray:
        return labels > 0


class Head(NamedTuple):
    """One of a model's outputs, with the label that it predicts."""

    label: Label
    objective: Objective
    suffix: str
    """What the names of its arrays, metrics and scores end in: nothing for the first label, else `/NAME`."""
    own_loss: str | None = None
    """The name of the user's loss that takes the place of the objective's."""
    loss_weight: float = 1

    @property
    def label_key(self) -> str:
        return LABEL + self.suffix

    @property
    def output_key(self) -> str:
        return f"logit{self.suffix}"

    @property
    def score_key(self) -> str:
        return f"score{self.suffix}"

    def outcomes(self, observed: Rows) -> Outcomes:
        """Its part of what `ClickTask.eval_step` gave."""
        return Outcomes(observed[self.output_key], observed[self.label_key], observed.get(WEIGHT), observed.get(GROUP))
