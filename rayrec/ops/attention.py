"""Attention over sequences that are laid end to end, with ProphetNet's relative bias.

The torch form pads the sequences and calls torch's fused attention. The CPU kernels need no padding, and exist because
on a CPU torch's fused attention takes no learned bias and is slow on short sequences.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.function import once_differentiable
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention, silu

from rayrec.ops.attention_kernels import (
    FACTOR_STARTS,
    NUM_BUCKETS,
    attention_backward,
    attention_forward,
    distance_buckets,
)
from rayrec.ops.backend import Backend, backend_for
from rayrec.ops.dropout import dropout_factors

_GPU_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""All but cuDNN, which builds a plan for each new shape. Batches of text come in hundreds of shapes."""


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
        by_distance = distance_buckets(queries.device)
        buckets = by_distance[distances.clamp(0, len(by_distance) - 1)]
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
            factors = dropout_factors(queries.new_empty(FACTOR_STARTS + layout.max_keys), dropout).numpy()
        arrays = [tensor.detach().contiguous().numpy() for tensor in (queries, memory, layout.queries, layout.offsets)]
        context.inputs = (*arrays, factors, heads, layout.max_keys, softmax)
        output = queries.new_empty((len(queries), memory.shape[1] // 2))
        output[len(layout.queries) :] = 0
        attention_forward(*context.inputs, output.numpy())
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs = context.inputs
        context.inputs = None  # frees them as soon as this pass ends
        query_gradient, memory_gradient = torch.zeros(inputs[0].shape), torch.zeros(inputs[1].shape)
        attention_backward(*inputs, gradient.contiguous().numpy(), query_gradient.numpy(), memory_gradient.numpy())
        return query_gradient, memory_gradient, None, None, None, None
