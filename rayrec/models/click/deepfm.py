"""DeepFM: Guo et al., "DeepFM: A Factorization-Machine based Neural Network for CTR Prediction", 2017.

The first number of each row is its first-order weight. Dense values enter that term and the MLP; bucketized, they
are fields like any other.
"""

from typing import Literal

from torch import nn

from rayrec.models.click import ClickModelConfig, ClickShape, Widths
from rayrec.models.click.wide_deep import WideDeep
from rayrec.settings import Dropout


class DeepFMConfig(ClickModelConfig):
    """The `model` section of DeepFM."""

    name: Literal["deepfm"] = "deepfm"
    mlp: Widths = [256, 128]
    """The widths of the deep part's layers. A one-unit layer follows."""
    dropout: Dropout = 0
    """The dropout rate after each layer of the deep part."""

    def check(self, shape: ClickShape) -> None:
        if shape.dim < 2:
            raise ValueError("deepfm needs an embeddings.dim of 2 or more, as the first number is a linear weight")

    def build(self, shape: ClickShape) -> nn.Module:
        return DeepFM(shape, self.mlp, self.dropout)


class DeepFM(WideDeep):
    """Wide & Deep plus a factorization machine, which adds the dot products of all pairs of fields."""

    with_pairs = True
