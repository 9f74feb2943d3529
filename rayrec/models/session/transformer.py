"""What SASRec and HSTU share: a stack of causal layers over a session's clicks, scored by a scaled cosine.

Both papers learn a vector for each position. Here a click's order reaches the layers only as a bias for each distance
in attention, since a window of a long history may begin anywhere.
"""

from collections.abc import Callable
from typing import Annotated, ClassVar, Protocol

import torch
from pydantic import Field
from torch import nn
from torch.nn.functional import normalize, pad

from rayrec.models.session import Clicks, InputSizes, PaddedClicks
from rayrec.models.session.cosine import CosineConfig, CosineModel
from rayrec.ops.attention import AttentionLayout, attend, attend_padded
from rayrec.ops.attention_kernels import NUM_BUCKETS
from rayrec.ops.dropout import dropout
from rayrec.ops.matmul import Linear, padded_row_count
from rayrec.settings import Dropout


class TransformerConfig(CosineConfig):
    """The keys that SASRec and HSTU share."""

    reads_details: ClassVar[bool] = True

    layers: Annotated[int, Field(ge=1, le=64)] = 2
    """The number of layers."""
    layer_dropout: Dropout = 0.2
    """The dropout rate on what each layer adds."""


class Attend(Protocol):
    """Causal attention over the sessions at hand, whether packed or padded. See `ops.attention.attend`."""

    def __call__(self, queries: torch.Tensor, memory: torch.Tensor, softmax: bool = True) -> torch.Tensor: ...


class DistanceBias(Linear):
    """Each click's attention bias for each head and bucket of distances. It starts by preferring the latest clicks."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config.dim, config.heads * NUM_BUCKETS)
        nn.init.zeros_(self.weight)
        self.bias = nn.Parameter((1 - torch.arange(NUM_BUCKETS).log1p()).repeat(config.heads))


class CausalTransformer(CosineModel):
    """Adds a click's time gap and type to its item's vector, and passes the clicks [rows, dim] through the layers."""

    def __init__(self, config: TransformerConfig, sizes: InputSizes, new_layer: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.config = config
        self.gaps = nn.Parameter(torch.zeros(sizes.num_gaps, config.dim)) if sizes.num_gaps else None
        self.types = nn.Parameter(torch.zeros(sizes.num_types, config.dim)) if sizes.num_types else None
        self.layers = nn.ModuleList(new_layer() for _ in range(config.layers))

    def forward(self, clicks: Clicks, vectors: torch.Tensor) -> torch.Tensor:
        assert clicks.offsets is not None
        positions = clicks.positions
        first_keys = torch.arange(len(positions), device=positions.device) - positions
        visible = torch.stack([first_keys, positions + 1, torch.full_like(positions, -1), positions], 1)
        layout = AttentionLayout(visible, clicks.offsets, clicks.longest, clicks.longest)

        def attend_packed(queries: torch.Tensor, memory: torch.Tensor, softmax: bool = True) -> torch.Tensor:
            return attend(queries, memory, layout, self.config.heads, 0, softmax)

        states = pad(self._inputs(clicks, vectors), (0, 0, 0, padded_row_count(len(vectors)) - len(vectors)))
        return self._session_vectors(self._through_layers(states, attend_packed).index_select(0, clicks.wanted))

    def forward_padded(self, clicks: PaddedClicks, vectors: torch.Tensor) -> torch.Tensor:
        ages = clicks.ages
        distances = ages[:, None] - ages[:, :, None]  # padding sees everything, and only padding sees it

        def attend_by_mask(queries: torch.Tensor, memory: torch.Tensor, softmax: bool = True) -> torch.Tensor:
            queries, memory = (x.unflatten(0, ages.shape) for x in (queries, memory))
            heads = self.config.heads
            return attend_padded(queries, memory, distances >= 0, distances, heads, 0, softmax).flatten(0, 1)

        states = self._through_layers(self._inputs(clicks, vectors).flatten(0, 1), attend_by_mask)
        return self._session_vectors((states.unflatten(0, ages.shape) * (ages == 0)[:, :, None]).sum(1))

    def _inputs(self, clicks: Clicks | PaddedClicks, vectors: torch.Tensor) -> torch.Tensor:
        states = vectors * self.config.dim**0.5
        for details, table in ((clicks.gaps, self.gaps), (clicks.types, self.types)):
            if details is not None and table is not None:
                states = states + table.index_select(0, details.flatten()).view_as(states)
        return dropout(states, self.config.dropout if self.training else 0)

    def _through_layers(self, states: torch.Tensor, attend: Attend) -> torch.Tensor:
        for layer in self.layers:
            states = layer(states, attend)
        return states

    def _session_vectors(self, states: torch.Tensor) -> torch.Tensor:
        return self.config.scale * normalize(states)
