"""MMoE: Ma et al., "Modeling Task Relationships in Multi-task Learning with Multi-gate Mixture-of-Experts", 2018."""

from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field
from torch import nn

from rayrec.models.click import ClickModelConfig, ClickShape, Widths, side_by_side
from rayrec.models.mlp import MLP, Head
from rayrec.ops.linear_relu import linear_relu
from rayrec.ops.narrow_linear import narrow_linear
from rayrec.ops.weighted_sum import weighted_sum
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
        gates = narrow_linear(inputs, self.gates).unflatten(1, (len(self.towers), len(self.experts))).softmax(2)
        outputs = self._expert_outputs(inputs)
        mixtures = [weighted_sum(gate, outputs) for gate in gates.unbind(1)]
        return torch.stack([tower(mixture) for tower, mixture in zip(self.towers, mixtures, strict=True)], dim=1)

    def _expert_outputs(self, inputs: torch.Tensor) -> torch.Tensor:
        """inputs [rows, width] -> [rows, experts, width]. The experts' first layers are one matrix product."""
        experts = [expert for expert in self.experts if isinstance(expert, MLP)]
        if not experts[0].layers:
            return inputs[:, None].expand(-1, len(experts), -1)
        first_layers = [expert.linears()[0] for expert in experts]
        weight = torch.cat([layer.weight for layer in first_layers])
        bias = torch.cat([layer.bias for layer in first_layers])
        hidden = nn.functional.dropout(linear_relu(inputs, [weight], [bias]), experts[0].dropout, self.training)
        hidden = hidden.unflatten(1, (len(experts), first_layers[0].out_features))
        if len(experts[0].layers) == 1:
            return hidden
        by_expert = zip(experts, hidden.unbind(1), strict=True)
        return torch.stack([expert.from_layer(1, x) for expert, x in by_expert], dim=1)
