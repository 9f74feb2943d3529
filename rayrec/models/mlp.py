"""Multi-layer perceptrons, from which the click models are built."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import nn

from rayrec.ops.linear_relu import linear_relu
from rayrec.ops.narrow_linear import narrow_linear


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
        return self.from_layer(0, x)

    def from_layer(self, first: int, x: torch.Tensor) -> torch.Tensor:
        """Apply the layers from number `first` on."""
        layers = self.linears()[first:]
        if not (self.dropout and self.training):
            return linear_relu(x, [layer.weight for layer in layers], [layer.bias for layer in layers])
        for layer in layers:
            x = nn.functional.dropout(linear_relu(x, [layer.weight], [layer.bias]), self.dropout)
        return x


class Head(nn.Module):
    """An MLP and a one-unit layer, which give one logit: [..., width] -> [...]."""

    def __init__(self, width: int, layers: Sequence[int], dropout: float = 0) -> None:
        super().__init__()
        self.mlp = MLP([width, *layers], dropout)
        self.output = nn.Linear(self.mlp.width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return narrow_linear(self.mlp(x.flatten(0, -2)), self.output).view(x.shape[:-1])
