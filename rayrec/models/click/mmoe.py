"""MMoE: Ma et al., "Modeling Task Relationships in Multi-task Learning with Multi-gate Mixture-of-Experts", 2018."""

from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import nn

from rayrec.models.click import ClickModelConfig, ClickShape, Widths, side_by_side
from rayrec.models.mlp import MLP, Head
from rayrec.settings import Dropout


class MMoEConfig(ClickModelConfig):
    several_labels: ClassVar[bool] = True

    name: Literal["mmoe"] = "mmoe"
    experts: Annotated[int, Field(ge=1, le=256)] = 4
    """Each label mixes them by a gate of its own."""
    expert_mlp: Widths = [128]
    """Layer widths of each expert."""
    tower_mlp: Widths = [64]
    """Layer widths of each label's tower; a one-unit layer follows."""
    dropout: Dropout = 0
    """After each layer."""

    def build(self, shape: ClickShape) -> nn.Module:
        return MMoE(self, shape)


class MMoE(nn.Module):
    def __init__(self, config: MMoEConfig, shape: ClickShape) -> None:
        super().__init__()
        widths = [shape.width, *config.expert_mlp]
        self.experts = nn.ModuleList(MLP(widths, config.dropout) for _ in range(config.experts))
        self.gates = nn.Linear(shape.width, shape.num_labels * config.experts, bias=False)
        self.towers = nn.ModuleList(Head(widths[-1], config.tower_mlp, config.dropout) for _ in range(shape.num_labels))

    def forward(self, dense: torch.Tensor, embedded: torch.Tensor) -> torch.Tensor:
        """dense [rows, num_dense], embedded [rows, fields, dim] -> logits [rows, labels]."""
        x = side_by_side(dense, embedded)
        shares = self.gates(x).unflatten(1, (len(self.towers), len(self.experts))).softmax(2)
        opinions = [expert(x) for expert in self.experts]
        logits = []
        for tower, own in zip(self.towers, shares.unbind(1), strict=True):  # products this small would be slower
            logits.append(tower(sum(map(torch.mul, own.split(1, dim=1), opinions))))
        return torch.stack(logits, dim=1)
