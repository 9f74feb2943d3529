"""A cache on the device of the hot rows of a store on the host, with their optimizer state.

The index is on the host, so the host knows hits and misses without asking the device. A row in the cache is newer than
its copy on the host. Cold rows are written back some steps before their slots are needed, and they stay in the cache
until their copy has arrived. So the host seldom waits, and a lookup never meets a row that is on its way. All copies
run on the current stream, in order with the updates.
"""

from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch

from rayrec.kernels.jit import serial
from rayrec.kernels.simd import prefetch
from rayrec.ops.gather_scatter import LOOKAHEAD, take
from rayrec.optim.row_store import RowStore

_SHARE_OF_FREE_MEMORY = 1 / 8
_MAX_DEFAULT_ROWS = 2**24
_LOOKUPS_AHEAD = 4  # slots are freed for this many lookups, which is more than the host runs ahead of the device
_HELD_STEPS = 2  # the next step's rows may be found before this step's update
_MAX_HEAT = 3
_FLUSH_ROWS = 2**16  # in one copy

# The columns of the host's record of a slot.
_ROW = 0  # the row that it holds, or 0 if it is free
_HEAT = 1  # recent uses, up to _MAX_HEAT; the search for cold rows takes one off each time it passes
_HELD_UNTIL = 2  # the step before which its row must stay, because an update will come
_TICKET = 3  # the write-back that will free it, or 0


class _WriteBack(NamedTuple):
    """Rows on their way to the host."""

    ticket: int
    slots: np.ndarray
    values: dict[str, torch.Tensor]
    arrived: torch.cuda.Event | None


def default_cache_rows(row_bytes: int, device: torch.device) -> int:
    """How many rows a cache on `device` holds unless `embeddings.cache_rows` says so. A CPU needs no cache."""
    if device.type != "cuda":
        return 0
    free_bytes, _ = torch.cuda.mem_get_info(device)
    return min(int(free_bytes * _SHARE_OF_FREE_MEMORY) // row_bytes, _MAX_DEFAULT_ROWS)


class RowCache:
    """Keeps rows of `home` in the slots of `store`, and evicts the coldest by the CLOCK algorithm.

    Row 0 is always in slot 0, so a dynamic shard's default row needs no lookup, and 0 can mean "none" in the index.
    The cache grows with `home` up to `max_slots`, and beyond only if the rows that are in use at once do not fit.
    """

    def __init__(self, home: RowStore, max_slots: int, device: torch.device) -> None:
        self.home = home
        self._max_slots = max_slots
        widths = {name: array.shape[1] for name, array in home.arrays.items()}
        self.store = RowStore(min(max_slots, len(home)), widths, device)
        self._step = 0
        self._last_ticket = 0
        self._write_backs: deque[_WriteBack] = deque()
        self._forget_rows()

    def _forget_rows(self) -> None:
        self._is_empty = True
        self._slot_of_row = np.zeros(0, np.int32)  # `fetch` makes it as long as `home`
        self._records = np.zeros((len(self.store), 4), np.int64)
        self._free = np.arange(len(self.store) - 1, -1, -1)  # a stack, of which the first `_num_free` count
        self._num_free = len(self.store) - 1
        self._hand = 0

    def __getstate__(self) -> dict[str, Any]:
        """What is copied or pickled, without CUDA events. It must not change `home`, which may be copied already."""
        for write_back in self._write_backs:
            if write_back.arrived is not None:
                write_back.arrived.synchronize()
        arrived = deque(write_back._replace(arrived=None) for write_back in self._write_backs)
        return vars(self) | {"_write_backs": arrived}

    def fetch(self, rows: np.ndarray, for_update: bool) -> np.ndarray:
        """Bring `rows` of `home` into the cache, and return their slots.

        The slots are valid until the next call or, `for_update`, until `end_step` has been called twice.
        """
        if not len(rows):
            return rows
        if self._is_empty:
            self._copy_in(np.zeros(1, np.int64), np.zeros(1, np.int64))
            self._is_empty = False
        if len(self._slot_of_row) < len(self.home):
            longer = np.zeros(len(self.home), np.int32)  # its pages cost nothing until they are touched
            longer[: len(self._slot_of_row)] = self._slot_of_row
            self._slot_of_row = longer
            self._grow(min(self._max_slots, len(self.home)))
        self._finish_write_backs(wait=False)

        # The rows of this call have more than _MAX_HEAT while it runs, which keeps them from being evicted.
        slots = np.empty(len(rows), np.int64)
        _mark_hits(self._slot_of_row, self._records, rows, slots)
        missed = np.flatnonzero((slots == 0) & (rows != 0))
        new_rows, places = np.unique(rows[missed], return_inverse=True)
        if len(new_rows):
            new_slots = self._take_free_slots(len(new_rows))
            self._copy_in(new_rows, new_slots)
            self._slot_of_row[new_rows] = new_slots
            self._records[new_slots, _ROW] = new_rows
            self._records[new_slots, _HEAT] = _MAX_HEAT + 1
            slots[missed] = new_slots[places]
            if len(self.store) < len(self.home):  # a cache with room for every row need not evict any
                wanted = min(_LOOKUPS_AHEAD * len(new_rows), len(self.store) // 2)
                self._start_write_back(wanted - self._num_free - self._num_leaving())
        _release(self._records, slots, self._step + _HELD_STEPS if for_update else 0)
        return slots

    def end_step(self) -> None:
        """Note that the update of a step has been queued."""
        self._step += 1

    def flush(self) -> None:
        """Bring `home` up to date. The host waits for the device, and the rows stay in the cache."""
        if self._is_empty:
            return
        self._finish_write_backs(wait=True)
        used = np.append(0, np.flatnonzero(self._records[:, _ROW]))
        for start in range(0, len(used), _FLUSH_ROWS):
            slots = used[start : start + _FLUSH_ROWS]
            rows = torch.from_numpy(self._records[slots, _ROW])
            for name in self.store.arrays:
                self.home.write(name, rows, torch.from_numpy(self.store.read(name, slots)))

    def evict_all(self) -> None:
        """Flush and empty the cache, so that rows of `home` may be changed directly."""
        if not self._is_empty:
            self.flush()
            self._forget_rows()

    def _num_leaving(self) -> int:
        return sum(len(write_back.slots) for write_back in self._write_backs)

    def _take_free_slots(self, count: int) -> np.ndarray:
        """Slots for `count` rows. If too few were freed ahead of time, this waits for write-backs, or else grows."""
        if self._num_free < count:
            self._finish_write_backs(wait=True)
            self._start_write_back(count - self._num_free)
            self._finish_write_backs(wait=True)
        if self._num_free < count:
            self._grow(len(self.store) + max(count - self._num_free, len(self.store) // 4))
        self._num_free -= count
        return self._free[self._num_free : self._num_free + count].copy()

    def _grow(self, num_slots: int) -> None:
        added = np.arange(len(self.store), num_slots)
        if len(added):
            self.store.grow(num_slots)
            self._records = np.pad(self._records, ((0, len(added)), (0, 0)))
            self._free = np.pad(self._free, (0, len(added)))
            self._add_free_slots(added)

    def _add_free_slots(self, slots: np.ndarray) -> None:
        self._free[self._num_free : self._num_free + len(slots)] = slots
        self._num_free += len(slots)

    def _copy_in(self, rows: np.ndarray, slots: np.ndarray) -> None:
        targets = self.store.to_device(torch.from_numpy(slots))
        for name, array in self.home.arrays.items():
            self.store.write(name, targets, take(array, torch.from_numpy(rows)))

    def _start_write_back(self, count: int) -> None:
        """Start copying up to `count` of the coldest rows to the host."""
        if count <= 0:
            return
        self._last_ticket += 1
        slots = np.empty(count, np.int64)
        num_found, self._hand = _choose_cold(self._records, self._hand, self._step, self._last_ticket, slots)
        if not num_found:
            return
        slots = slots[:num_found]
        sources = self.store.to_device(torch.from_numpy(slots))
        values = {name: array.index_select(0, sources) for name, array in self.store.arrays.items()}
        arrived = None
        if self.store.device.type == "cuda":
            for name, on_device in values.items():
                pinned = torch.empty(on_device.shape, dtype=on_device.dtype, pin_memory=True)
                values[name] = pinned.copy_(on_device, non_blocking=True)
            arrived = torch.cuda.Event()
            arrived.record(torch.cuda.current_stream(self.store.device))
        self._write_backs.append(_WriteBack(self._last_ticket, slots, values, arrived))

    def _finish_write_backs(self, wait: bool) -> None:
        """Store the rows that have arrived on the host and free their slots, unless they were used meanwhile."""
        while self._write_backs:
            ticket, slots, values, arrived = self._write_backs[0]
            if arrived is not None and not arrived.query():
                if not wait:
                    return
                arrived.synchronize()
            self._write_backs.popleft()
            unused = np.flatnonzero(self._records[slots, _TICKET] == ticket)
            slots = slots[unused]
            rows = self._records[slots, _ROW]
            for name, array in values.items():
                self.home.write(name, torch.from_numpy(rows), take(array, torch.from_numpy(unused)))
            self._slot_of_row[rows] = 0
            self._records[slots] = 0
            self._add_free_slots(slots)


@serial
def _mark_hits(slot_of_row: np.ndarray, records: np.ndarray, rows: np.ndarray, slots: np.ndarray) -> None:
    """Fill `slots`, with 0 for a miss. Each hit gains more than _MAX_HEAT, and is no longer to be evicted."""
    last = len(rows) - 1
    for at in range(len(rows)):
        prefetch(slot_of_row, rows[min(at + 2 * LOOKAHEAD, last)])
        slots[at] = slot_of_row[rows[at]]
    for at in range(len(rows)):
        prefetch(records, 4 * slots[min(at + LOOKAHEAD, last)])
        records[slots[at], _HEAT] += _MAX_HEAT + 1
        records[slots[at], _TICKET] = 0


@serial
def _release(records: np.ndarray, slots: np.ndarray, held_until: int) -> None:
    """End a fetch: of the heat that it gave to `slots`, one use remains."""
    for slot in slots:
        if records[slot, _HEAT] > _MAX_HEAT:
            records[slot, _HEAT] = min(records[slot, _HEAT] - _MAX_HEAT, _MAX_HEAT)
        records[slot, _HELD_UNTIL] = max(records[slot, _HELD_UNTIL], held_until)


@serial
def _choose_cold(records: np.ndarray, hand: int, step: int, ticket: int, chosen: np.ndarray) -> tuple[int, int]:
    """Go round the slots from `hand`, and give `ticket` to those without heat. Returns their count and the new hand."""
    count = 0
    for _ in range((_MAX_HEAT + 1) * len(records)):
        if count == len(chosen):
            break
        hand = hand + 1 if hand + 1 < len(records) else 0
        is_in_use = records[hand, _HEAT] > _MAX_HEAT or records[hand, _HELD_UNTIL] > step
        if records[hand, _ROW] == 0 or records[hand, _TICKET] != 0 or is_in_use:
            continue
        if records[hand, _HEAT] > 0:
            records[hand, _HEAT] -= 1
        else:
            records[hand, _TICKET] = ticket
            chosen[count] = hand
            count += 1
    return count, hand
