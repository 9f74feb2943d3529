"""Logistic regression: a weight for each id and each dense value. The wide part of other models too."""

from typing import Literal

import torch
from torch import nn

from rayrec.models.click import ClickModelConfig, ClickShape


class LogisticConfig(ClickModelConfig):
    name: Literal["logistic"] = "logistic"
    """It uses only the first number of a row, so set `embeddings.dim=1`."""

    def build(self, shape: ClickShape) -> nn.Module:
        return Logistic(shape)


class Logistic(nn.Module):
    def __init__(self, shape: ClickShape) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.zeros(shape.num_dense)), nn.Parameter(torch.zeros(1))

    def forward(self, dense: torch.Tensor, embedded: torch.Tensor) -> torch.Tensor:
        """dense [rows, num_dense], embedded [rows, fields, dim] -> logits [rows]."""
        return embedded[:, :, 0].sum(1) + (dense * self.weight).sum(1) + self.bias
