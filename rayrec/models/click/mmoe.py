"""MMoE: Ma et al., "Modeling Task Relationships in Multi-task Learning with Multi-gate Mixture-of-Experts", 2018."""

from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import nn

from rayrec.models.click import ClickModelConfig, ClickShape, Widths, side_by_side
from rayrec.models.mlp import MLP, Head
from rayrec.settings import Dropout


class MMoEConfig(ClickModelConfig):
    """The `model` section of MMoE."""

    several_labels: ClassVar[bool] = True

    name: Literal["mmoe"] = "mmoe"
    experts: Annotated[int, Field(ge=1, le=256)] = 4
    """The number of experts. Each label mixes them by a gate of its own."""
    expert_mlp: Widths = [128]
    """The widths of each expert's layers."""
    tower_mlp: Widths = [64]
    """The widths of the layers in each label's tower. A one-unit layer follows."""
    dropout: Dropout = 0
    """The dropout rate after each layer."""

    def build(self, shape: ClickShape) -> nn.Module:
        return MMoE(self, shape)


class MMoE(nn.Module):
    """Expert MLPs that all labels share, and for each label a gate that mixes them and a tower."""

    def __init__(self, config: MMoEConfig, shape: ClickShape) -> None:
        super().__init__()
        widths = [shape.width, *config.expert_mlp]
        self.experts = nn.ModuleList(MLP(widths, config.dropout) for _ in range(config.experts))
        self.gates = nn.Linear(shape.width, shape.num_labels * config.experts, bias=False)
        self.towers = nn.ModuleList(Head(widths[-1], config.tower_mlp, config.dropout) for _ in range(shape.num_labels))

    def forward(self, dense: torch.Tensor, embedded: torch.Tensor) -> torch.Tensor:
        """dense [rows, num_dense], embedded [rows, fields, dim] -> logits [rows, labels]."""
        inputs = side_by_side(dense, embedded)
        gates = self.gates(inputs).unflatten(1, (len(self.towers), len(self.experts))).softmax(2)
        expert_outputs = [expert(inputs) for expert in self.experts]
        logits = []
        for tower, gate in zip(self.towers, gates.unbind(1), strict=True):
            # A batched matrix product would be slower at this size.
            mixed = sum(weight * output for weight, output in zip(gate.split(1, dim=1), expert_outputs, strict=True))
            logits.append(tower(mixed))
        return torch.stack(logits, dim=1)
