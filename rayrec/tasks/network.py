"""A task's dense model together with its embedding tables, as one rank holds them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.lookup import EmbeddingLookup

TablesT = TypeVar("TablesT", bound=EmbeddingLookup)
T = TypeVar("T")


@dataclass
class Network(Generic[TablesT]):
    """A rank's copy of the dense model, and its view of the tables."""

    model: nn.Module
    tables: TablesT
    group: ProcessGroup
    forward: Callable[..., Any]
    """Calls the model, perhaps compiled or in a lower precision."""
    autocast: Callable[[], AbstractContextManager] = nullcontext
    """Gives other computations the precision of `forward`."""

    def to_device(self, batch: T) -> T:
        """`batch` with its tensors on the device, however they are nested in tuples, lists and dicts."""
        if self.group.device.type == "cpu":
            return batch
        return _map_tensors(self.group.to_device, batch)


def _map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, dict):
        return {name: _map_tensors(function, member) for name, member in value.items()}
    if isinstance(value, list | tuple):
        members = [_map_tensors(function, member) for member in value]
        return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
    return value
