"""HSTU: Zhai et al., "Actions Speak Louder than Words", ICML 2024.

Unlike the paper's, it takes time as each click's gap since the one before, not as a bias between all pairs of clicks.
So it needs no time for the item that it predicts. See also `transformer.py`.
"""

from typing import Literal

import torch
from torch import nn
from torch.nn.functional import layer_norm, silu

from rayrec.models.session import InputSizes, SequenceModel
from rayrec.models.session.transformer import Attend, CausalTransformer, DistanceBias, TransformerConfig
from rayrec.ops.dropout import add_dropped
from rayrec.ops.matmul import Linear


class HSTUConfig(TransformerConfig):
    """The `model` section of HSTU."""

    name: Literal["hstu"] = "hstu"

    def build(self, sizes: InputSizes) -> SequenceModel:
        return CausalTransformer(self, sizes, lambda: HSTULayer(self))


class HSTULayer(nn.Module):
    """Attention whose weights are SiLUs rather than a softmax. Its result is normed and gated, with no further part."""

    def __init__(self, config: HSTUConfig) -> None:
        super().__init__()
        dim = config.dim
        self.dropout = config.layer_dropout
        self.gates = Linear(dim, dim, bias=False)
        self.queries = Linear(dim, dim, bias=False)
        self.distance_bias = DistanceBias(config)
        self.keys_and_values = Linear(dim, 2 * dim, bias=False)
        self.output = Linear(dim, dim)

    def forward(self, states: torch.Tensor, attend: Attend) -> torch.Tensor:
        width = [states.shape[1]]
        normed = layer_norm(states, width)
        queries = torch.cat([silu(self.queries(normed)), self.distance_bias(normed)], 1)
        attended = attend(queries, silu(self.keys_and_values(normed)), softmax=False)
        change = self.output(layer_norm(attended, width) * silu(self.gates(normed)))
        return add_dropped(states, change, self.dropout if self.training else 0)
