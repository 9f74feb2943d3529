"""Predicting whether an impression is clicked."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from rayrec.data.config import DataConfig
from rayrec.data.preparation import FittedState
from rayrec.data.rows import WEIGHT, Rows
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.spec import TableSpec
from rayrec.inspection.draft import Draft, DraftOptions
from rayrec.models.click import ClickModelConfig, ClickShape
from rayrec.models.click.dcn import DCNConfig
from rayrec.models.click.deepfm import DeepFMConfig
from rayrec.models.click.din import DINConfig
from rayrec.models.click.dlrm import DLRMConfig
from rayrec.models.click.dnn import DNNConfig
from rayrec.models.click.logistic import LogisticConfig
from rayrec.models.click.mmoe import MMoEConfig
from rayrec.models.click.wide_deep import WideDeepConfig
from rayrec.settings import Settings
from rayrec.tasks.base import Curves, Metrics, PredictOptions, StepSeed, Task
from rayrec.tasks.click import own_code
from rayrec.tasks.click.batch import ClickBatch, histories_of
from rayrec.tasks.click.comparison import ClickComparison
from rayrec.tasks.click.export import ClickGraph
from rayrec.tasks.click.inputs import ClickInputs
from rayrec.tasks.click.objective import BinaryObjective, Head, Objective
from rayrec.tasks.click.regression import RegressionObjective, default_label_weights
from rayrec.tasks.click.warm_start import ClickCarryOver, ModelInputs
from rayrec.tasks.click.weights import evaluation_setup
from rayrec.tasks.evaluation import GROUP, EvaluationSetup, ImportanceSetup
from rayrec.tasks.features.batch import Collator, Impressions, model_inputs, table_specs
from rayrec.tasks.features.config import ClickFeatures
from rayrec.tasks.features.label_scale import LabelScale
from rayrec.tasks.features.labels import Label
from rayrec.tasks.network import Network

if TYPE_CHECKING:  # training does not need it
    from rayrec.tasks.click.check import ClickChecks


class ClickTask(Task[ClickBatch]):
    """The labels of an impression, from its dense values and its ids. What a label means is its Objective's matter."""

    features_type = ClickFeatures
    model_types: ClassVar[Mapping[str, type[Settings]]] = {
        "dlrm": DLRMConfig,
        "dnn": DNNConfig,
        "logistic": LogisticConfig,
        "wide_deep": WideDeepConfig,
        "deepfm": DeepFMConfig,
        "dcn_v2": DCNConfig,
        "din": DINConfig,
        "mmoe": MMoEConfig,
    }
    model_family = ClickModelConfig

    features: ClickFeatures
    model: ClickModelConfig
    inputs: ClickInputs
    heads: list[Head]

    def __init__(
        self,
        features: ClickFeatures,
        model: ClickModelConfig,
        embeddings: EmbeddingsConfig,
        fitted_state: FittedState,
        weighted_metrics: bool = True,
    ) -> None:
        super().__init__(features, model, embeddings, fitted_state, weighted_metrics)
        self.inputs = ClickInputs(features, fitted_state, weighted_metrics)
        self.fields = self.inputs.fields
        self.heads = []
        label_weights = features.label_weights or default_label_weights(features.labels)
        for label, own_loss, weight in zip(features.labels, cycle(features.loss), label_weights):
            suffix = f"/{label.name}" if self.heads else ""
            self.heads.append(Head(label, self.objective_of(label), suffix, own_loss, weight))
        self.num_outputs = len(self.heads)
        self.has_own_loss = any(features.loss)
        self.has_group_metrics = bool(features.metrics) or any(label.objective == "binary" for label in features.labels)
        self.higher_is_better = {
            name + head.suffix: higher for head in self.heads for name, higher in self._directions(head).items()
        }
        self.shape = ClickShape(
            features.dense.width,
            len(self.fields.all),
            embeddings.dim,
            len(self.heads),
            histories_of(self.fields),
            field_names=tuple(field.name for field in self.fields.all),
            dense_names=tuple(features.dense.input_names),
            label_names=tuple(head.label.name for head in self.heads),
        )
        self._collator = Collator(self.fields, model.reads_histories)
        self._check_sections()

    def objective_of(self, label: Label) -> Objective:
        if label.objective == "regression":
            return RegressionObjective(LabelScale.of(label, self.fitted_state))
        return BinaryObjective()

    def _directions(self, head: Head) -> dict[str, bool]:
        """For each metric of a head that can choose a model, whether higher is better."""
        built_in = head.objective.higher_is_better(with_groups=bool(self.features.group))
        return built_in | own_code.metric_directions(self.features.metrics, head)

    def _check_sections(self) -> None:
        """Raise ValueError if the `features`, `model` and `embeddings` sections do not fit together."""
        self.model.check(self.shape)
        if len(self.heads) > 1 and not self.model.several_labels:
            raise ValueError(f"model.name={self.model.name} predicts one label; mmoe predicts several")
        if leaked := self.inputs.encoder().feature_columns().keys() & {head.label.column for head in self.heads}:
            raise ValueError(f"column {min(leaked)} is both a label and a feature")
        for name in self.features.metrics:
            if not any(name + head.suffix in self.higher_is_better for head in self.heads):
                raise ValueError(f"features.metrics: {name} is for another objective than that of any label")
        if not self.fields.is_dynamic and (self.embeddings.min_count > 1 or self.embeddings.max_rows):
            raise ValueError("embeddings.min_count and embeddings.max_rows need features.sparse.ids=dynamic")
        if self.embeddings.replicate_below and not self.fields.is_regular:
            raise ValueError("embeddings.replicate_below is not for bags, histories or fields that name a table")

    def check_training(self) -> None:
        own_code.check_metrics_are_loaded(self.features.metrics)
        for head in self.heads:
            if head.own_loss:
                own_code.check_loss(head.own_loss, head)

    def build_model(self) -> nn.Module:
        return self.model.build(self.shape)

    def tables(self) -> list[TableSpec]:
        return table_specs(self.fields, self.embeddings)

    def collate(self, rows: Rows, seed: StepSeed) -> ClickBatch:
        labels = np.stack([rows[head.label_key] for head in self.heads], axis=1)
        weights = torch.from_numpy(rows[WEIGHT][:, None]) if WEIGHT in rows else None
        return ClickBatch(self._collator(rows), torch.from_numpy(labels), weights, len(labels))

    def loss(self, network: Network, batch: ClickBatch) -> torch.Tensor:
        outputs = self._outputs(network, batch.impressions)
        weights = None if batch.weights is None else batch.weights.to(outputs)
        first = self.heads[0].objective
        if all(head.objective == first and head.loss_weight == 1 for head in self.heads) and not self.has_own_loss:
            return first.loss(outputs, first.targets(batch.labels).to(outputs), weights)
        by_head = zip(self.heads, outputs.split(1, dim=1), batch.labels.split(1, dim=1), strict=True)
        losses = [head.loss_weight * _loss_of_head(head, output, label, weights) for head, output, label in by_head]
        return torch.stack(losses).sum()

    def eval_step(self, network: Network, rows: Rows) -> Rows:
        observed = {}
        if GROUP in rows:
            observed[GROUP] = rows[GROUP]
        if WEIGHT in rows and self.weighted_metrics:
            observed[WEIGHT] = rows[WEIGHT]
        for head, outputs in self._outputs_by_head(network, rows):
            observed[head.output_key] = head.objective.observed(outputs)
            observed[head.label_key] = rows[head.label_key].astype(head.objective.label_dtype)
        return observed

    def metrics(self, observed: Rows) -> Metrics:
        metrics: Metrics = {}
        for head in self.heads:
            outcomes = head.outcomes(observed)
            of_head = head.objective.metrics(outcomes)
            for name in own_code.metric_directions(self.features.metrics, head):
                of_head[name] = own_code.measure(name, head, outcomes)
            metrics |= {name + head.suffix: value for name, value in of_head.items()}
        return metrics

    def curves(self, observed: Rows) -> Curves:
        return {
            f"{head.label.name}: {title}" if head.suffix else title: curve
            for head in self.heads
            for title, curve in head.objective.curves(head.outcomes(observed)).items()
        }

    def predict(self, network: Network, rows: Rows, options: PredictOptions) -> dict[str, pa.Array | np.ndarray]:
        return {head.score_key: head.objective.link(outputs) for head, outputs in self._outputs_by_head(network, rows)}

    def number_columns(self) -> dict[str, pa.DataType]:
        types = dict.fromkeys(self.features.dense.columns, pa.float64())
        for head in self.heads:
            if head.label.text is None:
                types[head.label.column] = pa.float64() if head.label.comparison else head.objective.column_type
        return types

    def evaluation_setup(
        self, inputs: Sequence[str], data: DataConfig, group: str | None, weight: str | None
    ) -> EvaluationSetup:
        own_code.check_metrics_are_loaded(self.features.metrics)
        return evaluation_setup(self.inputs.encoder("evaluate"), inputs, data, group, weight, self.weighted_metrics)

    def importance_setup(self) -> ImportanceSetup:
        """Each input column is a feature, and the weights of a bag or history move with its ids."""
        weights_of = {field.column: field.config.weights for field in self.fields.lists if field.config.weights}
        features = {}
        for column in self.inputs.encoder("predict").columns:
            if column not in weights_of.values():
                features[column] = [column, weights_of[column]] if column in weights_of else [column]
        return ImportanceSetup(features, [head.output_key for head in self.heads], self.heads[0].objective.loss_metric)

    def comparison(self, other: Self) -> ClickComparison:
        return ClickComparison(self.heads, other.heads, [*self.features.metrics, *other.features.metrics])

    def export_graph(self, network: Network, options: PredictOptions) -> ClickGraph:
        return ClickGraph(network, self.features, self.fields, self.heads, self.model.reads_histories)

    def carry_over_from(self, earlier: Self) -> ClickCarryOver:
        before, now = (ModelInputs(task.features, task.fields, task.tables()) for task in (earlier, self))
        return ClickCarryOver(before, now, self.model)

    def checks(self) -> "ClickChecks":
        from rayrec.tasks.click.check import ClickChecks

        self.check_training()
        return ClickChecks(self.inputs, self.heads, self.model, self.shape)

    @classmethod
    def draft_config(cls, data: DataConfig, options: DraftOptions) -> Draft:
        from rayrec.tasks.click.drafting.draft import draft_config

        return draft_config(data, options)

    def _outputs_by_head(self, network: Network, rows: Rows) -> list[tuple[Head, np.ndarray]]:
        outputs = self._outputs(network, network.to_device(self._collator(rows)))
        return list(zip(self.heads, np.ascontiguousarray(outputs.cpu().numpy().T), strict=True))

    def _outputs(self, network: Network, impressions: Impressions) -> torch.Tensor:
        """The model's outputs, such as logits, as [rows, heads]."""
        outputs = network.forward(*model_inputs(network.tables, impressions))
        return outputs.view(len(impressions.dense), len(self.heads))


def _loss_of_head(
    head: Head, outputs: torch.Tensor, labels: torch.Tensor, weights: torch.Tensor | None
) -> torch.Tensor:
    """The summed loss of one label. Each argument is [rows, 1]."""
    if not head.own_loss:
        return head.objective.loss(outputs, head.objective.targets(labels).to(outputs), weights)
    losses = own_code.row_losses(head.own_loss, head, outputs[:, 0], labels[:, 0]).to(outputs)
    return (losses if weights is None else losses * weights[:, 0]).sum()
