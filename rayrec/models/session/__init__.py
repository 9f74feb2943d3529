"""Next-item models over sessions, and their interfaces.

A `SequenceModel` is given its items' vectors, which live in a sharded table. A `SessionModel` holds them itself.
"""

from abc import abstractmethod
from typing import Annotated, ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import nn

from rayrec.key_policy import FREE_ON_WARM_START, Marker
from rayrec.models.negatives import NegativesConfig
from rayrec.optim.config import TableOptimizerConfig


class Clicks(NamedTuple):
    """A batch of sessions laid end to end, without padding. Most tensors have an entry for each click."""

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
    offsets: torch.Tensor | None = None
    """[sessions + 1]: where each session starts."""
    longest: int = 1
    """The most clicks in one session."""
    gaps: torch.Tensor | None = None
    """With `features.time_gaps`: 1 + log2(1 + the seconds since the click before), rounded down. 0 is unknown."""
    types: torch.Tensor | None = None
    """With `features.event_types`: the place of the click's type among them, from 1. 0 is unknown."""


class PaddedClicks(NamedTuple):
    """A batch of sessions as an exported graph takes it. Each tensor is [sessions, length]."""

    items: torch.Tensor
    ages: torch.Tensor
    """How many clicks follow this one, or -1 for padding, which may be anywhere."""
    gaps: torch.Tensor | None = None
    types: torch.Tensor | None = None


class InputSizes(NamedTuple):
    """What the `features` section means for a model's size."""

    max_length: int
    num_gaps: int
    """How many values `Clicks.gaps` can have, or 0 without gaps."""
    num_types: int
    """Likewise for `Clicks.types`."""


def sum_by_index(index: torch.Tensor, values: torch.Tensor, count: int) -> torch.Tensor:
    """Add each row of values [rows, width] to the row that `index` names in a result of [count, width]."""
    return values.new_zeros((count, values.shape[1])).index_add(0, index, values)


class SequenceModel(nn.Module):
    """A model that turns a session into a vector. An item's logit is the dot product of its vector with that one."""

    def item_vectors(self, rows: torch.Tensor) -> torch.Tensor:
        """The vectors of some items, given their rows of the table, [items, dim]."""
        return rows

    @abstractmethod
    def forward(self, clicks: Clicks, vectors: torch.Tensor) -> torch.Tensor:
        """The session's vector after each wanted click, [wanted, dim], given each click's item vector."""

    def forward_padded(self, clicks: PaddedClicks, vectors: torch.Tensor) -> torch.Tensor:
        """The vector after each session's last click, for export: vectors [sessions, length, dim] -> [sessions, dim].

        This exists beside `forward` because an exported graph needs shapes that do not depend on the values and cannot
        call compiled kernels, while training on padded batches would spend most of its time on padding. The two share
        every layer with weights, and differ only in how they sum over clicks: by index there, and by mask here.
        """
        raise NotImplementedError(f"{type(self).__name__} has no forward_padded.")


class SessionModel(nn.Module):
    """As a SequenceModel, but it computes the vectors of items from its own weights, of which every rank has all."""

    @abstractmethod
    def forward(self, clicks: Clicks) -> torch.Tensor:
        """The session's vector after each wanted click, [wanted, dim]."""

    def freeze(self) -> None:
        """Prepare for scoring. The weights will not change or be saved again, so work on them can be done once."""

    def forward_padded(self, items: torch.Tensor, ages: torch.Tensor) -> torch.Tensor:
        """For export: the vector after each session's last click. The inputs are those of PaddedClicks."""
        raise NotImplementedError(f"{type(self).__name__} has no forward_padded.")

    @abstractmethod
    def item_vectors(self, items: torch.Tensor | None = None) -> torch.Tensor:
        """The vectors of `items`, or by default of all items, [items, dim]."""


class NextItemConfig(NegativesConfig):
    """What the `model` sections of all session models share."""

    causal: ClassVar[bool] = False
    """Whether any click can be `wanted`, and not only a session's last."""
    needs_graphs: ClassVar[bool] = False
    """Whether the model reads `Clicks.nodes` and `Clicks.edge_weights`."""
    reads_details: ClassVar[bool] = False
    """Whether the model reads `Clicks.gaps` and `Clicks.types`."""
    markers_by_name: ClassVar[dict[str, Marker]] = {"dropout": FREE_ON_WARM_START}
    """Dropout never defines what the weights mean, so a plug-in need not mark it."""

    name: str
    dim: Annotated[PositiveInt, Field(le=4096)] = 100
    """The width of item and session vectors."""
    look_ahead: Annotated[float, Field(ge=0, le=1), FREE_ON_WARM_START] = 0
    """For every model but SR-GNN, the chance that a training target is a later click rather than the next one, with
    each further click half as likely. It helps where the order of close clicks means little."""

    @model_validator(mode="after")
    def _check_look_ahead(self) -> Self:
        if self.look_ahead and not self.causal:
            raise ValueError(f"look_ahead is for causal models, whose rows hold the later clicks, not for {self.name}")
        return self


class SequenceModelConfig(NextItemConfig):
    """The base of a SequenceModel's `model` section, also for plug-ins."""

    item_storage: Annotated[Literal["table", "dense"], FREE_ON_WARM_START] = "table"
    """With `table`, the workers divide the item vectors, and update them sparsely. With `dense`,
    every worker holds and updates them all."""
    item_optimizer: Annotated[TableOptimizerConfig | None, FREE_ON_WARM_START] = None
    """The optimizer of the table of items, with the keys of `embeddings.optimizer`. By default it follows
    `optimizer`, and with at most 50,000 items every row then takes every step."""

    @model_validator(mode="after")
    def _check_storage(self) -> Self:
        if self.item_optimizer and self.item_storage == "dense":
            raise ValueError("item_optimizer is for a table; with item_storage=dense, set optimizer")
        return self

    @property
    def item_init_range(self) -> float:
        """The values of an item's row start uniform between minus and plus this."""
        return self.dim**-0.5

    @abstractmethod
    def build(self, sizes: InputSizes) -> SequenceModel:
        """The model, which is all but the rows of the items."""


class SessionModelConfig(NextItemConfig):
    """The base of a SessionModel's `model` section, for plug-ins."""

    @abstractmethod
    def build(self, num_items: int, max_length: int) -> SessionModel:
        """A model of `num_items` items, for sessions of up to `max_length` clicks."""
