"""Multi-layer perceptrons, from which the click models are built."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from rayrec.ops.linear_relu import linear_relu


class MLP(nn.Module):
    """Linear layers that each end in a ReLU: [rows, widths[0]] -> [rows, widths[-1]]."""

    def __init__(self, widths: Sequence[int], dropout: float = 0) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(inputs, outputs) for inputs, outputs in pairwise(widths))
        self.dropout = dropout
        self.width = widths[-1]

    def linears(self) -> list[nn.Linear]:
        """`layers` as a list whose items have a known type."""
        return [layer for layer in self.layers if isinstance(layer, nn.Linear)]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.linears():
            x = linear_relu(x, layer)
            if self.dropout:
                x = nn.functional.dropout(x, self.dropout, self.training)
        return x


class Head(nn.Module):
    """An MLP and a one-unit layer, which give one logit: [..., width] -> [...]."""

    def __init__(self, width: int, layers: Sequence[int], dropout: float = 0) -> None:
        super().__init__()
        self.mlp = MLP([width, *layers], dropout)
        self.output = nn.Linear(self.mlp.width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.output(self.mlp(x.flatten(0, -2))).view(x.shape[:-1])
