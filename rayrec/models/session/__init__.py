"""What every session model is given, and must provide."""

from abc import abstractmethod
from typing import Annotated, ClassVar, NamedTuple

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import nn

from rayrec.key_policy import FREE_ON_WARM_START
from rayrec.settings import Settings


class Clicks(NamedTuple):
    """A batch of sessions laid end to end, so there is no padding. Each tensor has one entry for each click."""

    items: torch.Tensor
    sessions: torch.Tensor
    positions: torch.Tensor  # from 0 in each session
    wanted: torch.Tensor  # not by click: the clicks after which the next is to be predicted
    nodes: torch.Tensor | None = None  # see data/sessions/examples.py
    edge_weights: torch.Tensor | None = None


class SessionModel(nn.Module):
    """An item's logit is the dot product of its vector with the session's."""

    @abstractmethod
    def forward(self, clicks: Clicks) -> torch.Tensor:
        """[wanted, dim]"""

    def freeze(self) -> None:
        """The weights will not change or be saved again, so work on them can be done once."""

    def forward_padded(self, items: torch.Tensor, ages: torch.Tensor) -> torch.Tensor:
        """For export: `forward` after each session's last click, in shapes that do not depend on the values.

        items and ages [sessions, length] -> [sessions, dim]. An age counts the later clicks, and is -1 for padding.
        """
        raise NotImplementedError(f"{type(self).__name__} has no forward_padded.")

    @abstractmethod
    def item_vectors(self, items: torch.Tensor | None = None) -> torch.Tensor:
        """[items, dim]; of all items by default."""


class SessionModelConfig(Settings):
    causal: ClassVar[bool] = False
    """Whether any click can be `wanted`, and not only a session's last."""
    needs_graphs: ClassVar[bool] = False

    name: str
    dim: Annotated[PositiveInt, Field(le=4096)] = 100
    """The width of item and session vectors."""
    negatives: Annotated[NonNegativeInt, FREE_ON_WARM_START] = 0
    """Training ranks the next item against this many random ones, which a batch shares. 0 is the softmax over all
    items."""

    @abstractmethod
    def build(self, num_items: int, max_length: int) -> SessionModel: ...
