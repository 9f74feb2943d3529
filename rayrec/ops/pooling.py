"""From the vectors of jagged ids to one vector, or one padded sequence, for each list."""

from typing import Any, NamedTuple

import numpy as np
import torch

from rayrec.data.ragged import Ragged
from rayrec.ops import triton_launch
from rayrec.ops.backend import Backend, backend_for
from rayrec.ops.row_pairs import add_scaled_rows
from rayrec.ops.segments import Segments


class Bags(NamedTuple):
    """How the values of some lists are pooled."""

    row_numbers: torch.Tensor | None
    """For values that lie one list after another, the list of each. None if they are padded, as in an ONNX graph."""
    weights: torch.Tensor
    num_rows: int
    offsets: torch.Tensor | None = None
    """[lists + 1]: where each list begins among the values, and where the last ends. The Triton form needs them."""

    @classmethod
    def of(cls, weights: Ragged) -> "Bags":
        row_numbers = torch.from_numpy(weights.row_numbers())
        return cls(row_numbers, torch.from_numpy(weights.values), len(weights), torch.from_numpy(weights.offsets))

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


def pool(
    vectors: torch.Tensor, bags: Bags, index: torch.Tensor | None = None, segments: Segments | None = None
) -> torch.Tensor:
    """The weighted sum of each list: [values, dim], or padded with zeros, -> [lists, dim]. Empty lists give zeros.

    With `index`, the values are `vectors[index]`. The Triton form then does the lookup too, if it has `segments` for
    the gradient: `Segments.of(index, len(vectors))` on the device.
    """
    if _can_use_triton(vectors, bags) and (index is None or segments is not None):
        return _TritonPool.apply(vectors, bags, index, segments)
    # Without an index only training takes this form, which rounds differently: a stored model must keep its scores.
    if _can_fuse_on_cpu(vectors, bags) and (index is not None or vectors.requires_grad):
        return _IndexedPool.apply(vectors, bags, torch.arange(len(vectors)) if index is None else index)
    if index is not None:
        vectors = torch.nn.functional.embedding(index, vectors)
    weighted = vectors * bags.weights[..., None]
    if bags.row_numbers is None:
        return weighted.sum(1)
    return vectors.new_zeros((bags.num_rows, vectors.shape[1])).index_add(0, bags.row_numbers, weighted)


def _can_use_triton(vectors: torch.Tensor, bags: Bags) -> bool:
    """Whether the Triton form serves. It has no gradient for the weights, and takes no padded lists."""
    if bags.offsets is None or bags.row_numbers is None or bags.weights.requires_grad:
        return False
    return backend_for(vectors, bags.weights) is Backend.TRITON and len(bags.offsets) == bags.num_rows + 1


def _can_fuse_on_cpu(vectors: torch.Tensor, bags: Bags) -> bool:
    """Whether `_IndexedPool` serves. It sums in float32, and has the same limits as the Triton form."""
    if bags.offsets is None or bags.weights.requires_grad or vectors.dtype != torch.float32:
        return False
    return backend_for(vectors, bags.weights, takes_bf16=True) is Backend.NUMBA


class _IndexedPool(torch.autograd.Function):
    """`pool` with an index on a CPU. It never holds a vector for each value, and has no gradient for the weights."""

    @staticmethod
    def forward(ctx: Any, vectors: torch.Tensor, bags: Bags, index: torch.Tensor) -> torch.Tensor:
        ctx.bags, ctx.index, ctx.shape = bags, index, vectors.shape
        return torch.nn.functional.embedding_bag(
            index, vectors, bags.offsets, mode="sum", per_sample_weights=bags.weights, include_last_offset=True
        )

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        result = gradient.new_zeros(ctx.shape)
        add_scaled_rows(result, ctx.index, gradient, ctx.bags.row_numbers, ctx.bags.weights)
        return result, None, None


class _TritonPool(torch.autograd.Function):
    """`pool` in one launch, which adds each list's values in their order."""

    @staticmethod
    def forward(
        ctx: Any, vectors: torch.Tensor, bags: Bags, index: torch.Tensor | None, segments: Segments | None
    ) -> torch.Tensor:
        assert bags.offsets is not None
        if len(vectors if index is None else index) != len(bags.weights):  # the kernel checks no bounds
            raise ValueError("Pooling needs one weight for each value.")
        ctx.bags, ctx.num_vectors = bags, len(vectors)
        ctx.segments = None if index is None else segments
        return triton_launch.sum_spans(vectors, bags.offsets, index, bags.weights)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        result = triton_launch.gather(gradient, ctx.bags.row_numbers, factors=ctx.bags.weights)
        if ctx.segments is not None:
            result = triton_launch.sum_segments(result, ctx.segments, ctx.num_vectors)
        return result, None, None, None


def pad(vectors: torch.Tensor, padding: Padding) -> torch.Tensor:
    """The lists side by side: [values, dim] -> [lists, longest, dim], with zeros after each list's end."""
    if padding.places is None:
        return vectors
    dim = vectors.shape[1]
    padded = vectors.new_zeros((padding.mask.numel(), dim)).index_copy_(0, padding.places, vectors)
    return padded.view(*padding.mask.shape, dim)
