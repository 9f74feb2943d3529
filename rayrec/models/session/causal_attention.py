"""A session as a weighted mean of its items, with the weights from causal attention.

Item vectors have unit length and logits are scaled cosines, as in NISER (Gupta et al., 2019). The session stays in the
items' own space, as in CORE (Hou et al., 2022). Attention is causal, as in SASRec (Kang and
McAuley, 2018), so one pass scores every prefix of a session.
"""

from typing import Literal

import torch
from torch import nn
from torch.nn.functional import dropout, normalize

from rayrec.models.session import Clicks, InputSizes, PaddedClicks, SequenceModel, sum_by_index
from rayrec.models.session.cosine import CosineConfig, CosineModel

_KEY_WIDTH = 16


class CausalAttentionConfig(CosineConfig):
    """The `model` section of the causal attention model."""

    name: Literal["causal_attention"] = "causal_attention"

    def build(self, sizes: InputSizes) -> SequenceModel:
        return CausalAttention(self, sizes.max_length)


class CausalAttention(CosineModel):
    """One attention layer whose values are the item vectors themselves, with a learned bias for each distance."""

    def __init__(self, config: CausalAttentionConfig, max_length: int) -> None:
        super().__init__()
        self.config = config
        self.queries_and_keys = nn.Linear(config.dim, 2 * config.heads * _KEY_WIDTH)
        self.recency = nn.Parameter(-0.5 * torch.arange(max_length).log1p()[:, None].repeat(1, config.heads))

    def forward(self, clicks: Clicks, vectors: torch.Tensor) -> torch.Tensor:
        vectors, queries, keys = self._embed(vectors)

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

    def forward_padded(self, clicks: PaddedClicks, vectors: torch.Tensor) -> torch.Tensor:
        ages = clicks.ages
        vectors, queries, keys = self._embed(vectors)
        last_queries = (queries * (ages == 0)[:, :, None, None]).sum(1, keepdim=True)
        is_click = (ages >= 0)[:, :, None]
        weights = (self._attention_weights(last_queries, keys, ages.clamp(min=0)) * is_click)[..., None]
        return self._session_vectors((self._by_head(vectors) * weights).sum(1), weights.sum(1))

    def _embed(self, vectors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The items' vectors [..., dim] after dropout, and their queries and keys [..., heads, key width]."""
        config = self.config
        vectors = dropout(vectors, config.dropout, self.training) * config.dim**0.5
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
