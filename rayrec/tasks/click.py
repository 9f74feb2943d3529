"""Predicting whether an impression is clicked."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from rayrec.data.features.click import ClickEncoder, ClickFeatures
from rayrec.data.preparing import Learned
from rayrec.data.rows import Purpose, Rows
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.models.click import ClickModelConfig, ClickShape
from rayrec.models.dlrm import DLRMConfig
from rayrec.models.dnn import DNNConfig
from rayrec.settings import Settings, as_list
from rayrec.tasks.base import Curves, Metrics, Network, PredictOptions, Task
from rayrec.tasks.click_metrics import click_curves, click_metrics, probabilities


class ClickTask(Task):
    features_type = ClickFeatures
    model_types: ClassVar[Mapping[str, type[Settings]]] = {"dlrm": DLRMConfig, "dnn": DNNConfig}
    higher_is_better = {"auc": True, "logloss": False, "ne": False}
    keys_beside_weights = ("features.label", "model.dropout")

    def __init__(
        self, features: ClickFeatures, model: ClickModelConfig, embeddings: EmbeddingsConfig, learned: Learned
    ) -> None:
        self.features, self.model, self.learned = features, model, learned
        self.shape = ClickShape(features.dense.width, len(features.sparse.columns), embeddings.dim)
        model.check(self.shape)
        if features.sparse.ids != "dynamic" and (embeddings.min_count > 1 or embeddings.max_rows):
            raise ValueError("embeddings.min_count and embeddings.max_rows need features.sparse.ids=dynamic")

    @classmethod
    def linked_values(cls, settings: Mapping[str, Any], searched: set[str], generated: set[str]) -> dict[str, Any]:
        bottom, dim = "model.bottom_mlp", "embeddings.dim"
        widths = as_list(settings.get(bottom, DLRMConfig().bottom_mlp))
        if settings["model.name"] != "dlrm" or settings.get("model.interaction", "dot") != "dot":
            return {}
        if bottom in generated:
            return {bottom: [*widths, settings[dim]]}
        if dim in searched:
            return {bottom: [*widths[:-1], settings[dim]]}
        return {dim: widths[-1]} if bottom in searched and widths else {}

    def encoder(self, purpose: Purpose = "train") -> ClickEncoder:
        return ClickEncoder(self.features, labelled=purpose != "predict")

    def build_model(self) -> nn.Module:
        return self.model.build(self.shape)

    def table_rows(self) -> dict[str, list[int] | None]:
        return {"ids": self.features.sparse.table_rows}

    def loss(self, network: Network, rows: Rows) -> tuple[torch.Tensor, int]:
        logits, labels = self._logits(network, rows), network.group.put(rows["label"])
        return nn.functional.binary_cross_entropy_with_logits(logits, labels.to(logits), reduction="sum"), len(labels)

    def observe(self, network: Network, rows: Rows) -> Rows:
        return {"logit": self._logits(network, rows).cpu().numpy(), "label": rows["label"].astype(bool)}

    def metrics(self, observed: Rows) -> Metrics:
        return click_metrics(observed["logit"], observed["label"])

    def curves(self, observed: Rows) -> Curves:
        return click_curves(observed["logit"], observed["label"])

    def predict(self, network: Network, rows: Rows, options: PredictOptions) -> dict[str, pa.Array | np.ndarray]:
        return {"score": probabilities(self._logits(network, rows).cpu().numpy())}

    def _logits(self, network: Network, rows: Rows) -> torch.Tensor:
        return network.forward(network.group.put(rows["dense"]), network.tables["ids"](rows["ids"]))
