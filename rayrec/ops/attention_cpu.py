"""The CPU kernels of `attention.py`, which describes their arguments.

`weights` is one query's scratch, [heads, keys]. The backward pass needs sequences that share no keys.
"""

from typing import Any

import numpy as np
from numba import prange

from rayrec.kernels.jit import inlined, mix64, parallel
from rayrec.kernels.simd import LANES, exp, load, splat, splat_at, store, total

NUM_BUCKETS = 32
_DISTANCES = np.arange(129)
_FAR = 16 + 16 * np.log(np.maximum(_DISTANCES, 16) / 16) / np.log(8)
BUCKETS = np.where(_DISTANCES < 16, _DISTANCES, np.minimum(_FAR, NUM_BUCKETS - 1)).astype(np.int64)
"""By distance. Longer ones share the last."""
FACTOR_STARTS = 2**14  # each head of each query takes its dropout factors from a random place in one array


@inlined
def _key(sight: Any, number: int) -> Any:
    first, seen, own, _ = sight
    return first + number if number < seen else own


@inlined
def _bucket(sight: Any, number: int) -> Any:
    _, seen, _, distance = sight
    return BUCKETS[np.uint64(min(distance - number, len(BUCKETS) - 1))] if number < seen else 0


@inlined
def _dots(a: np.ndarray, at: int, memory: np.ndarray, column: int, sight: Any, count: int, out: np.ndarray) -> None:
    """out[head, number] is a head's part of the row at `at` times that of a key, or a value from `column` on."""
    width = memory.shape[1]
    size = width // 2 // len(out)
    for head in range(len(out)):
        own, start = at + head * size, column + head * size
        low, high = load(a, own, size), load(a, own + LANES, size - LANES)  # the usual head stays in registers
        for number in range(count):
            other = _key(sight, number) * width + start
            summed = low * load(memory, other, size) + high * load(memory, other + LANES, size - LANES)
            for lane in range(2 * LANES, size, LANES):
                summed = summed + load(a, own + lane, size - lane) * load(memory, other + lane, size - lane)
            out[np.uint64(head), np.uint64(number)] = total(summed)


@inlined
def _weigh(queries: np.ndarray, query: int, memory: np.ndarray, sight: Any, count: int, weights: np.ndarray) -> None:
    dim, (heads, stride) = memory.shape[1] // 2, weights.shape
    scale = np.float32(1 / np.sqrt(dim // heads))
    _dots(queries, query * queries.shape[1], memory, 0, sight, count, weights)
    for head in range(heads):
        top = np.float32(-np.inf)
        for number in range(count):
            score = weights[np.uint64(head), np.uint64(number)] * scale
            if queries.shape[1] > dim:
                score += queries[np.uint64(query), np.uint64(dim + head * NUM_BUCKETS + _bucket(sight, number))]
            weights[np.uint64(head), np.uint64(number)], top = score, max(top, score)
        weights[head, stride - 1] = top
    for head in range(heads):
        start, summed = head * stride, splat(0)
        for at in range(0, count, LANES):
            powers = exp(load(weights, start + at, LANES) - splat_at(weights, start + stride - 1))
            store(weights, start + at, LANES, powers)
            summed = summed + load(weights, start + at, count - at)
        share = splat(np.float32(1) / total(summed))
        for at in range(start, start + count, LANES):
            store(weights, at, LANES, load(weights, at, LANES) * share)


@inlined
def _drop(weights: np.ndarray, factors: np.ndarray, query: int, count: int) -> None:
    heads, stride = weights.shape
    for head in range(heads if len(factors) else 0):
        start = np.intp(mix64(np.uint64(query * heads + head)) % np.uint64(FACTOR_STARTS))
        for at in range(0, count, LANES):
            place = head * stride + at
            store(weights, place, LANES, load(weights, place, LANES) * load(factors, start + at, count - at))


@inlined
def _mix(
    weights: np.ndarray, memory: np.ndarray, column: int, sight: Any, count: int, out: np.ndarray, at: int
) -> None:
    """The weighted sum of the keys, or of the values from `column` on, into the row at `at`."""
    width, (heads, stride) = memory.shape[1], weights.shape
    size = width // 2 // heads
    for head in range(heads):
        for lane in range(0, size, 2 * LANES):
            start, left, low, high = head * size + lane, size - lane, splat(0), splat(0)
            for number in range(count):
                weight, other = splat_at(weights, head * stride + number), _key(sight, number) * width + column + start
                low = low + weight * load(memory, other, left)
                high = high + weight * load(memory, other + LANES, left - LANES)
            store(out, at + start, left, low)
            store(out, at + start + LANES, left - LANES, high)


@inlined
def _spread(weights: np.ndarray, a: np.ndarray, at: int, sight: Any, count: int, out: np.ndarray, column: int) -> None:
    """The transpose of `_mix`: adds the row at `at`, weighted, to each key or value of `out`."""
    width, (heads, stride) = out.shape[1], weights.shape
    size = width // 2 // heads
    for head in range(heads):
        for lane in range(0, size, LANES):
            start, left = head * size + lane, size - lane
            row = load(a, at + start, left)
            for number in range(count):
                to = _key(sight, number) * width + column + start
                store(out, to, left, load(out, to, left) + splat_at(weights, head * stride + number) * row)


@inlined
def _sight(pattern: np.ndarray, query: int) -> tuple[Any, Any]:
    """A query's row of the pattern, and how many keys it sees."""
    sight = pattern[query, 0], pattern[query, 1], pattern[query, 2], pattern[query, 3]
    return sight, sight[1] + (sight[2] >= 0)


@parallel
def attend_forward(
    queries: np.ndarray,
    memory: np.ndarray,
    pattern: np.ndarray,
    offsets: np.ndarray,
    factors: np.ndarray,
    heads: int,
    most_keys: int,
    mixed: np.ndarray,
) -> None:
    dim = mixed.shape[1]
    scratch = np.zeros((len(offsets) - 1, heads, (most_keys // LANES + 2) * LANES), np.float32)
    for sequence in prange(len(offsets) - 1):
        weights = scratch[sequence]
        for query in range(offsets[sequence], offsets[sequence + 1]):
            sight, count = _sight(pattern, query)
            _weigh(queries, query, memory, sight, count, weights)
            _drop(weights, factors, query, count)
            _mix(weights, memory, dim, sight, count, mixed, query * dim)


@parallel
def attend_backward(
    queries: np.ndarray,
    memory: np.ndarray,
    pattern: np.ndarray,
    offsets: np.ndarray,
    factors: np.ndarray,
    heads: int,
    most_keys: int,
    gradient: np.ndarray,
    query_gradient: np.ndarray,
    memory_gradient: np.ndarray,
) -> None:
    dim, width = gradient.shape[1], queries.shape[1]
    scale = np.float32(1 / np.sqrt(dim // heads))
    scratch = np.zeros((len(offsets) - 1, 2, heads, (most_keys // LANES + 2) * LANES), np.float32)
    for sequence in prange(len(offsets) - 1):
        weights, slopes = scratch[sequence, 0], scratch[sequence, 1]
        for query in range(offsets[sequence], offsets[sequence + 1]):
            sight, count = _sight(pattern, query)
            _dots(gradient, query * dim, memory, dim, sight, count, slopes)
            _weigh(queries, query, memory, sight, count, weights)
            _drop(slopes, factors, query, count)
            for head in range(heads):  # through the softmax, to the scores
                start, mean = head * weights.shape[1], splat(0)
                for at in range(start, start + count, LANES):
                    mean = mean + load(weights, at, start + count - at) * load(slopes, at, start + count - at)
                mean = splat(total(mean))
                for at in range(start, start + count, LANES):
                    store(slopes, at, LANES, load(weights, at, LANES) * (load(slopes, at, LANES) - mean) * splat(scale))
                for number in range(count if width > dim else 0):
                    column = np.uint64(dim + head * NUM_BUCKETS + _bucket(sight, number))
                    query_gradient[np.uint64(query), column] += slopes[np.uint64(head), np.uint64(number)] / scale
            _drop(weights, factors, query, count)
            _mix(slopes, memory, 0, sight, count, query_gradient, query * width)
            _spread(slopes, queries, query * width, sight, count, memory_gradient, 0)
            _spread(weights, gradient, query * dim, sight, count, memory_gradient, dim)
