"""PaddleRec's click DNN (models/rank/dnn): all embeddings and dense values side by side, into an MLP."""

from typing import Literal

import torch
from torch import nn

from rayrec.models.click import ClickModelConfig, ClickShape, Widths, side_by_side
from rayrec.models.mlp import MLP
from rayrec.ops.narrow_linear import narrow_linear
from rayrec.settings import Dropout


class DNNConfig(ClickModelConfig):
    """The `model` section of the click DNN."""

    name: Literal["dnn"] = "dnn"
    mlp: Widths = [400, 400, 400]
    """The widths of the MLP's layers. A two-unit layer follows."""
    dropout: Dropout = 0
    """The dropout rate after each layer."""

    def build(self, shape: ClickShape) -> nn.Module:
        return DNN(self, shape)


class DNN(nn.Module):
    """An MLP that ends in two classes, whose difference is the logit."""

    def __init__(self, config: DNNConfig, shape: ClickShape) -> None:
        super().__init__()
        self.mlp = MLP([shape.width, *config.mlp], config.dropout)
        self.output = nn.Linear(self.mlp.width, 2)
        for layer in [*self.mlp.linears(), self.output]:
            nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
            nn.init.zeros_(layer.bias)

    def forward(self, dense: torch.Tensor, embedded: torch.Tensor) -> torch.Tensor:
        """dense [rows, num_dense], embedded [rows, fields, dim] -> logits [rows]."""
        classes = narrow_linear(self.mlp(side_by_side(dense, embedded)), self.output)
        return classes[:, 1] - classes[:, 0]  # its sigmoid is the two-way softmax
