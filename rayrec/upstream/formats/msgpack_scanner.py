"""MessagePack maps from names to numbers, text or lists of them, as MindRecord has. A library is six times slower."""

from typing import Any

import numpy as np
from numba import int64

from rayrec.data.formats.spans import BIG_FLOAT32, BYTES, CELL, FAULT, INT8, NOTHING, WIDTHS, ZERO, add
from rayrec.kernels.jit import inlined, serial
from rayrec.kernels.words import read8

_MAP, _LIST = int64(-2), int64(-3)


@inlined
def big_endian(data: np.ndarray, start: int, stop: int) -> Any:
    value = ZERO
    for at in range(start, stop):
        value = value << 8 | int64(read8(data, at))
    return value


@inlined
def _token(data: np.ndarray, at: int, end: int) -> tuple[Any, Any, Any]:
    """An encoding and the range of its bytes; or _MAP or _LIST, the number of items, and where they start."""
    tag, start = int64(read8(data, at)), at + 1  # at the very end, padding is read
    kind, size, size_bytes = FAULT, ZERO, 0
    if tag < 0x80 or tag >= 0xE0:
        kind, size, start = INT8, 1, at
    elif tag < 0xA0:
        kind, size = _MAP if tag < 0x90 else _LIST, tag & 15
    elif tag <= 0xC0:
        kind, size = CELL if tag < 0xC0 else NOTHING, tag & 31
    elif 0xCA <= tag <= 0xD3:
        kind = BIG_FLOAT32 + tag - 0xCA  # the encodings are in the order of the tags
        size = WIDTHS[kind]
    elif 0xC4 <= tag <= 0xC6 or 0xD9 <= tag <= 0xDB:
        kind, size_bytes = CELL, 1 << (tag - (0xC4 if tag <= 0xC6 else 0xD9))
    elif tag >= 0xDC:
        kind, size_bytes = _LIST if tag < 0xDE else _MAP, 2 << (tag & 1)
    size, start = size + big_endian(data, start, start + size_bytes), start + size_bytes
    if start + size > end:
        return FAULT, ZERO, end
    return (kind, size, start) if kind < FAULT else (kind, start, start + size)


@serial
def scan_maps(
    data: np.ndarray, starts: np.ndarray, stops: np.ndarray, settings: np.ndarray, spans: np.ndarray, faults: np.ndarray
) -> int:
    count = ZERO
    for row in range(len(starts)):
        found = _map(data, starts[row], stops[row], spans, count, row)
        count, faults[row] = max(count, found), found < 0
    return count


@inlined
def _map(data: np.ndarray, at: int, end: int, spans: np.ndarray, count: int, row: int) -> Any:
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
