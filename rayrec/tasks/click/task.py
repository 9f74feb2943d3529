"""Predicting whether an impression is clicked."""

from collections.abc import Mapping
from typing import ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from rayrec.data.preparation import FittedState
from rayrec.data.rows import Rows
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.spec import TableSpec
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
from rayrec.tasks.click.batch import ClickBatch, Collator, Impressions, histories_of, model_inputs, table_specs
from rayrec.tasks.click.features.config import ClickFeatures
from rayrec.tasks.click.inputs import ClickInputs
from rayrec.tasks.click.metrics import click_curves, click_metrics, gauc, probabilities
from rayrec.tasks.network import Network


class ClickTask(Task[ClickBatch]):
    """Binary labels of an impression, from its dense values and its ids."""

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
    keys_beside_weights = (
        *(f"features.{key}" for key in ("label", "weight", "group", "time", "constants", "padding")),
        "model.dropout",
    )
    keys_for_scoring = ("features.constants.", "features.group", "features.padding", "eval.weighted")

    features: ClickFeatures
    model: ClickModelConfig
    inputs: ClickInputs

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
        self.fields = fields = self.inputs.fields
        self._collator = Collator(fields, model.reads_histories)
        encoder, labels = self.inputs.encoder(), features.labels
        self.num_outputs = len(labels)
        self.suffixes = ["", *(f"/{label.name}" for label in labels[1:])]  # of each label's arrays and metrics
        better = {"auc": True, "logloss": False, "ne": False} | ({"gauc": True} if features.group else {})
        self.higher_is_better = {name + suffix: each for suffix in self.suffixes for name, each in better.items()}
        self.shape = ClickShape(
            features.dense.width, len(fields.all), embeddings.dim, len(labels), histories_of(fields)
        )
        model.check(self.shape)
        if len(labels) > 1 and not model.several_labels:
            raise ValueError(f"model.name={model.name} predicts one label; mmoe predicts several")
        if leaked := encoder.feature_columns().keys() & {label.column for label in labels}:
            raise ValueError(f"column {min(leaked)} is both a label and a feature")
        if not fields.is_dynamic and (embeddings.min_count > 1 or embeddings.max_rows):
            raise ValueError("embeddings.min_count and embeddings.max_rows need features.sparse.ids=dynamic")
        if embeddings.replicate_below and not fields.is_regular:
            raise ValueError("embeddings.replicate_below is not for bags, histories or fields that name a table")

    def build_model(self) -> nn.Module:
        return self.model.build(self.shape)

    def tables(self) -> list[TableSpec]:
        return table_specs(self.fields, self.embeddings)

    def collate(self, rows: Rows, seed: StepSeed) -> ClickBatch:
        labels = np.stack([rows[f"label{suffix}"] for suffix in self.suffixes], axis=1)
        weights = torch.from_numpy(rows["weight"][:, None]) if "weight" in rows else None
        return ClickBatch(self._collator(rows), torch.from_numpy(labels), weights, len(labels))

    def loss(self, network: Network, batch: ClickBatch) -> torch.Tensor:
        logits = self._logits(network, batch.impressions)
        weights = None if batch.weights is None else batch.weights.to(logits)
        return nn.functional.binary_cross_entropy_with_logits(logits, batch.labels.to(logits), weights, reduction="sum")

    def eval_step(self, network: Network, rows: Rows) -> Rows:
        observed = {"group": rows["group"]} if "group" in rows else {}
        if "weight" in rows and self.weighted_metrics:
            observed["weight"] = rows["weight"]
        for suffix, logits in self._by_label(network, rows):
            observed |= {f"logit{suffix}": logits, f"label{suffix}": rows[f"label{suffix}"].astype(bool)}
        return observed

    def metrics(self, observed: Rows) -> Metrics:
        metrics: Metrics = {}
        weights = observed.get("weight")
        for suffix in self.suffixes:
            logits, labels = observed[f"logit{suffix}"], observed[f"label{suffix}"]
            own = click_metrics(logits, labels, weights)
            if "group" in observed:
                own["gauc"] = gauc(probabilities(logits), labels, observed["group"], weights)
            metrics |= {name + suffix: value for name, value in own.items()}
        return metrics

    def curves(self, observed: Rows) -> Curves:
        return click_curves(observed["logit"], observed["label"], observed.get("weight"))

    def predict(self, network: Network, rows: Rows, options: PredictOptions) -> dict[str, pa.Array | np.ndarray]:
        return {f"score{suffix}": probabilities(logits) for suffix, logits in self._by_label(network, rows)}

    def _by_label(self, network: Network, rows: Rows) -> list[tuple[str, np.ndarray]]:
        """For each label, its suffix and its logits."""
        logits = self._logits(network, network.to_device(self._collator(rows)))
        return list(zip(self.suffixes, np.ascontiguousarray(logits.cpu().numpy().T), strict=True))

    def _logits(self, network: Network, impressions: Impressions) -> torch.Tensor:
        """[rows, labels]"""
        logits = network.forward(*model_inputs(network.tables, impressions))
        return logits.view(len(impressions.dense), len(self.suffixes))
