"""The baseline that offers everyone the most popular items. It also serves a query of which nothing is known."""

from functools import cached_property

import numpy as np

from rayrec.data.ragged import Ragged
from rayrec.ops.ranking import NO_ITEM
from rayrec.tasks.catalogue.search import NEVER, are_among


class Popularity:
    """The items in the order of how often training met them."""

    def __init__(self, counts: np.ndarray) -> None:
        self.counts = counts
        self._top = np.zeros(0, np.int64)

    def top(self, k: int) -> np.ndarray:
        """The `k` most popular items, or all if there are fewer. Of items that tie, the lower number comes first."""
        if len(self._top) < min(k, len(self.counts)):
            self._top = np.argsort(-self.counts, kind="stable")[:k].copy()
        return self._top[:k]

    def top_without(self, k: int, excluded: Ragged) -> np.ndarray:
        """For each list of `excluded` items, the `k` most popular others, [lists, k]. NO_ITEM fills what is left."""
        depths = np.minimum(k + excluded.lengths, len(self.counts))
        tried = Ragged.of_ranges(self.top(int(depths.max(initial=0))), np.zeros_like(depths), depths)
        is_left = ~are_among(tried, excluded)
        left = Ragged.of_lengths(np.bincount(tried.row_numbers()[is_left], minlength=len(tried)), tried.values[is_left])
        places = left.positions()
        items = np.full((len(excluded), k), NO_ITEM)
        items[left.row_numbers()[places < k], places[places < k]] = left.values[places < k]
        return items

    def shares(self, items: np.ndarray) -> np.ndarray:
        """Each item's share of all that training met."""
        return (self.counts[items] / self._total).astype(np.float32)

    def ranks(self, targets: Ragged, excluded: Ragged | None = None) -> Ragged:
        """The rank of each target, as `Found.ranks` has it. Items that tie all get the worst of their ranks."""
        is_offered = targets.values >= 0
        ranks = self._ranks[targets.values].astype(np.int64)
        if excluded is not None:
            is_offered &= ~are_among(targets, excluded)
            cells = np.unique(((excluded.row_numbers() << 32) + excluded.values)[excluded.values >= 0])
            # Sorted by row and then by rank, so that those before a target lie in one span.
            keys = np.sort((cells >> 32 << 32) + self._ranks[cells & 0xFFFFFFFF])
            row_starts = targets.row_numbers() << 32
            ranks -= keys.searchsorted(row_starts + ranks, "right") - keys.searchsorted(row_starts)
        return Ragged(targets.offsets, np.where(is_offered, ranks, NEVER).astype(np.int32))

    @cached_property
    def _total(self) -> int:
        return int(self.counts.sum())

    @cached_property
    def _ranks(self) -> np.ndarray:
        return (len(self.counts) - np.searchsorted(np.sort(self.counts), self.counts)).astype(np.int32)
