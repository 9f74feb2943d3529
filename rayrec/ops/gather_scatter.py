"""Gathering rows by index, and its gradient, which sums rows by index."""

import numpy as np
import torch
from numba import get_num_threads, prange

from rayrec.kernels.jit import parallel
from rayrec.kernels.simd import LANES, load, prefetch, store
from rayrec.ops import triton_launch
from rayrec.ops.backend import Backend, backend_for
from rayrec.ops.segments import Segments

LOOKAHEAD = 16  # rows fetched ahead, to hide the latency of memory


def take(source: torch.Tensor, index: torch.Tensor, rows: torch.Tensor | None = None) -> torch.Tensor:
    """Gather rows, without gradients: source [rows, width], index [...] -> [..., width].

    With `rows`, the result is `source[rows[index]]`.
    """
    backend = backend_for(source)
    if backend is Backend.TRITON:
        return triton_launch.gather(source, index, rows)
    if rows is not None:
        source = take(source, rows)
    if backend is Backend.NUMBA:
        result = source.new_empty((*index.shape, source.shape[1]))
        _take(source.numpy(), index.numpy().reshape(-1), result.numpy().reshape(-1))
        return result
    return torch.nn.functional.embedding(index, source)


def sum_by_index(
    values: torch.Tensor, index: torch.Tensor, num_rows: int, segments: Segments | None = None
) -> torch.Tensor:
    """Sum the vectors that share an index: values [n, fields, width], index [n, fields] -> [num_rows, width].

    No two fields may share an index, because different threads sum them. Only the Triton form uses `segments`, which
    are `Segments.of(index, num_rows)` on the device. Without them a GPU adds in an order that varies from run to run.
    """
    backend = backend_for(values)
    if backend is Backend.TRITON and segments is not None:
        return triton_launch.sum_segments(values, segments, num_rows)
    width = values.shape[-1]
    result = values.new_zeros((num_rows, width))
    if backend is Backend.NUMBA:
        _sum_by_index(values.contiguous().numpy(), index.numpy(), result.numpy(), get_num_threads())
        return result
    return result.index_add_(0, index.reshape(-1), values.reshape(-1, width))


@parallel
def _take(source: np.ndarray, index: np.ndarray, result: np.ndarray) -> None:
    width = source.shape[1]
    count = len(index)
    for position in prange(count):
        at = int(np.intp(position))
        start = index[at] * width
        ahead = index[min(at + LOOKAHEAD, count - 1)] * width
        for column in range(0, width, LANES):
            prefetch(source, ahead + column)
            store(result, at * width + column, width - column, load(source, start + column, width - column))


@parallel
def _sum_by_index(values: np.ndarray, index: np.ndarray, result: np.ndarray, threads: int) -> None:
    count, fields, width = values.shape
    # Each thread has fields of its own, so the order of every sum is the same on any number of threads.
    for thread in prange(threads):
        first, last = np.intp(thread) * fields // threads, (np.intp(thread) + 1) * fields // threads
        for example in range(count):
            ahead = min(example + 3, count - 1)
            for field in range(first, last):
                source, target = (example * fields + field) * width, index[example, field] * width
                for column in range(0, width, LANES):
                    left = width - column
                    prefetch(values, (ahead * fields + field) * width + column)
                    prefetch(result, index[ahead, field] * width + column)
                    summed = load(result, target + column, left) + load(values, source + column, left)
                    store(result, target + column, left, summed)
