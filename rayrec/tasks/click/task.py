"""Predicting whether an impression is clicked."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from rayrec.data.config import DataConfig
from rayrec.data.preparation import FittedState, Prepared, RunWork
from rayrec.data.rejects import Rejects
from rayrec.data.rows import Purpose, Rows
from rayrec.data.source import Source
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.models.click import ClickModelConfig, ClickShape
from rayrec.models.click.dcn import DCNConfig
from rayrec.models.click.deepfm import DeepFMConfig
from rayrec.models.click.din import DINConfig
from rayrec.models.click.dlrm import DLRMConfig
from rayrec.models.click.dnn import DNNConfig
from rayrec.models.click.logistic import LogisticConfig
from rayrec.models.click.mmoe import MMoEConfig
from rayrec.models.click.wide_deep import WideDeepConfig
from rayrec.settings import Settings, as_list
from rayrec.storage import Location
from rayrec.tasks.base import Curves, Metrics, Network, PredictOptions, Task
from rayrec.tasks.click.batch import histories_of, model_inputs
from rayrec.tasks.click.features.config import ClickFeatures
from rayrec.tasks.click.features.encoder import ClickEncoder
from rayrec.tasks.click.features.fitting import learn
from rayrec.tasks.click.inputs import check_sources, open_sources
from rayrec.tasks.click.metrics import click_curves, click_metrics, gauc, probabilities


class ClickTask(Task):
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

    def __init__(
        self, features: ClickFeatures, model: ClickModelConfig, embeddings: EmbeddingsConfig, fitted_state: FittedState
    ) -> None:
        self.features, self.model, self.fitted_state = features, model, fitted_state
        encoder, labels = self.encoder(), features.labels
        self.fields = fields = encoder.fields
        self.needs_preparing = not fitted_state and any(field.id_mapper.must_learn for field in fields.all)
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
        return ClickEncoder(self.features, purpose, self.fitted_state)

    def usual_columns(self) -> list[str]:
        return self.encoder().usual_columns

    def check_data(self, data: DataConfig) -> None:
        check_sources(self.features, data)

    def reads_with_own_code(self) -> bool:
        return bool(self.features.transforms)

    def open_all(self, data: DataConfig, seed: int) -> dict[str, Source]:
        return open_sources(self.encoder(), data, seed, weighted_metrics=self.weighted_metrics)

    def prepare(
        self, inputs: Mapping[str, Source], data: DataConfig, folder: Location, rejects: Rejects, run: RunWork
    ) -> Prepared:
        training = [source for name, source in inputs.items() if name.startswith("train")]
        return Prepared(learn(training, (field.id_mapper for field in self.fields.all), rejects, run), [])

    def build_model(self) -> nn.Module:
        return self.model.build(self.shape)

    def table_rows(self) -> dict[str, list[int] | None]:
        return {"ids": self.fields.table_rows}

    def loss(self, network: Network, rows: Rows) -> tuple[torch.Tensor, int]:
        logits, to_device = self._logits(network, rows), network.group.to_device
        labels = to_device(np.stack([rows[f"label{suffix}"] for suffix in self.suffixes], axis=1)).to(logits)
        weights = to_device(rows["weight"])[:, None].to(logits) if "weight" in rows else None
        return nn.functional.binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum"), len(labels)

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
        return list(zip(self.suffixes, np.ascontiguousarray(self._logits(network, rows).cpu().numpy().T), strict=True))

    def _logits(self, network: Network, rows: Rows) -> torch.Tensor:
        """[rows, labels]"""
        logits = network.forward(*model_inputs(self.fields, network, rows, self.model.reads_histories))
        return logits.view(len(rows["dense"]), len(self.suffixes))
