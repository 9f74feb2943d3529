"""The fast parser of the commonest log text: no quotes, full lines, and whole numbers.

It is twice as quick as Arrow's parser, which takes over for any chunk that is not so simple. Tests hold the two equal.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numba import uint64

from rayrec.kernels.jit import inlined, serial
from rayrec.kernels.words import copy16, match64, read8, read64, trailing_zeros

PADDING = 64  # readable bytes that must follow the text
_NEWLINE, _RETURN, _MINUS = b"\n\r-"
_STRIPE_ROWS = 64  # whose text stays in the first-level cache while each column is picked out of it


def split_simple(
    text: bytes, separator: str, width: int, numbers: Mapping[str, int], texts: Mapping[str, int]
) -> dict[str, pa.Array] | None:
    """The columns at the given positions, as float64 with NaN for empty cells and as binary. None if not simple."""
    ending = b"" if text.endswith(b"\n") else b"\n"
    data = np.frombuffer(b"".join([b"\n", text, ending, bytes(PADDING)]), np.uint8)
    borders = np.empty(len(data), np.int32)
    num_rows = _find_borders(data, ord(separator), width, borders)
    if num_rows <= 0:
        return None
    values = np.empty((len(numbers), num_rows))
    offsets = np.empty((len(texts), num_rows + 1), np.int32)
    cells = np.empty(len(data) + 16 * len(texts), np.uint8)
    places = [np.array(list(positions.values()), np.int64) for positions in (numbers, texts)]
    if not _pick_columns(data, borders, width, *places, values, offsets, cells):
        return None
    content = pa.py_buffer(cells)
    columns = {
        name: pa.Array.from_buffers(pa.float64(), num_rows, [None, pa.py_buffer(column)])
        for name, column in zip(numbers, values, strict=True)
    }
    return columns | {
        name: pa.Array.from_buffers(pa.binary(), num_rows, [None, pa.py_buffer(column), content])
        for name, column in zip(texts, offsets, strict=True)
    }


@serial
def _find_borders(data: np.ndarray, separator: int, width: int, borders: np.ndarray) -> int:
    """Find the separators and line ends, so that cell k lies between borders[k] and borders[k + 1].

    Returns the number of rows, or 0 unless each has `width` cells and every carriage return ends a line.
    """
    count = lines = returns = 0
    for start in range(0, len(data) - PADDING, 64):
        ends = match64(data, start, _NEWLINE)
        pending = ends | match64(data, start, separator)
        carriage_returns = match64(data, start, _RETURN)
        while pending:
            borders[uint64(count)] = start + trailing_zeros(pending)
            pending &= pending - uint64(1)
            count += 1
        lines += _count_bits(ends)
        returns += _count_bits(carriage_returns)
    if width < 2 or count != (lines - 1) * width + 1:
        return 0
    for row in range(1, lines):
        end = borders[row * width]
        if read8(data, end) != _NEWLINE:
            return 0
        returns -= read8(data, end - 1) == _RETURN
    return 0 if returns else lines - 1


@inlined
def _count_bits(bits: int) -> int:
    count = 0
    while bits:  # LLVM makes this one instruction
        bits &= bits - uint64(1)
        count += 1
    return count


@inlined
def _cell(data: np.ndarray, borders: np.ndarray, width: int, row: int, position: int) -> tuple[Any, Any]:
    """The start and stop of a cell's text, without a carriage return at the end of its line."""
    at = uint64(row * width + position)
    start, end = np.intp(borders[at]) + 1, np.intp(borders[at + uint64(1)])
    if position == width - 1:
        end -= read8(data, end - 1) == _RETURN
    return start, end


@inlined
def _digits(data: np.ndarray, start: int, count: int) -> tuple[Any, Any]:
    """The value of up to eight digits, without a branch, and bits that are set if one is no digit."""
    half = uint64(4 * (8 - count))
    word = (read64(data, start) ^ uint64(0x3030303030303030)) << half << half
    wrong = ((word + uint64(0x7676767676767676)) | word) & uint64(0x8080808080808080)
    word = (word * uint64(10) + (word >> uint64(8))) & uint64(0x00FF00FF00FF00FF)
    word = (word * uint64(100) + (word >> uint64(16))) & uint64(0x0000FFFF0000FFFF)
    return np.int64((word * uint64(10000) + (word >> uint64(32))) & uint64(0xFFFFFFFF)), wrong


@serial
def _pick_columns(
    data: np.ndarray,
    borders: np.ndarray,
    width: int,
    numbers: np.ndarray,
    texts: np.ndarray,
    values: np.ndarray,
    offsets: np.ndarray,
    cells: np.ndarray,
) -> bool:
    """Parse the columns at the positions `numbers` into `values`, and copy those at `texts` into `cells`.

    Returns False if a number is not whole or has more than 15 digits.
    """
    num_rows = offsets.shape[1] - 1
    sums = np.zeros(width, np.int64)
    for row in range(num_rows):
        for position in range(width):
            sums[position] += borders[uint64(row * width + position + 1)] - borders[uint64(row * width + position)]
    free = 0
    for column in range(len(texts)):  # each gets room for its cells, and for the overshoot of the last copy
        offsets[column, 0] = free
        free += sums[texts[column]] - num_rows + 16
    if free > len(cells):
        return False
    signs = np.array([1.0, -1.0, np.nan, np.nan])  # the factor for a positive, a negative and an empty cell
    wrong = uint64(0)
    for first in range(0, num_rows, _STRIPE_ROWS):
        last = min(first + _STRIPE_ROWS, num_rows)
        for column in range(len(numbers)):
            for row in range(first, last):
                start, end = _cell(data, borders, width, row, numbers[column])
                negative = (read8(data, start) == _MINUS) & (end - start > 1)
                start += negative
                value, bits = _digits(data, start, min(end - start, 8))
                if end - start > 8:
                    rest, more_bits = _digits(data, start + 8, min(end - start - 8, 8))
                    value = value * 10 ** (end - start - 8) + rest
                    bits |= more_bits | uint64(end - start > 15)
                values[column, uint64(row)] = value * signs[uint64(negative + 2 * (end == start))]
                wrong |= bits
        if wrong:
            return False
        for column in range(len(texts)):
            to = np.intp(offsets[column, first])
            for row in range(first, last):
                start, end = _cell(data, borders, width, row, texts[column])
                copy16(data, start, cells, to)
                for done in range(16, end - start, 16):
                    copy16(data, start + done, cells, to + done)
                to += end - start
                offsets[column, uint64(row + 1)] = to
    return True
