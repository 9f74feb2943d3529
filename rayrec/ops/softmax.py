"""Softmax losses over a large catalogue of items or tokens.

A logit is the dot product of a state, which a session model or a decoder gives, and an item's vector. The logits of a
whole batch may not fit in memory, so they are computed for one block of states at a time.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.autograd.function import once_differentiable

from rayrec.ops.matmul import times_transposed, to_autocast_dtype, transposed_times

_CACHED_LOGITS = 2**22  # a block of this size stays in a CPU's cache
_MAX_LOGITS = 2**26
_MIN_EFFICIENT_ROWS = 128  # with fewer, reading the items takes longer than multiplying by them


def score_blocks(states: torch.Tensor, items: torch.Tensor) -> Iterator[tuple[slice, torch.Tensor]]:
    """Yield each block's slice of `states` and its logits [rows, items]: at most 256 MB, unless one row is more."""
    size = max(1, _MAX_LOGITS // len(items))
    if items.is_cpu:
        size = max(_CACHED_LOGITS // len(items), min(_MIN_EFFICIENT_ROWS, size))
    for start in range(0, len(states), size):
        yield slice(start, start + size), times_transposed(states[start : start + size], items)


def full_softmax_loss(
    states: torch.Tensor, items: torch.Tensor, targets: torch.Tensor, masked: torch.Tensor | None = None
) -> torch.Tensor:
    """The summed cross-entropy over all items: states [n, dim], items [all, dim], targets [n].

    A row with target -1 does not count. The items in `masked` [n, m] are left out of their row, but for its target.
    Under autocast the products take its precision.
    """
    return _SoftmaxLoss.apply(states, items, targets, None, masked, None)


def sampled_softmax_loss(
    states: torch.Tensor,
    positives: torch.Tensor,
    negatives: torch.Tensor,
    accidental_hits: torch.Tensor,
    num_items: int,
    log_weights: torch.Tensor | None = None,
) -> torch.Tensor:
    """The summed cross-entropy of each state's positive against shared negatives, which stand in for all items.

    `states` and `positives` are [n, dim], and `negatives` [samples, dim]. `accidental_hits` [n] or [n, m] numbers the
    negatives that a state leaves out, such as its own target, with -1 for none. Unless the negatives are drawn
    uniformly, `log_weights` [samples] is the log of how many times less likely each was than in a uniform draw.
    """
    positive_logits = (states * positives).sum(1) - np.log(num_items / len(negatives))
    items = torch.cat([negatives.new_zeros((1, negatives.shape[1])), negatives])  # column 0 is for the positive
    biases = None if log_weights is None else torch.cat([log_weights.new_zeros(1), log_weights])
    masked = accidental_hits[:, None] if accidental_hits.ndim == 1 else accidental_hits
    return _SoftmaxLoss.apply(states, items, masked.new_zeros(len(states)), positive_logits, masked + 1, biases)


class _SoftmaxLoss(torch.autograd.Function):
    """Cross-entropy that finds its gradients in the forward pass, while a block is in the cache, and keeps no logits.

    `masked_columns` [n, m] are left out, but for the targets. For a sampled softmax, `positive_logits` [n] replace
    column 0, and `biases` [columns] are added.
    """

    @staticmethod
    def forward(
        context: Any,
        states: torch.Tensor,
        items: torch.Tensor,
        targets: torch.Tensor,
        positive_logits: torch.Tensor | None,
        masked_columns: torch.Tensor | None,
        biases: torch.Tensor | None,
    ) -> torch.Tensor:
        state_gradient = torch.empty_like(states)
        item_gradient = None
        likelihoods = states.new_empty((len(states), 1))
        counted = targets[:, None] >= 0
        targets = targets[:, None].clamp(min=0)
        states, items = to_autocast_dtype(states * counted), to_autocast_dtype(items)
        for rows, logits in score_blocks(states, items):
            if logits.dtype == torch.float16:  # in which a likelihood soon rounds to zero
                logits = logits.float()
            if biases is not None:
                logits += biases.to(logits.dtype)
            if masked_columns is not None:
                target_logits = logits.gather(1, targets[rows])
                logits.scatter_(1, masked_columns[rows], -torch.inf).scatter_(1, targets[rows], target_logits)
            if positive_logits is not None:
                logits[:, 0] = positive_logits[rows]
            probabilities = torch.softmax(logits, 1, out=logits)
            likelihoods[rows] = of_targets = probabilities.gather(1, targets[rows])
            logit_gradient = probabilities.scatter_(1, targets[rows], of_targets - 1).to(items.dtype)
            state_gradient[rows] = times_transposed(logit_gradient, items.T)
            from_block = transposed_times(logit_gradient, states[rows]).to(likelihoods.dtype)
            item_gradient = from_block if item_gradient is None else item_gradient.add_(from_block)
        positive_gradient = None if positive_logits is None else likelihoods[:, 0] - 1
        context.gradients = state_gradient.mul_(counted), item_gradient, None, positive_gradient, None, None
        return -likelihoods.where(counted, 1).clamp(min=torch.finfo(likelihoods.dtype).tiny).log().sum()

    @staticmethod
    @once_differentiable
    def backward(context: Any, scale: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = context.gradients
        context.gradients = None  # they are scaled in place, so they serve only once
        return tuple(None if gradient is None else gradient.mul_(scale) for gradient in gradients)
