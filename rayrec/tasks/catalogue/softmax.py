"""The softmax loss over a catalogue: over all of its items, or over negatives that a batch shares.

In `collate`, `CatalogueSoftmax.candidates` names the items whose vectors the step needs. The task looks them up with
its other ids, or computes them with an item tower, and gives them to `softmax_loss`.

Negatives mix uniform and in-batch ones (Yang et al., "Mixed Negative Sampling", 2020). A batch's targets are a sample
of the items by their popularity, so the in-batch ones are drawn from training's counts rather than taken from the rows
at hand. Then every rank has the same ones without an exchange, and the log-Q correction is exact.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from rayrec.models.negatives import NegativesConfig
from rayrec.ops.softmax import full_softmax_loss, sampled_softmax_loss
from rayrec.tasks.base import StepSeed
from rayrec.tasks.network import Network


class Candidates(NamedTuple):
    """How a step's item vectors relate to its targets. It belongs in the batch, which takes it to the device."""

    num_items: int
    columns: torch.Tensor
    """For each target, its number. If sampled: the place of the negative that is the same item, or -1."""
    is_sampled: bool = False
    log_weights: torch.Tensor | None = None
    """The log-Q correction of each negative, relative to a uniform draw. None if the draw was uniform."""
    seen_columns: torch.Tensor | None = None
    """As `columns`, for the `seen` items that were given."""


class CatalogueSoftmax:
    """Chooses the items of each step's softmax. They depend on the step's seed alone, and so not on the ranks."""

    def __init__(self, config: NegativesConfig, counts: np.ndarray) -> None:
        """`counts` says how often each item occurs in training."""
        self._counts = counts
        self._popular_share = config.popular_negatives
        self.num_negatives = config.num_negatives(len(counts))

    def candidates(
        self, targets: np.ndarray, seed: StepSeed, seen: np.ndarray | None = None
    ) -> tuple[np.ndarray, Candidates]:
        """The items whose vectors `softmax_loss` needs: all of them, or the `targets` and then the negatives.

        `seen` lists items that some of the targets are not to be ranked against.
        """
        num_items = len(self._counts)
        random = np.random.default_rng(seed)
        negatives, log_weights = None, None
        if self.num_negatives and self._popular_share:
            negatives, log_weights = self._draw_mixed(random)
        elif self.num_negatives:
            negatives = np.sort(random.choice(num_items, self.num_negatives, replace=False))

        def columns_of(items: np.ndarray) -> torch.Tensor:
            if negatives is None:
                return torch.from_numpy(items.astype(np.int64))
            places = np.minimum(negatives.searchsorted(items), len(negatives) - 1)
            return torch.from_numpy(np.where(negatives[places] == items, places, -1))

        items = np.arange(num_items) if negatives is None else np.concatenate([targets, negatives])
        seen_columns = None if seen is None else columns_of(seen)
        return items, Candidates(num_items, columns_of(targets), negatives is not None, log_weights, seen_columns)

    def _draw_mixed(self, random: np.random.Generator) -> tuple[np.ndarray, torch.Tensor]:
        """Sorted negatives, one from each equal part of the distribution, with their corrections.

        Of an item that is drawn several times, the first counts for all, so that an accidental hit is one column.
        """
        bounds, size = self._bounds, self.num_negatives
        points = (np.arange(size) + random.random(size)) * (bounds[-1] / size)
        negatives = np.minimum(bounds.searchsorted(points, "right"), len(self._counts)) - 1
        distinct, firsts, draws = np.unique(negatives, return_index=True, return_counts=True)
        log_weights = np.full(size, -np.inf, np.float32)
        log_weights[firsts] = np.log(draws / (bounds[distinct + 1] - bounds[distinct]))
        return negatives, torch.from_numpy(log_weights)

    @cached_property
    def _bounds(self) -> np.ndarray:
        """Item i is drawn in proportion to bounds[i + 1] - bounds[i], whose mean is 1."""
        bounds = np.zeros(len(self._counts) + 1)
        np.multiply(self._counts, self._popular_share / self._counts.mean(), out=bounds[1:])
        bounds[1:] += 1 - self._popular_share
        return np.cumsum(bounds, out=bounds)


def softmax_loss(
    network: Network,
    queries: torch.Tensor,
    items: torch.Tensor,
    candidates: Candidates,
    seen: torch.Tensor | None = None,
) -> torch.Tensor:
    """The summed cross-entropy of queries [targets, dim], given the vectors of the `items` that `candidates` named.

    `seen` [targets, m] has places in the list of seen items: those that each target is not ranked against. They may
    repeat. The products take the network's precision.
    """
    columns, masked = candidates.columns, None
    if seen is not None and candidates.seen_columns is not None:
        masked = candidates.seen_columns[seen]
    with network.autocast():
        if not candidates.is_sampled:
            return full_softmax_loss(queries, items, columns, masked)
        positives, negatives = items.split([len(queries), len(items) - len(queries)])
        masked = columns if masked is None else torch.cat([columns[:, None], masked], 1)
        return sampled_softmax_loss(queries, positives, negatives, masked, candidates.num_items, candidates.log_weights)
