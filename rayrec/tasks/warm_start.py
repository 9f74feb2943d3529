"""How a warm start fits the weights of an earlier model into the present one."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from rayrec.embeddings.spec import TableSpec, collections_of
from rayrec.errors import UserError


class MovedRows(NamedTuple):
    """Where some stored table rows go."""

    kept: np.ndarray | slice
    """Selects those that are still wanted."""
    keys: np.ndarray
    """The present key of each of those."""


class CarryOver:
    """The usual case: the model is the same, but a vocabulary may have further entries at its end.

    The weights of those entries keep their initial values. A task that allows other changes has a subclass.
    """

    def __init__(self, earlier_tables: Sequence[TableSpec], present_tables: Sequence[TableSpec]) -> None:
        self.earlier = {collection.name: collection for collection in collections_of(earlier_tables)}
        self.present = {collection.name: collection for collection in collections_of(present_tables)}

    def notes(self) -> list[str]:
        """What the user should know about the differences between the two models."""
        return []

    def move_rows(self, collection: str, keys: np.ndarray) -> MovedRows:
        """The present place of the stored rows that have these `keys`."""
        earlier, present = self.earlier[collection], self.present[collection]
        return MovedRows(slice(None), keys + (present.offsets - earlier.offsets)[earlier.tables_of(keys)])

    def fill(self, tensors: Mapping[str, torch.Tensor], stored: Mapping[str, np.ndarray]) -> None:
        """Copy stored dense arrays into the `tensors`, which are named PARAMETER or PARAMETER/OPTIMIZER_STATE."""
        first_rows = {
            name: tensor[: len(stored[name])] if name in stored and stored[name].ndim else tensor
            for name, tensor in tensors.items()
        }
        fill_exactly(first_rows, stored)


def fill_exactly(tensors: Mapping[str, torch.Tensor], stored: Mapping[str, np.ndarray]) -> None:
    """Copy stored arrays into the tensors of the same names and shapes."""
    for name in tensors.keys() | stored.keys():
        if name not in tensors or name not in stored or tensors[name].shape != stored[name].shape:
            raise UserError(f"The stored weights do not fit the model's code: they differ in {name}.")
        tensors[name].copy_(torch.from_numpy(stored[name]))
