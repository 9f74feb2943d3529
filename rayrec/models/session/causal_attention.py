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

from rayrec.models.session import Clicks, SessionModel, SessionModelConfig, sum_by_index
from rayrec.settings import Dropout

_KEY_WIDTH = 16


class CausalAttentionConfig(SessionModelConfig):
    """The `model` section of the causal attention model."""

    causal: ClassVar[bool] = True

    name: Literal["causal_attention"] = "causal_attention"
    heads: PositiveInt = 2
    """The number of attention heads. Each weighs the clicks for its own part of the vector."""
    scale: PositiveFloat = 12
    """Logits are cosines times this."""
    dropout: Dropout = 0.2
    """The dropout rate on the vectors of a session's items."""
    init_std: PositiveFloat = 0.02
    """The standard deviation of the first item vectors, before they are scaled to unit length. The smaller it is,
    the faster they turn."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dim % self.heads:
            raise ValueError("dim must be a multiple of heads")
        return self

    def build(self, num_items: int, max_length: int) -> SessionModel:
        return CausalAttention(self, num_items, max_length)


class CausalAttention(SessionModel):
    """One attention layer whose values are the item vectors themselves, with a learned bias for each distance."""

    def __init__(self, config: CausalAttentionConfig, num_items: int, max_length: int) -> None:
        super().__init__()
        self.config = config
        self._frozen = False
        self.items = nn.Embedding(num_items, config.dim)
        nn.init.normal_(self.items.weight, std=config.init_std)
        self.queries_and_keys = nn.Linear(config.dim, 2 * config.heads * _KEY_WIDTH)
        self.recency = nn.Parameter(-0.5 * torch.arange(max_length).log1p()[:, None].repeat(1, config.heads))

    def forward(self, clicks: Clicks) -> torch.Tensor:
        vectors, queries, keys = self._embed(clicks.items)

        # One pair for each wanted click and each click up to it. Sessions are short, so this beats padding.
        pair_counts = clicks.positions[clicks.wanted] + 1
        # For each pair, its index among the wanted clicks.
        outputs = torch.repeat_interleave(pair_counts, output_size=clicks.num_pairs)
        first_pairs = pair_counts.cumsum(0) - pair_counts
        distances = torch.arange(len(outputs), device=vectors.device) - first_pairs[outputs]
        later = clicks.wanted[outputs]
        earlier = later - distances

        weights = self._attention_weights(queries.index_select(0, later), keys.index_select(0, earlier), distances)
        values = self._by_head(vectors.index_select(0, earlier)) * weights[:, :, None]
        totals = sum_by_index(outputs, weights, len(pair_counts))
        sums = sum_by_index(outputs, values.flatten(1), len(pair_counts))
        return self._session_vectors(self._by_head(sums), totals[:, :, None])

    def forward_padded(self, items: torch.Tensor, ages: torch.Tensor) -> torch.Tensor:
        vectors, queries, keys = self._embed(items)
        last_queries = (queries * (ages == 0)[:, :, None, None]).sum(1, keepdim=True)
        is_click = (ages >= 0)[:, :, None]
        weights = (self._attention_weights(last_queries, keys, ages.clamp(min=0)) * is_click)[..., None]
        return self._session_vectors((self._by_head(vectors) * weights).sum(1), weights.sum(1))

    def item_vectors(self, items: torch.Tensor | None = None) -> torch.Tensor:
        vectors = self.items.weight if items is None else self.items(items)
        return vectors if self._frozen else normalize(vectors, dim=-1)

    def freeze(self) -> None:
        self.items.weight.data = self.item_vectors().detach()
        self._frozen = True

    def _embed(self, items: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The items' vectors [..., dim], and their queries and keys [..., heads, key width]."""
        config = self.config
        vectors = dropout(self.item_vectors(items), config.dropout, self.training) * config.dim**0.5
        queries, keys = self.queries_and_keys(vectors).unflatten(-1, (2, config.heads, _KEY_WIDTH)).unbind(-3)
        return vectors, queries, keys

    def _by_head(self, vectors: torch.Tensor) -> torch.Tensor:
        """Split [..., dim] into [..., heads, dim / heads]."""
        return vectors.unflatten(vectors.ndim - 1, (self.config.heads, -1))

    def _session_vectors(self, sums: torch.Tensor, totals: torch.Tensor) -> torch.Tensor:
        """Scaled unit vectors [sessions, dim], from each head's weighted sum of items and its total weight."""
        return self.config.scale * normalize((sums / totals).flatten(1))

    def _attention_weights(self, queries: torch.Tensor, keys: torch.Tensor, distances: torch.Tensor) -> torch.Tensor:
        """The numerators of the softmax, [..., heads]."""
        recency = self.recency.index_select(0, distances.flatten()).view(*distances.shape, self.config.heads)
        # tanh bounds the exponent, so the softmax needs no maximum.
        return (10 * ((queries * keys).mean(-1) / 10).tanh() + recency).exp()
