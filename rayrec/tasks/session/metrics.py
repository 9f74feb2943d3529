"""Metrics of the rank at which the next item was offered."""

from collections.abc import Iterator, Sequence

import numpy as np


def rank_gains(ranks: np.ndarray, cutoffs: Sequence[int]) -> Iterator[tuple[str, np.ndarray]]:
    """Each metric's name, and its value on every example."""
    ranks = ranks.astype(np.float64)
    for k in cutoffs:
        hits = ranks <= k
        yield f"hr@{k}", hits.astype(np.float64)
        yield f"mrr@{k}", hits / ranks
        yield f"ndcg@{k}", hits / np.log2(ranks + 1)
