"""The scanner of MessagePack maps from names to numbers, text or lists of them, in which MindRecord keeps scalars.

It is compiled because the msgpack library makes a Python object of each value, which is too slow to feed a training
step. The fuzz tests hold the two equal.
"""

from typing import Any

import numpy as np
from numba import int64

from rayrec.data.formats.spans import BIG_FLOAT32, BYTES, CELL, FAULT, INT8, NOTHING, WIDTHS, ZERO, add
from rayrec.kernels.jit import inlined, serial
from rayrec.kernels.words import read8

_MAP, _LIST = int64(-2), int64(-3)


@inlined
def big_endian(data: np.ndarray, start: int, stop: int) -> Any:
    """The unsigned big-endian number in a range of bytes."""
    value = ZERO
    for at in range(start, stop):
        value = value << 8 | int64(read8(data, at))
    return value


@inlined
def _token(data: np.ndarray, at: int, end: int) -> tuple[Any, Any, Any]:
    """Read the item at `at`.

    A value gives its encoding and the start and stop of its bytes. A map or list gives _MAP or _LIST, its number of
    items, and where they start. An item that is unsupported or passes `end` gives FAULT.
    """
    tag = int64(read8(data, at))  # at the very end, padding is read
    start = at + 1
    kind = FAULT
    size = ZERO
    size_bytes = 0
    if tag < 0x80 or tag >= 0xE0:  # fixint
        kind = INT8
        size = 1
        start = at
    elif tag < 0xA0:  # fixmap, fixarray
        kind = _MAP if tag < 0x90 else _LIST
        size = tag & 15
    elif tag <= 0xC0:  # fixstr, nil
        kind = CELL if tag < 0xC0 else NOTHING
        size = tag & 31
    elif 0xCA <= tag <= 0xD3:  # float, uint, int
        kind = BIG_FLOAT32 + tag - 0xCA  # the encodings are in the order of the tags
        size = WIDTHS[kind]
    elif 0xC4 <= tag <= 0xC6 or 0xD9 <= tag <= 0xDB:  # bin, str
        kind = CELL
        size_bytes = 1 << (tag - (0xC4 if tag <= 0xC6 else 0xD9))
    elif tag >= 0xDC:  # array, map
        kind = _LIST if tag < 0xDE else _MAP
        size_bytes = 2 << (tag & 1)
    size = size + big_endian(data, start, start + size_bytes)
    start += size_bytes
    if start + size > end:
        return FAULT, ZERO, end
    return (kind, size, start) if kind < FAULT else (kind, start, start + size)


@serial
def scan_maps(
    data: np.ndarray, starts: np.ndarray, stops: np.ndarray, settings: np.ndarray, spans: np.ndarray, faults: np.ndarray
) -> int:
    """The `Scanner` of records that are one map each. It takes no settings."""
    count = ZERO
    for row in range(len(starts)):
        new_count = _scan_map(data, starts[row], stops[row], spans, count, row)
        count = max(count, new_count)
        faults[row] = new_count < 0
    return count


@inlined
def _scan_map(data: np.ndarray, at: int, end: int, spans: np.ndarray, count: int, row: int) -> Any:
    """Add the spans of one map. Returns the new number of spans, or FAULT."""
    kind, length, at = _token(data, at, end)
    if kind != _MAP:
        return FAULT
    for _ in range(length):
        key_kind, key, key_stop = _token(data, at, end)
        kind, start, at = _token(data, key_stop, end)
        if key_kind != CELL or kind in (FAULT, _MAP):
            return FAULT
        if kind != _LIST:
            count = add(spans, count, row, key, key_stop, kind, start, at)
            continue
        for _ in range(start):
            kind, first, at = _token(data, at, end)
            if kind <= NOTHING:
                return FAULT
            count = add(spans, count, row, key, key_stop, BYTES if kind == CELL else kind, first, at)
    return count if at == end else FAULT
