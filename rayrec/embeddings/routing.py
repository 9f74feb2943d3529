"""De-duplicating a batch's keys and grouping them by the rank that owns them.

This runs on the host, also beside a GPU: the sizes of the exchange are then known without waiting for the device.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from rayrec.kernels.jit import parallel, serial

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Route(NamedTuple):
    keys: np.ndarray  # distinct, those of rank 0 first
    counts: list[int]  # of keys for each rank
    inverse: np.ndarray  # for each id, its place among the replicated rows followed by `keys`


def owners(keys: np.ndarray, num_ranks: int) -> np.ndarray:
    return (keys.view(np.uint64) % np.uint64(num_ranks)).astype(np.int64)


def route(ids: np.ndarray, offsets: np.ndarray, replicas: np.ndarray, num_replicated: int, num_ranks: int) -> Route:
    """ids [n, fields]. A key is an id plus its field's offset; no two fields may share one.

    A field with `replicas[field] >= 0` is replicated from that row on, and sends nothing.
    """
    by_field = ids.T.astype(np.int64, order="C")
    distinct = np.empty_like(by_field)
    num_distinct = np.zeros(len(by_field), np.int64)
    _number_distinct(by_field, replicas, distinct, num_distinct)
    keys, counts, inverse = _group_by_owner(
        by_field, distinct, num_distinct, offsets, replicas, num_replicated, num_ranks
    )
    return Route(keys, counts.tolist(), inverse)


def deduplicate(keys: np.ndarray) -> Route:
    return route(keys[:, None], np.zeros(1, np.int64), np.full(1, -1), 0, 1)


@parallel
def _number_distinct(ids: np.ndarray, replicas: np.ndarray, distinct: np.ndarray, num_distinct: np.ndarray) -> None:
    """Replace each id by its place among its field's distinct ids."""
    for field in prange(len(ids)):
        if replicas[field] < 0:
            num_distinct[field] = _number_field(ids[field], distinct[field])


@serial
def _number_field(ids: np.ndarray, distinct: np.ndarray) -> int:
    bits = 2
    while 1 << bits < 4 * len(ids):
        bits += 1
    slots = np.zeros(1 << bits, np.uint32)  # 1 + a place in `distinct`
    mask, shift, count = np.uint64(len(slots) - 1), np.uint64(64 - bits), np.uint32(0)
    for at in range(len(ids)):
        key = ids[at]
        slot = (np.uint64(key) * _GOLDEN) >> shift
        distinct[count] = key  # an empty slot then looks like a match, which saves an unpredictable branch
        while True:
            held = slots[slot]
            place = np.uint32(held - np.uint32(1)) if held else count
            if distinct[place] == key:
                break
            slot = (slot + np.uint64(1)) & mask
        slots[slot] = place + np.uint32(1)
        count = np.uint32(count + (held == 0))
        ids[at] = place
    return int(count)


@serial
def _group_by_owner(
    places: np.ndarray,
    distinct: np.ndarray,
    num_distinct: np.ndarray,
    offsets: np.ndarray,
    replicas: np.ndarray,
    num_replicated: int,
    num_ranks: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    fields, examples = places.shape
    ranks = np.uint64(num_ranks)
    counts, free = np.zeros(num_ranks, np.int64), np.zeros(num_ranks, np.int64)
    for field in range(fields):
        for at in range(num_distinct[field]):
            distinct[field, at] += offsets[field]
            counts[np.uint64(distinct[field, at]) % ranks if num_ranks > 1 else np.uint64(0)] += 1
    for at in range(1, num_ranks):
        free[at] = free[at - 1] + counts[at - 1]
    keys = np.empty(free[-1] + counts[-1], np.int64)
    for field in range(fields):
        for at in range(num_distinct[field]):
            key = distinct[field, at]
            rank = np.uint64(key) % ranks if num_ranks > 1 else np.uint64(0)
            keys[free[rank]] = key
            distinct[field, at] = num_replicated + free[rank]
            free[rank] += 1
    inverse = np.empty((examples, fields), np.int64)
    for first in range(0, examples, 8):  # a cache line of each field at a time
        for field in range(fields):
            for example in range(first, min(first + 8, examples)):
                place = places[field, example]
                inverse[example, field] = distinct[field, place] if replicas[field] < 0 else replicas[field] + place
    return keys, counts, inverse
