"""The states of sessions or of a decoder against all items or tokens: losses and ranks, a block of rows at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numba import prange
from torch.autograd.function import once_differentiable

from rayrec.kernels.jit import parallel
from rayrec.ops.backend import runs_fused
from rayrec.ops.matmul import for_products, times_transposed, transposed_times

_CACHED_LOGITS, _MOST_LOGITS = 2**22, 2**26


def score_blocks(states: torch.Tensor, items: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
    """Logits [rows, items] for one block of states after another: at most 256 MB, unless one row is more."""
    size = max(1, _CACHED_LOGITS // len(items), min(128, _MOST_LOGITS // len(items)))
    size = size if items.is_cpu else max(1, _MOST_LOGITS // len(items))
    for start in range(0, len(states), size):
        yield slice(start, start + size), times_transposed(states[start : start + size], items)


def full_softmax_loss(states: torch.Tensor, items: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Cross-entropy, summed. states [n, dim], items [all, dim], targets [n]; a row with target -1 does not count.

    Under autocast the products take its precision.
    """
    return _SoftmaxLoss.apply(states, items, targets, None, None)


def sampled_softmax_loss(
    states: torch.Tensor,
    positives: torch.Tensor,
    negatives: torch.Tensor,
    accidental_hits: torch.Tensor,
    num_items: int,
) -> torch.Tensor:
    """Each state against its own positive and the shared, uniformly drawn negatives, which stand in for all items.

    `accidental_hits` [n] is the negative that is the state's own target, or -1.
    """
    own = (states * positives).sum(1) - np.log(num_items / len(negatives))
    items = torch.cat([negatives.new_zeros((1, negatives.shape[1])), negatives])  # column 0 is for the positive
    return _SoftmaxLoss.apply(states, items, torch.zeros_like(accidental_hits), own, accidental_hits + 1)


class _SoftmaxLoss(torch.autograd.Function):
    """Finds the gradients with the loss, while each block of logits is still in the cache, and keeps no logits."""

    @staticmethod
    def forward(context: Any, states: Any, items: Any, targets: Any, own: Any, masked: Any) -> torch.Tensor:
        state_gradient, item_gradient = torch.empty_like(states), None
        likelihoods, counted = states.new_empty((len(states), 1)), targets[:, None] >= 0
        states, items, targets = for_products(states * counted), for_products(items), targets[:, None].clamp(min=0)
        for rows, logits in score_blocks(states, items):
            if logits.dtype == torch.float16:  # in which a likelihood soon rounds to zero
                logits = logits.float()
            if own is not None:
                logits.scatter_(1, masked[rows, None], -torch.inf)[:, 0] = own[rows]
            errors = torch.softmax(logits, 1, out=logits)
            likelihoods[rows] = right = errors.gather(1, targets[rows])
            errors = errors.scatter_(1, targets[rows], right - 1).to(items.dtype)
            state_gradient[rows] = times_transposed(errors, items.T)
            part = transposed_times(errors, states[rows]).to(likelihoods.dtype)
            item_gradient = part if item_gradient is None else item_gradient.add_(part)
        own_gradient = None if own is None else likelihoods[:, 0] - 1
        context.gradients = state_gradient.mul_(counted), item_gradient, None, own_gradient, None
        return -likelihoods.where(counted, 1).clamp(min=torch.finfo(likelihoods.dtype).tiny).log().sum()

    @staticmethod
    @once_differentiable
    def backward(context: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return tuple(None if gradient is None else gradient.mul_(scale) for gradient in gradients)


def target_ranks(states: torch.Tensor, items: torch.Tensor, targets: torch.Tensor) -> np.ndarray:
    """From 1. Every item that does not score below the target ranks before it, so a tie or a NaN cannot help."""
    ranks = np.empty(len(states), np.int32)
    for rows, logits in score_blocks(states, items):
        own = logits.gather(1, targets[rows, None])
        if runs_fused(logits):
            _count_not_below(logits.numpy(), own.numpy(), ranks[rows])
        else:
            ranks[rows] = len(items) - (logits < own).sum(1).cpu().numpy()
    return ranks


@parallel
def _count_not_below(logits: np.ndarray, own: np.ndarray, counts: np.ndarray) -> None:
    for row in prange(len(logits)):
        below, bar = np.int32(0), own[row, 0]
        for item in range(logits.shape[1]):
            below = np.int32(below + np.int32(logits[row, item] < bar))
        counts[row] = logits.shape[1] - below
