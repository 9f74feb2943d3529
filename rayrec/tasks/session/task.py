"""Predicting the next item of a session."""

from collections.abc import Mapping, Sequence
from typing import ClassVar
from uuid import uuid4

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from rayrec.data.config import DataConfig, Holdout
from rayrec.data.formats.session_lines import LAST_ONLY
from rayrec.data.preparation import FittedState, Prepared, RunWork, run_here
from rayrec.data.ragged import Ragged
from rayrec.data.rejects import Rejects, check_first_rows
from rayrec.data.rows import Columns, Purpose, Rows, take_rows
from rayrec.data.source import Source
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.models.session import Clicks, SessionModel, SessionModelConfig
from rayrec.models.session.causal_attention import CausalAttentionConfig
from rayrec.models.session.srgnn import SRGNNConfig
from rayrec.ops.softmax import full_softmax_loss, sampled_softmax_loss, score_blocks, target_ranks
from rayrec.settings import Settings
from rayrec.storage import Location
from rayrec.tasks.base import Metrics, Network, PredictOptions, Task, order_seed
from rayrec.tasks.session.features.config import SessionFeatures
from rayrec.tasks.session.features.encoder import NO_TARGET, SessionEncoder
from rayrec.tasks.session.features.grouping import SESSION, write_sessions
from rayrec.tasks.session.features.layouts import EventRows, open_input
from rayrec.tasks.session.features.splitting import split_sessions
from rayrec.tasks.session.features.vocabulary import Vocabulary
from rayrec.tasks.session.metrics import rank_gains

DEFAULT_TOP_K = 20
# Encoded bytes for a byte of input. The prefixes of long sessions take far more, so their blocks shrink.
_MOST_GROWTH = 4
_NEVER = np.iinfo(np.int32).max  # the rank of an item that the model does not know


class SessionTask(Task):
    features_type = SessionFeatures
    model_types: ClassVar[Mapping[str, type[Settings]]] = {
        "causal_attention": CausalAttentionConfig,
        "srgnn": SRGNNConfig,
    }
    model_family = SessionModelConfig
    recommends = True
    keys_for_scoring = ("features.layout", "features.items", "features.events.", "features.padding")
    keys_beside_weights = (*keys_for_scoring, "features.k", "features.max_items", "model.negatives", "model.dropout")

    def __init__(
        self,
        features: SessionFeatures,
        model: SessionModelConfig,
        embeddings: EmbeddingsConfig,
        fitted_state: FittedState,
    ) -> None:
        if embeddings != EmbeddingsConfig():
            raise ValueError("a session model's items are dense weights: set model.dim and optimizer, not embeddings")
        self.features, self.model, self.fitted_state, self.needs_preparing = (
            features,
            model,
            fitted_state,
            not fitted_state,
        )
        self.higher_is_better = {f"{name}@{k}": True for k in features.k for name in ("hr", "mrr", "ndcg")}
        nothing = Vocabulary(pa.array([], pa.string()), np.zeros(0, np.int64), False)
        self.vocabulary = Vocabulary.from_arrays(fitted_state) if fitted_state else nothing

    def encoder(self, purpose: Purpose = "train") -> SessionEncoder:
        return SessionEncoder(self.features, self.vocabulary, purpose, self.model.causal, self.model.needs_graphs)

    def can_hold_out(self, holdout: Holdout) -> bool:
        return holdout.is_latest

    def open(self, inputs: Sequence[str], data: DataConfig, name: str, seed: int | None) -> Source:
        return open_input(inputs, self.features, data)

    def prepare(
        self, inputs: Mapping[str, Source], data: DataConfig, folder: Location, rejects: Rejects, run: RunWork
    ) -> Prepared:
        scratch, items = folder / f".parts-{uuid4().hex[:8]}", self.features.items
        try:
            parts = write_sessions(inputs["train"], items, scratch / "train", rejects, run)
            vocabulary, held_out = split_sessions(parts, self.features, data.holdout, self.vocabulary, folder, run)
            logs = [name for name in inputs if name != "train" and isinstance(inputs[name].encoder, EventRows)]
            for name in logs:
                for file in write_sessions(inputs[name], items, scratch / name, rejects, run).files:
                    (folder / name / file.name).write(file.read())
        finally:
            scratch.delete()
        return Prepared(vocabulary.to_arrays(), ["train", *["valid"] * held_out, *logs])

    def open_prepared(self, data: DataConfig, seed: int, folders: Mapping[str, Location]) -> dict[str, Source]:
        def open_in_blocks(name: str, block_mb: float) -> Source:
            encoder = self.encoder("train" if name == "train" else "evaluate")
            columns: Columns = encoder.columns | ({LAST_ONLY: "extra"} if name in folders else {})
            inputs = [str(folders[name])] if name in folders else given[name]
            own = data.model_copy(update={"format": None, "block_mb": block_mb})
            return Source(inputs, encoder, own, order_seed(data, name, seed), columns)

        given, sources = data.inputs, {}
        for name in {**given, **folders}:
            sources[name] = open_in_blocks(name, data.block_mb)
            if (growth := check_first_rows(sources[name])) > _MOST_GROWTH:
                sources[name] = open_in_blocks(name, max(0.01, data.block_mb * _MOST_GROWTH / growth))
        return sources

    def regroup(
        self, inputs: Sequence[str], data: DataConfig, scratch: Location, limit: int | None
    ) -> tuple[list[str], list[str]]:
        source = open_input(inputs, self.features, data)
        if not isinstance(source.encoder, EventRows):
            return list(inputs), []
        parts = write_sessions(source, self.features.items, scratch, Rejects([source], limit), run_here)
        return list(map(str, parts.files)), [SESSION]

    def build_model(self) -> nn.Module:
        return self.model.build(len(self.vocabulary), self.features.max_length)

    def table_rows(self) -> dict[str, list[int] | None]:
        return {}

    def loss(self, network: Network, rows: Rows) -> tuple[torch.Tensor, int]:
        to_device, model, num_items = network.group.to_device, _model_of(network), len(self.vocabulary)
        wanted = np.flatnonzero(rows["targets"].values != NO_TARGET) if "targets" in rows else None
        targets = (rows["target"] if wanted is None else rows["targets"].values[wanted]).astype(np.int64)
        sessions = self._sessions(network, rows, wanted)
        if not 0 < self.model.negatives < num_items:
            return full_softmax_loss(sessions, model.item_vectors(), to_device(targets)), len(targets)
        # Every rank draws the same negatives, so the loss does not depend on how the batch is divided.
        negatives = np.random.default_rng(network.step_seed).choice(num_items, self.model.negatives, replace=False)
        negatives.sort()
        places = np.minimum(negatives.searchsorted(targets), len(negatives) - 1)
        accidental_hits = to_device(np.where(negatives[places] == targets, places, -1))
        vectors = model.item_vectors(to_device(np.concatenate([targets, negatives]))).split(
            [len(targets), len(negatives)]
        )
        return sampled_softmax_loss(sessions, vectors[0], vectors[1], accidental_hits, num_items), len(targets)

    def eval_step(self, network: Network, rows: Rows) -> Rows:
        """A session with no known click gets the popular items. An unknown target is a miss."""
        targets = rows["target"].astype(np.int64)
        popular = np.where(targets >= 0, self.vocabulary.popularity_ranks[targets], _NEVER)
        scored = np.flatnonzero((targets >= 0) & (rows["clicks"].lengths > 0))
        sessions, ranks = self._sessions(network, take_rows(rows, scored)), popular.copy()
        ranks[scored] = target_ranks(
            sessions, _model_of(network).item_vectors(), network.group.to_device(targets[scored])
        )
        return {"rank": ranks, "popular_rank": popular}

    def metrics(self, observed: Rows) -> Metrics:
        return {
            prefix + name: float(gains.mean()) if len(gains) else None
            for prefix in ("", "popular_")
            for name, gains in rank_gains(observed[f"{prefix}rank"], self.features.k)
        }

    def predict(self, network: Network, rows: Rows, options: PredictOptions) -> dict[str, pa.Array | np.ndarray]:
        """`scores` are probabilities over all items; for a session with no known click, shares of all clicks."""
        vocabulary, to_device = self.vocabulary, network.group.to_device
        k, scored = min(options.top_k or DEFAULT_TOP_K, len(vocabulary)), np.flatnonzero(rows["clicks"].lengths)
        popular = (
            np.argsort(-vocabulary.clicks, kind="stable")[:k] if len(scored) < len(rows["clicks"]) else np.arange(k)
        )
        items = np.tile(popular, (len(rows["clicks"]), 1))
        scores = (vocabulary.clicks[items] / vocabulary.clicks.sum()).astype(np.float32)
        rows = take_rows(rows, scored)
        for block, logits in score_blocks(self._sessions(network, rows), _model_of(network).item_vectors()):
            chances, seen = logits.softmax(1), rows["seen"][block]
            if options.exclude_seen:
                chances[to_device(seen.row_numbers()), to_device(seen.values.astype(np.int64))] = -1
            scores[scored[block]], items[scored[block]] = (each.cpu().numpy() for each in chances.topk(k))
        offered = ~(scores < 0)  # fewer than k where nearly all items were seen
        offsets = Ragged.of_lengths(offered.sum(1), items).offsets.astype(np.int32)
        columns = {"items": vocabulary.own_ids(items[offered]), "scores": pa.array(scores[offered])}
        return {name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()}

    def _sessions(self, network: Network, rows: Rows, wanted: np.ndarray | None = None) -> torch.Tensor:
        """A vector for each of the `wanted` clicks; by default for each row's last."""
        clicks = rows["clicks"]
        wanted = clicks.offsets[1:] - 1 if wanted is None else wanted
        arrays = [clicks.values.astype(np.int64), clicks.row_numbers(), clicks.positions(), wanted]
        arrays += [rows[name].values for name in ("nodes", "edge_weights") if name in rows]
        return network.forward(Clicks(*map(network.group.to_device, arrays)))


def _model_of(network: Network) -> SessionModel:
    assert isinstance(network.model, SessionModel)
    return network.model
