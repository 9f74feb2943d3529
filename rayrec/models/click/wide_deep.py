"""Wide & Deep: Cheng et al., "Wide & Deep Learning for Recommender Systems", 2016.

The first number of each row is its wide weight and the rest are its embedding, so one lookup and one optimizer serve
both parts. Both see every field, crosses included. With `embeddings.dim=1` the deep part has the dense values alone.
"""

from typing import Literal

import torch
from torch import nn

from rayrec.models.click import ClickModelConfig, ClickShape, Widths
from rayrec.models.click.logistic import Logistic
from rayrec.models.mlp import Head
from rayrec.ops.wide_and_deep import wide_and_deep
from rayrec.settings import Dropout


class WideDeepConfig(ClickModelConfig):
    """The `model` section of Wide & Deep."""

    name: Literal["wide_deep"] = "wide_deep"
    mlp: Widths = [256, 128]
    """The widths of the deep part's layers. A one-unit layer follows."""
    dropout: Dropout = 0
    """The dropout rate after each layer of the deep part."""

    def build(self, shape: ClickShape) -> nn.Module:
        return WideDeep(shape, self.mlp, self.dropout)


class WideDeep(nn.Module):
    """The sum of a logistic regression and an MLP."""

    with_pairs = False

    def __init__(self, shape: ClickShape, layers: list[int], dropout: float) -> None:
        super().__init__()
        self.wide = Logistic(shape)
        self.deep = Head(shape.width - shape.num_fields, layers, dropout)

    def forward(self, dense: torch.Tensor, embedded: torch.Tensor) -> torch.Tensor:
        """dense [rows, num_dense], embedded [rows, fields, dim] -> logits [rows]."""
        of_fields, deep_inputs = wide_and_deep(dense, embedded, self.with_pairs)
        return of_fields + self.wide.dense_part(dense) + self.deep(deep_inputs)
