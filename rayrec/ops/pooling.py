"""From the vectors of jagged ids to one vector, or one padded sequence, for each list."""

from typing import NamedTuple

import numpy as np
import torch

from rayrec.data.ragged import Ragged


class Bags(NamedTuple):
    """How values that lie one list after another are pooled."""

    row_numbers: torch.Tensor
    """For each value, its list."""
    weights: torch.Tensor
    num_rows: int

    @classmethod
    def of(cls, weights: Ragged) -> "Bags":
        return cls(torch.from_numpy(weights.row_numbers()), torch.from_numpy(weights.values), len(weights))


class Padding(NamedTuple):
    """Where values that lie one list after another go when the lists are padded at their ends."""

    places: torch.Tensor
    """For each value, its place in the flattened `mask`."""
    mask: torch.Tensor
    """[lists, longest], true where there is a value. It is at least one wide."""

    @classmethod
    def of(cls, lengths: np.ndarray) -> "Padding":
        mask = np.arange(lengths.max(initial=1)) < lengths[:, None]
        return cls(torch.from_numpy(np.flatnonzero(mask)), torch.from_numpy(mask))


def pool(vectors: torch.Tensor, bags: Bags) -> torch.Tensor:
    """vectors [values, dim] -> the weighted sum of each list, [lists, dim]. An empty list gives zeros."""
    weighted = vectors * bags.weights[:, None]
    return vectors.new_zeros((bags.num_rows, vectors.shape[1])).index_add(0, bags.row_numbers, weighted)


def pad(vectors: torch.Tensor, padding: Padding) -> torch.Tensor:
    """vectors [values, dim] -> [lists, longest, dim], with zeros after each list's end."""
    dim = vectors.shape[1]
    padded = vectors.new_zeros((padding.mask.numel(), dim)).index_copy(0, padding.places, vectors)
    return padded.view(*padding.mask.shape, dim)
