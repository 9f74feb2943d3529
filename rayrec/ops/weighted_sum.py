"""A weighted sum of each row's vectors, as MMoE takes of its experts and DIN of a history."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch.autograd.function import once_differentiable

from rayrec.kernels.jit import inlined, parallel
from rayrec.kernels.simd import LANES, load, splat, splat_at, store, total
from rayrec.ops.backend import as_array, trains_with_numba


def weighted_sum(weights: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    """weights [rows, count], vectors [rows, count, width] -> [rows, width]."""
    if trains_with_numba(weights, vectors):
        return _NumbaWeightedSum.apply(weights.float().contiguous(), vectors.contiguous())
    return (weights[:, :, None] * vectors).sum(1)  # a batched matrix product would be slower at this size


class _NumbaWeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weights: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(weights, vectors)
        result = vectors.new_empty((len(vectors), vectors.shape[2]))
        _forward(*map(as_array, (weights, vectors, result)))
        return result

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = context.saved_tensors
        results = tuple(map(torch.empty_like, inputs))
        _backward(*map(as_array, (*inputs, gradient.contiguous(), *results)))
        return results


@parallel
def _forward(weights: np.ndarray, vectors: np.ndarray, result: np.ndarray) -> None:
    for row in prange(len(vectors)):
        _forward_row(weights, vectors, result, np.intp(row))


@inlined
def _forward_row(weights: np.ndarray, vectors: np.ndarray, result: np.ndarray, row: int) -> None:
    _, count, width = vectors.shape
    for column in range(0, width, LANES):
        summed = splat(0)
        for at in range(row * count, (row + 1) * count):
            summed = summed + splat_at(weights, at) * load(vectors, at * width + column, width - column)
        store(result, row * width + column, width - column, summed)


@parallel
def _backward(
    weights: np.ndarray, vectors: np.ndarray, gradient: np.ndarray, of_weights: np.ndarray, of_vectors: np.ndarray
) -> None:
    for row in prange(len(vectors)):
        _backward_row(weights, vectors, gradient, of_weights, of_vectors, np.intp(row))


@inlined
def _backward_row(
    weights: np.ndarray,
    vectors: np.ndarray,
    gradient: np.ndarray,
    of_weights: np.ndarray,
    of_vectors: np.ndarray,
    row: int,
) -> None:
    _, count, width = vectors.shape
    for number in range(count):
        at = row * count + number
        summed = splat(0)
        for column in range(0, width, LANES):
            left = width - column
            of_result = load(gradient, row * width + column, left)
            summed = summed + of_result * load(vectors, at * width + column, left)
            store(of_vectors, at * width + column, left, of_result * splat_at(weights, at))
        of_weights[row, number] = total(summed)
