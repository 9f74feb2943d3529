"""Predicting the next item of a session."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from rayrec.data.config import DataConfig
from rayrec.data.preparation import FittedState
from rayrec.data.ragged import Ragged
from rayrec.data.rows import Rows, take_rows
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.inspection.draft import Draft, DraftOptions
from rayrec.models.session import Clicks, SessionModel, SessionModelConfig
from rayrec.models.session.causal_attention import CausalAttentionConfig
from rayrec.models.session.srgnn import SRGNNConfig
from rayrec.ops.softmax import full_softmax_loss, sampled_softmax_loss, score_blocks, target_ranks
from rayrec.settings import Settings
from rayrec.tasks.base import Metrics, PredictOptions, StepSeed, Task
from rayrec.tasks.network import Network
from rayrec.tasks.session.export import SessionGraph
from rayrec.tasks.session.features.config import SessionFeatures
from rayrec.tasks.session.features.encoder import NO_TARGET
from rayrec.tasks.session.inputs import SessionInputs
from rayrec.tasks.session.metrics import SessionComparison, metric_names, rank_gains
from rayrec.tasks.session.popularity import PopularItems

if TYPE_CHECKING:
    from rayrec.tasks.checks import TaskChecks

DEFAULT_TOP_K = 20
_NEVER = np.iinfo(np.int32).max  # the rank of an item that the model does not know


class SessionBatch(NamedTuple):
    """Sessions with the items that follow them."""

    clicks: Clicks
    items: torch.Tensor
    """The targets and then, for a sampled softmax, the shared negatives."""
    accidental_hits: torch.Tensor | None
    """For a sampled softmax: for each target, the negative that is the same item, or -1."""
    num_targets: int


class SessionTask(Task[SessionBatch]):
    """The next item of a session, ranked among all items."""

    features_type = SessionFeatures
    model_types: ClassVar[Mapping[str, type[Settings]]] = {
        "causal_attention": CausalAttentionConfig,
        "srgnn": SRGNNConfig,
    }
    model_family = SessionModelConfig
    recommends = True

    features: SessionFeatures
    model: SessionModelConfig
    inputs: SessionInputs

    def __init__(
        self,
        features: SessionFeatures,
        model: SessionModelConfig,
        embeddings: EmbeddingsConfig,
        fitted_state: FittedState,
        weighted_metrics: bool = True,
    ) -> None:
        if embeddings != EmbeddingsConfig():
            raise ValueError("a session model's items are dense weights: set model.dim and optimizer, not embeddings")
        super().__init__(features, model, embeddings, fitted_state, weighted_metrics)
        self.inputs = SessionInputs(features, fitted_state, model.causal, model.needs_graphs)
        self.vocabulary = self.inputs.vocabulary
        self.higher_is_better = dict.fromkeys(metric_names(features.k), True)

    def build_model(self) -> nn.Module:
        return self.model.build(len(self.vocabulary), self.features.max_length)

    def freeze(self, model: nn.Module) -> None:
        assert isinstance(model, SessionModel)
        model.freeze()

    def collate(self, rows: Rows, seed: StepSeed) -> SessionBatch:
        if "targets" in rows:  # of a causal model, with a target after each click
            wanted = np.flatnonzero(rows["targets"].values != NO_TARGET)
            clicks = _collate_clicks(rows, wanted)
            targets = rows["targets"].values[wanted].astype(np.int64)
        else:
            clicks = _collate_clicks(rows)
            targets = rows["target"].astype(np.int64)
        if not 0 < self.model.negatives < len(self.vocabulary):
            return SessionBatch(clicks, torch.from_numpy(targets), None, len(targets))
        # Every rank draws the same negatives, so the loss does not depend on how the batch is divided.
        negatives = np.random.default_rng(seed).choice(len(self.vocabulary), self.model.negatives, replace=False)
        negatives.sort()
        places = np.minimum(negatives.searchsorted(targets), len(negatives) - 1)
        accidental_hits = torch.from_numpy(np.where(negatives[places] == targets, places, -1))
        items = torch.from_numpy(np.concatenate([targets, negatives]))
        return SessionBatch(clicks, items, accidental_hits, len(targets))

    def loss(self, network: Network, batch: SessionBatch) -> torch.Tensor:
        model = _model_of(network)
        sessions = network.forward(batch.clicks)
        # The products with the items are most of a GPU's work. A CPU's stay in fp32, as do all that rank items.
        in_precision = nullcontext() if sessions.is_cpu else network.autocast()
        if batch.accidental_hits is None:
            items = model.item_vectors()
            with in_precision:
                return full_softmax_loss(sessions, items, batch.items)
        positives, negatives = model.item_vectors(batch.items).split([batch.num_targets, self.model.negatives])
        with in_precision:
            return sampled_softmax_loss(sessions, positives, negatives, batch.accidental_hits, len(self.vocabulary))

    def eval_step(self, network: Network, rows: Rows) -> Rows:
        """The rank of each target, by the model and by popularity.

        A session with no known click gets the popular items. An unknown target is a miss.
        """
        targets = rows["target"].astype(np.int64)
        popular = np.where(targets >= 0, self.vocabulary.popularity_ranks[targets], _NEVER)
        scored = np.flatnonzero((targets >= 0) & (rows["clicks"].lengths > 0))
        sessions = self._sessions(network, take_rows(rows, scored))
        ranks = popular.copy()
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
        """The top `items` with their `scores`, which are probabilities over all items, or those of PopularItems."""
        k = self._top_k(options)
        has_clicks = rows["clicks"].lengths > 0
        items = np.empty((len(has_clicks), k), np.int64)
        scores = np.empty((len(has_clicks), k), np.float32)
        if not has_clicks.all():
            items[~has_clicks], scores[~has_clicks] = PopularItems.of(self.vocabulary.clicks, k)
        scored = np.flatnonzero(has_clicks)
        rows = take_rows(rows, scored)
        to_device = network.group.to_device
        for block, logits in score_blocks(self._sessions(network, rows), _model_of(network).item_vectors()):
            probabilities = logits.softmax(1)
            if options.exclude_seen:
                seen = rows["seen"][block]
                probabilities[to_device(seen.row_numbers()), to_device(seen.values.astype(np.int64))] = -1
            top = probabilities.topk(k)
            items[scored[block]] = top.indices.cpu().numpy()
            scores[scored[block]] = top.values.cpu().numpy()
        offered = ~(scores < 0)  # fewer than k where nearly all items were seen
        offsets = Ragged.of_lengths(offered.sum(1), items).offsets.astype(np.int32)
        columns = {"items": self.vocabulary.original_ids(items[offered]), "scores": pa.array(scores[offered])}
        return {name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()}

    def comparison(self, other: Self) -> SessionComparison:
        return SessionComparison([*self.features.k, *other.features.k])

    def export_graph(self, network: Network, options: PredictOptions) -> SessionGraph:
        return SessionGraph(network, self.inputs, self._top_k(options))

    def checks(self) -> "TaskChecks":
        checks = super().checks()
        checks.floats_per_item = self.model.dim
        return checks

    @classmethod
    def draft_config(cls, data: DataConfig, options: DraftOptions) -> Draft:
        from rayrec.tasks.session.drafting import draft_config

        return draft_config(data, options)

    def _top_k(self, options: PredictOptions) -> int:
        return min(options.top_k or DEFAULT_TOP_K, len(self.vocabulary))

    def _sessions(self, network: Network, rows: Rows) -> torch.Tensor:
        """The vector of each row's session, after its last click."""
        return network.forward(network.to_device(_collate_clicks(rows)))


def _collate_clicks(rows: Rows, wanted: np.ndarray | None = None) -> Clicks:
    """A model's input, for predicting the next item after the `wanted` clicks; by default after each row's last."""
    clicks = rows["clicks"]
    if wanted is None:
        wanted = clicks.offsets[1:] - 1
    positions = clicks.positions()
    arrays = [clicks.values.astype(np.int64), clicks.row_numbers(), positions, wanted]
    items, sessions, places, outputs = map(torch.from_numpy, arrays)
    graph = {name: torch.from_numpy(rows[name].values) for name in ("nodes", "edge_weights") if name in rows}
    num_pairs = int(positions[wanted].sum()) + len(wanted)
    return Clicks(items, sessions, places, outputs, graph.get("nodes"), graph.get("edge_weights"), num_pairs)


def _model_of(network: Network) -> SessionModel:
    assert isinstance(network.model, SessionModel)
    return network.model
