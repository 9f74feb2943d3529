"""A compiled scan of a text column for the cells that are not spelt canonically.

Nearly all ids are canonical as they stand, and must cost next to nothing. The scan itself trims white space and the
zeros that end a fraction. It leaves every other doubtful cell to `canonical.py`; a test holds the two equal.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numba import int64, uint8, uint32, uint64

from rayrec.data.columns.cells import text_buffers
from rayrec.data.ids.canonical import NULL_WORDS, WIDENED_DIGITS
from rayrec.kernels.jit import inlined, serial
from rayrec.kernels.words import copy16, read8, read64, trailing_zeros

_SPACE, _PLUS, _MINUS, _DOT, _SLASH, _ZERO, _COLON = b" +-./0:"
_RETURN, _QUOTE, _APOSTROPHE, _BACKSLASH = b"\r\"'\\"
_A, _B, _D, _E, _L, _N, _O, _R, _S, _U = b"abdelnorsu"
_LOWER_CASE = 32  # the bit that makes an ASCII letter small
_FEWEST_WIDENED, _MOST_WIDENED = WIDENED_DIGITS[0], WIDENED_DIGITS[-1]

_WORDS = np.array([int.from_bytes(word.lower().encode(), "big") for word in (*NULL_WORDS, "true", "false")])
_LONGEST_WORD = 5
_AS_LOWER_CASE = np.frombuffer(bytes(range(256)).lower(), np.uint8).astype(np.int64)
# Precomposed Latin and Cyrillic letters and the common Chinese ones are in normal form, and none is a space.
_STABLE_LEADS = [*range(0xC3, 0xCC), 0xD0, 0xD1, *range(0xE4, 0xEA)]
_MAY_CHANGE = np.isin(np.arange(256), [_RETURN, *(byte for byte in range(0xC2, 256) if byte not in _STABLE_LEADS)])

# The reasons for a respelling, as bits. A reason is checked only in a column whose bytes allow it, and there only
# in the cells whose first byte allows it.
_SPACES, _WORD, _NUMBER, _BYTES_LITERAL, _UNICODE = 1, 2, 4, 8, 16
_BY_FIRST_BYTE = np.full(256, _UNICODE, np.uint8)
_BY_FIRST_BYTE[[byte for byte in range(128) if chr(byte).isspace()]] |= _SPACES
_BY_FIRST_BYTE[list(b"\\<#nNtTfF")] |= _WORD
_BY_FIRST_BYTE[list(b"-.0123456789")] |= _NUMBER
_BY_FIRST_BYTE[_B] |= _BYTES_LITERAL
_NO_ROWS = np.zeros(0, np.int64)


def tidy(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Binary `cells` with the simple respellings done, and the rows that `canonical_spelling` must look at."""
    offsets, data = text_buffers(cells)
    if _all_canonical(offsets, data):
        return cells, _NO_ROWS
    new_offsets = np.empty_like(offsets)
    new_data = np.empty(offsets[-1] - offsets[0] + 16, np.uint8)
    doubtful = np.empty(len(cells), bool)
    _tidy(offsets, data, new_offsets, new_data, doubtful)
    tidied = pa.Array.from_buffers(pa.binary(), len(cells), [None, pa.py_buffer(new_offsets), pa.py_buffer(new_data)])
    return tidied, np.flatnonzero(doubtful)


@inlined
def _possible_reasons(data: np.ndarray) -> Any:
    """The reasons that a column's bytes allow. These loops have no branch, so they take many bytes at a time."""
    has_other = has_space = has_mark = has_unicode = has_exponent = has_word = False
    for at in range(len(data)):
        has_other |= (uint8(data[at] - _ZERO) > 9) & (uint8((data[at] | _LOWER_CASE) - _A) > 5)
    if not has_other:  # whole numbers, decimal or hexadecimal
        return int64(0)
    for at in range(len(data)):
        byte = data[at]
        has_space |= byte <= _SPACE
        has_mark |= ((byte < _ZERO) & (byte != _MINUS)) | (byte == _COLON)
        has_unicode |= (byte > 127) | (byte == _RETURN)
    for at in range(len(data) - 2):
        is_e = uint8(read8(data, at + 1) | _LOWER_CASE) == _E
        has_exponent |= (uint8(read8(data, at) - _ZERO) < 10) & is_e & (read8(data, at + 2) == _MINUS)
    for at in range(len(data) - 1):  # each of _WORDS holds one of the pairs \n, n/, na, no, nu, ru and ls
        first, second = uint8(read8(data, at) | _LOWER_CASE), uint8(read8(data, at + 1) | _LOWER_CASE)
        has_word |= (first == _N) & ((second == _SLASH) | (second == _A) | (second == _O) | (second == _U))
        has_word |= (
            (read8(data, at) == _BACKSLASH) | ((first == _R) & (second == _U)) | ((first == _L) & (second == _S))
        )
    reasons = int64(0)
    if has_word:
        reasons |= _WORD
    if has_space:
        reasons |= _SPACES
    if has_unicode:
        reasons |= _UNICODE
    if has_mark:
        reasons |= _NUMBER | _BYTES_LITERAL
    if has_exponent:
        reasons |= _NUMBER
    return reasons


@inlined
def _has_short_cells(offsets: np.ndarray) -> bool:
    """Whether any cell is as short as a word that is respelt, and not empty."""
    has_short = False
    for row in range(len(offsets) - 1):
        has_short |= uint32(offsets[uint64(row + 1)] - offsets[uint64(row)] - 1) < _LONGEST_WORD
    return has_short


@inlined
def _digits_end(data: np.ndarray, at: int, end: int) -> Any:
    """Where the digits from `at` on end. Eight bytes at a time spare the loop its unpredictable exit."""
    while at + 8 <= len(data) and at < end:
        word = read64(data, at) ^ uint64(0x3030303030303030)
        others = ((word & uint64(0x7F7F7F7F7F7F7F7F)) + uint64(0x7676767676767676) | word) & uint64(0x8080808080808080)
        if others:
            return min(at + (trailing_zeros(others) >> 3), end)
        at += 8
    at = min(at, end)
    while at < end and uint8(read8(data, at) - uint8(_ZERO)) < 10:
        at += 1
    return at


@inlined
def _is_word(data: np.ndarray, start: int, end: int) -> bool:
    """Whether a short cell is, in any case, a word for a missing value or a boolean."""
    packed = int64(0)
    for at in range(start, end):
        packed = packed << 8 | _AS_LOWER_CASE[read8(data, at)]
    for at in range(len(_WORDS)):  # noqa: SIM110 (numba has no `any` over a generator)
        if _WORDS[at] == packed:
            return True
    return False


@inlined
def _numeric_end(data: np.ndarray, start: int, end: int) -> Any:
    """Where the cell ends without the needless zeros of a fraction; -1 if it may be another number or a time."""
    first = start + (read8(data, start) == _MINUS)
    point = _digits_end(data, first, end)
    if point == end:
        return end
    mark = read8(data, point)
    digits = point - first
    following = read8(data, point + 1) if point + 1 < end else uint8(0)
    if mark != _DOT:
        has_exponent = digits == 1 and mark | _LOWER_CASE == _E and following in (_PLUS, _MINUS)
        is_date = digits == 4 and mark in (_MINUS, _SLASH)
        is_time = (0 < digits <= 2 and mark == _COLON) or (digits > 0 and mark == _SPACE and following == _D)
        return -1 if has_exponent or is_date or is_time else end
    stop = _digits_end(data, point + 1, end)
    if stop < end:
        has_exponent = digits == 1 and read8(data, stop) | _LOWER_CASE == _E
        is_date = digits == 2 and read8(data, stop) == _DOT and _digits_end(data, stop + 1, end) == stop + 5
        return -1 if has_exponent or is_date else end
    while read8(data, stop - 1) == _ZERO:
        stop -= 1
    if stop == point + 1:  # a whole number, which may be -0.0 or one that a float has rounded
        return -1 if digits in (0, 16) or (first > start and read8(data, first) == _ZERO) else point
    while read8(data, first) in (_ZERO, _DOT):
        first += 1
    significant = stop - first - (first < point)
    return -1 if digits == 0 or _FEWEST_WIDENED <= significant <= _MOST_WIDENED else stop


@inlined
def _is_space(byte: int) -> bool:
    return _BY_FIRST_BYTE[byte] & _SPACES != 0


@inlined
def _canonical_range(data: np.ndarray, start: int, end: int, possible: int) -> tuple[Any, Any]:
    """The part of the cell that is its canonical spelling. It ends at -1 if the cell is doubtful."""
    if possible & _SPACES:
        while start < end and _is_space(read8(data, start)):
            start += 1
        while start < end and _is_space(read8(data, end - 1)):
            end -= 1
    reasons = possible & _BY_FIRST_BYTE[read8(data, start)] if start < end else 0
    if end - start > _LONGEST_WORD:
        reasons &= ~_WORD
    if not reasons:
        return start, end
    if reasons & _UNICODE:
        for at in range(start, end):
            if _MAY_CHANGE[read8(data, at)]:
                return start, -1
    if reasons & _WORD and _is_word(data, start, end):
        return start, -1
    if reasons & _BYTES_LITERAL and end - start > 2 and read8(data, start + 1) in (_QUOTE, _APOSTROPHE):
        return start, -1
    return start, _numeric_end(data, start, end) if reasons & _NUMBER else end


@serial
def _all_canonical(offsets: np.ndarray, data: np.ndarray) -> bool:
    """Whether no cell needs any respelling."""
    possible = _possible_reasons(data[offsets[0] : offsets[-1]])
    if not possible or (possible == _WORD and not _has_short_cells(offsets)):
        return True
    for row in range(len(offsets) - 1):
        start, end = int64(offsets[uint64(row)]), int64(offsets[uint64(row + 1)])
        if start == end:
            continue
        reasons = possible & (_BY_FIRST_BYTE[read8(data, start)] | _BY_FIRST_BYTE[read8(data, end - 1)] & _SPACES)
        if reasons and _canonical_range(data, start, end, possible) != (start, end):
            return False
    return True


@serial
def _tidy(
    offsets: np.ndarray, data: np.ndarray, new_offsets: np.ndarray, new_data: np.ndarray, doubtful: np.ndarray
) -> None:
    """Copy the cells with the simple respellings done, and flag the `doubtful`. `new_data` needs 16 spare bytes."""
    possible = _possible_reasons(data[offsets[0] : offsets[-1]])
    size = new_offsets[0] = 0
    for row in range(len(doubtful)):
        start, end = _canonical_range(data, int64(offsets[uint64(row)]), int64(offsets[uint64(row + 1)]), possible)
        doubtful[row] = end < 0
        length = (offsets[row + 1] if end < 0 else end) - start
        if length <= 16 and start + 16 <= len(data):
            copy16(data, start, new_data, size)
        else:
            for at in range(length):
                new_data[size + at] = read8(data, start + at)
        size += length
        new_offsets[row + 1] = size
