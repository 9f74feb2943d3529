"""Reducing blocks of logits [queries, items] to ranks and to top items, so that no row need be held whole."""

import numpy as np
import torch
from numba import prange

from rayrec.kernels.jit import inlined, parallel
from rayrec.ops.backend import Backend, backend_for

NO_ITEM = -1
_RUN = 64  # logits that are checked at once for one that enters the top, which is rare


def count_not_below(logits: torch.Tensor, rows: torch.Tensor, thresholds: torch.Tensor) -> torch.Tensor:
    """For each of the `thresholds`, how many logits in its row are not below it. A NaN is not below anything."""
    counts = torch.empty_like(rows)
    if backend_for(logits) is Backend.NUMBA:
        _count_not_below(logits.numpy(), rows.numpy(), thresholds.numpy(), counts.numpy())
        return counts
    for start in range(0, len(rows), len(logits)):
        part = slice(start, start + len(logits))
        counts[part] = logits.shape[1] - (logits[rows[part]] < thresholds[part, None]).sum(1)
    return counts


def update_top(logits: torch.Tensor, items: torch.Tensor, top_logits: torch.Tensor, top_items: torch.Tensor) -> None:
    """Take the `logits` of `items` into each row's top k so far, which starts as -inf and NO_ITEM and is in no order.

    A logit of -inf or NaN never enters. On a CPU, of items that tie the one with the lower number stays.
    """
    if backend_for(logits) is Backend.NUMBA:
        _update_top(logits.numpy(), items.numpy(), top_logits.numpy(), top_items.numpy())
        return
    k = top_logits.shape[1]
    best = logits.masked_fill(logits.isnan(), -torch.inf).topk(min(k, len(items)))
    merged = torch.cat([top_logits, best.values], 1).topk(k)
    merged_items = torch.cat([top_items, items[best.indices]], 1).gather(1, merged.indices)
    top_items.copy_(merged_items.masked_fill_(merged.values == -torch.inf, NO_ITEM))
    top_logits.copy_(merged.values)


@parallel
def _count_not_below(logits: np.ndarray, rows: np.ndarray, thresholds: np.ndarray, counts: np.ndarray) -> None:
    for at in prange(len(rows)):
        row, threshold = logits[rows[at]], thresholds[at]
        below = np.int32(0)
        for item in range(len(row)):
            below = np.int32(below + np.int32(row[item] < threshold))
        counts[at] = len(row) - below


@parallel
def _update_top(logits: np.ndarray, items: np.ndarray, top_logits: np.ndarray, top_items: np.ndarray) -> None:
    """Each row's top is a heap with its worst entry first. `items` ascend, also from one call to the next."""
    for row in prange(len(logits)):
        heap, heap_items = top_logits[row], top_items[row]
        for start in range(0, len(items), _RUN):
            run, worst = logits[row, start : start + _RUN], heap[0]
            above = np.int32(0)
            for at in range(len(run)):
                above = np.int32(above + np.int32(run[at] > worst))
            if above:
                for at in range(len(run)):
                    if run[at] > heap[0]:
                        _replace_worst(heap, heap_items, run[at], items[start + at])


@inlined
def _replace_worst(heap: np.ndarray, heap_items: np.ndarray, logit: float, item: int) -> None:
    place, child = 0, 1
    while child < len(heap):
        other = child + 1
        if other < len(heap) and _is_worse(heap[other], heap_items[other], heap[child], heap_items[child]):
            child = other
        if not _is_worse(heap[child], heap_items[child], logit, item):
            break
        heap[place], heap_items[place] = heap[child], heap_items[child]
        place, child = child, 2 * child + 1
    heap[place], heap_items[place] = logit, item


@inlined
def _is_worse(logit: float, item: int, other_logit: float, other_item: int) -> bool:
    return logit < other_logit or (logit == other_logit and item > other_item)
