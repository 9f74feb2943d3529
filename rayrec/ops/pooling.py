"""From the vectors of jagged ids to one vector, or one padded sequence, for each list."""

from typing import NamedTuple

import numpy as np
import torch

from rayrec.data.ragged import Ragged


class Bags(NamedTuple):
    """How the values of some lists are pooled."""

    row_numbers: torch.Tensor | None
    """For values that lie one list after another, the list of each. None if they are padded, as in an ONNX graph."""
    weights: torch.Tensor
    num_rows: int

    @classmethod
    def of(cls, weights: Ragged) -> "Bags":
        return cls(torch.from_numpy(weights.row_numbers()), torch.from_numpy(weights.values), len(weights))

    @classmethod
    def of_padded(cls, weights: torch.Tensor) -> "Bags":
        """For weights [lists, longest]."""
        return cls(None, weights, weights.shape[0])


class Padding(NamedTuple):
    """Where values that lie one list after another go when the lists are padded at their ends."""

    places: torch.Tensor | None
    """For each value, its place in the flattened `mask`. None if the values are padded already."""
    mask: torch.Tensor
    """[lists, longest], true where there is a value. It is at least one wide."""

    @classmethod
    def of(cls, lengths: np.ndarray) -> "Padding":
        mask = length_mask(lengths)
        return cls(torch.from_numpy(np.flatnonzero(mask)), torch.from_numpy(mask))


def length_mask(lengths: np.ndarray) -> np.ndarray:
    """Where lists of these lengths have values, as [lists, longest]. It is at least one wide."""
    return np.arange(lengths.max(initial=1)) < lengths[:, None]


def pool(vectors: torch.Tensor, bags: Bags) -> torch.Tensor:
    """The weighted sum of each list: [values, dim], or padded with zeros, -> [lists, dim]. Empty lists give zeros."""
    weighted = vectors * bags.weights[..., None]
    if bags.row_numbers is None:
        return weighted.sum(1)
    return vectors.new_zeros((bags.num_rows, vectors.shape[1])).index_add(0, bags.row_numbers, weighted)


def pad(vectors: torch.Tensor, padding: Padding) -> torch.Tensor:
    """The lists side by side: [values, dim] -> [lists, longest, dim], with zeros after each list's end."""
    if padding.places is None:
        return vectors
    dim = vectors.shape[1]
    padded = vectors.new_zeros((padding.mask.numel(), dim)).index_copy(0, padding.places, vectors)
    return padded.view(*padding.mask.shape, dim)
