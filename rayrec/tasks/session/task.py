"""Predicting the next item of a session."""

from collections.abc import Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
import pyarrow as pa
import torch
from torch import nn

from rayrec.data.config import DataConfig
from rayrec.data.preparation import FittedState
from rayrec.data.ragged import Ragged
from rayrec.data.rows import Rows, slice_rows, take_rows
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.routing import deduplicate
from rayrec.embeddings.spec import TableSpec
from rayrec.inspection.draft import Draft, DraftOptions
from rayrec.models.session import (
    Clicks,
    InputSizes,
    NextItemConfig,
    SequenceModelConfig,
    SessionModel,
    SessionModelConfig,
)
from rayrec.models.session.causal_attention import CausalAttentionConfig
from rayrec.models.session.hstu import HSTUConfig
from rayrec.models.session.sasrec import SASRecConfig
from rayrec.models.session.srgnn import SRGNNConfig
from rayrec.settings import Settings
from rayrec.tasks.base import Metrics, PredictOptions, StepSeed, Task
from rayrec.tasks.catalogue.metrics import POPULAR_RANK, RANK, TOP, RankingComparison, RankingMetrics
from rayrec.tasks.catalogue.popularity import Popularity
from rayrec.tasks.catalogue.recommender import DEFAULT_TOP_K
from rayrec.tasks.catalogue.search import Catalogue, KeptVectors
from rayrec.tasks.catalogue.softmax import CatalogueSoftmax, softmax_loss
from rayrec.tasks.network import Network
from rayrec.tasks.session.batch import SessionBatch, clicks_so_far, collate_clicks, later_targets
from rayrec.tasks.session.export import SessionGraph
from rayrec.tasks.session.features.config import SessionFeatures
from rayrec.tasks.session.features.details import NUM_GAPS
from rayrec.tasks.session.features.encoder import NO_TARGET
from rayrec.tasks.session.inputs import SessionInputs
from rayrec.tasks.session.items import ItemVectors
from rayrec.tasks.session.recommender import SessionRecommender

if TYPE_CHECKING:
    from rayrec.tasks.checks import TaskChecks

METRICS = ("hr", "mrr", "ndcg")
_CLICKS_AT_ONCE = {"cpu": 2**13, "cuda": 2**18}  # in scoring, which bounds the model's activations
_PLACEMENT_KEYS = {"placement", "disk_dir", "cache_rows", "replicate_below"}


class SessionTask(Task[SessionBatch]):
    """The next item of a session, ranked among all items."""

    features_type = SessionFeatures
    model_types: ClassVar[Mapping[str, type[Settings]]] = {
        "causal_attention": CausalAttentionConfig,
        "srgnn": SRGNNConfig,
        "sasrec": SASRecConfig,
        "hstu": HSTUConfig,
    }
    model_family = NextItemConfig
    recommends = True

    features: SessionFeatures
    model: SequenceModelConfig | SessionModelConfig
    inputs: SessionInputs

    def __init__(
        self,
        features: SessionFeatures,
        model: SequenceModelConfig | SessionModelConfig,
        embeddings: EmbeddingsConfig,
        fitted_state: FittedState,
        weighted_metrics: bool = True,
    ) -> None:
        if embeddings.model_dump(exclude=_PLACEMENT_KEYS) != EmbeddingsConfig().model_dump(exclude=_PLACEMENT_KEYS):
            raise ValueError(
                "for a session model's items, set model.dim and optimizer or model.item_optimizer. "
                "Of embeddings, only the keys that place a table apply"
            )
        if (features.time_gaps or features.event_types) and not model.reads_details:
            raise ValueError(f"{model.name} reads no features.time_gaps or features.event_types; sasrec and hstu do")
        super().__init__(features, model, embeddings, fitted_state, weighted_metrics)
        self.inputs = SessionInputs(features, fitted_state, model.causal, model.needs_graphs)
        self.vocabulary = self.inputs.vocabulary
        self.items = ItemVectors(
            model, len(self.vocabulary), self.inputs.attributes if features.item_features else None
        )
        if features.item_features and not self.items.in_table:
            raise ValueError(
                "features.item_features needs a model whose items are in a table: model.item_storage=table"
            )
        self.popularity = Popularity(self.vocabulary.clicks)
        self._softmax = CatalogueSoftmax(model, self.vocabulary.clicks)
        self._metrics = RankingMetrics(METRICS, features.k)
        self.higher_is_better = dict.fromkeys(self._metrics.names, True)

    def tables(self) -> list[TableSpec]:
        return self.items.tables(self.optimizer)

    def build_model(self) -> nn.Module:
        features = self.features
        if isinstance(self.model, SessionModelConfig):
            return self.model.build(len(self.vocabulary), features.max_length)
        num_types = 1 + len(features.event_types) if features.event_types else 0
        model = self.model.build(InputSizes(features.max_length, NUM_GAPS if features.time_gaps else 0, num_types))
        self.items.add_dense_weights(model)
        return model

    def freeze(self, model: nn.Module) -> None:
        if isinstance(model, SessionModel):
            model.freeze()
        model.kept_vectors = KeptVectors()  # type: ignore[assignment]

    def collate(self, rows: Rows, seed: StepSeed) -> SessionBatch:
        if "targets" in rows:  # of a causal model, with a target after each click
            wanted = np.flatnonzero(rows["targets"].values != NO_TARGET)
            clicks = collate_clicks(rows, wanted)
            chance = self.model.look_ahead
            targets = (later_targets(rows, chance, seed) if chance else rows["targets"].values)[wanted]
        else:
            clicks = collate_clicks(rows)
            targets = rows["target"]
        clicked = clicks.items.numpy()
        items, candidates = self._softmax.candidates(targets, seed, clicked if self.features.exclude_seen else None)
        if not candidates.is_sampled:
            return SessionBatch(clicks, self.items.wanted(None), clicks.items, None, candidates, len(targets))
        distinct = deduplicate(np.concatenate([clicked, items]))
        click_places, places = torch.from_numpy(distinct.inverse[:, 0]).split([len(clicked), len(items)])
        wanted_items = self.items.wanted(distinct.keys, to_train=True)
        return SessionBatch(clicks, wanted_items, click_places, places, candidates, len(targets))

    def loss(self, network: Network, batch: SessionBatch) -> torch.Tensor:
        vectors = self.items.vectors(network, batch.items)
        sessions = _forward(network, batch.clicks, vectors.index_select(0, batch.click_places))
        if batch.candidate_places is not None:
            vectors = vectors.index_select(0, batch.candidate_places)
        seen = clicks_so_far(batch.clicks) if self.features.exclude_seen else None
        return softmax_loss(network, sessions, vectors, batch.candidates, seen)

    def eval_step(self, network: Network, rows: Rows) -> Rows:
        """The rank of each target, by the model and by popularity, and the model's top items.

        A session with no known click gets the popular items. An unknown target is a miss.
        """
        targets = Ragged(np.arange(len(rows["target"]) + 1), rows["target"])
        k = min(max(self.features.k), len(self.vocabulary))
        popular_ranks = self.popularity.ranks(targets, rows.get("seen")).values
        ranks, top = popular_ranks.copy(), np.tile(self.popularity.top(k).astype(np.int32), (len(targets), 1))
        scored = np.flatnonzero(rows["clicks"].lengths > 0)
        rows, catalogue = take_rows(rows, scored), self.items.catalogue(network)
        found = catalogue.search(self._sessions(network, catalogue, rows), k, targets.take(scored), rows.get("seen"))
        ranks[scored], top[scored] = found.ranks.values, found.items
        return {RANK: ranks, POPULAR_RANK: popular_ranks, TOP: top}

    def metrics(self, observed: Rows) -> Metrics:
        return self._metrics.of(observed, len(self.vocabulary))

    def predict(self, network: Network, rows: Rows, options: PredictOptions) -> dict[str, pa.Array | np.ndarray]:
        """The top `items` with their `scores`: probabilities, or shares of all clicks if no click is known."""
        return self.recommender().predict(network, rows, options)

    def recommender(self) -> SessionRecommender:
        return SessionRecommender(self.features, self.vocabulary, self.items, self.popularity, self._sessions)

    def comparison(self, other: Self) -> RankingComparison:
        return RankingComparison(self._metrics, other._metrics)

    def export_graph(self, network: Network, options: PredictOptions) -> SessionGraph:
        return SessionGraph(network, self.inputs, self.items, self._top_k(options))

    def checks(self) -> "TaskChecks":
        from rayrec.tasks.session.check import SessionChecks

        return SessionChecks(self.inputs, self.tables(), self.model.dim)

    @classmethod
    def draft_config(cls, data: DataConfig, options: DraftOptions) -> Draft:
        from rayrec.tasks.session.drafting import draft_config

        return draft_config(data, options)

    def _top_k(self, options: PredictOptions) -> int:
        return min(options.top_k or DEFAULT_TOP_K, len(self.vocabulary))

    def _sessions(self, network: Network, catalogue: Catalogue, rows: Rows) -> torch.Tensor:
        """The vector of each row's session, after its last click. It is a collective."""
        offsets = rows["clicks"].offsets
        distinct = deduplicate(rows["clicks"].values)
        vectors, places = catalogue.vectors_of(distinct.keys), network.group.to_device(distinct.inverse[:, 0])
        # The rows go through the model in parts with about equally many clicks.
        firsts = offsets.searchsorted(np.arange(0, offsets[-1], _CLICKS_AT_ONCE[network.group.device.type]))
        sessions = [vectors[:0]]
        for start, stop in pairwise(np.unique([*firsts, len(offsets) - 1]).tolist()):
            clicks = network.to_device(collate_clicks(slice_rows(rows, start, stop)))
            sessions.append(_forward(network, clicks, vectors[places[offsets[start] : offsets[stop]]]))
        return torch.cat(sessions)


def _forward(network: Network, clicks: Clicks, vectors: torch.Tensor) -> torch.Tensor:
    """The model's vector after each wanted click, given the clicks' item `vectors`."""
    return network.forward(clicks) if isinstance(network.model, SessionModel) else network.forward(clicks, vectors)
