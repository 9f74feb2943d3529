"""Work on chosen pairs of rows from two matrices, without gradients. The kernels gather no copy of those rows."""

import numpy as np
import torch
from numba import get_num_threads, prange

from rayrec.kernels.jit import inlined, parallel
from rayrec.kernels.simd import LANES, load, prefetch, splat, splat_at, store, total
from rayrec.ops.backend import Backend, backend_for

_LOOKAHEAD = 4  # pairs


def paired_products(a: torch.Tensor, a_rows: torch.Tensor, b: torch.Tensor, b_rows: torch.Tensor) -> torch.Tensor:
    """The dot product of `a[a_rows[i]]` and `b[b_rows[i]]` for each i."""
    if backend_for(a, b) is not Backend.NUMBA:
        return (a.index_select(0, a_rows) * b.index_select(0, b_rows)).sum(1)
    result = a.new_empty(len(a_rows))
    _products(*(tensor.contiguous().numpy() for tensor in (a, a_rows, b, b_rows, result)))
    return result


def add_scaled_rows(
    target: torch.Tensor,
    target_rows: torch.Tensor,
    source: torch.Tensor,
    source_rows: torch.Tensor,
    factors: torch.Tensor,
) -> None:
    """Add `factors[i] * source[source_rows[i]]` to `target[target_rows[i]]` for each i. `target` is contiguous."""
    if backend_for(target, source, factors) is Backend.NUMBA:
        inputs = (tensor.contiguous().numpy() for tensor in (target_rows, source, source_rows, factors))
        _add_scaled(target.numpy(), *inputs, get_num_threads())
    else:
        target.index_add_(0, target_rows, source.index_select(0, source_rows) * factors[:, None])


@inlined
def row_product(a: np.ndarray, a_row: int, b: np.ndarray, b_row: int) -> float:
    """For kernels: the dot product of a row of `a` and a row of `b`."""
    width = a.shape[1]
    summed = splat(0)
    for column in range(0, width, LANES):
        left = width - column
        summed = summed + load(a, a_row * width + column, left) * load(b, b_row * width + column, left)
    return total(summed)


@parallel
def _products(a: np.ndarray, a_rows: np.ndarray, b: np.ndarray, b_rows: np.ndarray, result: np.ndarray) -> None:
    count, width = len(result), b.shape[1]
    for pair in prange(count):
        ahead = b_rows[min(int(np.intp(pair)) + _LOOKAHEAD, count - 1)] * width
        for column in range(0, width, LANES):
            prefetch(b, ahead + column)
        result[pair] = row_product(a, a_rows[pair], b, b_rows[pair])


@parallel
def _add_scaled(
    target: np.ndarray,
    target_rows: np.ndarray,
    source: np.ndarray,
    source_rows: np.ndarray,
    factors: np.ndarray,
    threads: int,
) -> None:
    width = target.shape[1]
    # Each thread has rows of the target to itself, so the order of every sum is the same on any number of threads.
    for thread in prange(threads):
        for pair in range(len(factors)):
            if target_rows[pair] % threads == np.intp(thread):
                to, start, factor = target_rows[pair] * width, source_rows[pair] * width, splat_at(factors, pair)
                for column in range(0, width, LANES):
                    left = width - column
                    summed = load(target, to + column, left) + factor * load(source, start + column, left)
                    store(target, to + column, left, summed)
