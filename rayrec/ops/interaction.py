"""DLRM's dot interaction: the dot product of every pair of a row's vectors.

The torch form computes the whole square of products and then picks the lower triangle. The CPU kernels compute little
more than the triangle, one row of the batch at a time, while its vectors are in the cache.
"""

from typing import Any

import numpy as np
import torch
from numba import get_num_threads, prange
from torch.autograd.function import once_differentiable

from rayrec.kernels.jit import inlined, parallel, serial
from rayrec.kernels.simd import LANES, load, prefetch, splat, splat_at, store, transpose
from rayrec.ops.backend import Backend, backend_for


def num_pairs(num_vectors: int, itself: bool) -> int:
    """How many dot products there are. With `itself`, each vector is also paired with itself."""
    return num_vectors * (num_vectors + (1 if itself else -1)) // 2


def dot_interaction(first: torch.Tensor, others: torch.Tensor, itself: bool) -> torch.Tensor:
    """`first` and the pairs' dot products: first [rows, dim], others [rows, fields, dim] -> [rows, dim + pairs].

    The products are v_i . v_j for ascending i and j < i (j <= i with `itself`), where v_0 is `first`.
    """
    if backend_for(first, others) is Backend.NUMBA:
        return _NumbaDots.apply(first.contiguous(), others.contiguous(), itself)
    vectors = torch.cat([first[:, None], others.to(first.dtype)], dim=1)
    count = vectors.shape[1]
    i, j = torch.tril_indices(count, count, 0 if itself else -1, device=first.device)
    return torch.cat([first, (vectors @ vectors.mT).flatten(1).index_select(1, i * count + j)], dim=1)


class _NumbaDots(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, first: torch.Tensor, others: torch.Tensor, itself: bool) -> torch.Tensor:
        rows, fields, dim = others.shape
        result = first.new_empty((rows, dim + num_pairs(fields + 1, itself)))
        context.inputs = first.detach().numpy(), others.detach().numpy(), int(itself), get_num_threads()
        _forward(*context.inputs, result.numpy())
        return result

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        first, others = (gradient.new_empty(array.shape) for array in context.inputs[:2])
        _backward(*context.inputs, gradient.contiguous().numpy(), first.numpy(), others.numpy())
        return first, others, None


@parallel
def _forward(first: np.ndarray, others: np.ndarray, itself: int, threads: int, result: np.ndarray) -> None:
    for thread in prange(threads):
        start, stop = np.intp(thread) * len(first) // threads, (np.intp(thread) + 1) * len(first) // threads
        _forward_rows(first, others, itself, start, stop, result)


@parallel
def _backward(
    first: np.ndarray,
    others: np.ndarray,
    itself: int,
    threads: int,
    gradient: np.ndarray,
    first_gradient: np.ndarray,
    others_gradient: np.ndarray,
) -> None:
    for thread in prange(threads):
        start, stop = np.intp(thread) * len(first) // threads, (np.intp(thread) + 1) * len(first) // threads
        _backward_rows(first, others, itself, start, stop, gradient, first_gradient, others_gradient)


@serial
def _forward_rows(first: np.ndarray, others: np.ndarray, itself: int, start: int, stop: int, out: np.ndarray) -> None:
    """Write the result for rows `start` to `stop`: the lower triangle of V V^T, where V stacks a row's vectors."""
    count, dim = others.shape[1] + 1, others.shape[2]
    padded = -(-count // LANES) * LANES
    vectors, columns = np.zeros(padded * dim, np.float32), np.zeros(dim * padded, np.float32)
    for row in range(start, stop):
        _fetch_ahead(others, row, stop)
        _fetch_ahead(out, row, stop)
        _stack(first, others, row, vectors)
        _copy(first, row * dim, out, row * out.shape[1], dim)
        for i in range(0, padded, LANES):
            for k in range(0, dim, LANES):
                transpose(vectors, i * dim + k, dim, (LANES, dim - k), columns, k * padded + i, padded)
        for i in range(0, count, 4):
            for j in range(0, min(i + 3, count - 1) + itself, LANES):
                dots = _four_rows(vectors, i * dim, dim, dim, columns, j, padded, LANES)
                for at in range(i, min(i + 4, count)):
                    to = row * out.shape[1] + dim + at * (at - 1) // 2 + at * itself + j
                    store(out, to, at + itself - j, dots[at - i])


@serial
def _backward_rows(
    first: np.ndarray,
    others: np.ndarray,
    itself: int,
    start: int,
    stop: int,
    gradient: np.ndarray,
    first_gradient: np.ndarray,
    others_gradient: np.ndarray,
) -> None:
    """Write the gradients for rows `start` to `stop`: (L + L^T) V, where the triangle L has the pairs' gradients."""
    count, dim = others.shape[1] + 1, others.shape[2]
    padded = -(-count // LANES) * LANES
    vectors = np.zeros(padded * dim, np.float32)
    lower, symmetric = np.zeros(padded * padded, np.float32), np.zeros(padded * padded, np.float32)
    for row in range(start, stop):
        _fetch_ahead(others, row, stop)
        _fetch_ahead(gradient, row, stop)
        _fetch_ahead(others_gradient, row, stop)
        _stack(first, others, row, vectors)
        pairs = row * gradient.shape[1] + dim
        for i in range(count):
            for j in range(0, i + itself, LANES):
                store(lower, i * padded + j, LANES, load(gradient, pairs + j, i + itself - j))
            pairs += i + itself
        for i in range(0, padded, LANES):
            for j in range(0, padded, LANES):
                transpose(lower, i * padded + j, padded, (LANES, LANES), symmetric, j * padded + i, padded)
        for at in range(0, count * padded, LANES):
            store(symmetric, at, LANES, load(symmetric, at, LANES) + load(lower, at, LANES))
        for i in range(0, count, 4):
            for k in range(0, dim, LANES):
                sums = _four_rows(symmetric, i * padded, padded, count, vectors, k, dim, dim - k)
                if i == 0:
                    direct = load(gradient, row * gradient.shape[1] + k, dim - k)
                    store(first_gradient, row * dim + k, dim - k, sums[0] + direct)
                for at in range(max(i, 1), min(i + 4, count)):
                    store(others_gradient, (row * (count - 1) + at - 1) * dim + k, dim - k, sums[at - i])


@inlined
def _four_rows(
    left: np.ndarray, corner: int, stride: int, depth: int, right: np.ndarray, column: int, step: int, lanes: int
) -> tuple[Any, Any, Any, Any]:
    """Multiply four rows of `left` by up to 16 columns of `right`, in registers.

    The rows start at `corner`, are `stride` apart and `depth` long. The `lanes` columns start at `column`, and the
    rows of `right` are `step` apart.
    """
    even = odd = (splat(0), splat(0), splat(0), splat(0))  # two sets, so that no addition waits for the one before
    for k in range(0, depth - 1, 2):
        even = _add_products(even, left, corner + k, stride, load(right, k * step + column, lanes))
        odd = _add_products(odd, left, corner + k + 1, stride, load(right, (k + 1) * step + column, lanes))
    if depth % 2:
        even = _add_products(even, left, corner + depth - 1, stride, load(right, (depth - 1) * step + column, lanes))
    return even[0] + odd[0], even[1] + odd[1], even[2] + odd[2], even[3] + odd[3]


@inlined
def _add_products(sums: tuple, left: np.ndarray, at: int, stride: int, line: Any) -> tuple[Any, Any, Any, Any]:
    """Add to each of four sums one element of its row of `left` times `line`."""
    return (
        sums[0] + splat_at(left, at) * line,
        sums[1] + splat_at(left, at + stride) * line,
        sums[2] + splat_at(left, at + 2 * stride) * line,
        sums[3] + splat_at(left, at + 3 * stride) * line,
    )


@inlined
def _fetch_ahead(array: np.ndarray, row: int, stop: int) -> None:
    """Prefetch the row after the next."""
    size = array.strides[0] // 4
    for at in range((row + 2) * size, min(row + 3, stop) * size, LANES):
        prefetch(array, at)


@inlined
def _stack(first: np.ndarray, others: np.ndarray, row: int, vectors: np.ndarray) -> None:
    """Copy all vectors of one row into `vectors`, end to end."""
    dim, size = others.shape[2], others.shape[1] * others.shape[2]
    _copy(first, row * dim, vectors, 0, dim)
    _copy(others, row * size, vectors, dim, size)


@inlined
def _copy(source: np.ndarray, start: int, target: np.ndarray, to: int, count: int) -> None:
    for at in range(0, count, LANES):
        store(target, to + at, count - at, load(source, start + at, count - at))
