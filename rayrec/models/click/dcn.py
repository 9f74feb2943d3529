"""DCN-V2: Wang et al., "DCN V2: Improved Deep & Cross Network and Practical Lessons for Web-scale Learning to Rank
Systems", 2021. Low-rank cross layers are plain, not a mixture of experts.
"""

from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveInt
from torch import nn

from rayrec.models.click import ClickModelConfig, ClickShape, Widths, side_by_side
from rayrec.models.mlp import MLP
from rayrec.ops.matmul import Linear, to_autocast_dtype
from rayrec.ops.narrow_linear import narrow_linear
from rayrec.settings import Dropout


class DCNConfig(ClickModelConfig):
    """The `model` section of DCN-V2."""

    name: Literal["dcn_v2"] = "dcn_v2"
    cross_layers: Annotated[int, Field(ge=1, le=64)] = 2
    """The number of cross layers, each of which raises the order of the interactions by one."""
    rank: PositiveInt | None = None
    """The rank of each cross layer's matrix. By default it is full."""
    structure: Literal["parallel", "stacked"] = "parallel"
    """Whether the MLP is beside the cross layers or on top of them."""
    mlp: Widths = [256, 128]
    """The widths of the MLP's layers. A one-unit layer follows."""
    dropout: Dropout = 0
    """The dropout rate after each layer of the MLP."""

    def build(self, shape: ClickShape) -> nn.Module:
        return DCN(self, shape.width)


class DCN(nn.Module):
    """Cross layers, which multiply the input into their result, with an MLP beside or on top of them."""

    def __init__(self, config: DCNConfig, width: int) -> None:
        super().__init__()

        def cross_layer() -> nn.Module:
            if config.rank is None:
                return Linear(width, width)
            return nn.Sequential(Linear(width, config.rank, bias=False), Linear(config.rank, width))

        self.stacked = config.structure == "stacked"
        self.cross = nn.ModuleList(cross_layer() for _ in range(config.cross_layers))
        self.mlp = MLP([width, *config.mlp], config.dropout)
        self.output = nn.Linear(self.mlp.width if self.stacked else width + self.mlp.width, 1)

    def forward(self, dense: torch.Tensor, embedded: torch.Tensor) -> torch.Tensor:
        """dense [rows, num_dense], embedded [rows, fields, dim] -> logits [rows]."""
        inputs = to_autocast_dtype(side_by_side(dense, embedded))  # or each layer would convert to and fro
        crossed = inputs
        for layer in self.cross:
            crossed = crossed + inputs * layer(crossed)  # the gradient of `addcmul` takes twice as long
        last = self.mlp(crossed) if self.stacked else torch.cat([crossed, self.mlp(inputs)], 1)
        return narrow_linear(last, self.output).squeeze(1)
