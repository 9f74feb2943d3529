"""DLRM: Naumov et al., "Deep Learning Recommendation Model for Personalization and Recommendation Systems", 2019.

Layers start as in OneFlow's version. Unlike it, any number of fields works and the output is a logit.
"""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import nn

from rayrec.models.click import ClickModelConfig, ClickShape, Widths
from rayrec.models.mlp import MLP
from rayrec.ops.interaction import dot_interaction, num_pairs
from rayrec.ops.narrow_linear import narrow_linear
from rayrec.settings import Dropout, as_list


class DLRMConfig(ClickModelConfig):
    """The `model` section of DLRM."""

    name: Literal["dlrm"] = "dlrm"
    bottom_mlp: Widths = [64, 16]
    """The widths of the layers over the dense values. For `dot` the last must equal `embeddings.dim`."""
    top_mlp: Widths = [128, 64]
    """The widths of the layers over the interaction. A one-unit layer follows."""
    interaction: Literal["dot", "cat"] = "dot"
    """How the vectors are combined: by their pairwise dot products, or side by side."""
    self_interaction: bool = False
    """Whether `dot` includes each vector's product with itself."""
    dropout: Dropout = 0
    """The dropout rate after each layer of the top MLP."""

    def check(self, shape: ClickShape) -> None:
        if self.interaction == "dot" and shape.num_dense and self.bottom_mlp[-1:] != [shape.dim]:
            raise ValueError(f"model.bottom_mlp must end in embeddings.dim ({shape.dim}) for the dot interaction")

    @classmethod
    def linked_values(cls, settings: Mapping[str, Any], searched: set[str], generated: set[str]) -> dict[str, Any]:
        """In a sweep, the bottom MLP and the tables keep the one width that the dot interaction needs."""
        bottom, dim = "model.bottom_mlp", "embeddings.dim"
        widths = as_list(settings.get(bottom, cls().bottom_mlp))
        if settings.get("model.interaction", "dot") != "dot":
            return {}
        if bottom in generated:
            return {bottom: [*widths, settings[dim]]}
        if dim in searched:
            return {bottom: [*widths[:-1], settings[dim]]}
        return {dim: widths[-1]} if bottom in searched and widths else {}

    def build(self, shape: ClickShape) -> nn.Module:
        return DLRM(self, shape)


class DLRM(nn.Module):
    """A bottom MLP over the dense values, their interaction with the embeddings, and a top MLP."""

    def __init__(self, config: DLRMConfig, shape: ClickShape) -> None:
        super().__init__()
        self.config = config
        self.bottom = MLP([shape.num_dense, *config.bottom_mlp] if shape.num_dense else [0])
        if config.interaction == "dot":
            num_vectors = shape.num_fields + 1 if shape.num_dense else shape.num_fields
            width = shape.dim + num_pairs(num_vectors, config.self_interaction)
        else:
            width = self.bottom.width + shape.num_fields * shape.dim
        self.top = MLP([width, *config.top_mlp], config.dropout)
        self.output = nn.Linear(self.top.width, 1)
        for layer in self.bottom.linears() + self.top.linears():
            nn.init.xavier_normal_(layer.weight)
            nn.init.normal_(layer.bias, std=layer.out_features**-0.5)

    def forward(self, dense: torch.Tensor, embedded: torch.Tensor) -> torch.Tensor:
        """dense [rows, num_dense], embedded [rows, fields, dim] -> logits [rows]."""
        dense_vector = self.bottom(dense)
        if self.config.interaction == "cat":
            joined = torch.cat([dense_vector, embedded.flatten(1)], dim=1)
        elif self.bottom.width:
            joined = dot_interaction(dense_vector, embedded, self.config.self_interaction)
        else:  # without dense values, the first field takes their place
            joined = dot_interaction(embedded[:, 0], embedded[:, 1:], self.config.self_interaction)
        return narrow_linear(self.top(joined), self.output).squeeze(1)
