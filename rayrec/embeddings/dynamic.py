"""A shard that gives every 64-bit key a row of its own on first sight, as OneFlow's OneEmbedding does."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch

from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.shards import KEYS, SIGHTINGS_TO_READ, WAITING, Arrays, Shard
from rayrec.embeddings.spec import Collection
from rayrec.kernels.jit import inlined, mix64, serial
from rayrec.kernels.simd import prefetch
from rayrec.ops.gather_scatter import LOOKAHEAD
from rayrec.optim.row_store import WEIGHTS

DEFAULT_ROW = 0  # all zeros, for keys without a row
_COUNTS = "counts"
_LEADING = 2**32  # a count packs two numbers: all sightings, plus this times the sightings as a leading id
_INITIAL_SIZE = 1024  # of the store and of the index, which both grow by doubling


class Admission(NamedTuple):
    """What became of a step's keys."""

    rows: np.ndarray
    """The row of each key."""
    admitted: np.ndarray
    """The places of the keys that have just got a row."""
    created: slice
    """Their rows, in the same order."""


class DynamicShard(Shard):
    """A shard that grows: a key gets a row once training has met it `min_count` times, up to `max_rows` in all.

    The index is an open-addressing hash table of (key, entry). A positive entry is the key's row, a negative one counts
    the sightings of a key that has none yet, and zero marks a free slot.
    """

    def __init__(
        self,
        collection: Collection,
        config: EmbeddingsConfig,
        widths: Mapping[str, int],
        group: ProcessGroup,
        seed: int,
    ) -> None:
        super().__init__(_INITIAL_SIZE, collection, config, widths, group, seed)
        self.needs_counts = config.min_count > 1
        self.sightings_to_read = max(config.min_count, SIGHTINGS_TO_READ)
        self.num_rows = 0
        self.clear()

    def clear(self) -> None:
        self._empty_cache()
        for array in self.home.arrays.values():
            array[: self.num_rows + 1] = 0
        self.num_rows = 0
        self._index = np.zeros((_INITIAL_SIZE, 2), np.int64)
        self._num_keys = 0
        self._is_full = False
        self._was_full: bool | None = None  # when the step began; unknown until the ranks have added up their rows

    def _home_rows(self, keys: np.ndarray) -> np.ndarray:
        return np.maximum(self._probe(keys)[1], DEFAULT_ROW)

    @property
    def admits_on_first_sight(self) -> bool:
        """Whether a new key will get a row at once, unless the collection fills up first."""
        return self.config.min_count == 1 and not self._is_full

    def _home_rows_for_training(
        self, keys: np.ndarray, counts: np.ndarray | None, leading: np.ndarray | None
    ) -> np.ndarray:
        admission = self.admit(keys, counts, leading)
        self.initialize_rows(admission.created, keys[admission.admitted])
        return admission.rows

    def admit(self, keys: np.ndarray, counts: np.ndarray | None, leading: np.ndarray | None) -> Admission:
        """Count a step's keys, and give rows of `home` to those that are due. The caller must fill the new rows."""
        if self._was_full is None and self.config.max_rows is not None:
            self._is_full = int(self.group.all_reduce(torch.tensor([self.num_rows]))) >= self.config.max_rows
        self._was_full = self._is_full
        if self._is_full:
            return Admission(self._home_rows(keys), np.empty(0, np.int64), slice(0, 0))
        sightings = np.ones(len(keys), np.int64) if counts is None else counts
        slots, entries = self._probe(keys, sightings if leading is None else sightings + leading * _LEADING)
        admitted = np.flatnonzero(entries < 0)
        if self.config.min_count > 1:
            admitted = admitted[-entries[admitted] % _LEADING >= self.config.min_count]
        admitted = admitted[self._within_cap(keys[admitted])]
        created = slice(self.num_rows + 1, self.num_rows + 1 + len(admitted))
        new_rows = self._give_rows(slots[admitted])
        if leading is not None and len(admitted):
            # `count_down` will take off the sightings of this lookup, so only the earlier ones are taken off here.
            earlier = -entries[admitted] // _LEADING - leading[admitted]
            waiting = (self.sightings_to_read - earlier).astype(np.float32)[:, None]
            self.home.write(WAITING, torch.from_numpy(new_rows), torch.from_numpy(waiting))
        entries[admitted] = new_rows
        return Admission(np.maximum(entries, DEFAULT_ROW), admitted, created)

    def initialize_rows(self, rows: slice, keys: np.ndarray) -> None:
        """Give the new `rows` of these keys their first values."""
        if len(keys):
            self.home.weights[rows] = self.group.to_device(self.initial_values(0, keys), self.home.device)

    def count_down(self, rows: torch.Tensor, leading: torch.Tensor) -> torch.Tensor:
        """Count leading sightings as any shard does, with one exception once the collection is full.

        An id that got its row through other features then waits for good, as by itself it would have got none.
        """
        if self._was_full:
            waiting = self.store.arrays[WAITING].index_select(0, rows)[:, 0]
            leading = leading * (waiting <= self.sightings_to_read - self.config.min_count)
        return super().count_down(rows, leading)

    def after_update(self) -> None:
        """Undo the update of the default row, which received the gradients of all keys without a row."""
        super().after_update()
        if self.config.min_count > 1 or self.config.max_rows is not None:  # otherwise every key has had a row
            for array in self.store.arrays.values():
                array[DEFAULT_ROW].zero_()

    def key_parts(self) -> Iterator[np.ndarray]:
        return self._sorted_parts(self._index[:, 1] > 0)

    def parts(self) -> Iterator[tuple[Arrays, Arrays]]:
        """The rows, followed by the counts of the keys that have none yet."""
        yield from super().parts()
        for keys in self._sorted_parts(self._index[:, 1] < 0):
            yield {}, {KEYS: keys, _COUNTS: -self._probe(keys)[1]}

    def load(self, part: Arrays) -> None:
        if _COUNTS in part:
            self._probe(part[KEYS], part[_COUNTS])
            return
        if WEIGHTS in part:
            slots, entries = self._probe(part[KEYS], np.ones(len(part[KEYS]), np.int64))
            self._give_rows(slots[entries < 0])
        super().load(part)

    def _within_cap(self, keys: np.ndarray) -> np.ndarray | slice:
        """Which of `keys` get a row. The last rows go to the smallest keys of all ranks, however many there are."""
        if self.config.max_rows is None:
            return slice(None)
        taken, wanted = self.group.all_reduce(torch.tensor([self.num_rows, len(keys)])).tolist()
        free = max(0, self.config.max_rows - taken)
        if wanted < free:
            return slice(None)
        self._is_full = True
        return np.isin(keys, np.sort(np.concatenate(self.group.all_gather(keys)))[:free])

    def _give_rows(self, slots: np.ndarray) -> np.ndarray:
        """Give the next free rows to the keys in these slots of the index, and return the rows."""
        rows = np.arange(self.num_rows + 1, self.num_rows + 1 + len(slots))
        self._index[slots, 1] = rows
        self.num_rows += len(slots)
        self.home.reserve(self.num_rows + 1)
        return rows

    def _probe(self, keys: np.ndarray, sightings: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Each key's slot and entry, after counting `sightings` for the keys that have no row."""
        while sightings is not None and 2 * (self._num_keys + len(keys)) > len(self._index):
            self._index = _doubled(self._index)
        slots, entries = np.empty_like(keys), np.empty_like(keys)
        if sightings is None:
            sightings = np.empty(0, np.int64)
        self._num_keys += _probe(self._index, keys, sightings, slots, entries)
        return slots, entries

    def _sorted_parts(self, chosen: np.ndarray) -> Iterator[np.ndarray]:
        keys = self._index[chosen, 0]
        keys.sort()
        return (keys[start : start + self.part_rows] for start in range(0, len(keys), self.part_rows))


@inlined
def _home(index: np.ndarray, key: int) -> int:
    """The slot where the search for a key begins."""
    return int(np.intp(mix64(np.uint64(key)) & np.uint64(len(index) - 1)))


@inlined
def _slot(index: np.ndarray, key: int) -> int:
    """The slot that holds a key, or else the free one where it belongs."""
    slot = _home(index, key)
    while index[slot, 1] != 0 and index[slot, 0] != key:
        slot = (slot + 1) & (len(index) - 1)
    return slot


@serial
def _probe(index: np.ndarray, keys: np.ndarray, sightings: np.ndarray, slots: np.ndarray, entries: np.ndarray) -> int:
    """Fill `slots` and `entries`, and return how many keys were added. Empty `sightings` add and count nothing."""
    added = 0
    for at in range(len(keys)):
        prefetch(index, 2 * _home(index, keys[min(at + 2 * LOOKAHEAD, len(keys) - 1)]))
        slot = slots[at] = _slot(index, keys[at])
        if len(sightings) and index[slot, 1] <= 0:
            added += index[slot, 1] == 0
            index[slot, 0] = keys[at]
            index[slot, 1] -= sightings[at]
        entries[at] = index[slot, 1]
    return added


def _doubled(index: np.ndarray) -> np.ndarray:
    larger = np.zeros((2 * len(index), 2), np.int64)  # numpy asks for huge pages; numba would not
    _copy_entries(index, larger)
    return larger


@serial
def _copy_entries(index: np.ndarray, larger: np.ndarray) -> None:
    for old in range(len(index)):
        if index[old, 1] != 0:
            slot = _slot(larger, index[old, 0])
            larger[slot, 0], larger[slot, 1] = index[old, 0], index[old, 1]
