"""DIN's attention: a small network weighs each item of a history against the row's candidate.

The torch form runs that network on every place of the padded histories. The CPU kernels give it only the real items,
which are often less than half of those places.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import prange
from torch.autograd.function import once_differentiable

from rayrec.kernels.jit import inlined, parallel
from rayrec.kernels.simd import LANES, load, splat, store
from rayrec.ops.backend import activation_dtype, as_array, trains_with_numba
from rayrec.ops.matmul import padded_row_count


def attention_weights(
    network: Callable[[torch.Tensor], torch.Tensor], items: torch.Tensor, mask: torch.Tensor, candidate: torch.Tensor
) -> torch.Tensor:
    """items [rows, length, dim], mask [rows, length], candidate [rows, dim] -> [rows, length], zero outside the mask.

    `network` maps an item, the candidate and their product, side by side, to a number: [..., 3 * dim] -> [...].
    """
    if trains_with_numba(items, candidate):
        places = np.flatnonzero(mask.numpy())
        weights = network(_NumbaItemInputs.apply(items.contiguous(), candidate.contiguous(), places))[: len(places)]
        return weights.new_zeros(mask.numel()).scatter(0, torch.from_numpy(places), weights).view(mask.shape)
    repeated = candidate[:, None].expand_as(items)
    return network(torch.cat([items, repeated, items * repeated], dim=2)) * mask


class _NumbaItemInputs(torch.autograd.Function):
    """The network's input for the items at these `places` of the flattened mask, followed by some rows of zeros."""

    @staticmethod
    def forward(context: Any, items: torch.Tensor, candidate: torch.Tensor, places: np.ndarray) -> torch.Tensor:
        rows, length, dim = items.shape
        context.save_for_backward(items, candidate)
        context.layout = places, np.searchsorted(places, np.arange(rows + 1) * length)  # where each row's places begin
        inputs = items.new_empty((padded_row_count(len(places)), 3 * dim), dtype=activation_dtype())
        inputs[len(places) :] = 0
        _forward(*context.layout, *map(as_array, (items, candidate, inputs)))
        return inputs

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        items, candidate = context.saved_tensors
        results = torch.zeros_like(items), torch.empty_like(candidate)
        _backward(*context.layout, *map(as_array, (items, candidate, gradient.contiguous(), *results)))
        return *results, None


@parallel
def _forward(
    places: np.ndarray, offsets: np.ndarray, items: np.ndarray, candidate: np.ndarray, inputs: np.ndarray
) -> None:
    for row in prange(len(candidate)):
        _forward_row(places, offsets, items, candidate, inputs, np.intp(row))


@inlined
def _forward_row(
    places: np.ndarray, offsets: np.ndarray, items: np.ndarray, candidate: np.ndarray, inputs: np.ndarray, row: int
) -> None:
    dim = candidate.shape[1]
    for column in range(0, dim, LANES):
        left = dim - column
        other = load(candidate, row * dim + column, left)
        for number in range(offsets[row], offsets[row + 1]):
            item, at = load(items, places[number] * dim + column, left), number * 3 * dim + column
            store(inputs, at, left, item)
            store(inputs, at + dim, left, other)
            store(inputs, at + 2 * dim, left, item * other)


@parallel
def _backward(
    places: np.ndarray,
    offsets: np.ndarray,
    items: np.ndarray,
    candidate: np.ndarray,
    gradient: np.ndarray,
    of_items: np.ndarray,
    of_candidate: np.ndarray,
) -> None:
    for row in prange(len(candidate)):
        _backward_row(places, offsets, items, candidate, gradient, of_items, of_candidate, np.intp(row))


@inlined
def _backward_row(
    places: np.ndarray,
    offsets: np.ndarray,
    items: np.ndarray,
    candidate: np.ndarray,
    gradient: np.ndarray,
    of_items: np.ndarray,
    of_candidate: np.ndarray,
    row: int,
) -> None:
    dim = candidate.shape[1]
    for column in range(0, dim, LANES):
        left = dim - column
        other, summed = load(candidate, row * dim + column, left), splat(0)
        for number in range(offsets[row], offsets[row + 1]):
            place, at = places[number] * dim + column, number * 3 * dim + column
            of_product = load(gradient, at + 2 * dim, left)
            store(of_items, place, left, load(gradient, at, left) + of_product * other)
            summed = summed + load(gradient, at + dim, left) + of_product * load(items, place, left)
        store(of_candidate, row * dim + column, left, summed)
