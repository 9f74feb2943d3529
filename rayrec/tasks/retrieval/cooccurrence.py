"""First vectors for items, which are alike where items share users.

This is randomized subspace iteration (Halko, Martinsson and Tropp, 2011) on the degree-normalised matrix of users and
items, stopped after two rounds. More rounds would leave only the few broadest tastes, which recommends worse.
"""

import numpy as np
import torch
from torch.nn.functional import embedding_bag, normalize

from rayrec.data.ragged import Ragged
from rayrec.embeddings.initial_values import GivenRows, initial_values
from rayrec.tasks.retrieval.known import filtered, item_sets

MOST_VALUES = 2**26
"""Every worker computes all these vectors, so only the most popular items get one: as many as fit in 256 MB."""
_ROUNDS = 2
_COLUMNS_AT_ONCE = 64  # bounds the memory of the users' vectors
_VALUE_SIZE = 0.2  # large beside the optimizer's first steps, which would otherwise wipe the vectors out
_LEAST_VARIANCE = 1e-4  # as a share of the largest. Whitening a direction below it would only amplify rounding errors


def cooccurrence_vectors(items_of_users: Ragged, dim: int, seed: int) -> GivenRows:
    """Vectors [items, dim] for the items in these lists, each of which holds one user's distinct items."""
    counts = np.bincount(items_of_users.values)
    chosen = np.sort(np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), MOST_VALUES // dim)])
    places = np.full(len(counts), -1, np.int32)
    places[chosen] = np.arange(len(chosen))
    by_user = Ragged(items_of_users.offsets, places[items_of_users.values])
    by_user = filtered(by_user, by_user.values >= 0)
    by_item = item_sets(by_user.values, by_user.row_numbers(), len(chosen))
    to_users, to_items = _Neighbours(by_user, by_item.lengths), _Neighbours(by_item, by_user.lengths)

    vectors = torch.from_numpy(initial_values(seed, 0, chosen, dim, 1.0))
    for _ in range(_ROUNDS):
        for columns in vectors.split(_COLUMNS_AT_ONCE, dim=1):
            columns.copy_(to_items.sums(to_users.sums(columns.contiguous())))
        vectors = _whitened(normalize(vectors, out=vectors))
    return GivenRows(chosen, normalize(vectors, out=vectors).mul_(_VALUE_SIZE * dim**0.5).numpy())


class _Neighbours:
    """The edges from one side of the graph of users and items to the other."""

    def __init__(self, lists: Ragged, other_degrees: np.ndarray) -> None:
        weights = (lists.lengths[lists.row_numbers()] * other_degrees[lists.values]) ** -0.5
        self._weights = torch.from_numpy(weights.astype(np.float32))
        self._neighbours = torch.from_numpy(lists.values.astype(np.int64))
        self._starts = torch.from_numpy(lists.offsets[:-1].astype(np.int64))

    def sums(self, vectors: torch.Tensor) -> torch.Tensor:
        """For each node, the weighted sum of its neighbours' `vectors`."""
        return embedding_bag(self._neighbours, vectors, self._starts, mode="sum", per_sample_weights=self._weights)


def _whitened(vectors: torch.Tensor) -> torch.Tensor:
    """The vectors with equal variance in every direction.

    They are rotated back, so that the result does not depend on the order and signs of eigenvectors, which rounding can
    change from one worker to the next.
    """
    variances, directions = torch.linalg.eigh((vectors.T @ vectors).double())
    scales = variances.clamp(min=_LEAST_VARIANCE * variances[-1].item()).rsqrt()
    return vectors @ ((directions * scales) @ directions.T).float()
