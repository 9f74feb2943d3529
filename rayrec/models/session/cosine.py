"""What the models that score by a scaled cosine share, as in NISER (Gupta et al., 2019)."""

from typing import ClassVar, Self

import torch
from pydantic import PositiveFloat, PositiveInt, model_validator

from rayrec.models.session import SequenceModel, SequenceModelConfig
from rayrec.ops.unit_rows import unit_rows
from rayrec.settings import Dropout


class CosineConfig(SequenceModelConfig):
    """The keys of a model with causal attention over unit item vectors."""

    causal: ClassVar[bool] = True

    heads: PositiveInt = 2
    """The number of attention heads. Each weighs the clicks for its own part of the vector."""
    scale: PositiveFloat = 12
    """The factor by which a cosine is multiplied to give a logit."""
    dropout: Dropout = 0.2
    """The dropout rate on the vectors of a session's items."""
    init_std: PositiveFloat = 0.02
    """The standard deviation of the first item vectors, before they are scaled to unit length. The smaller it is,
    the faster they turn."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.dim % self.heads:
            raise ValueError("dim must be a multiple of heads")
        return self

    @property
    def item_init_range(self) -> float:
        return 3**0.5 * self.init_std


class CosineModel(SequenceModel):
    """A model whose item vectors have unit length."""

    def item_vectors(self, rows: torch.Tensor) -> torch.Tensor:
        return unit_rows(rows)
