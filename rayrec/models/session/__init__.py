"""Next-item models over sessions, and the interface that they share."""

from abc import abstractmethod
from typing import Annotated, ClassVar, NamedTuple

import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from torch import nn

from rayrec.key_policy import FREE_ON_WARM_START, Marker
from rayrec.settings import Settings


class Clicks(NamedTuple):
    """A batch of sessions laid end to end, without padding. Tensors but `wanted` have an entry for each click."""

    items: torch.Tensor
    sessions: torch.Tensor
    """The index of the click's session in the batch."""
    positions: torch.Tensor
    """The click's place in its session, from 0."""
    wanted: torch.Tensor
    """The indices of the clicks after which the next item is to be predicted."""
    nodes: torch.Tensor | None = None
    """For graph models: the position of the session's first click on the same item, which stands for its node."""
    edge_weights: torch.Tensor | None = None
    """For graph models, [clicks, 2]: the weights of the edge to the next click, as incoming and as outgoing."""
    num_pairs: int | None = None
    """For causal models: the number of clicks up to each wanted one, summed. It spares a wait for a GPU."""


def sum_by_index(index: torch.Tensor, values: torch.Tensor, count: int) -> torch.Tensor:
    """Add each row of values [rows, width] to the row that `index` names in a result of [count, width]."""
    return values.new_zeros((count, values.shape[1])).index_add(0, index, values)


class SessionModel(nn.Module):
    """A model that turns a session into a vector. An item's logit is the dot product of its vector with that one."""

    @abstractmethod
    def forward(self, clicks: Clicks) -> torch.Tensor:
        """The session's vector after each wanted click, [wanted, dim]."""

    def freeze(self) -> None:
        """Prepare for scoring. The weights will not change or be saved again, so work on them can be done once."""

    def forward_padded(self, items: torch.Tensor, ages: torch.Tensor) -> torch.Tensor:
        """The vector after each session's last click, for export: items and ages [sessions, length] -> [sessions,
        dim].

        An age counts the later clicks, and is -1 for padding. This exists beside `forward` because an exported graph
        needs shapes that do not depend on the values and cannot call the compiled code that builds session graphs,
        while training on padded batches would spend most of its time on padding. The two share every layer with
        weights, and differ only in how they sum over clicks: by index there, and by mask here.
        """
        raise NotImplementedError(f"{type(self).__name__} has no forward_padded.")

    @abstractmethod
    def item_vectors(self, items: torch.Tensor | None = None) -> torch.Tensor:
        """The vectors of `items`, or by default of all items, [items, dim]."""


class SessionModelConfig(Settings):
    """The base of a session model's `model` section, also for plug-ins."""

    causal: ClassVar[bool] = False
    """Whether any click can be `wanted`, and not only a session's last."""
    needs_graphs: ClassVar[bool] = False
    """Whether the model reads `Clicks.nodes` and `Clicks.edge_weights`."""
    markers_by_name: ClassVar[dict[str, Marker]] = {"dropout": FREE_ON_WARM_START}
    """Dropout never defines what the weights mean, so a plug-in need not mark it."""

    name: str
    dim: Annotated[PositiveInt, Field(le=4096)] = 100
    """The width of item and session vectors."""
    negatives: Annotated[NonNegativeInt, FREE_ON_WARM_START] = 0
    """Training ranks the next item against this many random ones, which a batch shares. 0 is the softmax over all
    items."""

    @abstractmethod
    def build(self, num_items: int, max_length: int) -> SessionModel:
        """A model of `num_items` items, for sessions of up to `max_length` clicks."""
