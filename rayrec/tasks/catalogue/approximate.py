"""Approximate top-k: an index draws up a shortlist for a query, and the items' own vectors then rank that list.

So an item can be missed, but those that are found have their exact logits and order. Each query is searched alone,
which keeps its result independent of the rows beside it.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch

from rayrec.data.ragged import Ragged
from rayrec.ops.ranking import NO_ITEM
from rayrec.tasks.catalogue.offered import ItemSet
from rayrec.tasks.catalogue.search import Catalogue, Found

MEASURED_DEPTH = 100
"""An index's effort is chosen for finding this many items. A deeper search takes more in proportion."""
_SAMPLED_ITEMS = 2048  # which stand in for all that are not on a shortlist, in the softmax's total
_MOST_FOUND_LATE = 0.03  # of the best items on a shortlist, in its last quarter
_NONE = np.zeros(0, np.int64)


class Shortlister(Protocol):
    """An index of a catalogue's vectors."""

    def shortlist(self, query: np.ndarray, depth: int, allowed: ItemSet | None) -> np.ndarray | None:
        """Items that should hold the best `depth` of the `allowed`, likeliest first. None if it saves no work."""


class _Scored(NamedTuple):
    """Some items, ascending, with their logits for one query."""

    items: np.ndarray
    logits: np.ndarray

    def without(self, items: np.ndarray) -> "_Scored":
        """`items` must be distinct and ascending."""
        if not len(items):
            return self
        is_other = items[items.searchsorted(self.items).clip(max=len(items) - 1)] != self.items
        return _Scored(self.items[is_other], self.logits[is_other])

    def best(self, k: int) -> np.ndarray:
        """The places of the top `k`. As in exact search, a tie goes to the lower number and a NaN is left out."""
        places = np.flatnonzero(self.logits > -np.inf)
        if len(places) > k:
            logits = self.logits[places]
            places = places[logits >= np.partition(logits, -k)[-k]]
        return places[np.argsort(-self.logits[places], kind="stable")[:k]]


@dataclass
class ApproximateSearch:
    """Searches one catalogue, on one rank, with the help of its index."""

    index: Shortlister
    _sample: tuple[np.ndarray, torch.Tensor] | None = field(default=None, init=False, repr=False)

    @torch.no_grad()
    def search(
        self,
        catalogue: Catalogue,
        queries: torch.Tensor,
        k: int,
        excluded: Ragged | None = None,
        allowed: ItemSet | None = None,
        log_totals: bool = False,
        excluded_in_totals: bool = True,
    ) -> Found:
        """As `Catalogue.search` among the `allowed` items. The `log_totals` are estimates, and are over all items."""
        count = len(queries)
        no_lists = Ragged(np.zeros(count + 1, np.int64), _NONE)
        excluded = no_lists if excluded is None else excluded
        found = Found(
            ranks=no_lists,
            items=np.full((count, k), NO_ITEM),
            logits=np.full((count, k), -np.inf, np.float32),
            log_totals=np.zeros(count) if log_totals else None,
        )
        left_out = [np.unique(items[items >= 0]) for items in np.split(excluded.values, excluded.offsets[1:-1])]
        unanswered = []
        for row, query in enumerate(queries):
            listed = self._scored_shortlist(catalogue, query, k + len(left_out[row]), allowed)
            if listed is None:
                unanswered.append(row)
                continue
            offered = listed.without(left_out[row])
            best = offered.best(k)
            found.items[row, : len(best)], found.logits[row, : len(best)] = offered.items[best], offered.logits[best]
            if len(best) < k:
                unanswered.append(row)
            elif found.log_totals is not None and allowed is None:
                uncounted = _NONE if excluded_in_totals else left_out[row]
                found.log_totals[row] = self._log_total(catalogue, query, listed, uncounted)

        if unanswered:
            among = catalogue if allowed is None else replace(catalogue, allowed=allowed.numbers)
            rows = np.array(unanswered)
            with_totals = log_totals and allowed is None
            exact = among.search(queries[unanswered], k, None, excluded.take(rows), with_totals, excluded_in_totals)
            found.items[rows], found.logits[rows] = exact.items, exact.logits
            if found.log_totals is not None and exact.log_totals is not None:
                found.log_totals[rows] = exact.log_totals
        if found.log_totals is not None and allowed is not None:
            for row, query in enumerate(queries):
                uncounted = _NONE if excluded_in_totals else left_out[row]
                head = self._head(catalogue, query, found.items[row], len(uncounted))
                found.log_totals[row] = self._log_total(catalogue, query, head, uncounted)
        return found

    def _scored_shortlist(
        self, catalogue: Catalogue, query: torch.Tensor, depth: int, allowed: ItemSet | None
    ) -> _Scored | None:
        """The shortlist for a query, or None if the search should be exact.

        The index was measured on all items. Among the allowed ones the best may lie closer together than its codes can
        tell. That shows in good items near the shortlist's end, and then the shortlist is made longer.
        """
        num_best = max(depth, MEASURED_DEPTH)
        while (items := self.index.shortlist(query.cpu().numpy(), depth, allowed)) is not None:
            places = items.argsort()
            listed = _scored(catalogue, query, items[places])
            if allowed is None:
                return listed
            if np.count_nonzero(places[listed.best(num_best)] >= 0.75 * len(items)) <= _MOST_FOUND_LATE * num_best:
                return listed
            depth = 2 * max(depth, num_best)
        return None

    def _head(self, catalogue: Catalogue, query: torch.Tensor, found: np.ndarray, num_uncounted: int) -> _Scored:
        """The items that count in full in a total: the best of all, and those `found`, so that no score passes 1."""
        best = self.index.shortlist(query.cpu().numpy(), 1 + num_uncounted, None)
        return _scored(catalogue, query, np.union1d(found[found != NO_ITEM], _NONE if best is None else best))

    def _log_total(self, catalogue: Catalogue, query: torch.Tensor, head: _Scored, uncounted: np.ndarray) -> float:
        """The log of the sum of exp(logit): in full over the `head`, and over the other items from a fixed sample."""
        head = head.without(uncounted)
        items, vectors = self._sample_of(catalogue)
        tail = _Scored(items, (vectors.to(query.device) @ query).cpu().numpy()).without(head.items).without(uncounted)
        terms = head.logits.astype(np.float64)
        num_others = catalogue.num_items - len(head.items) - len(uncounted)
        if len(tail.items):
            # A sampled item stands for hundreds, so one of the best that the index has missed must not count in full.
            cap = np.partition(terms, -MEASURED_DEPTH)[-MEASURED_DEPTH] if len(terms) >= MEASURED_DEPTH else np.inf
            terms = np.concatenate([terms, np.minimum(tail.logits, cap) + np.log(num_others / len(tail.items))])
        return float(torch.from_numpy(terms).logsumexp(0))

    def _sample_of(self, catalogue: Catalogue) -> tuple[np.ndarray, torch.Tensor]:
        """Items at even steps, which follow any order by popularity, with their vectors."""
        if self._sample is None:
            count = min(_SAMPLED_ITEMS, catalogue.num_items)
            items = (2 * np.arange(count) + 1) * catalogue.num_items // (2 * count)
            self._sample = items, catalogue.vectors_of(items)
        return self._sample

    def __reduce__(self) -> tuple[type, tuple[Shortlister]]:
        """Leave the sample behind, which may be on a GPU."""
        return ApproximateSearch, (self.index,)


def _scored(catalogue: Catalogue, query: torch.Tensor, items: np.ndarray) -> _Scored:
    return _Scored(items, (catalogue.vectors_of(items) @ query).cpu().numpy())
