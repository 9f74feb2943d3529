"""A trained session model as item vectors and session vectors."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import torch

from rayrec.data.rows import Rows, take_rows
from rayrec.tasks.catalogue.popularity import Popularity
from rayrec.tasks.catalogue.recommender import Queries, Recommender
from rayrec.tasks.catalogue.search import Catalogue
from rayrec.tasks.catalogue.vocabulary import Vocabulary, item_text
from rayrec.tasks.network import Network
from rayrec.tasks.session.features.config import SessionFeatures
from rayrec.tasks.session.features.details import TIMES
from rayrec.tasks.session.features.grouping import SESSION
from rayrec.tasks.session.items import ItemVectors


class SessionRecommender(Recommender):
    """Scores are probabilities. A session is known if any of its clicks is on a known item."""

    gives_probabilities = True
    prepares_queries = True  # which spares grouping a log all over again

    def __init__(
        self,
        features: SessionFeatures,
        vocabulary: Vocabulary,
        items: ItemVectors,
        popularity: Popularity,
        sessions: Callable[[Network, Catalogue, Rows], torch.Tensor],
    ) -> None:
        """`sessions` gives the vectors of rows that have clicks."""
        self.popularity = popularity
        self.never_repeats = features.exclude_seen
        self.item_column = features.events.item or "item"
        self.history_column = features.items
        self.times_column = TIMES if features.time_gaps else None
        self.query_columns = [*filter(None, [features.events.session]), SESSION, "session_id", "user", "user_id"]
        self._spelling = features.spelling
        self._vocabulary = vocabulary
        self._items = items
        self._sessions = sessions

    def item_ids(self, numbers: np.ndarray) -> pa.Array:
        return self._vocabulary.original_ids(numbers)

    def item_numbers(self, ids: pa.Array, name: str) -> np.ndarray:
        return self._vocabulary.numbers(item_text(ids, name, self._spelling))

    def catalogue(self, network: Network) -> Catalogue:
        return self._items.catalogue(network)

    def queries(self, network: Network, rows: Rows) -> Queries:
        has_clicks = rows["clicks"].lengths > 0
        known = rows if has_clicks.all() else take_rows(rows, np.flatnonzero(has_clicks))
        return Queries(has_clicks, self._sessions(network, self.catalogue(network), known), rows["seen"])
