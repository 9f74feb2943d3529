"""Attention over sequences that are laid end to end, with ProphetNet's relative bias.

It runs on torch's fused attention, for which the sequences are padded. A CPU has a kernel that needs no padding:
there, torch's takes no learned bias and is slow on short sequences.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad, scaled_dot_product_attention

from rayrec.ops.attention_cpu import BUCKETS, FACTOR_STARTS, NUM_BUCKETS, attend_backward, attend_forward
from rayrec.ops.backend import runs_fused
from rayrec.ops.dropout import dropout_factors


class AttentionLayout(NamedTuple):
    """Which keys each query attends to. The queries of a sequence are neighbours, and have the same first key."""

    queries: torch.Tensor  # [queries, 4]: first key, keys seen from it on, own key or -1, distance to the first key
    offsets: torch.Tensor  # [sequences + 1], into the queries
    most_queries: int  # of a sequence
    most_keys: int


def attend(
    queries: torch.Tensor, memory: torch.Tensor, pattern: AttentionLayout, heads: int, dropout: float
) -> torch.Tensor:
    """[rows, dim]; rows past the pattern's queries get zeros.

    `memory` [keys, 2 dim] has keys, then values. `queries` is [rows, dim], or with a relative bias
    [rows, dim + heads * NUM_BUCKETS]. The own key is at distance 0.
    """
    if not queries.is_cpu:
        return _attend_padded(queries, memory, pattern, heads, dropout)
    queries, memory = widened(queries), widened(memory)
    with torch.autocast("cpu", enabled=False):
        return (_Attend.apply if runs_fused(queries) else _attend_padded)(queries, memory, pattern, heads, dropout)


def widened(x: torch.Tensor) -> torch.Tensor:
    """A CPU attends in at least 32 bits."""
    return x.float() if x.is_cpu and x.itemsize < 4 else x


def _attend_padded(
    queries: torch.Tensor, memory: torch.Tensor, pattern: AttentionLayout, heads: int, dropout: float
) -> torch.Tensor:
    dim, device, (starts, stops) = memory.shape[1] // 2, queries.device, (pattern.offsets[:-1], pattern.offsets[1:])
    rows = (starts[:, None] + torch.arange(pattern.most_queries, device=device)).minimum(stops[:, None] - 1)
    first, seen, own, distance = pattern.queries[rows, :, None].unbind(2)  # [sequences, queries, 1]
    places = torch.arange(pattern.most_keys, device=device)
    is_own = places == own - first
    mask = ((places < seen) | is_own)[:, None]
    key_rows = (first[:, 0] + places).clamp(max=len(memory) - 1)
    keys, values = memory[key_rows].unflatten(2, (2, heads, dim // heads)).permute(2, 0, 3, 1, 4)
    asking = queries[rows]
    if queries.shape[1] > dim:
        distances = (distance - places).masked_fill(is_own, 0).clamp(0, len(BUCKETS) - 1)
        buckets = torch.as_tensor(BUCKETS, device=device)[distances][:, None].expand(-1, heads, -1, -1)
        biases = asking[..., dim:].unflatten(2, (heads, NUM_BUCKETS)).transpose(1, 2)
        mask = biases.gather(3, buckets).masked_fill(~mask, -torch.inf)
    asking = asking[..., :dim].unflatten(2, (heads, dim // heads)).transpose(1, 2)
    mixed = scaled_dot_product_attention(asking, keys, values, mask, dropout).transpose(1, 2).flatten(2)
    count = len(pattern.queries)
    sequences = torch.repeat_interleave(stops - starts, output_size=count)
    return pad(
        mixed[sequences, torch.arange(count, device=device) - starts[sequences]], (0, 0, 0, len(queries) - count)
    )


class _Attend(torch.autograd.Function):
    """The backward pass finds the weights again, so memory does not grow with the square of the length."""

    @staticmethod
    def forward(
        context: Any, queries: Any, memory: Any, pattern: AttentionLayout, heads: int, dropout: float
    ) -> torch.Tensor:
        factors = dropout_factors(queries.new_empty(FACTOR_STARTS + pattern.most_keys), dropout) if dropout else None
        context.inputs = (
            *(each.detach().contiguous().numpy() for each in (queries, memory, pattern.queries, pattern.offsets)),
            np.empty(0, np.float32) if factors is None else factors.numpy(),
            heads,
            pattern.most_keys,
        )
        mixed = queries.new_empty((len(queries), memory.shape[1] // 2))
        mixed[len(pattern.queries) :] = 0
        attend_forward(*context.inputs, mixed.numpy())
        return mixed

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs, context.inputs = context.inputs, None
        query_gradient, memory_gradient = torch.zeros(inputs[0].shape), torch.zeros(inputs[1].shape)
        attend_backward(*inputs, gradient.contiguous().numpy(), query_gradient.numpy(), memory_gradient.numpy())
        return query_gradient, memory_gradient, None, None, None
