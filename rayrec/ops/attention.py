"""Attention over sequences that are laid end to end, with ProphetNet's relative bias.

The torch form pads the sequences and calls torch's fused attention. The CPU kernels need no padding, and exist because
on a CPU torch's fused attention takes no learned bias and is slow on short sequences.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad, scaled_dot_product_attention

from rayrec.ops.attention_cpu import BUCKETS, FACTOR_STARTS, NUM_BUCKETS, attend_backward, attend_forward
from rayrec.ops.backend import Backend, backend_for
from rayrec.ops.dropout import dropout_factors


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
    queries: torch.Tensor, memory: torch.Tensor, layout: AttentionLayout, heads: int, dropout: float
) -> torch.Tensor:
    """Multi-head attention, which gives [rows, dim]. Rows past the layout's queries get zeros.

    `memory` [keys, 2 dim] has the keys, then the values. `queries` is [rows, dim], or with a relative bias
    [rows, dim + heads * NUM_BUCKETS]: each head's bias for each bucket of distances. The self key is at distance 0.
    """
    if not queries.is_cpu:
        return _attend_with_torch(queries, memory, layout, heads, dropout)
    queries, memory = widened(queries), widened(memory)
    with torch.autocast("cpu", enabled=False):
        if backend_for(queries) is Backend.NUMBA:
            return _NumbaAttention.apply(queries, memory, layout, heads, dropout)
        return _attend_with_torch(queries, memory, layout, heads, dropout)


def widened(x: torch.Tensor) -> torch.Tensor:
    """`x` in the type that attention uses on its device: on a CPU, 16-bit numbers become float32."""
    return x.float() if x.is_cpu and x.itemsize < 4 else x


def _attend_with_torch(
    queries: torch.Tensor, memory: torch.Tensor, layout: AttentionLayout, heads: int, dropout: float
) -> torch.Tensor:
    dim = memory.shape[1] // 2
    device = queries.device
    starts, stops = layout.offsets[:-1], layout.offsets[1:]

    # Pad each sequence to `max_queries` by repeating its last query, and to `max_keys` with keys that are masked.
    query_rows = (starts[:, None] + torch.arange(layout.max_queries, device=device)).minimum(stops[:, None] - 1)
    first_key, run_length, self_key, distance = layout.queries[query_rows, :, None].unbind(2)  # [sequences, queries, 1]
    key_numbers = torch.arange(layout.max_keys, device=device)
    is_self = key_numbers == self_key - first_key
    mask = ((key_numbers < run_length) | is_self)[:, None]
    key_rows = (first_key[:, 0] + key_numbers).clamp(max=len(memory) - 1)
    keys, values = memory[key_rows].unflatten(2, (2, heads, dim // heads)).permute(2, 0, 3, 1, 4)
    padded = queries[query_rows]

    if queries.shape[1] > dim:
        distances = (distance - key_numbers).masked_fill(is_self, 0).clamp(0, len(BUCKETS) - 1)
        buckets = torch.as_tensor(BUCKETS, device=device)[distances][:, None].expand(-1, heads, -1, -1)
        biases = padded[..., dim:].unflatten(2, (heads, NUM_BUCKETS)).transpose(1, 2)
        mask = biases.gather(3, buckets).masked_fill(~mask, -torch.inf)
    by_head = padded[..., :dim].unflatten(2, (heads, dim // heads)).transpose(1, 2)
    output = scaled_dot_product_attention(by_head, keys, values, mask, dropout).transpose(1, 2).flatten(2)

    # Lay the sequences end to end again.
    count = len(layout.queries)
    sequences = torch.repeat_interleave(stops - starts, output_size=count)
    packed = output[sequences, torch.arange(count, device=device) - starts[sequences]]
    return pad(packed, (0, 0, 0, len(queries) - count))


class _NumbaAttention(torch.autograd.Function):
    """The CPU form. Its backward pass recomputes the weights, so memory does not grow with the square of the length."""

    @staticmethod
    def forward(
        context: Any, queries: torch.Tensor, memory: torch.Tensor, layout: AttentionLayout, heads: int, dropout: float
    ) -> torch.Tensor:
        factors = np.empty(0, np.float32)
        if dropout:
            factors = dropout_factors(queries.new_empty(FACTOR_STARTS + layout.max_keys), dropout).numpy()
        arrays = [tensor.detach().contiguous().numpy() for tensor in (queries, memory, layout.queries, layout.offsets)]
        context.inputs = (*arrays, factors, heads, layout.max_keys)
        output = queries.new_empty((len(queries), memory.shape[1] // 2))
        output[len(layout.queries) :] = 0
        attend_forward(*context.inputs, output.numpy())
        return output

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs = context.inputs
        context.inputs = None  # frees them as soon as this pass ends
        query_gradient, memory_gradient = torch.zeros(inputs[0].shape), torch.zeros(inputs[1].shape)
        attend_backward(*inputs, gradient.contiguous().numpy(), query_gradient.numpy(), memory_gradient.numpy())
        return query_gradient, memory_gradient, None, None, None
