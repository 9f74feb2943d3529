"""Segments: the ids of a lookup sorted by key on the host, so that a GPU can sum their gradients without atomics.

The Triton forms of the table operations are used like this. Outside `fast_gpu_path(True)`, and on a CPU, the same calls
run their torch or numba forms, which ignore `segments` and `rates` and accept None for them.

    segments = Segments.of(inverse, num_keys)          # on the host, ahead of the step
    rates = optimizer.rates(lr_scale, step)            # five float32 on the host
    ...                                                # copy both with the batch
    vectors = take(store.weights, inverse, rows)       # store.weights[rows[inverse]]
    by_key = sum_by_index(gradients, inverse, num_keys, segments)
    optimizer.update(store, rows, by_key, scale, lr_scale, step, rates)

On one rank, `optimizer.update_by_id(store, rows, gradients, inverse, segments, scale, lr_scale, step, rates)` does the
last two in one launch. A lookup with hot keys adds one launch before its sum.
"""

from typing import NamedTuple

import numpy as np
import torch

from rayrec.kernels.jit import serial

PIECE = 128
"""A key with more ids than this is hot. Its ids are first summed in pieces of this many, which run side by side."""
_MAX_IDS = 2**30  # so that every place fits in int32


class Segments(NamedTuple):
    """For each key, the places of its ids, in the order in which they are summed.

    The members are contiguous int32 tensors, and `Segments(*copies)` puts their copies on a device together again.
    """

    order: torch.Tensor
    """[ids]: places in the flattened `inverse`, by key, and ascending within a key."""
    spans: torch.Tensor
    """[keys, 2]: where each key begins and ends in `order`. For a hot key, `len(order)` plus its range of `pieces`."""
    pieces: torch.Tensor
    """[pieces, 2]: where each piece of a hot key begins and ends in `order`. It is empty if no key is hot."""

    @classmethod
    def of(cls, inverse: np.ndarray, num_keys: int) -> "Segments":
        """Sort on the host. `inverse`, of any shape, holds each id's place among the keys. A key may have no id."""
        if inverse.size > _MAX_IDS:
            raise ValueError(f"A lookup on a GPU takes at most {_MAX_IDS:,} ids, not {inverse.size:,}.")
        order = np.empty(inverse.size, np.int32)
        spans = np.empty((num_keys, 2), np.int32)
        pieces = np.empty((2 * inverse.size // PIECE, 2), np.int32)  # a hot key's pieces are over half full on average
        num_pieces = _sort(inverse.ravel(), order, spans, pieces)
        if num_pieces < 0:
            raise ValueError(f"An id has a place outside the {num_keys} keys.")
        return cls(torch.from_numpy(order), torch.from_numpy(spans), torch.from_numpy(pieces[:num_pieces]))


@serial
def _sort(inverse: np.ndarray, order: np.ndarray, spans: np.ndarray, pieces: np.ndarray) -> int:
    """Fill the members of Segments by a counting sort. Returns the number of pieces, or -1 for a place out of range."""
    cursors = np.zeros(len(spans), np.uint32)  # first each key's count, then its next place in `order`
    for at in range(len(inverse)):
        if np.uint64(inverse[at]) >= np.uint64(len(spans)):
            return -1
        cursors[np.uint64(inverse[at])] += np.uint32(1)
    begin = num_pieces = 0
    for key in range(len(spans)):
        end = begin + int(cursors[key])
        cursors[key] = begin
        if end - begin <= PIECE:
            spans[key, 0], spans[key, 1] = begin, end
        else:
            spans[key, 0] = len(inverse) + num_pieces
            for start in range(begin, end, PIECE):
                pieces[num_pieces, 0], pieces[num_pieces, 1] = start, min(start + PIECE, end)
                num_pieces += 1
            spans[key, 1] = len(inverse) + num_pieces
        begin = end
    for at in range(len(inverse)):
        place = np.uint64(inverse[at])  # unsigned, which saves numba's test for a negative index
        order[cursors[place]] = at
        cursors[place] += np.uint32(1)
    return num_pieces
