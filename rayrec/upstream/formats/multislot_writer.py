"""Encoded rows as MultiSlot lines, with numbers as Python prints them."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import int64, uint64

from rayrec.data.ragged import Ragged
from rayrec.data.rows import Rows
from rayrec.kernels.jit import inlined, mix64, serial
from rayrec.kernels.words import copy16, read8, trailing_zeros, write64

_ORDER = ("label", "ids", "dense")  # PaddleRec's
_SPACE, _NEWLINE, _DIGIT_ZERO = b" \n0"
_WORD_BYTES = 32  # room for any number, a space, and in the last byte their length
_EIGHT_DIGITS = np.uint64(10**8)


class MultiSlotWriter:
    """Python takes 0.4 microseconds to print a float, and logs repeat theirs, so the words are kept."""

    def __init__(self) -> None:
        self.slots = np.zeros((0, 2), np.int64)  # a float's bits, and the number of its word from 1
        self.words, self.num_words = np.zeros(0, f"S{_WORD_BYTES}"), 0

    def __call__(self, rows: Rows) -> pa.Buffer:
        """A slot for each label, id and list of ids, one for the dense values, and one for each further array."""
        names = sorted(rows, key=lambda name: [*_ORDER, name.partition("/")[0]].index(name.partition("/")[0]))
        parts = [self._slots(rows[name], name) for name in names if isinstance(rows[name], Ragged) or rows[name].size]
        if not parts:
            return pa.py_buffer(b"")
        lines = pc.binary_join_element_wise(*parts, pa.scalar(b"", pa.large_binary()))
        _, offsets, text = lines.buffers()
        ends = np.frombuffer(offsets, np.int64, len(lines) + 1)
        np.frombuffer(text, np.uint8)[ends[1:] - 1] = _NEWLINE
        return text[: ends[-1]]

    def _slots(self, array: np.ndarray | Ragged, name: str) -> pa.Array:
        """For each row, the text of these slots with a space after it."""
        if isinstance(array, Ragged):  # no slot may be empty, and PaddleRec pads with 0
            offsets = np.cumsum([0, *np.maximum(array.lengths, 1)])
            values = np.insert(array.values, array.offsets[:-1][array.lengths == 0], 0)
        else:
            offsets, values = np.arange(len(array) + 1) * (array.size // len(array)), array.ravel()
        has_floats = values.dtype.kind == "f" and not name.startswith("label")
        numbers = self._word_numbers(values.astype(np.float64, copy=False)) if has_floats else values.astype(np.int64)
        words = self.words[: len(self.words) * has_floats].view(np.uint8)
        text, ends = np.empty(_WORD_BYTES * (len(values) + len(offsets)), np.uint8), np.zeros(len(offsets), np.int64)
        _print(offsets, numbers.view(np.uint64), name == "ids", words, text, ends)
        return pa.Array.from_buffers(pa.large_binary(), len(array), [None, pa.py_buffer(ends), pa.py_buffer(text)])

    def _word_numbers(self, values: np.ndarray) -> np.ndarray:
        if self.num_words + len(values) > len(self.words):
            size = 2 << len(values).bit_length()
            self.slots, self.words, self.num_words = np.zeros((size, 2), np.int64), np.zeros(size, self.words.dtype), 0
        numbers, new = np.empty((2, len(values)), np.int64)
        count = _look_up(values.view(np.int64), self.slots, self.num_words, numbers, new)
        words = [repr(value) + " " for value in new[:count].view(np.float64).tolist()]
        self.words[self.num_words : self.num_words + count] = words
        self.words.view(np.uint8).reshape(-1, _WORD_BYTES)[self.num_words :][:count, -1] = list(map(len, words))
        self.num_words += count
        return numbers


@serial
def _look_up(keys: np.ndarray, slots: np.ndarray, known: int, numbers: np.ndarray, new: np.ndarray) -> int:
    """A key takes its slot from any other, which is then printed afresh if it comes again."""
    count = 0
    for at in range(len(keys)):
        slot = mix64(uint64(keys[at])) & uint64(len(slots) - 1)
        if slots[slot, 0] != keys[at] or not slots[slot, 1]:
            new[count] = keys[at]
            count += 1
            slots[slot, 0], slots[slot, 1] = keys[at], known + count
        numbers[at] = slots[slot, 1] - 1
    return count


@serial
def _print(
    offsets: np.ndarray, values: np.ndarray, one_a_slot: bool, words: np.ndarray, text: np.ndarray, ends: np.ndarray
) -> None:
    """Values are printed unsigned, as Paddle reads ids. If there are words, they choose among those."""
    to = int64(0)
    for row in range(len(offsets) - 1):
        if not one_a_slot:
            to = _number(uint64(offsets[row + 1] - offsets[row]), text, to)
        for at in range(offsets[row], offsets[row + 1]):
            value = values[uint64(at)]
            if one_a_slot:
                write64(text, to, uint64(_SPACE << 8 | _DIGIT_ZERO + 1))
                to += 2
            if len(words):
                start = int64(value) * _WORD_BYTES
                copy16(words, start, text, to)
                copy16(words, start + 16, text, to + 16)
                to += read8(words, start + _WORD_BYTES - 1)
            else:
                to = _number(value, text, to)
        ends[row + 1] = to


@inlined
def _number(value: int, text: np.ndarray, to: int) -> int:
    """Eight digits at a time, without a branch for each."""
    unit, leading = uint64(1 if value < _EIGHT_DIGITS else 10**8 if value < uint64(10**16) else 10**16), True
    while unit:
        part = value if unit == uint64(1) else value // unit
        value, unit = value - part * unit, unit // _EIGHT_DIGITS
        word = part // uint64(10_000) | part % uint64(10_000) << uint64(32)
        hundreds = (word * uint64(10_486) >> uint64(20)) & uint64(0x7F0000007F)
        word = hundreds | (word - hundreds * uint64(100)) << uint64(16)
        tens = (word * uint64(103) >> uint64(10)) & uint64(0x000F000F000F000F)
        word = tens | (word - tens * uint64(10)) << uint64(8)
        zeros = trailing_zeros(word | uint64(1 << 56)) >> 3 if leading else 0
        write64(text, to, (word | uint64(0x3030303030303030)) >> uint64(8 * zeros))
        to, leading = to + 8 - zeros, False
    text[uint64(to)] = _SPACE
    return to + 1
