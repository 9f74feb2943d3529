"""Click models, and the interface that they share. The embedding tables are outside a model, which gets their rows."""

from abc import abstractmethod
from typing import Annotated, ClassVar, NamedTuple

import torch
from pydantic import BeforeValidator, Field
from torch import nn

from rayrec.errors import UserError, did_you_mean
from rayrec.key_policy import FREE_ON_WARM_START, Marker
from rayrec.settings import Settings, as_list

Widths = Annotated[list[Annotated[int, Field(gt=0, le=65_536)]], BeforeValidator(as_list), Field(max_length=64)]


class History(NamedTuple):
    """A field that holds a list of earlier items."""

    field: int
    """The index, among the fields, of the history's pooled vector."""
    candidate: int | None
    """The index of the field whose table the history uses, if it uses another's."""


class ClickShape(NamedTuple):
    """The sizes and names of a click model's inputs and output, which follow from `features` and `embeddings.dim`."""

    num_dense: int
    num_fields: int
    dim: int
    num_labels: int = 1
    histories: tuple[History, ...] = ()
    field_names: tuple[str, ...] = ()
    """In the order of `embedded`, where bags and histories come after the fields that hold one id."""
    dense_names: tuple[str, ...] = ()
    """In the order of `dense`. The flags of `features.dense.flag_missing` are named `COLUMN/missing`."""
    label_names: tuple[str, ...] = ()
    """In the order of the outputs."""

    @property
    def width(self) -> int:
        """The width of what `side_by_side` returns."""
        return self.num_fields * self.dim + self.num_dense

    def field(self, name: str) -> int:
        """The index of a field, so that `embedded[:, index]` is its vector."""
        return _index(self.field_names, name, "field")

    def dense(self, name: str) -> int:
        """The index of a dense column, so that `dense[:, index]` is its scaled value."""
        return _index(self.dense_names, name, "dense column")


def _index(names: tuple[str, ...], name: str, what: str) -> int:
    if name not in names:
        raise UserError(f"The model asks for the {what} {name}, which the features lack.{did_you_mean(name, names)}")
    return names.index(name)


def side_by_side(dense: torch.Tensor, embedded: torch.Tensor, *more: torch.Tensor) -> torch.Tensor:
    """Concatenate embedded [rows, fields, dim] and dense [rows, num_dense] to [rows, fields * dim + num_dense].

    Any `more` inputs [rows, width] follow them.
    """
    return torch.cat([embedded.flatten(1), dense, *more], dim=1)


class ClickModelConfig(Settings):
    """The base of a click model's `model` section, also for plug-ins."""

    several_labels: ClassVar[bool] = False
    """Whether the logits are [rows, num_labels]."""
    reads_histories: ClassVar[bool] = False
    """Whether a third input has, for each history, its vectors [rows, length, dim] and a mask [rows, length]."""
    markers_by_name: ClassVar[dict[str, Marker]] = {"dropout": FREE_ON_WARM_START}
    """Dropout never defines what the weights mean, so a plug-in need not mark it."""

    name: str

    def check(self, shape: ClickShape) -> None:
        """Raise ValueError if the model cannot be built on these inputs."""

    @abstractmethod
    def build(self, shape: ClickShape) -> nn.Module:
        """A module from dense [rows, num_dense] and embedded [rows, num_fields, dim] to logits [rows]."""
