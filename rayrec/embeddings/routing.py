"""De-duplicating a batch's keys and grouping them by the rank that owns them.

This runs on the host, also beside a GPU: the sizes of the exchange are then known without waiting for the device.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from rayrec.kernels.jit import parallel, serial

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio, for Fibonacci hashing


class Route(NamedTuple):
    """The distinct keys of a lookup, grouped by the rank that owns them."""

    keys: np.ndarray  # distinct, those of rank 0 first
    counts: list[int]  # of keys for each rank
    inverse: np.ndarray  # for each id, its place among the replicated rows followed by `keys`


def owners(keys: np.ndarray, num_ranks: int) -> np.ndarray:
    """The rank that owns each key."""
    return (keys.view(np.uint64) % np.uint64(num_ranks)).astype(np.int64)


def route(ids: np.ndarray, offsets: np.ndarray, replicas: np.ndarray, num_replicated: int, num_ranks: int) -> Route:
    """De-duplicate `ids` [rows, fields] and group their keys by owner.

    A key is an id plus its field's offset, and no two fields may share one. A field with `replicas[field] >= 0` sends
    no keys: its table starts at that row of the `num_replicated` rows that every rank has.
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
    """The distinct values of a flat array, as a Route to a single rank."""
    return route(keys[:, None], np.zeros(1, np.int64), np.full(1, -1), 0, 1)


@parallel
def _number_distinct(ids: np.ndarray, replicas: np.ndarray, distinct: np.ndarray, num_distinct: np.ndarray) -> None:
    """Replace each id by its place among its field's distinct ids."""
    for field in prange(len(ids)):
        if replicas[field] < 0:
            num_distinct[field] = _number_field(ids[field], distinct[field])


@serial
def _number_field(ids: np.ndarray, distinct: np.ndarray) -> int:
    """Fill `distinct` and replace each id by its place there, with a hash table. Returns the count of distinct ids."""
    bits = 2
    while 1 << bits < 4 * len(ids):
        bits += 1
    slots = np.zeros(1 << bits, np.uint32)  # 1 + a place in `distinct`
    mask = np.uint64(len(slots) - 1)
    shift = np.uint64(64 - bits)
    count = np.uint32(0)
    for at in range(len(ids)):
        key = ids[at]
        slot = (np.uint64(key) * _GOLDEN) >> shift
        distinct[count] = key  # an empty slot then looks like a match, which saves an unpredictable branch
        while True:
            entry = slots[slot]
            place = np.uint32(entry - np.uint32(1)) if entry else count
            if distinct[place] == key:
                break
            slot = (slot + np.uint64(1)) & mask
        slots[slot] = place + np.uint32(1)
        count = np.uint32(count + (entry == 0))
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
    """The members of a Route, by a counting sort. `distinct` is overwritten with the new place of each key."""
    fields, examples = places.shape
    ranks = np.uint64(num_ranks)
    counts = np.zeros(num_ranks, np.int64)
    next_place = np.zeros(num_ranks, np.int64)  # in `keys`, for each rank
    for field in range(fields):
        for at in range(num_distinct[field]):
            distinct[field, at] += offsets[field]
            counts[np.uint64(distinct[field, at]) % ranks if num_ranks > 1 else np.uint64(0)] += 1
    for at in range(1, num_ranks):
        next_place[at] = next_place[at - 1] + counts[at - 1]
    keys = np.empty(next_place[-1] + counts[-1], np.int64)
    for field in range(fields):
        for at in range(num_distinct[field]):
            key = distinct[field, at]
            rank = np.uint64(key) % ranks if num_ranks > 1 else np.uint64(0)
            keys[next_place[rank]] = key
            distinct[field, at] = num_replicated + next_place[rank]
            next_place[rank] += 1
    inverse = np.empty((examples, fields), np.int64)
    for first in range(0, examples, 8):  # a cache line of each field at a time
        for field in range(fields):
            for example in range(first, min(first + 8, examples)):
                place = places[field, example]
                inverse[example, field] = distinct[field, place] if replicas[field] < 0 else replicas[field] + place
    return keys, counts, inverse
