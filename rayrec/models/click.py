"""What every click model is given, and must provide."""

from abc import abstractmethod
from typing import Annotated, NamedTuple

from pydantic import BeforeValidator, Field
from torch import nn

from rayrec.settings import Settings, as_list

Widths = Annotated[list[Annotated[int, Field(gt=0, le=65_536)]], BeforeValidator(as_list), Field(max_length=64)]
Dropout = Annotated[float, Field(ge=0, lt=1)]


class ClickShape(NamedTuple):
    num_dense: int
    num_fields: int
    dim: int


class ClickModelConfig(Settings):
    name: str

    def check(self, shape: ClickShape) -> None:
        """Raise ValueError if the model cannot be built on these inputs."""

    @abstractmethod
    def build(self, shape: ClickShape) -> nn.Module:
        """A module from dense [rows, num_dense] and embedded [rows, num_fields, dim] to logits [rows]."""
