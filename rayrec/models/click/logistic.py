"""Logistic regression: a weight for each id and each dense value. The wide part of other models too."""

from typing import Literal

import torch
from torch import nn

from rayrec.models.click import ClickModelConfig, ClickShape


class LogisticConfig(ClickModelConfig):
    """The `model` section of logistic regression."""

    name: Literal["logistic"] = "logistic"
    """This model uses only the first number of a table's row, so set `embeddings.dim=1`."""

    def build(self, shape: ClickShape) -> nn.Module:
        return Logistic(shape)


class Logistic(nn.Module):
    """A linear model. The weight of an id is the first number of its row."""

    def __init__(self, shape: ClickShape) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape.num_dense))
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, dense: torch.Tensor, embedded: torch.Tensor) -> torch.Tensor:
        """dense [rows, num_dense], embedded [rows, fields, dim] -> logits [rows]."""
        return embedded[:, :, 0].sum(1) + self.dense_part(dense)

    def dense_part(self, dense: torch.Tensor) -> torch.Tensor:
        """The part of the logit that does not depend on the ids."""
        return (dense * self.weight).sum(1) + self.bias
