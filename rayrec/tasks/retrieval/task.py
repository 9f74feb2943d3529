"""Finding a user's items among all items."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import nn
from torch.nn.functional import pad

from rayrec.data.config import DataConfig
from rayrec.data.preparation import FittedState
from rayrec.data.ragged import Ragged
from rayrec.data.rows import Rows, take_rows
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.spec import TableSpec
from rayrec.errors import UserError
from rayrec.inspection.draft import Draft, DraftOptions
from rayrec.models.retrieval.two_tower import TwoTowerConfig
from rayrec.ops.ranking import NO_ITEM
from rayrec.ops.set_softmax import Cells, set_softmax_loss
from rayrec.settings import Settings
from rayrec.tasks.base import Metrics, PredictOptions, StepSeed, Task
from rayrec.tasks.catalogue.metrics import POPULAR_RANK, RANK, TOP, RankingComparison, RankingMetrics
from rayrec.tasks.catalogue.popularity import Popularity
from rayrec.tasks.catalogue.recommender import DEFAULT_TOP_K, Queries, Recommender
from rayrec.tasks.catalogue.search import Catalogue, KeptVectors
from rayrec.tasks.catalogue.softmax import CatalogueSoftmax
from rayrec.tasks.catalogue.vocabulary import item_text
from rayrec.tasks.network import Network
from rayrec.tasks.retrieval.config import RetrievalFeatures
from rayrec.tasks.retrieval.cooccurrence import cooccurrence_vectors
from rayrec.tasks.retrieval.inputs import RetrievalInputs
from rayrec.tasks.retrieval.known import filtered, no_items, united
from rayrec.tasks.retrieval.queries import HISTORY, ITEM, TARGETS, USER
from rayrec.tasks.retrieval.sampling import StepDraws, divide, some_items
from rayrec.tasks.retrieval.towers import part_of, tower_encoder
from rayrec.tasks.retrieval.vectors import Histories, Lookup, TowerBatch, TowerTables

if TYPE_CHECKING:  # training needs neither
    from rayrec.tasks.retrieval.check import RetrievalChecks
    from rayrec.tasks.retrieval.export import RetrievalGraph


class QueryBatch(NamedTuple):
    """Users, and the items that their histories and any loss need."""

    lookup: Lookup
    users: TowerBatch
    items: TowerBatch
    histories: Histories


class RetrievalBatch(NamedTuple):
    """Queries with their targets. The negatives are the first of the items. See `set_softmax_loss`."""

    queries: QueryBatch
    negative_biases: torch.Tensor
    targets: Cells
    target_biases: torch.Tensor
    left_out: Cells
    num_targets: int


class RetrievalTask(Task[RetrievalBatch]):
    """A user's items, ranked among all items by the product of two vectors.

    Those vectors are one wider than `model.dim`: the last place holds the term for popularity.
    """

    features_type = RetrievalFeatures
    model_types: ClassVar[Mapping[str, type[Settings]]] = {"two_tower": TwoTowerConfig}
    recommends = True

    features: RetrievalFeatures
    model: TwoTowerConfig
    inputs: RetrievalInputs

    def __init__(
        self,
        features: RetrievalFeatures,
        model: TwoTowerConfig,
        embeddings: EmbeddingsConfig,
        fitted_state: FittedState,
        weighted_metrics: bool = True,
    ) -> None:
        super().__init__(features, model, embeddings, fitted_state, weighted_metrics)
        self.inputs = RetrievalInputs(features, fitted_state)
        self.users, self.items = self.inputs.users, self.inputs.items
        self.vocabulary = self.items.vocabulary
        self.popularity = Popularity(self.vocabulary.clicks)
        self.ranking = RankingMetrics(("recall", "ndcg"), features.k)
        self.higher_is_better = dict.fromkeys(self.ranking.names, True)
        of_users, of_items = (
            tower_encoder(features, "user", fitted_state),
            tower_encoder(features, "item", fitted_state),
        )
        num_users = len(self.users) if model.user_ids else None
        self.user_tables = TowerTables("user", num_users, model.dim, of_users, embeddings)
        self.item_tables = TowerTables("item", self.items.num_trained, model.dim, of_items, embeddings)
        self._check_sections()
        if len(self.users) and not (model.user_ids or of_users) and self.users.trained.lengths.max() < 2:
            raise UserError(
                f"No user has two items to train on, so there is no history to learn from. Is {features.user} the "
                "column of the user (features.user)? If so, describe the users in features.user_features."
            )

    def _check_sections(self) -> None:
        """Raise ValueError if the `features`, `model` and `embeddings` sections do not fit together."""
        embeddings = self.embeddings
        if embeddings.min_count > 1 or embeddings.max_rows or embeddings.replicate_below:
            raise ValueError("embeddings.min_count, max_rows and replicate_below are for click models")
        if shared := {spec.name for spec in self.user_tables.specs} & {spec.name for spec in self.item_tables.specs}:
            raise ValueError(f"both towers have a field named {min(shared)}. Rename one, and give it its `columns`")
        if not (self.model.history_share or self.model.user_ids or self.user_tables.encoder):
            raise ValueError("model.history_share=0 needs model.user_ids=true or features.user_features")

    def tables(self) -> list[TableSpec]:
        of_ids, *of_fields = self.item_tables.specs
        if self.model.init == "cooccurrence" and self.items.num_trained:
            of_ids = replace(of_ids, given_rows=partial(cooccurrence_vectors, self.users.trained, self.model.dim))
        return [of_ids, *of_fields, *self.user_tables.specs]

    def build_model(self) -> nn.Module:
        return self.model.build(self.user_tables.width, self.item_tables.width)

    def freeze(self, model: nn.Module) -> None:
        model.kept_vectors = KeptVectors()  # type: ignore[assignment]

    # Training

    def collate(self, rows: Rows, seed: StepSeed) -> RetrievalBatch:
        model, users, draws = self.model, rows[USER], StepDraws(seed)
        seen = some_items(self.users.trained, users, draws)
        history, targets = divide(users, seen, rows[TARGETS], model.history_share, draws)
        user_draws = draws.of("user", users)
        has_id = user_draws >= (model.id_dropout if model.history_share or self.user_tables.encoder else 0)
        if self.user_tables.encoder:  # some pass for new users, of whom only the features are known
            history = filtered(history, (user_draws >= model.id_dropout / 2)[history.row_numbers()])
        targets = filtered(targets, self._is_described(has_id, history)[targets.row_numbers()])

        negatives, log_weights = self._negatives(seed)
        items, (history, target_places) = _places_after(negatives, [history, targets])
        is_shown = np.ones(len(items), bool)
        if self.item_tables.encoder:
            is_shown = draws.of("item", items) >= model.id_dropout
        return RetrievalBatch(
            self._queries(rows, has_id, items, is_shown, history),
            torch.from_numpy(model.popularity * self._log_counts[negatives] + log_weights),
            Cells.of(target_places),
            torch.from_numpy(model.popularity * self._log_counts[targets.values]),
            Cells.of(_places_among(negatives, united(seen, targets))),
            len(targets.values),
        )

    def loss(self, network: Network, batch: RetrievalBatch) -> torch.Tensor:
        users, items = self._directions(network, batch.queries)
        with network.autocast():
            return set_softmax_loss(self.model.scale * users, items, *batch[1:5])

    def _negatives(self, seed: StepSeed) -> tuple[np.ndarray, np.ndarray]:
        """A step's distinct negatives, ascending, and for each the logarithm of how many items it stands for."""
        negatives, candidates = self._softmax.candidates(np.zeros(0, np.int64), seed)
        log_weights = np.full(len(negatives), np.log(candidates.num_items / len(negatives)), np.float32)
        if candidates.log_weights is not None:
            log_weights += candidates.log_weights.numpy()
        counts_at_all = np.isfinite(log_weights)  # the first draw of an item counts for its later ones
        return negatives[counts_at_all], log_weights[counts_at_all]

    @cached_property
    def _softmax(self) -> CatalogueSoftmax:
        """An item that was not trained on is never a negative either, or the model would learn to shun new ones."""
        return CatalogueSoftmax(self.model, self.vocabulary.clicks[: self.items.num_trained])

    # Vectors

    def catalogue(self, network: Network) -> Catalogue:
        """All items. Its `blocks` give their numbers and vectors, and `vocabulary.original_ids` the user's own ids."""
        kept = getattr(network.model, "kept_vectors", None)
        return Catalogue(len(self.items), partial(self._vectors_of_known, network), network.group, kept=kept)

    def item_vectors(self, network: Network, rows: Rows) -> torch.Tensor:
        """The vectors [rows, dim + 1] of items, known or not, that `inputs.item_encoder` has encoded."""
        numbers = rows[ITEM]
        was_trained = (numbers >= 0) & (numbers < self.items.num_trained)
        lookup, batch = self.item_tables.collate(numbers, was_trained, part_of("item", rows))
        inputs = self.item_tables.inputs(network.tables.lookup(lookup), network.to_device(batch))
        log_counts = np.where(was_trained, self._log_counts[numbers], 0).astype(np.float32)
        return torch.cat([network.forward("item", inputs), network.group.to_device(log_counts[:, None])], 1).detach()

    def query_vectors(self, network: Network, rows: Rows) -> torch.Tensor:
        """The vectors [rows, dim + 1] of encoded users. That of a user of whom nothing is known ranks by popularity."""
        items, (history,) = _places_after(np.zeros(0, np.int64), [self._history(rows)])
        queries = self._queries(
            rows, self.users.were_trained(rows[USER]), items, items < self.items.num_trained, history
        )
        users, _ = self._directions(network, network.to_device(queries))
        return pad(self.model.scale * users, (0, 1), value=self.model.popularity).detach()

    def seen_items(self, rows: Rows) -> Ragged:
        """The items that each encoded user had in `data.train`, and those that their row lists."""
        seen = self.users.seen(rows[USER], rows.get(TARGETS))
        return united(seen, rows[HISTORY]) if HISTORY in rows else seen

    def is_known(self, rows: Rows) -> np.ndarray:
        """For each encoded user, whether anything is known of them. The others get the popular items."""
        return self._is_described(self.users.were_trained(rows[USER]), self._history(rows))

    def _history(self, rows: Rows) -> Ragged:
        """The items that the user tower reads."""
        return self.seen_items(rows) if self.model.history_share else no_items(len(rows[USER]))

    def _is_described(self, has_id: np.ndarray, items: Ragged) -> np.ndarray:
        return (items.lengths > 0) | (has_id & self.model.user_ids) | (self.user_tables.encoder is not None)

    def _vectors_of_known(self, network: Network, items: np.ndarray) -> torch.Tensor:
        features = {f"item/{name}": array for name, array in take_rows(self.items.features, items).items()}
        return self.item_vectors(network, {ITEM: items} | features)

    def _queries(
        self, rows: Rows, has_id: np.ndarray, items: np.ndarray, item_has_id: np.ndarray, history: Ragged
    ) -> QueryBatch:
        """The host's part of finding the vectors of users and of `items`, among which `history` has places."""
        user_lookup, users = self.user_tables.collate(rows[USER], has_id, part_of("user", rows))
        item_lookup, batch = self.item_tables.collate(items, item_has_id, take_rows(self.items.features, items))
        return QueryBatch(item_lookup | user_lookup, users, batch, Histories.of(history))

    def _directions(self, network: Network, queries: QueryBatch) -> tuple[torch.Tensor, torch.Tensor]:
        """The device's part, which gives the unit vectors of the users and of the items."""
        vectors = network.tables.lookup(queries.lookup)
        items = network.forward("item", self.item_tables.inputs(vectors, queries.items))
        inputs = self.user_tables.inputs(vectors, queries.users)
        return network.forward("user", inputs._replace(history=queries.histories.pooled(items))), items

    @cached_property
    def _log_counts(self) -> np.ndarray:
        return np.log(self.vocabulary.clicks.clip(min=1)).astype(np.float32)

    # Scoring

    def eval_step(self, network: Network, rows: Rows) -> Rows:
        """The ranks of each user's targets among the items that they have not seen. Any other target is a miss."""
        targets, seen, k = rows[TARGETS], self.seen_items(rows), max(self.features.k)
        found = self.catalogue(network).search(self.query_vectors(network, rows), k, targets, seen)
        popular = self.popularity.ranks(targets, seen)
        is_known = self.is_known(rows)
        ranks = np.where(is_known[targets.row_numbers()], found.ranks.values, popular.values)
        top = found.items.astype(np.int32)
        top[~is_known] = self.popularity.top_without(k, seen.take(np.flatnonzero(~is_known)))
        return {RANK: Ragged(targets.offsets, ranks), POPULAR_RANK: popular, TOP: top}

    def metrics(self, observed: Rows) -> Metrics:
        return self.ranking.of(observed, len(self.items))

    def predict(self, network: Network, rows: Rows, options: PredictOptions) -> dict[str, pa.Array | np.ndarray]:
        return self.recommender().predict(network, rows, options)

    def recommender(self) -> "RetrievalRecommender":
        return RetrievalRecommender(self)

    def comparison(self, other: Self) -> RankingComparison:
        return RankingComparison(self.ranking, other.ranking)

    def export_graph(self, network: Network, options: PredictOptions) -> "RetrievalGraph":
        from rayrec.tasks.retrieval.export import RetrievalGraph

        return RetrievalGraph(network, self, min(options.top_k or DEFAULT_TOP_K, len(self.items)))

    def checks(self) -> "RetrievalChecks":
        from rayrec.tasks.retrieval.check import RetrievalChecks

        return RetrievalChecks(self)

    @classmethod
    def draft_config(cls, data: DataConfig, options: DraftOptions) -> Draft:
        from rayrec.tasks.retrieval.drafting import draft_config

        return draft_config(data, options)


class RetrievalRecommender(Recommender):
    """A user's scores are logits."""

    def __init__(self, task: RetrievalTask) -> None:
        self._task = task
        self.popularity = task.popularity
        self.item_column = task.features.item
        self.history_column = task.features.history
        self.query_columns = [task.features.user]

    def item_ids(self, numbers: np.ndarray) -> pa.Array:
        return self._task.vocabulary.original_ids(numbers)

    def item_numbers(self, ids: pa.Array, name: str) -> np.ndarray:
        return self._task.vocabulary.numbers(item_text(ids, name, self._task.features.spelling))

    def catalogue(self, network: Network) -> Catalogue:
        return self._task.catalogue(network)

    def queries(self, network: Network, rows: Rows) -> Queries:
        task = self._task
        is_known = task.is_known(rows)
        vectors = task.query_vectors(network, take_rows(rows, np.flatnonzero(is_known)))
        return Queries(is_known, vectors, task.seen_items(rows))

    def described_items(self, network: Network, rows: Rows) -> torch.Tensor:
        return self._task.item_vectors(network, rows)


def _places_among(negatives: np.ndarray, lists: Ragged) -> Ragged:
    """For each list, the places of those of its items that are among the ascending `negatives`."""
    places = negatives.searchsorted(lists.values)
    return filtered(Ragged(lists.offsets, places), np.append(negatives, NO_ITEM)[places] == lists.values)


def _places_after(negatives: np.ndarray, lists: list[Ragged]) -> tuple[np.ndarray, list[Ragged]]:
    """The ascending `negatives` followed by the other items of the `lists`, and the lists as places among all these."""
    distinct, inverse = np.unique(np.concatenate([part.values for part in lists]), return_inverse=True)
    places = negatives.searchsorted(distinct)
    is_other = np.append(negatives, NO_ITEM)[places] != distinct
    places[is_other] = len(negatives) + np.arange(is_other.sum())
    by_list = np.split(places[inverse], np.cumsum([len(part.values) for part in lists]))
    items = np.concatenate([negatives, distinct[is_other]])
    return items, [Ragged(part.offsets, values) for part, values in zip(lists, by_list, strict=False)]
