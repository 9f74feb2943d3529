"""A shard that gives every 64-bit key a row of its own on first sight, as OneFlow's OneEmbedding does."""

from collections.abc import Iterator, Mapping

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
_LEADING = 2**32  # a count holds all sightings below this unit, and those in leading fields in multiples of it


class DynamicShard(Shard):
    """The index is an open-addressing table of (key, entry).

    A positive entry is the key's row, a negative one counts the sightings of a key that has none yet, and zero marks
    a free slot.
    """

    def __init__(
        self,
        collection: Collection,
        config: EmbeddingsConfig,
        widths: Mapping[str, int],
        group: ProcessGroup,
        seed: int,
    ) -> None:
        super().__init__(1024, collection, config, widths, group, seed)
        self.needs_counts = config.min_count > 1
        self.sightings_to_read = max(config.min_count, SIGHTINGS_TO_READ)
        self.num_rows = 0
        self.clear()

    def clear(self) -> None:
        for array in self.store.arrays.values():
            array[: self.num_rows + 1] = 0
        self.num_rows = 0
        self._index = np.zeros((1024, 2), np.int64)
        self._num_keys = 0
        self._full = False
        self._was_full: bool | None = None  # when the step began; unknown until the ranks have added up their rows

    def find(self, keys: np.ndarray) -> np.ndarray:
        return np.maximum(self._probe(keys)[1], DEFAULT_ROW)

    def find_for_training(self, keys: np.ndarray, counts: np.ndarray | None, leading: np.ndarray | None) -> np.ndarray:
        if self._was_full is None and self.config.max_rows is not None:
            self._full = int(self.group.all_reduce(torch.tensor([self.num_rows]))) >= self.config.max_rows
        self._was_full = self._full
        if self._full:
            return self.find(keys)
        sightings = np.ones(len(keys), np.int64) if counts is None else counts
        slots, entries = self._probe(keys, sightings if leading is None else sightings + leading * _LEADING)
        due = np.flatnonzero(entries < 0)
        due = due[-entries[due] % _LEADING >= self.config.min_count]
        due = due[self._within_cap(keys[due])]
        rows = self._give_rows(slots[due])
        if leading is not None:
            earlier = -entries[due] // _LEADING - leading[due]
            waiting = (self.sightings_to_read - earlier).astype(np.float32)[:, None]
            self.store.write(WAITING, torch.from_numpy(rows), torch.from_numpy(waiting))
        entries[due] = rows
        values = self.initial_values(0, keys[due])
        self.store.weights[self.num_rows + 1 - len(rows) : self.num_rows + 1] = self.group.to_device(
            values, self.store.device
        )
        return np.maximum(entries, DEFAULT_ROW)

    def count_down(self, rows: torch.Tensor, leading: torch.Tensor) -> torch.Tensor:
        """In a full table, an id that only a follower brought in goes on waiting, as it would have got no row."""
        if self._was_full:
            waiting = self.store.arrays[WAITING].index_select(0, rows)[:, 0]
            leading = leading * (waiting <= self.sightings_to_read - self.config.min_count)
        return super().count_down(rows, leading)

    def after_update(self) -> None:
        for array in self.store.arrays.values():
            array[DEFAULT_ROW] = 0

    def key_parts(self) -> Iterator[np.ndarray]:
        return self._sorted_parts(self._index[:, 1] > 0)

    def parts(self) -> Iterator[tuple[Arrays, Arrays]]:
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
        self._full = True
        return np.isin(keys, np.sort(np.concatenate(self.group.all_gather(keys)))[:free])

    def _give_rows(self, slots: np.ndarray) -> np.ndarray:
        rows = np.arange(self.num_rows + 1, self.num_rows + 1 + len(slots))
        self._index[slots, 1] = rows
        self.num_rows += len(slots)
        self.store.reserve(self.num_rows + 1)
        return rows

    def _probe(self, keys: np.ndarray, sightings: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Each key's slot and entry, after counting `sightings` for the keys that have no row."""
        while sightings is not None and 2 * (self._num_keys + len(keys)) > len(self._index):
            self._index = _doubled(self._index)
        slots, entries = np.empty_like(keys), np.empty_like(keys)
        self._num_keys += _probe(self._index, keys, keys[:0] if sightings is None else sightings, slots, entries)
        return slots, entries

    def _sorted_parts(self, chosen: np.ndarray) -> Iterator[np.ndarray]:
        keys = self._index[chosen, 0]
        keys.sort()
        return (keys[start : start + self.part_rows] for start in range(0, len(keys), self.part_rows))


@inlined
def _home(index: np.ndarray, key: int) -> int:
    return int(np.intp(mix64(np.uint64(key)) & np.uint64(len(index) - 1)))


@inlined
def _slot(index: np.ndarray, key: int) -> int:
    slot = _home(index, key)
    while index[slot, 1] != 0 and index[slot, 0] != key:
        slot = (slot + 1) & (len(index) - 1)
    return slot


@serial
def _probe(index: np.ndarray, keys: np.ndarray, sightings: np.ndarray, slots: np.ndarray, entries: np.ndarray) -> int:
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
