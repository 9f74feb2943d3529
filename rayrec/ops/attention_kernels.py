"""The CPU kernels of `attention.py`, and the buckets of distances that they share with its torch form.

The kernels take one query at a time. `visible` is its row of `AttentionLayout.queries`, `count` is how many keys it
sees, and `weights` [heads, keys] is scratch space for its attention weights. `column` is 0 to work on the keys of
`memory`, and `dim` to work on the values. The backward pass needs sequences that share no keys, as threads add to their
gradients.
"""

import math
from typing import Any

import numpy as np
import torch
from numba import prange

from rayrec.kernels.jit import inlined, mix64, parallel
from rayrec.kernels.simd import LANES, exp, load, splat, splat_at, store, total, where_positive

NUM_BUCKETS = 32
FACTOR_STARTS = 2**14  # each head of each query takes its dropout factors from a random place in one array


def distance_buckets(device: torch.device) -> torch.Tensor:
    """The bias bucket of each distance up to 128: exact below 16, then logarithmic. Longer ones share the last bucket.

    The table is computed on the device, since the host would have to wait for a copy to it.
    """
    distances = torch.arange(129, device=device)
    far = 16 + (distances.clamp(min=16) / 16).log() * (16 / math.log(8))
    return distances.where(distances < 16, far.long().clamp(max=NUM_BUCKETS - 1))


_BUCKETS = distance_buckets(torch.device("cpu")).numpy()


@inlined
def _key(visible: Any, number: int) -> Any:
    """The row of `memory` that is a query's key with this number. The self key comes after the run."""
    first_key, run_length, self_key, _ = visible
    return first_key + number if number < run_length else self_key


@inlined
def _bucket(visible: Any, number: int) -> Any:
    """The bias bucket of a query's key with this number."""
    _, run_length, _, distance = visible
    return _BUCKETS[np.uint64(min(distance - number, len(_BUCKETS) - 1))] if number < run_length else 0


@inlined
def _dots(a: np.ndarray, at: int, memory: np.ndarray, column: int, visible: Any, count: int, out: np.ndarray) -> None:
    """Set out[head, number] to the dot product, within each head, of the row of `a` at `at` and each key or value."""
    width = memory.shape[1]
    size = width // 2 // len(out)
    for head in range(len(out)):
        a_start, start = at + head * size, column + head * size
        low, high = load(a, a_start, size), load(a, a_start + LANES, size - LANES)  # kept in registers
        for number in range(count):
            other = _key(visible, number) * width + start
            summed = low * load(memory, other, size) + high * load(memory, other + LANES, size - LANES)
            for lane in range(2 * LANES, size, LANES):
                summed = summed + load(a, a_start + lane, size - lane) * load(memory, other + lane, size - lane)
            out[np.uint64(head), np.uint64(number)] = total(summed)


@inlined
def _scores(queries: np.ndarray, query: int, memory: np.ndarray, visible: Any, count: int, weights: np.ndarray) -> None:
    """Fill `weights` with a query's scores, and its last column with each head's top score."""
    dim = memory.shape[1] // 2
    heads, stride = weights.shape
    scale = np.float32(1 / np.sqrt(dim // heads))
    _dots(queries, query * queries.shape[1], memory, 0, visible, count, weights)
    for head in range(heads):
        top = np.float32(-np.inf)
        for number in range(count):
            score = weights[np.uint64(head), np.uint64(number)] * scale
            if queries.shape[1] > dim:
                score += queries[np.uint64(query), np.uint64(dim + head * NUM_BUCKETS + _bucket(visible, number))]
            weights[np.uint64(head), np.uint64(number)] = score
            top = max(top, score)
        weights[head, stride - 1] = top


@inlined
def _softmax(weights: np.ndarray, count: int) -> None:
    """Turn the result of `_scores` into their softmax."""
    heads, stride = weights.shape
    for head in range(heads):
        start = head * stride
        summed = splat(0)
        for at in range(0, count, LANES):
            powers = exp(load(weights, start + at, LANES) - splat_at(weights, start + stride - 1))
            store(weights, start + at, LANES, powers)
            summed = summed + load(weights, start + at, count - at)
        normalizer = splat(np.float32(1) / total(summed))
        for at in range(start, start + count, LANES):
            store(weights, at, LANES, load(weights, at, LANES) * normalizer)


@inlined
def _softmax_backward(weights: np.ndarray, slopes: np.ndarray, count: int, scale: float) -> None:
    """As `_softmax`, and turn the `slopes` of the weights into those of the scores, times `scale`."""
    _softmax(weights, count)
    heads, stride = weights.shape
    for start in range(0, heads * stride, stride):
        mean = splat(0)
        for at in range(start, start + count, LANES):
            mean = mean + load(weights, at, start + count - at) * load(slopes, at, start + count - at)
        mean = splat(total(mean))
        for at in range(start, start + count, LANES):
            store(slopes, at, LANES, load(weights, at, LANES) * (load(slopes, at, LANES) - mean) * splat(scale))


@inlined
def _sigmoid(x: Any) -> Any:
    """The sigmoid of each lane. Neither exponent is positive, so neither overflows."""
    positive = where_positive(x, x)
    up, down = exp(x - positive), exp(splat(0) - positive)
    return up / (up + down)


@inlined
def _silu(weights: np.ndarray, count: int) -> None:
    """Turn the result of `_scores` into their SiLU."""
    heads, stride = weights.shape
    for start in range(0, heads * stride, stride):
        for at in range(start, start + count, LANES):
            scores = load(weights, at, start + count - at)
            store(weights, at, LANES, scores * _sigmoid(scores))


@inlined
def _silu_backward(weights: np.ndarray, slopes: np.ndarray, count: int, scale: float) -> None:
    """As `_softmax_backward`, for `_silu`."""
    heads, stride = weights.shape
    for start in range(0, heads * stride, stride):
        for at in range(start, start + count, LANES):
            scores = load(weights, at, start + count - at)
            gate = _sigmoid(scores)
            derivative = gate * (splat(1) + scores * (splat(1) - gate))
            store(slopes, at, LANES, load(slopes, at, LANES) * derivative * splat(scale))
            store(weights, at, LANES, scores * gate)


@inlined
def _apply_dropout(weights: np.ndarray, factors: np.ndarray, query: int, count: int) -> None:
    """Apply a query's dropout mask to `weights`, the same in both passes. Without dropout, `factors` is empty."""
    if len(factors) == 0:
        return
    heads, stride = weights.shape
    for head in range(heads):
        start = np.intp(mix64(np.uint64(query * heads + head)) % np.uint64(FACTOR_STARTS))
        for at in range(0, count, LANES):
            place = head * stride + at
            store(weights, place, LANES, load(weights, place, LANES) * load(factors, start + at, count - at))


@inlined
def _weighted_sum(
    weights: np.ndarray, memory: np.ndarray, column: int, visible: Any, count: int, out: np.ndarray, at: int
) -> None:
    """Write the weighted sum of the keys or values to the row of `out` at `at`."""
    width = memory.shape[1]
    heads, stride = weights.shape
    size = width // 2 // heads
    for head in range(heads):
        for lane in range(0, size, 2 * LANES):
            start = head * size + lane
            left = size - lane
            low, high = splat(0), splat(0)
            for number in range(count):
                weight = splat_at(weights, head * stride + number)
                other = _key(visible, number) * width + column + start
                low = low + weight * load(memory, other, left)
                high = high + weight * load(memory, other + LANES, left - LANES)
            store(out, at + start, left, low)
            store(out, at + start + LANES, left - LANES, high)


@inlined
def _spread(
    weights: np.ndarray, a: np.ndarray, at: int, visible: Any, count: int, out: np.ndarray, column: int
) -> None:
    """Add the row of `a` at `at`, weighted, to each key or value of `out`. This is the transpose of `_weighted_sum`."""
    width = out.shape[1]
    heads, stride = weights.shape
    size = width // 2 // heads
    for head in range(heads):
        for lane in range(0, size, LANES):
            start = head * size + lane
            left = size - lane
            row = load(a, at + start, left)
            for number in range(count):
                to = _key(visible, number) * width + column + start
                store(out, to, left, load(out, to, left) + splat_at(weights, head * stride + number) * row)


@inlined
def _visible_keys(layout: np.ndarray, query: int) -> tuple[Any, Any]:
    """A query's row of the layout, and how many keys it sees."""
    visible = layout[query, 0], layout[query, 1], layout[query, 2], layout[query, 3]
    return visible, visible[1] + (visible[2] >= 0)


@parallel
def attention_forward(
    queries: np.ndarray,
    memory: np.ndarray,
    layout: np.ndarray,
    offsets: np.ndarray,
    factors: np.ndarray,
    heads: int,
    max_keys: int,
    softmax: bool,
    output: np.ndarray,
) -> None:
    """Write each query's result to `output` [rows, dim]. Threads take whole sequences."""
    dim = output.shape[1]
    scratch = np.zeros((len(offsets) - 1, heads, (max_keys // LANES + 2) * LANES), np.float32)
    for sequence in prange(len(offsets) - 1):
        weights = scratch[sequence]
        for query in range(offsets[sequence], offsets[sequence + 1]):
            visible, count = _visible_keys(layout, query)
            _scores(queries, query, memory, visible, count, weights)
            if softmax:
                _softmax(weights, count)
            else:
                _silu(weights, count)
            _apply_dropout(weights, factors, query, count)
            _weighted_sum(weights, memory, dim, visible, count, output, query * dim)


@parallel
def attention_backward(
    queries: np.ndarray,
    memory: np.ndarray,
    layout: np.ndarray,
    offsets: np.ndarray,
    factors: np.ndarray,
    heads: int,
    max_keys: int,
    softmax: bool,
    gradient: np.ndarray,
    query_gradient: np.ndarray,
    memory_gradient: np.ndarray,
) -> None:
    """Fill `query_gradient` and `memory_gradient`, which start at zero, from the `gradient` of the result."""
    dim, width = gradient.shape[1], queries.shape[1]
    scale = np.float32(1 / np.sqrt(dim // heads))
    scratch = np.zeros((len(offsets) - 1, 2, heads, (max_keys // LANES + 2) * LANES), np.float32)
    for sequence in prange(len(offsets) - 1):
        weights = scratch[sequence, 0]
        slopes = scratch[sequence, 1]  # the gradient of the weights, and then of the scores
        for query in range(offsets[sequence], offsets[sequence + 1]):
            visible, count = _visible_keys(layout, query)
            _dots(gradient, query * dim, memory, dim, visible, count, slopes)
            _scores(queries, query, memory, visible, count, weights)
            _apply_dropout(slopes, factors, query, count)
            if softmax:
                _softmax_backward(weights, slopes, count, scale)
            else:
                _silu_backward(weights, slopes, count, scale)
            if width > dim:  # the queries carry a relative bias
                for head in range(heads):
                    for number in range(count):
                        column = np.uint64(dim + head * NUM_BUCKETS + _bucket(visible, number))
                        query_gradient[np.uint64(query), column] += slopes[np.uint64(head), np.uint64(number)] / scale
            _apply_dropout(weights, factors, query, count)
            _weighted_sum(slopes, memory, 0, visible, count, query_gradient, query * width)
            _spread(slopes, queries, query * width, visible, count, memory_gradient, 0)
            _spread(weights, gradient, query * dim, visible, count, memory_gradient, dim)
