"""Printing a column of integers as the text of ids, several times as fast as Arrow's cast."""

import numpy as np
import pyarrow as pa
from numba import uint64

from rayrec.kernels.jit import inlined, serial
from rayrec.kernels.words import trailing_zeros, write64

_LONGEST = 20  # characters of an int64
_ZEROS = np.uint64(0x3030303030303030)
_MINUS = ord("-")


def is_printable(column: pa.Array) -> bool:
    """Whether `integer_text` takes the column: its cells are all there and fit int64, and their text fits an array."""
    is_int64 = pa.types.is_integer(column.type) and column.type != pa.uint64()
    return is_int64 and not column.null_count and _LONGEST * len(column) < 2**31


def integer_text(column: pa.Array) -> pa.Array:
    """The digits of each integer, as binary. It equals `id_text` under either spelling."""
    values = column.to_numpy().astype(np.int64, copy=False).view()
    values.flags.writeable = False  # one compiled version serves every source
    offsets = np.empty(len(values) + 1, np.int32)
    text = np.empty(_LONGEST * len(values) + 8, np.uint8)  # a whole word is written past the last digit
    _print(values, offsets, text)
    return pa.Array.from_buffers(pa.binary(), len(values), [None, pa.py_buffer(offsets), pa.py_buffer(text)])


@inlined
def _eight_digits(value: int) -> int:
    """A word whose bytes are the decimal digits of a value below 10^8, the first digit in the lowest byte.

    It halves the number three times, in all lanes of the word at once. The products stand for divisions by 100 and 10.
    """
    fours = value // uint64(10_000) | value % uint64(10_000) << uint64(32)
    hundreds = fours * uint64(10_486) >> uint64(20) & uint64(0x0000007F0000007F)
    twos = hundreds | fours - uint64(100) * hundreds << uint64(16)
    tens = twos * uint64(103) >> uint64(10) & uint64(0x000F000F000F000F)
    return tens | twos - uint64(10) * tens << uint64(8)


@inlined
def _write_leading(text: np.ndarray, at: int, value: int) -> int:
    """Write a value below 10^8 without zeros before it, and return where it ends."""
    digits = _eight_digits(value)
    num_zeros = trailing_zeros(digits | uint64(1) << uint64(56)) // 8
    write64(text, at, (digits | _ZEROS) >> uint64(8 * num_zeros))
    return at + 8 - num_zeros


@inlined
def _write_eight(text: np.ndarray, at: int, value: int) -> int:
    write64(text, at, _eight_digits(value % uint64(10**8)) | _ZEROS)
    return at + 8


@serial
def _print(values: np.ndarray, offsets: np.ndarray, text: np.ndarray) -> None:
    at = 0
    offsets[0] = 0
    for row in range(len(values)):
        value = uint64(values[row])
        if values[row] < 0:
            text[at] = _MINUS
            at += 1
            value = uint64(0) - value
        if value < uint64(10**8):
            at = _write_leading(text, at, value)
        elif value < uint64(10**16):
            at = _write_leading(text, at, value // uint64(10**8))
            at = _write_eight(text, at, value)
        else:
            at = _write_leading(text, at, value // uint64(10**16))
            at = _write_eight(text, at, value // uint64(10**8))
            at = _write_eight(text, at, value)
        offsets[row + 1] = at
