"""The contract of a task that recommends by dot products, and the `predict` that all such tasks share.

A task that returns a `Recommender` from `Task.recommender` gets `rayrec embed`, the approximate index, and lists of
allowed and excluded items.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from rayrec.data.ragged import Ragged
from rayrec.data.rows import Rows
from rayrec.ops.ranking import NO_ITEM
from rayrec.tasks.base import PredictOptions
from rayrec.tasks.catalogue.approximate import ApproximateSearch
from rayrec.tasks.catalogue.offered import ItemSet, Offered
from rayrec.tasks.catalogue.popularity import Popularity
from rayrec.tasks.catalogue.search import Catalogue, Found
from rayrec.tasks.network import Network

DEFAULT_TOP_K = 20


class Queries(NamedTuple):
    """What a model makes of some sessions or users."""

    is_known: np.ndarray
    """For each row, whether the model knows anything about it. The other rows are offered the popular items."""
    vectors: torch.Tensor
    """[known rows, dim], in fp32 and on the device. The dot product with an item's vector is that item's logit, so any
    temperature, norm or bias is a part of the two vectors."""
    seen: Ragged
    """For each row, known or not, the item numbers that `exclude_seen` leaves out."""


class Recommender(ABC):
    """A trained task's items and queries, as vectors. Items are numbered from 0."""

    popularity: Popularity
    item_column: str
    """The name of the column of item ids."""
    query_columns: Sequence[str]
    """The names that a column of query ids may have. `embed` copies the first that its input has."""
    history_column: str | None = None
    """The input column that lists the items of a session or user, if there is one."""
    times_column: str | None = None
    """The input column that lists the times of those items, if there is one."""
    gives_probabilities: bool = False
    """Whether a score is the softmax of the logits over all items, and not the logit itself."""
    never_repeats: bool = False
    """Whether seen items are always left out, of the softmax too, since training gave their logits no meaning."""
    prepares_queries: bool = False
    """Whether the files that `TaskInputs.prepare` writes hold rows for `predict`. If so, they measure an index."""

    @abstractmethod
    def item_ids(self, numbers: np.ndarray) -> pa.Array:
        """The user's own ids of these items."""

    @abstractmethod
    def item_numbers(self, ids: pa.Array, name: str) -> np.ndarray:
        """The number of each id, however it is stored, or -1 if it is unknown. An error calls the ids `name`."""

    @abstractmethod
    def catalogue(self, network: Network) -> Catalogue:
        """The vectors of all items."""

    @abstractmethod
    def queries(self, network: Network, rows: Rows) -> Queries:
        """The vectors of rows that were encoded for `predict`."""

    def described_items(self, network: Network, rows: Rows) -> torch.Tensor:
        """For a task with an `inputs.item_encoder`: the vectors of the items in its rows, which may be new ones."""
        raise NotImplementedError

    @property
    def num_items(self) -> int:
        return len(self.popularity.counts)

    def predict(self, network: Network, rows: Rows, options: PredictOptions) -> dict[str, pa.Array | np.ndarray]:
        """Each row's top `items` and their `scores`. The lists are shorter than asked for where too few are left."""
        k = min(options.top_k or DEFAULT_TOP_K, self.num_items)
        allowed, skipped = options.offered or Offered()
        depth = min(k + len(skipped), self.num_items if allowed is None else len(allowed))
        queries = self.queries(network, rows)
        is_known = queries.is_known
        items = np.full((len(is_known), depth), NO_ITEM)
        scores = np.zeros(items.shape, np.float32)

        def excluded_for(are_wanted: np.ndarray) -> Ragged | None:
            return queries.seen.take(np.flatnonzero(are_wanted)) if options.exclude_seen or self.never_repeats else None

        if depth and not is_known.all():
            popular = self._most_popular(depth, excluded_for(~is_known), allowed)
            items[~is_known], scores[~is_known] = popular, self.popularity.shares(popular)
        if depth and is_known.any():
            catalogue = self.catalogue(network)
            found = self._search(
                catalogue, queries.vectors, depth, excluded_for(is_known), allowed, options.approximate
            )
            items[is_known] = found.items
            scores[is_known] = found.probabilities() if self.gives_probabilities else found.logits

        is_offered = items != NO_ITEM
        if len(skipped):
            is_offered &= ~np.isin(items, skipped)
            is_offered &= is_offered.cumsum(1) <= k
        offsets = pa.array(Ragged.of_lengths(is_offered.sum(1), items).offsets, pa.int32())
        columns = {"items": self.item_ids(items[is_offered]), "scores": pa.array(scores[is_offered])}
        return {name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()}

    def _most_popular(self, k: int, excluded: Ragged | None, allowed: ItemSet | None) -> np.ndarray:
        """The `k` most popular of the `allowed` items: [k], or [lists, k] without each list of `excluded` ones."""
        if allowed is None:
            return self.popularity.top(k) if excluded is None else self.popularity.top_without(k, excluded)
        among = Popularity(self.popularity.counts[allowed.numbers])
        if excluded is None:
            return allowed.numbers[among.top(k)]
        places = among.top_without(k, Ragged(excluded.offsets, allowed.places_of(excluded.values)))
        return np.where(places == NO_ITEM, NO_ITEM, allowed.numbers[places])

    def _search(
        self,
        catalogue: Catalogue,
        queries: torch.Tensor,
        k: int,
        excluded: Ragged | None,
        allowed: ItemSet | None,
        index: ApproximateSearch | None,
    ) -> Found:
        """The top `k` of the `allowed` items. The softmax is over all items, so a list does not change the scores."""
        totals, excluded_in_totals = self.gives_probabilities, not self.never_repeats
        if index:
            return index.search(catalogue, queries, k, excluded, allowed, totals, excluded_in_totals)
        if allowed is None:
            return catalogue.search(queries, k, None, excluded, totals, excluded_in_totals)
        found = replace(catalogue, allowed=allowed.numbers).search(queries, k, None, excluded)
        if not totals:
            return found
        over_all = catalogue.search(queries, 0, None, excluded, totals, excluded_in_totals)
        return found._replace(log_totals=over_all.log_totals)
