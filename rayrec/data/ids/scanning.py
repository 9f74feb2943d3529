"""A compiled scan of a text column for the cells that are not spelt canonically.

Nearly all ids are canonical as they stand, and must cost next to nothing. The scan itself trims white space and the
zeros that end a fraction. It leaves every other doubtful cell to `canonical.py`; a test holds the two equal.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numba import int64, uint8

from rayrec.data.features.cells import text_buffers
from rayrec.data.ids.canonical import NULL_WORDS, WIDENED_DIGITS
from rayrec.kernels.jit import inlined, serial

_SPACE, _PLUS, _MINUS, _DOT, _SLASH, _ZERO, _COLON, _B, _D, _E, _RETURN, _QUOTE, _APOSTROPHE = b" +-./0:bde\r\"'"
_LOWER_CASE = 32  # the bit that makes an ASCII letter small
_FEWEST_WIDENED, _MOST_WIDENED = WIDENED_DIGITS[0], WIDENED_DIGITS[-1]

_WORDS = np.array([int.from_bytes(word.lower().encode(), "big") for word in (*NULL_WORDS, "true", "false")])
_LONGEST_WORD = 5
_AS_LOWER_CASE = np.frombuffer(bytes(range(256)).lower(), np.uint8).astype(np.int64)
_STARTS_A_WORD = np.isin(np.arange(256), list(b"\\<#nNtTfF"))
_IS_SPACE = np.array([byte < 128 and chr(byte).isspace() for byte in range(256)])
# Precomposed Latin and Cyrillic letters and the common Chinese ones are in normal form, and none is a space.
_STABLE_LEADS = [*range(0xC3, 0xCC), 0xD0, 0xD1, *range(0xE4, 0xEA)]
_MAY_CHANGE = np.isin(np.arange(256), [_RETURN, *(byte for byte in range(0xC2, 256) if byte not in _STABLE_LEADS)])

# What the bytes of a whole column show. Each rules out some checks of every cell.
_HAS_WORD_LETTERS, _HAS_PUNCTUATION, _HAS_UNICODE = 1, 2, 4
_NO_ROWS = np.zeros(0, np.int64)


def tidy(cells: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Binary `cells` with the simple respellings done, and the rows that `canonical_spelling` must look at."""
    offsets, data = text_buffers(cells)
    if _all_canonical(offsets, data):
        return cells, _NO_ROWS
    new_offsets, new_data = np.empty_like(offsets), np.empty(offsets[-1] - offsets[0], np.uint8)
    doubtful = np.empty(len(cells), bool)
    _tidy(offsets, data, new_offsets, new_data, doubtful)
    tidied = pa.Array.from_buffers(pa.binary(), len(cells), [None, pa.py_buffer(new_offsets), pa.py_buffer(new_data)])
    return tidied, np.flatnonzero(doubtful)


@inlined
def _survey(data: np.ndarray) -> Any:
    """Which kinds of bytes occur. The loop has no branch, so it takes many bytes at a time."""
    letters = punctuation = unicode = uint8(0)
    for at in range(len(data)):
        byte = data[at]
        small = uint8(byte | uint8(_LOWER_CASE))
        # Each word that is respelt has an n, an l or a u.
        letters |= uint8((small == uint8(110)) | (small == uint8(108)) | (small == uint8(117)))
        punctuation |= uint8((byte < uint8(_ZERO)) | (byte == uint8(_COLON)))
        unicode |= uint8((byte > uint8(127)) | (byte == uint8(_RETURN)))
    return _HAS_WORD_LETTERS * int64(letters) + _HAS_PUNCTUATION * int64(punctuation) + _HAS_UNICODE * int64(unicode)


@inlined
def _digits_end(data: np.ndarray, at: int, end: int) -> Any:
    while at < end and uint8(data[at] - uint8(_ZERO)) < 10:
        at += 1
    return at


@inlined
def _is_word(data: np.ndarray, start: int, end: int) -> bool:
    if end - start > _LONGEST_WORD or not _STARTS_A_WORD[data[start]]:
        return False
    packed = int64(0)
    for at in range(start, end):
        packed = packed << 8 | _AS_LOWER_CASE[data[at]]
    for at in range(len(_WORDS)):  # noqa: SIM110 (numba has no `any` over a generator)
        if _WORDS[at] == packed:
            return True
    return False


@inlined
def _numeric_end(data: np.ndarray, start: int, end: int) -> Any:
    """Where the cell ends without the needless zeros of a fraction; -1 if it may be another number or a time."""
    first = start + (data[start] == _MINUS)
    point = _digits_end(data, first, end)
    if point == end:
        return end
    mark, digits = data[point], point - first
    following = data[point + 1] if point + 1 < end else uint8(0)
    if mark != _DOT:
        has_exponent = digits == 1 and mark | _LOWER_CASE == _E and following in (_PLUS, _MINUS)
        is_date = digits == 4 and mark in (_MINUS, _SLASH)
        is_time = (0 < digits <= 2 and mark == _COLON) or (digits > 0 and mark == _SPACE and following == _D)
        return -1 if has_exponent or is_date or is_time else end
    stop = _digits_end(data, point + 1, end)
    if stop < end:
        has_exponent = digits == 1 and data[stop] | _LOWER_CASE == _E
        is_date = digits == 2 and data[stop] == _DOT and _digits_end(data, stop + 1, end) == stop + 5
        return -1 if has_exponent or is_date else end
    while data[stop - 1] == _ZERO:
        stop -= 1
    if stop == point + 1:  # a whole number, which may be -0.0 or one that a float has rounded
        return -1 if digits in (0, 16) or (first > start and data[first] == _ZERO) else point
    while data[first] in (_ZERO, _DOT):
        first += 1
    significant = stop - first - (first < point)
    return -1 if digits == 0 or _FEWEST_WIDENED <= significant <= _MOST_WIDENED else stop


@inlined
def _canonical_range(data: np.ndarray, start: int, end: int, found: int) -> tuple[Any, Any]:
    """The part of the cell that is its canonical spelling. It ends at -1 if the cell is doubtful."""
    if found & _HAS_PUNCTUATION:
        while start < end and _IS_SPACE[data[start]]:
            start += 1
        while start < end and _IS_SPACE[data[end - 1]]:
            end -= 1
    if start == end:
        return start, end
    if found & _HAS_UNICODE:
        for at in range(start, end):
            if _MAY_CHANGE[data[at]]:
                return start, -1
    if _is_word(data, start, end):
        return start, -1
    if found & _HAS_PUNCTUATION:
        if data[start] == _B and end - start > 2 and data[start + 1] in (_QUOTE, _APOSTROPHE):
            return start, -1
        return start, _numeric_end(data, start, end)
    return start, end


@serial
def _all_canonical(offsets: np.ndarray, data: np.ndarray) -> bool:
    found = _survey(data[offsets[0] : offsets[-1]])
    if found:
        for row in range(len(offsets) - 1):
            start, end = int64(offsets[row]), int64(offsets[row + 1])
            if _canonical_range(data, start, end, found) != (start, end):
                return False
    return True


@serial
def _tidy(
    offsets: np.ndarray, data: np.ndarray, new_offsets: np.ndarray, new_data: np.ndarray, doubtful: np.ndarray
) -> None:
    found = _survey(data[offsets[0] : offsets[-1]])
    size = new_offsets[0] = 0
    for row in range(len(doubtful)):
        start, end = _canonical_range(data, int64(offsets[row]), int64(offsets[row + 1]), found)
        doubtful[row] = end < 0
        for at in range(start, offsets[row + 1] if end < 0 else end):
            new_data[size] = data[at]
            size += 1
        new_offsets[row + 1] = size
