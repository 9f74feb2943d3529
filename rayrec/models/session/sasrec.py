"""SASRec: Kang and McAuley, "Self-Attentive Sequential Recommendation", ICDM 2018.

Unlike the paper's, it trains with a softmax over scaled cosines, and has a bias for each distance in place of position
vectors. See `transformer.py`.
"""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import nn

from rayrec.models.session import InputSizes, SequenceModel
from rayrec.models.session.transformer import Attend, CausalTransformer, DistanceBias, TransformerConfig
from rayrec.ops.dropout import add_dropped
from rayrec.ops.matmul import Linear


class SASRecConfig(TransformerConfig):
    """The `model` section of SASRec."""

    name: Literal["sasrec"] = "sasrec"
    feed_forward: PositiveInt | None = None
    """The hidden width of a layer's feed-forward part. By default it is `dim`."""

    def build(self, sizes: InputSizes) -> SequenceModel:
        return CausalTransformer(self, sizes, lambda: SASRecLayer(self))


class SASRecLayer(nn.Module):
    """Causal self-attention and a feed-forward part, each after a norm and beside a residual connection."""

    def __init__(self, config: SASRecConfig) -> None:
        super().__init__()
        dim, hidden = config.dim, config.feed_forward or config.dim
        self.dropout = config.layer_dropout
        self.norm = nn.LayerNorm(dim)
        self.queries = Linear(dim, dim)
        self.distance_bias = DistanceBias(config)
        self.keys_and_values = Linear(dim, 2 * dim, bias=False)  # the softmax would cancel a bias of the keys
        self.output = Linear(dim, dim)
        self.feed_forward = nn.Sequential(nn.LayerNorm(dim), Linear(dim, hidden), nn.GELU(), Linear(hidden, dim))

    def forward(self, states: torch.Tensor, attend: Attend) -> torch.Tensor:
        dropout = self.dropout if self.training else 0
        normed = self.norm(states)
        queries = torch.cat([self.queries(normed), self.distance_bias(normed)], 1)
        states = add_dropped(states, self.output(attend(queries, self.keys_and_values(normed))), dropout)
        return add_dropped(states, self.feed_forward(states), dropout)
