"""The kernels of a join: finding each key's row in a side table, and copying the rows that were found.

A side table is far larger than the processor's cache, so both ask for memory some rows before they need it.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rayrec.data.columns import cells, lists
from rayrec.data.ids.config import Spelling
from rayrec.data.ids.hashing import key_cells
from rayrec.data.ids.spelling import Column, id_text
from rayrec.data.rows import Problem
from rayrec.kernels.jit import mix64, serial
from rayrec.kernels.simd import prefetch

UNMATCHED = 0
"""The match of a key that the side table lacks. Any other match is a row of that table, counted from 1."""
_ROWS_AHEAD = 24


class Keys(NamedTuple):
    """A column of keys, as the 64 bits that `key_cells` makes of the spelling of each."""

    bits: np.ndarray
    is_empty: np.ndarray

    @classmethod
    def of(cls, column: Column, name: str, spelling: Spelling, problems: list[Problem]) -> "Keys":
        """Cells that cannot be ids are added to `problems`."""
        column = cells.plain(column)
        if lists.is_list(column):
            column, list_problems = lists.single(column, name)
            problems += list_problems
        bits = np.empty(len(column), np.int64)
        if pa.types.is_integer(column.type) and not column.null_count:  # these need not be printed and parsed again
            _key_integers(column.to_numpy().astype(np.int64), bits)
            return cls(bits, np.zeros(len(column), bool))
        text = id_text(column, name, spelling, problems)
        key_cells(text, 0, bits)
        return cls(bits, np.diff(cells.text_buffers(text)[0]) == 0)


class JoinIndex:
    """A hash table from keys to the rows that have them. An empty key is left out, and so matches nothing."""

    def __init__(self, keys: Keys) -> None:
        num_bits = len(keys.bits).bit_length() + 1  # so that at most half of the slots are taken
        self._shift = np.uint64(64 - num_bits)
        self._slots = np.zeros(2 * 2**num_bits, np.int64)  # each key beside its match, in one line of the cache
        first, second = _insert(self._slots, self._shift, keys.bits, keys.is_empty)
        self.repeated: tuple[int, int] | None = (first, second) if second else None
        """The first two rows, from 0, that have the same key. With such rows the index is incomplete."""

    def find(self, keys: Keys) -> np.ndarray:
        """The match of each key."""
        matches = np.empty(len(keys.bits), np.int32)
        _find(_read_only(self._slots), self._shift, keys.bits, matches)
        return matches


def gather_into(out: np.ndarray, places: np.ndarray, side_values: np.ndarray, matches: np.ndarray) -> None:
    """out[:, places] = side_values[matches], for `side_values` [side rows + 1, len(places)]."""
    if len(places):
        _gather(out, _read_only(places), _read_only(side_values.reshape(-1)), matches)


def _read_only(array: np.ndarray) -> np.ndarray:
    """A view that is as the object store gives it, so that one compiled kernel serves every process."""
    view = array.view()
    view.flags.writeable = False
    return view


@serial
def _key_integers(values: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(values)):
        out[row] = mix64(mix64(np.uint64(values[row])))


@serial
def _insert(slots: np.ndarray, shift: int, keys: np.ndarray, is_empty: np.ndarray) -> tuple[int, int]:
    """Fill the slots by linear probing. Returns the first two rows that have one key, or (0, 0)."""
    for row in range(len(keys)):
        prefetch(slots, 2 * np.intp(np.uint64(keys[min(row + _ROWS_AHEAD, len(keys) - 1)]) >> shift))
        if is_empty[row]:
            continue
        at = 2 * np.intp(np.uint64(keys[row]) >> shift)
        while slots[at + 1] != UNMATCHED:
            if slots[at] == keys[row]:
                return slots[at + 1] - 1, row
            at = (at + 2) & (len(slots) - 1)
        slots[at] = keys[row]
        slots[at + 1] = row + 1
    return 0, 0


@serial
def _find(slots: np.ndarray, shift: int, keys: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(keys)):
        prefetch(slots, 2 * np.intp(np.uint64(keys[min(row + _ROWS_AHEAD, len(keys) - 1)]) >> shift))
        at = 2 * np.intp(np.uint64(keys[row]) >> shift)
        while slots[at] != keys[row] and slots[at + 1] != UNMATCHED:
            at = (at + 2) & (len(slots) - 1)
        out[row] = slots[at + 1]


@serial
def _gather(out: np.ndarray, places: np.ndarray, values: np.ndarray, matches: np.ndarray) -> None:
    width = len(places)
    for row in range(len(matches)):
        ahead = width * np.intp(matches[min(row + _ROWS_AHEAD, len(matches) - 1)])
        prefetch(values, ahead)
        prefetch(values, ahead + width - 1)
        start = width * np.intp(matches[row])
        for column in range(width):
            out[row, np.uintp(places[column])] = values[np.uintp(start + column)]
