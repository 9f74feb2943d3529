"""DIN: Zhou et al., "Deep Interest Network for Click-Through Rate Prediction", 2018.

As in the paper, attention weights are not normalised; they are divided by the root of the history's length. The
activations are ReLUs, since Dice's batch statistics would depend on the number of workers. The plain pooled history
stays among the inputs.
"""

from collections.abc import Sequence
from typing import ClassVar, Literal

import torch
from torch import nn

from rayrec.models.click import ClickModelConfig, ClickShape, Widths, side_by_side
from rayrec.models.mlp import Head
from rayrec.ops.history_attention import attention_weights
from rayrec.ops.weighted_sum import weighted_sum
from rayrec.settings import Dropout


class DINConfig(ClickModelConfig):
    """The `model` section of DIN."""

    reads_histories: ClassVar[bool] = True

    name: Literal["din"] = "din"
    attention_mlp: Widths = [32]
    """The widths of the layers that weigh each item of a history against the candidate."""
    mlp: Widths = [256, 128]
    """The widths of the MLP's layers. A one-unit layer follows."""
    dropout: Dropout = 0
    """The dropout rate after each layer of `mlp`."""

    def check(self, shape: ClickShape) -> None:
        if any(history.candidate is None for history in shape.histories):
            raise ValueError("din weighs each history against a field: name that field as the history's table")

    def build(self, shape: ClickShape) -> nn.Module:
        return DIN(self, shape)


class DIN(nn.Module):
    """An MLP whose input includes each history, summed with weights that depend on the candidate item."""

    def __init__(self, config: DINConfig, shape: ClickShape) -> None:
        super().__init__()
        self.candidates = [history.candidate for history in shape.histories]
        self.attention = nn.ModuleList(Head(3 * shape.dim, config.attention_mlp) for _ in self.candidates)
        self.head = Head(shape.width + 2 * shape.dim * len(self.candidates), config.mlp, config.dropout)

    def forward(
        self, dense: torch.Tensor, embedded: torch.Tensor, histories: Sequence[tuple[torch.Tensor, torch.Tensor]]
    ) -> torch.Tensor:
        """dense [rows, num_dense], embedded [rows, fields, dim], histories of [rows, length, dim] -> logits [rows]."""
        interests = []
        for field, attention, (items, mask) in zip(self.candidates, self.attention, histories, strict=True):
            candidate = embedded[:, field]
            weights = attention_weights(attention, items, mask, candidate)
            lengths = mask.sum(1, keepdim=True).clamp(min=1).to(items)
            interest = weighted_sum(weights, items) / lengths.sqrt()
            interests += [interest, interest * candidate]
        return self.head(side_by_side(dense, embedded, *interests))
