"""XXH32 and XXH64 of every cell of an Arrow column, compiled, straight from Arrow's buffers.

Stored models depend on these values: tests pin them.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numba import int64, uint32, uint64

from rayrec.data.columns.cells import text_buffers
from rayrec.kernels.jit import inlined, mix64, serial
from rayrec.kernels.words import read8, read32, read64

# The primes of the xxHash specification: _A for XXH32, and _B for XXH64.
_A1, _A2, _A3, _A4, _A5 = map(np.uint32, (0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F, 0x165667B1))
_B1, _B2, _B3 = map(np.uint64, (0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9))
_B4, _B5 = map(np.uint64, (0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5))
_SPACE, _MINUS, _DOT, _ZERO, _NINE = b" -.09"


def hash_cells(cells: pa.Array, seed: int, modulus: int, out: np.ndarray, trim: bool = True) -> None:
    """out[i] = XXH32(cell i, seed) mod modulus. Canonical ids need no `trim` of spaces and `.0`."""
    _hash_cells(*text_buffers(cells), np.uint32(seed), np.uint32(modulus), out, trim)


def hash_columns(cells: pa.Array, seeds: np.ndarray, moduli: np.ndarray, out: np.ndarray) -> None:
    """`hash_cells` for columns of canonical ids that lie end to end, each with its seed, into out [columns, rows]."""
    _hash_columns(*text_buffers(cells), seeds, moduli, out)


def key_cells(cells: pa.Array, seed: int, out: np.ndarray) -> None:
    """A 64-bit key for each cell: one-to-one for 64-bit integers, XXH64 for any other text."""
    _key_cells(*text_buffers(cells), np.uint64(seed), out)


def combine_keys(keys: np.ndarray, seed: int, modulus: int, out: np.ndarray) -> None:
    """Hash keys [parts, rows] into one number below `modulus` for each row. The order of the parts counts."""
    _combine_keys(keys.view(np.uint64), np.uint64(seed), np.uint64(modulus), out)


@inlined
def _rotate_left32(value: int, bits: int) -> int:
    return uint32(uint32(value) << uint32(bits)) | uint32(uint32(value) >> uint32(32 - bits))


@inlined
def _round32(state: int, word: int) -> int:
    return uint32(_rotate_left32(state + word * _A2, 13) * _A1)


@inlined
def _xxh32(data: np.ndarray, at: int, end: int, seed: Any) -> int:
    """XXH32 of data[at:end]. The casts undo numba's widening of every result to 64 bits."""
    length = end - at
    state = uint32(seed + _A5)
    if length >= 16:
        a, b, c, d = uint32(seed + _A1 + _A2), uint32(seed + _A2), uint32(seed), uint32(seed - _A1)
        while at + 16 <= end:
            a, b = _round32(a, read32(data, at)), _round32(b, read32(data, at + 4))
            c, d = _round32(c, read32(data, at + 8)), _round32(d, read32(data, at + 12))
            at += 16
        state = uint32(_rotate_left32(a, 1) + _rotate_left32(b, 7) + _rotate_left32(c, 12) + _rotate_left32(d, 18))
    state = uint32(state + uint32(length))
    while at + 4 <= end:
        state = uint32(_rotate_left32(state + read32(data, at) * _A3, 17) * _A4)
        at += 4
    while at < end:
        state = uint32(_rotate_left32(state + read8(data, at) * _A5, 11) * _A1)
        at += 1
    state = uint32((state ^ (state >> uint32(15))) * _A2)
    state = uint32((state ^ (state >> uint32(13))) * _A3)
    return uint32(state ^ (state >> uint32(16)))


@inlined
def _rotate_left64(value: int, bits: int) -> int:
    return (value << uint64(bits)) | (value >> uint64(64 - bits))


@inlined
def _round64(state: int, word: int) -> int:
    return _rotate_left64(state + word * _B2, 31) * _B1


@inlined
def _xxh64(data: np.ndarray, at: int, end: int, seed: Any) -> int:
    """XXH64 of data[at:end]."""
    length = end - at
    state = seed + _B5
    if length >= 32:
        a, b, c, d = seed + _B1 + _B2, seed + _B2, seed, seed - _B1
        while at + 32 <= end:
            a, b = _round64(a, read64(data, at)), _round64(b, read64(data, at + 8))
            c, d = _round64(c, read64(data, at + 16)), _round64(d, read64(data, at + 24))
            at += 32
        state = _rotate_left64(a, 1) + _rotate_left64(b, 7) + _rotate_left64(c, 12) + _rotate_left64(d, 18)
        for lane in (a, b, c, d):
            state = (state ^ _round64(uint64(0), lane)) * _B1 + _B4
    state += uint64(length)
    while at + 8 <= end:
        state = _rotate_left64(state ^ _round64(uint64(0), read64(data, at)), 27) * _B1 + _B4
        at += 8
    if at + 4 <= end:
        state = _rotate_left64(state ^ (uint64(read32(data, at)) * _B1), 23) * _B2 + _B3
        at += 4
    while at < end:
        state = _rotate_left64(state ^ (uint64(read8(data, at)) * _B5), 11) * _B1
        at += 1
    state = (state ^ (state >> uint64(33))) * _B2
    state = (state ^ (state >> uint64(29))) * _B3
    return state ^ (state >> uint64(32))


@inlined
def _trimmed_range(data: np.ndarray, start: int, end: int) -> tuple[int, int]:
    """The range of a cell without surrounding spaces, or the .0 that a column of floats puts after a whole number."""
    while start < end and read8(data, start) == _SPACE:
        start += 1
    while start < end and read8(data, end - 1) == _SPACE:
        end -= 1
    if end - start > 2 and read8(data, end - 2) == _DOT and read8(data, end - 1) == _ZERO:
        at = start + (read8(data, start) == _MINUS)
        while _ZERO <= read8(data, at) <= _NINE:
            at += 1
        if at == end - 2:
            end = at
    return start, end


@inlined
def _integer(data: np.ndarray, start: int, end: int) -> tuple[bool, int]:
    """Whether the cell is a 64-bit integer as a program would print it, and if so its bits."""
    negative = end - start > 1 and read8(data, start) == _MINUS
    start += negative
    if not 0 < end - start <= 20 or (read8(data, start) == _ZERO and (negative or end - start > 1)):
        return False, uint64(0)
    value = uint64(0)
    largest = uint64(2**63) if negative else uint64(2**64 - 1)
    for at in range(start, end):
        digit = uint64(read8(data, at)) - uint64(_ZERO)
        if digit > uint64(9) or value > (largest - digit) // uint64(10):
            return False, uint64(0)
        value = value * uint64(10) + digit
    return True, uint64(0) - value if negative else value


@serial
def _hash_cells(offsets: np.ndarray, data: np.ndarray, seed: int, modulus: int, out: np.ndarray, trim: bool) -> None:
    for row in range(len(out)):
        start, end = int64(offsets[row]), int64(offsets[row + 1])
        if trim:
            start, end = _trimmed_range(data, start, end)
        out[row] = uint32(_xxh32(data, start, end, seed)) % modulus


@serial
def _hash_columns(
    offsets: np.ndarray, data: np.ndarray, seeds: np.ndarray, moduli: np.ndarray, out: np.ndarray
) -> None:
    for column in range(len(seeds)):
        _hash_cells(offsets[column * out.shape[1] :], data, seeds[column], moduli[column], out[column], False)


@serial
def _key_cells(offsets: np.ndarray, data: np.ndarray, seed: int, out: np.ndarray) -> None:
    for row in range(len(out)):
        start, end = _trimmed_range(data, np.intp(offsets[row]), np.intp(offsets[row + 1]))
        is_integer, value = _integer(data, start, end)
        out[row] = mix64(mix64(value) + seed) if is_integer else _xxh64(data, start, end, seed)


@serial
def _combine_keys(keys: np.ndarray, seed: int, modulus: int, out: np.ndarray) -> None:
    for row in range(len(out)):
        value = seed
        for part in range(len(keys)):
            value = mix64(value + keys[part, row])
        out[row] = value % modulus
