"""What Wide & Deep and DeepFM make of the fields' vectors before their MLP.

The first number of a vector is the field's first-order weight, and the rest are its embedding. In torch, each slice and
each square costs a pass over all vectors, and so does its gradient. The CPU kernels make one pass each way.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch.autograd.function import once_differentiable

from rayrec.kernels.jit import inlined, parallel
from rayrec.kernels.simd import LANES, load, splat, store, total
from rayrec.ops.backend import activation_dtype, as_array, trains_with_numba


def wide_and_deep(dense: torch.Tensor, embedded: torch.Tensor, with_pairs: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The fields' part of the logit [rows], and the MLP's input: the embeddings and `dense` side by side.

    dense is [rows, num_dense] and embedded [rows, fields, dim]. The fields' part is the sum of their first-order
    weights, and `with_pairs` also that of the dot products of all pairs of embeddings.
    """
    if trains_with_numba(dense, embedded) and embedded.dtype == torch.float32 and not dense.requires_grad:
        return _NumbaWideAndDeep.apply(dense.contiguous(), embedded.contiguous(), with_pairs)
    wide = embedded[:, :, 0].sum(1)
    if with_pairs:
        twice_the_pairs = embedded.sum(1).square() - embedded.square().sum(1)
        wide = wide + twice_the_pairs[:, 1:].sum(1) / 2
    return wide, torch.cat([embedded[:, :, 1:].flatten(1), dense], dim=1)


class _NumbaWideAndDeep(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, dense: torch.Tensor, embedded: torch.Tensor, with_pairs: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows, fields, dim = embedded.shape
        context.save_for_backward(embedded)
        context.with_pairs = with_pairs
        wide = embedded.new_empty(rows)
        deep = embedded.new_empty((rows, fields * (dim - 1) + dense.shape[1]), dtype=activation_dtype())
        _forward(*map(as_array, (dense, embedded, wide, deep)), with_pairs)
        return wide, deep

    @staticmethod
    @once_differentiable
    def backward(context: Any, of_wide: torch.Tensor, of_deep: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (embedded,) = context.saved_tensors
        gradient = torch.empty_like(embedded)
        _backward(*map(as_array, (embedded, of_wide.contiguous(), of_deep.contiguous(), gradient)), context.with_pairs)
        return None, gradient, None


@parallel
def _forward(dense: np.ndarray, embedded: np.ndarray, wide: np.ndarray, deep: np.ndarray, with_pairs: bool) -> None:
    for row in prange(len(embedded)):
        wide[row] = _forward_row(dense, embedded, deep, with_pairs, np.intp(row))


@inlined
def _forward_row(dense: np.ndarray, embedded: np.ndarray, deep: np.ndarray, with_pairs: bool, row: int) -> np.float32:
    """Write a row of `deep`, and return the fields' part of its logit."""
    _, fields, dim = embedded.shape
    start, pairs = row * deep.shape[1], splat(0)
    for column in range(1, dim, LANES):
        earlier = splat(0)  # the sum of the fields so far
        for field in range(fields):
            values = load(embedded, (row * fields + field) * dim + column, dim - column)
            store(deep, start + field * (dim - 1) + column - 1, dim - column, values)
            pairs = pairs + earlier * values
            earlier = earlier + values
    for column in range(0, dense.shape[1], LANES):
        left = dense.shape[1] - column
        store(deep, start + fields * (dim - 1) + column, left, load(dense, row * dense.shape[1] + column, left))
    wide = total(pairs) if with_pairs else np.float32(0)
    for field in range(fields):
        wide += embedded[row, field, 0]
    return wide


@parallel
def _backward(
    embedded: np.ndarray, of_wide: np.ndarray, of_deep: np.ndarray, gradient: np.ndarray, with_pairs: bool
) -> None:
    for row in prange(len(embedded)):
        _backward_row(embedded, of_wide[row], of_deep, gradient, with_pairs, np.intp(row))


@inlined
def _backward_row(
    embedded: np.ndarray, of_wide: np.float32, of_deep: np.ndarray, gradient: np.ndarray, with_pairs: bool, row: int
) -> None:
    _, fields, dim = embedded.shape
    for column in range(1, dim, LANES):
        left, summed = dim - column, splat(0)
        if with_pairs:
            for field in range(fields):
                summed = summed + load(embedded, (row * fields + field) * dim + column, left)
        for field in range(fields):
            at = (row * fields + field) * dim + column
            values = load(of_deep, row * of_deep.shape[1] + field * (dim - 1) + column - 1, left)
            if with_pairs:
                values = values + splat(of_wide) * (summed - load(embedded, at, left))
            store(gradient, at, left, values)
    for field in range(fields):
        gradient[row, field, 0] = of_wide
