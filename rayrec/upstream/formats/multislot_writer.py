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
    """Turns batches into MultiSlot text.

    Python takes 0.4 microseconds to print a float, and logs repeat theirs, so the text of each float, its word, is
    cached.
    """

    def __init__(self) -> None:
        self.cache = np.zeros((0, 2), np.int64)  # a float's bits, and the number of its word from 1
        self.words = np.zeros(0, f"S{_WORD_BYTES}")
        self.num_words = 0

    def __call__(self, rows: Rows) -> pa.Buffer:
        """A line for each row: a slot for each label, id and list of ids, then the dense values and other arrays."""
        names = sorted(rows, key=_slot_order)
        parts = [
            self._slot_text(rows[name], name) for name in names if isinstance(rows[name], Ragged) or rows[name].size
        ]
        if not parts:
            return pa.py_buffer(b"")
        lines = pc.binary_join_element_wise(*parts, pa.scalar(b"", pa.large_binary()))
        _, offsets, text = lines.buffers()
        ends = np.frombuffer(offsets, np.int64, len(lines) + 1)
        np.frombuffer(text, np.uint8)[ends[1:] - 1] = _NEWLINE
        return text[: ends[-1]]

    def _slot_text(self, array: np.ndarray | Ragged, name: str) -> pa.Array:
        """For each row, the text of these slots with a space after it."""
        if isinstance(array, Ragged):  # no slot may be empty, and PaddleRec pads with 0
            offsets = np.cumsum([0, *np.maximum(array.lengths, 1)])
            values = np.insert(array.values, array.offsets[:-1][array.lengths == 0], 0)
        else:
            offsets = np.arange(len(array) + 1) * (array.size // len(array))
            values = array.ravel()
        is_binary_label = name.startswith("label") and values.dtype == np.float32  # a regression's is float64
        has_floats = values.dtype.kind == "f" and not is_binary_label
        numbers = self._word_numbers(values.astype(np.float64, copy=False)) if has_floats else values.astype(np.int64)
        words = (self.words if has_floats else self.words[:0]).view(np.uint8)
        text = np.empty(_WORD_BYTES * (len(values) + len(offsets)), np.uint8)
        ends = np.zeros(len(offsets), np.int64)
        _print(offsets, numbers.view(np.uint64), name == "ids", words, text, ends)
        return pa.Array.from_buffers(pa.large_binary(), len(array), [None, pa.py_buffer(ends), pa.py_buffer(text)])

    def _word_numbers(self, values: np.ndarray) -> np.ndarray:
        """The index in `words` of each float's text. The cache starts afresh when it might overflow."""
        if self.num_words + len(values) > len(self.words):
            size = 2 << len(values).bit_length()
            self.cache = np.zeros((size, 2), np.int64)
            self.words = np.zeros(size, self.words.dtype)
            self.num_words = 0
        numbers, new = np.empty((2, len(values)), np.int64)
        count = _look_up(values.view(np.int64), self.cache, self.num_words, numbers, new)
        words = [repr(value) + " " for value in new[:count].view(np.float64).tolist()]
        self.words[self.num_words : self.num_words + count] = words
        self.words.view(np.uint8).reshape(-1, _WORD_BYTES)[self.num_words :][:count, -1] = list(map(len, words))
        self.num_words += count
        return numbers


def _slot_order(name: str) -> int:
    kind = name.partition("/")[0]
    return _ORDER.index(kind) if kind in _ORDER else len(_ORDER)


@serial
def _look_up(keys: np.ndarray, cache: np.ndarray, known: int, numbers: np.ndarray, new: np.ndarray) -> int:
    """Give each key the number of its word, list in `new` the keys that need one, and return how many those are.

    A key evicts any other from its place in the cache, which is then printed afresh if it comes again.
    """
    count = 0
    for at in range(len(keys)):
        slot = mix64(uint64(keys[at])) & uint64(len(cache) - 1)
        if cache[slot, 0] != keys[at] or not cache[slot, 1]:
            new[count] = keys[at]
            count += 1
            cache[slot, 0], cache[slot, 1] = keys[at], known + count
        numbers[at] = cache[slot, 1] - 1
    return count


@serial
def _print(
    offsets: np.ndarray, values: np.ndarray, slot_per_value: bool, words: np.ndarray, text: np.ndarray, ends: np.ndarray
) -> None:
    """Write each row's slots to `text`, and the offset at which it ends to `ends`.

    Values are printed unsigned, as Paddle reads ids. If there are `words`, the values are indices into them.
    """
    to = int64(0)
    for row in range(len(offsets) - 1):
        if not slot_per_value:
            to = _print_number(uint64(offsets[row + 1] - offsets[row]), text, to)
        for at in range(offsets[row], offsets[row + 1]):
            value = values[uint64(at)]
            if slot_per_value:
                write64(text, to, uint64(_SPACE << 8 | _DIGIT_ZERO + 1))
                to += 2
            if len(words):
                start = int64(value) * _WORD_BYTES
                copy16(words, start, text, to)
                copy16(words, start + 16, text, to + 16)
                to += read8(words, start + _WORD_BYTES - 1)
            else:
                to = _print_number(value, text, to)
        ends[row + 1] = to


@inlined
def _print_number(value: int, text: np.ndarray, to: int) -> int:
    """Write a number and a space at `to`, and return the end. It does eight digits at a time, without branches."""
    unit = uint64(1 if value < _EIGHT_DIGITS else 10**8 if value < uint64(10**16) else 10**16)
    leading = True
    while unit:
        part = value if unit == uint64(1) else value // unit
        value -= part * unit
        unit //= _EIGHT_DIGITS
        # Split into halves of four digits, then two, then one, with multiplications that divide by 100 and by 10.
        word = part // uint64(10_000) | part % uint64(10_000) << uint64(32)
        hundreds = (word * uint64(10_486) >> uint64(20)) & uint64(0x7F0000007F)
        word = hundreds | (word - hundreds * uint64(100)) << uint64(16)
        tens = (word * uint64(103) >> uint64(10)) & uint64(0x000F000F000F000F)
        word = tens | (word - tens * uint64(10)) << uint64(8)
        zeros = trailing_zeros(word | uint64(1 << 56)) >> 3 if leading else 0
        write64(text, to, (word | uint64(0x3030303030303030)) >> uint64(8 * zeros))
        to = to + 8 - zeros
        leading = False
    text[uint64(to)] = _SPACE
    return to + 1
