"""Attention over sequences that are laid end to end, with ProphetNet's relative bias.

The torch form pads the sequences and calls torch's fused attention. The CPU kernels need no padding, and exist because
on a CPU torch's fused attention takes no learned bias and is slow on short sequences.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numba import prange
from torch.autograd.function import once_differentiable
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention, silu

from rayrec.kernels.jit import inlined, mix64, parallel
from rayrec.kernels.simd import LANES, exp, load, splat, splat_at, store, total, where_positive
from rayrec.ops.backend import Backend, backend_for
from rayrec.ops.dropout import dropout_factors

NUM_BUCKETS = 32
_GPU_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All but cuDNN, which builds a plan for each new shape. Batches of text come in hundreds of shapes."""
_FACTOR_STARTS = 2**14  # each head of each query takes its dropout factors from a random place in one array


def distance_buckets(device: torch.device) -> torch.Tensor:
    """The bias bucket of each distance up to 128: exact below 16, then logarithmic. Longer ones share the last bucket.

    The table is computed on the device, since the host would have to wait for a copy to it.
    """
    distances = torch.arange(129, device=device)
    far = 16 + (distances.clamp(min=16) / 16).log() * (16 / math.log(8))
    return distances.where(distances < 16, far.long().clamp(max=NUM_BUCKETS - 1))


_BUCKETS = distance_buckets(torch.device("cpu")).numpy()


class AttentionLayout(NamedTuple):
    """Which keys each query attends to.

    A query sees a run of consecutive keys and, if it belongs to a predicting stream, also its self key, which lies
    outside that run. The queries of a sequence are neighbours, and their runs start at the same key.
    """

    queries: torch.Tensor  # [queries, 4]: the run's first key, its length, the self key or -1, distance to the first
    offsets: torch.Tensor  # [sequences + 1]: where each sequence starts among the queries
    max_queries: int  # in one sequence
    max_keys: int  # from a query's first key to the last that it sees


def attend(
    queries: torch.Tensor,
    memory: torch.Tensor,
    layout: AttentionLayout,
    heads: int,
    dropout: float,
    softmax: bool = True,
) -> torch.Tensor:
    """Multi-head attention, which gives [rows, dim]. Rows past the layout's queries get zeros.

    `memory` [keys, 2 dim] has the keys, then the values. `queries` is [rows, dim], or with a relative bias
    [rows, dim + heads * NUM_BUCKETS]: each head's bias for each bucket of distances. The self key is at distance 0.
    Without `softmax`, a key's weight is the SiLU of its score, as in HSTU.
    """
    if not queries.is_cpu:
        with sdpa_kernel(_GPU_BACKENDS):
            return _attend_with_torch(queries, memory, layout, heads, dropout, softmax)
    queries, memory = to_attention_dtype(queries), to_attention_dtype(memory)
    with torch.autocast("cpu", enabled=False):
        if backend_for(queries) is Backend.NUMBA:
            return _NumbaAttention.apply(queries, memory, layout, heads, dropout, softmax)
        return _attend_with_torch(queries, memory, layout, heads, dropout, softmax)


def attend_padded(
    queries: torch.Tensor,
    memory: torch.Tensor,
    is_visible: torch.Tensor,
    distances: torch.Tensor,
    heads: int,
    dropout: float,
    softmax: bool = True,
) -> torch.Tensor:
    """`attend` for padded sequences: queries [sequences, queries, ...] and memory [sequences, keys, 2 dim].

    `is_visible` and `distances` are [sequences, queries, keys]. Every query must see a key.
    """
    dim = memory.shape[2] // 2
    keys, values = memory.unflatten(2, (2, heads, dim // heads)).permute(2, 0, 3, 1, 4)
    by_head = queries[..., :dim].unflatten(2, (heads, dim // heads)).transpose(1, 2)
    is_visible, biases = is_visible[:, None], None
    if queries.shape[2] > dim:
        buckets = distance_buckets(queries.device)[distances.clamp(0, len(_BUCKETS) - 1)]
        by_bucket = queries[..., dim:].unflatten(2, (heads, NUM_BUCKETS)).transpose(1, 2)
        biases = by_bucket.gather(3, buckets[:, None].expand(-1, heads, -1, -1))
    if softmax and not torch.compiler.is_exporting():  # the exporter mistakes the strides of the fused result
        mask = is_visible if biases is None else biases.masked_fill(~is_visible, -torch.inf)
        output = scaled_dot_product_attention(by_head, keys, values, mask, dropout)
    else:
        scores = by_head @ keys.mT * (dim // heads) ** -0.5
        if biases is not None:
            scores = scores + biases
        weights = scores.masked_fill(~is_visible, -torch.inf).softmax(3) if softmax else silu(scores) * is_visible
        output = torch.nn.functional.dropout(weights, dropout) @ values
    return output.transpose(1, 2).flatten(2)


def to_attention_dtype(x: torch.Tensor) -> torch.Tensor:
    """`x` in the type that attention uses on its device: on a CPU, 16-bit numbers become float32."""
    return x.float() if x.is_cpu and x.itemsize < 4 else x


def _attend_with_torch(
    queries: torch.Tensor, memory: torch.Tensor, layout: AttentionLayout, heads: int, dropout: float, softmax: bool
) -> torch.Tensor:
    device = queries.device
    starts, stops = layout.offsets[:-1], layout.offsets[1:]

    # Pad each sequence to `max_queries` by repeating its last query, and to `max_keys` with keys that are masked.
    query_rows = (starts[:, None] + torch.arange(layout.max_queries, device=device)).minimum(stops[:, None] - 1)
    first_key, run_length, self_key, distance = layout.queries[query_rows, :, None].unbind(2)  # [sequences, queries, 1]
    key_numbers = torch.arange(layout.max_keys, device=device)
    is_self = key_numbers == self_key - first_key
    is_visible = (key_numbers < run_length) | is_self
    distances = (distance - key_numbers).masked_fill(is_self, 0)
    key_rows = (first_key[:, 0] + key_numbers).clamp(max=len(memory) - 1)
    output = attend_padded(queries[query_rows], memory[key_rows], is_visible, distances, heads, dropout, softmax)

    # Lay the sequences end to end again.
    count = len(layout.queries)
    sequences = torch.repeat_interleave(stops - starts, output_size=count)
    packed = output[sequences, torch.arange(count, device=device) - starts[sequences]]
    return pad(packed, (0, 0, 0, len(queries) - count))


class _NumbaAttention(torch.autograd.Function):
    """The CPU form. Its backward pass recomputes the weights, so memory does not grow with the square of the length."""

    @staticmethod
    def forward(
        context: Any,
        queries: torch.Tensor,
        memory: torch.Tensor,
        layout: AttentionLayout,
        heads: int,
        dropout: float,
        softmax: bool,
    ) -> torch.Tensor:
        factors = np.empty(0, np.float32)
        if dropout:
            factors = dropout_factors(queries.new_empty(_FACTOR_STARTS + layout.max_keys), dropout).numpy()
        arrays = [tensor.detach().contiguous().numpy() for tensor in (queries, memory, layout.queries, layout.offsets)]
        context.inputs = (*arrays, factors, heads, layout.max_keys, softmax)
        output = queries.new_empty((len(queries), memory.shape[1] // 2))
        output[len(layout.queries) :] = 0
        _forward(*context.inputs, output.numpy())
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs = context.inputs
        context.inputs = None  # frees them as soon as this pass ends
        query_gradient, memory_gradient = torch.zeros(inputs[0].shape), torch.zeros(inputs[1].shape)
        _backward(*inputs, gradient.contiguous().numpy(), query_gradient.numpy(), memory_gradient.numpy())
        return query_gradient, memory_gradient, None, None, None, None


# The CPU kernels take one query at a time. `visible` is its row of `AttentionLayout.queries`, `count` is how many keys
# it sees, and `weights` [heads, keys] is scratch space for its attention weights. `column` is 0 to work on the keys of
# `memory`, and `dim` to work on the values. The backward pass needs sequences that share no keys, as threads add to
# their gradients.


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
        start = np.intp(mix64(np.uint64(query * heads + head)) % np.uint64(_FACTOR_STARTS))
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
def _forward(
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
def _backward(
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
