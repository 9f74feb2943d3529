"""DLRM's dot interaction: the dot product of every pair of a row's vectors.

The torch form computes the whole square of products and then picks the lower triangle. The CPU kernels compute little
more than the triangle. They transpose 16 rows of the batch at a time into "lines", which have one lane for each of
those rows, so that a dot product needs no sum across lanes and any width fills the vector registers.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from numba import prange
from torch.autograd.function import once_differentiable

from rayrec.kernels.jit import inlined, parallel, serial
from rayrec.kernels.simd import LANES, load, prefetch, splat, store, transpose
from rayrec.ops.backend import Backend, activation_dtype, as_array, backend_for

_TILE = 4  # the kernels keep 4 x 4 sums in registers
_CACHE_LINE = 64  # bytes
Four = tuple[Any, Any, Any, Any]


def num_pairs(num_vectors: int, itself: bool) -> int:
    """How many dot products there are. With `itself`, each vector is also paired with itself."""
    return num_vectors * (num_vectors + (1 if itself else -1)) // 2


def dot_interaction(first: torch.Tensor, others: torch.Tensor, itself: bool) -> torch.Tensor:
    """`first` and the pairs' dot products: first [rows, dim], others [rows, fields, dim] -> [rows, dim + pairs].

    The products are v_i . v_j for ascending i and j < i (j <= i with `itself`), where v_0 is `first`.
    """
    if backend_for(first, others, takes_bf16=True) is Backend.NUMBA:
        return _NumbaDots.apply(first.contiguous(), others.contiguous(), itself)
    vectors = torch.cat([first[:, None], others.to(first.dtype)], dim=1)
    count = vectors.shape[1]
    i, j = torch.tril_indices(count, count, 0 if itself else -1, device=first.device)
    return torch.cat([first, (vectors @ vectors.mT).flatten(1).index_select(1, i * count + j)], dim=1)


class _NumbaDots(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, first: torch.Tensor, others: torch.Tensor, itself: bool) -> torch.Tensor:
        rows, fields, dim = others.shape
        result = first.new_empty((rows, dim + num_pairs(fields + 1, itself)), dtype=activation_dtype())
        others = others.flatten(1)
        context.save_for_backward(first, others)
        context.shape = rows, fields, dim
        places = _places(fields + 1, dim, itself)
        context.arrays = as_array(first), as_array(others), places, _scratch(len(places), dim, result.shape[1])
        _forward(*context.arrays, as_array(result))
        return result

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        first, others = context.saved_tensors
        results = torch.empty_like(first), torch.empty_like(others)
        _backward(*context.arrays, *map(as_array, (gradient.contiguous(), *results)))
        return results[0], results[1].view(context.shape), None


def _scratch(count: int, dim: int, width: int) -> np.ndarray:
    """For each thread, the lines of a result and a spare one, then those of the vectors, then of their gradients."""
    lines = width + 1 + 2 * (count * dim + _TILE)
    return torch.empty((torch.get_num_threads(), lines * LANES), dtype=torch.float32).numpy()  # on whole cache lines


@cache
def _places(count: int, dim: int, itself: bool) -> np.ndarray:
    """For vectors i and j in either order, where their product lies among the lines of a result.

    The table is padded to whole tiles. A pair that has no product gets the spare line after the last.
    """
    padded = -(-count // _TILE) * _TILE
    places = np.full((padded, padded), dim + num_pairs(count, itself))
    i, j = np.tril_indices(count, 0 if itself else -1)
    places[i, j] = places[j, i] = dim + np.arange(len(i))
    return places * LANES


@parallel
def _forward(
    first: np.ndarray, others: np.ndarray, places: np.ndarray, scratch: np.ndarray, result: np.ndarray
) -> None:
    for thread in prange(len(scratch)):
        start, stop = np.intp(thread) * len(first) // len(scratch), (np.intp(thread) + 1) * len(first) // len(scratch)
        _forward_rows(first, others, places, scratch[thread], start, stop, result)


@parallel
def _backward(
    first: np.ndarray,
    others: np.ndarray,
    places: np.ndarray,
    scratch: np.ndarray,
    gradient: np.ndarray,
    first_gradient: np.ndarray,
    others_gradient: np.ndarray,
) -> None:
    for thread in prange(len(scratch)):
        start, stop = np.intp(thread) * len(first) // len(scratch), (np.intp(thread) + 1) * len(first) // len(scratch)
        _backward_rows(first, others, places, scratch[thread], start, stop, gradient, first_gradient, others_gradient)


@serial
def _forward_rows(
    first: np.ndarray,
    others: np.ndarray,
    places: np.ndarray,
    scratch: np.ndarray,
    start: int,
    stop: int,
    result: np.ndarray,
) -> None:
    """Write the result for rows `start` to `stop`: the lower triangle of V V^T, where V stacks a row's vectors."""
    size = first.shape[1] * LANES  # of one vector's lines
    products, vectors = scratch, scratch[(result.shape[1] + 1) * LANES :]
    for row in range(start, stop, LANES):
        _to_lines(first, row, stop, vectors, 0)
        _to_lines(others, row, stop, vectors, size)
        for at in range(0, size, LANES):
            store(products, at, LANES, load(vectors, at, LANES))
        for i in range(0, len(places), _TILE):
            _fetch_ahead(others, row, i, len(places))
            _fetch_ahead(result, row, i, len(places))
            for j in range(0, i + 1, _TILE):
                a = b = c = d = (splat(0), splat(0), splat(0), splat(0))
                for k in range(0, size, LANES):
                    left, right = _load_four(vectors, i * size + k, size), _load_four(vectors, j * size + k, size)
                    a, b = _add_multiple(a, left[0], right), _add_multiple(b, left[1], right)
                    c, d = _add_multiple(c, left[2], right), _add_multiple(d, left[3], right)
                _scatter_four(products, places, i, j, a)
                _scatter_four(products, places, i + 1, j, b)
                _scatter_four(products, places, i + 2, j, c)
                _scatter_four(products, places, i + 3, j, d)
        _from_lines(products, 0, result, row, stop)


@serial
def _backward_rows(
    first: np.ndarray,
    others: np.ndarray,
    places: np.ndarray,
    scratch: np.ndarray,
    start: int,
    stop: int,
    gradient: np.ndarray,
    first_gradient: np.ndarray,
    others_gradient: np.ndarray,
) -> None:
    """Write the gradients for rows `start` to `stop`: (L + L^T) V, where the triangle L has the pairs' gradients."""
    dim = first.shape[1]
    count, size, tile_size = others.shape[1] // dim + 1, dim * LANES, _TILE * LANES
    pairs, vectors = scratch, scratch[(gradient.shape[1] + 1) * LANES :]
    sums = vectors[len(vectors) // 2 :]
    store(pairs, gradient.shape[1] * LANES, LANES, splat(0))  # the spare line
    for row in range(start, stop, LANES):
        _to_lines(first, row, stop, vectors, 0)
        _to_lines(others, row, stop, vectors, size)
        _to_lines(gradient, row, stop, pairs, 0)
        for i in range(count):  # the diagonal of L + L^T
            store(pairs, places[i, i], LANES, load(pairs, places[i, i], LANES) * splat(2))
        for i in range(0, count, _TILE):
            _fetch_ahead(others, row, i, len(places))
            _fetch_ahead(gradient, row, i, len(places))
            _fetch_ahead(others_gradient, row, i, len(places))
            # Backwards, since the last tile of a vector may spill into the next vector's first.
            for k in range((size - 1) // tile_size * tile_size, -1, -tile_size):
                a = b = c = d = (splat(0), splat(0), splat(0), splat(0))
                for j in range(count):
                    left, right = _gather_four(pairs, places, j, i), _load_four(vectors, j * size + k, LANES)
                    a, b = _add_multiple(a, left[0], right), _add_multiple(b, left[1], right)
                    c, d = _add_multiple(c, left[2], right), _add_multiple(d, left[3], right)
                _store_four(sums, i * size + k, a)
                _store_four(sums, (i + 1) * size + k, b)
                _store_four(sums, (i + 2) * size + k, c)
                _store_four(sums, (i + 3) * size + k, d)
        for at in range(0, size, LANES):  # the first vector is also a part of the result
            store(sums, at, LANES, load(sums, at, LANES) + load(pairs, at, LANES))
        _from_lines(sums, 0, first_gradient, row, stop)
        _from_lines(sums, size, others_gradient, row, stop)


@serial
def _to_lines(source: np.ndarray, row: int, stop: int, lines: np.ndarray, to: int) -> None:
    """Write a line for each column of up to 16 rows, which begin at `row` and end before `stop`."""
    width = source.shape[1]
    for column in range(0, width, LANES):
        transpose(source, row * width + column, width, (stop - row, width - column), lines, to + column * LANES, LANES)


@serial
def _from_lines(lines: np.ndarray, at: int, target: np.ndarray, row: int, stop: int) -> None:
    """The reverse of `_to_lines`."""
    width = target.shape[1]
    for column in range(0, width, LANES):
        transpose(lines, at + column * LANES, LANES, (width - column, stop - row), target, row * width + column, width)


@inlined
def _fetch_ahead(array: np.ndarray, row: int, vector: int, vectors: int) -> None:
    """Prefetch a part of the next 16 rows. The tiles of all `vectors` fetch them all between them."""
    part = array.shape[1] * LANES // vectors
    at = (row + LANES) * array.shape[1] + vector * part
    end = at + _TILE * part
    while at < end:
        prefetch(array, at)
        at += _CACHE_LINE // array.itemsize


@inlined
def _add_multiple(sums: Four, factor: Any, four: Four) -> Four:
    return (
        sums[0] + factor * four[0],
        sums[1] + factor * four[1],
        sums[2] + factor * four[2],
        sums[3] + factor * four[3],
    )


@inlined
def _load_four(lines: np.ndarray, at: int, step: int) -> Four:
    return (
        load(lines, at, LANES),
        load(lines, at + step, LANES),
        load(lines, at + 2 * step, LANES),
        load(lines, at + 3 * step, LANES),
    )


@inlined
def _store_four(lines: np.ndarray, at: int, four: Four) -> None:
    for number in range(_TILE):
        store(lines, at + number * LANES, LANES, four[number])


@inlined
def _gather_four(lines: np.ndarray, places: np.ndarray, i: int, j: int) -> Four:
    """The lines of the pairs of vector i with the vectors j to j + 3."""
    return (
        load(lines, places[i, j], LANES),
        load(lines, places[i, j + 1], LANES),
        load(lines, places[i, j + 2], LANES),
        load(lines, places[i, j + 3], LANES),
    )


@inlined
def _scatter_four(lines: np.ndarray, places: np.ndarray, i: int, j: int, four: Four) -> None:
    """The reverse of `_gather_four`."""
    for number in range(_TILE):
        store(lines, places[i, j + number], LANES, four[number])
