"""A session as a weighted mean of its items, with the weights from causal attention.

Item vectors have unit length and logits are scaled cosines, as in NISER (Gupta et al., 2019). The session stays in the
items' own space, as in CORE (Hou et al., 2022). Attention is causal, as in SASRec (Kang and
McAuley, 2018), so one pass scores every prefix of a session.
"""

from typing import ClassVar, Literal, Self

import torch
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import nn
from torch.nn.functional import dropout, normalize

from rayrec.models.session import Clicks, SessionModel, SessionModelConfig
from rayrec.settings import Dropout

_KEY_WIDTH = 16


class CausalAttentionConfig(SessionModelConfig):
    causal: ClassVar[bool] = True

    name: Literal["causal_attention"] = "causal_attention"
    heads: PositiveInt = 2
    """Each weighs the clicks for its own part of the vector."""
    scale: PositiveFloat = 12
    """Logits are cosines times this."""
    dropout: Dropout = 0.2
    """On the vectors of a session's items."""
    init_std: PositiveFloat = 0.02
    """Of item vectors before they are scaled to unit length. The smaller it is, the faster they turn."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dim % self.heads:
            raise ValueError("dim must be a multiple of heads")
        return self

    def build(self, num_items: int, max_length: int) -> SessionModel:
        return CausalAttention(self, num_items, max_length)


class CausalAttention(SessionModel):
    def __init__(self, config: CausalAttentionConfig, num_items: int, max_length: int) -> None:
        super().__init__()
        self.config, self._frozen = config, False
        self.items = nn.Embedding(num_items, config.dim)
        nn.init.normal_(self.items.weight, std=config.init_std)
        self.queries_and_keys = nn.Linear(config.dim, 2 * config.heads * _KEY_WIDTH)
        self.recency = nn.Parameter(-0.5 * torch.arange(max_length).log1p()[:, None].repeat(1, config.heads))

    def forward(self, clicks: Clicks) -> torch.Tensor:
        config = self.config
        x, queries, keys = self._embedded(clicks.items)

        # One pair for each wanted click and each click up to it. Sessions are short, so this beats padding.
        counts = clicks.positions[clicks.wanted] + 1
        asking = torch.repeat_interleave(counts)
        distances = torch.arange(len(asking), device=x.device) - (counts.cumsum(0) - counts)[asking]
        later = clicks.wanted[asking]
        earlier = later - distances
        weights = self._weights(queries.index_select(0, later), keys.index_select(0, earlier), distances)
        values = x.index_select(0, earlier).unflatten(1, (config.heads, -1)) * weights[:, :, None]
        totals = weights.new_zeros((len(counts), config.heads)).index_add(0, asking, weights)
        sums = values.new_zeros((len(counts), config.dim)).index_add(0, asking, values.flatten(1))
        mean = (sums.unflatten(1, (config.heads, -1)) / totals[:, :, None]).flatten(1)

        return config.scale * normalize(mean)

    def forward_padded(self, items: torch.Tensor, ages: torch.Tensor) -> torch.Tensor:
        x, queries, keys = self._embedded(items)
        last = (queries * (ages == 0)[:, :, None, None]).sum(1, keepdim=True)
        weights = (self._weights(last, keys, ages.clamp(min=0)) * (ages >= 0)[:, :, None])[..., None]
        mean = (x.unflatten(2, (self.config.heads, -1)) * weights).sum(1) / weights.sum(1)
        return self.config.scale * normalize(mean.flatten(1))

    def item_vectors(self, items: torch.Tensor | None = None) -> torch.Tensor:
        vectors = self.items.weight if items is None else self.items(items)
        return vectors if self._frozen else normalize(vectors, dim=-1)

    def freeze(self) -> None:
        self.items.weight.data, self._frozen = self.item_vectors().detach(), True

    def _embedded(self, items: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Vectors [..., dim], and queries and keys [..., heads, key width]."""
        config = self.config
        x = dropout(self.item_vectors(items), config.dropout, self.training) * config.dim**0.5
        return x, *self.queries_and_keys(x).unflatten(-1, (2, config.heads, _KEY_WIDTH)).unbind(-3)

    def _weights(self, queries: torch.Tensor, keys: torch.Tensor, distances: torch.Tensor) -> torch.Tensor:
        recency = self.recency.index_select(0, distances.flatten()).view(*distances.shape, self.config.heads)
        # tanh bounds the exponent, so the softmax needs no maximum.
        return (10 * ((queries * keys).mean(-1) / 10).tanh() + recency).exp()
