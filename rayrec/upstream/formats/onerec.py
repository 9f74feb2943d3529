"""OneRec: each record is a FlatBuffer of named tensors, between two XXH64 checksums."""

import re
from typing import Any

import numpy as np
import xxhash
from numba import int64

from rayrec.data.formats.examples import ExampleReader
from rayrec.data.formats.frames import Framing, Records
from rayrec.data.formats.spans import (
    BYTES,
    FAULT,
    FLOAT32,
    FLOAT64,
    INT8,
    INT16,
    INT32,
    INT64,
    NOTHING,
    WIDTHS,
    ZERO,
    Spans,
    add,
)
from rayrec.kernels.jit import inlined, serial
from rayrec.kernels.words import read8, read16, read32

_ENCODINGS = (NOTHING, INT8, INT16, INT32, INT64, FLOAT32, FLOAT64, BYTES, BYTES)  # by a tensor's tag
_BINARY = 8
_IDENTIFIER = int.from_bytes(b"1REC", "little")
_FIRST, _SECOND, _THIRD = map(int64, (4, 6, 8))  # where a vtable has a table's fields
_BYTE, _OFFSET = int64(1), int64(4)
_MAX_SHARING = 8  # values may be shared, but must not swell a record beyond this many times its size


class OneRecReader(ExampleReader):
    framing = Framing(header=24, length_at=12, length_bytes=4, alignment=8, trailer=8)
    opening = re.compile(rb"\^ONEREC\$\0{4}")

    def spans(self, records: Records) -> Spans:
        stored = [records.words(at - 8, ">u8") for at in (records.bounds[1:], records.starts)]
        records.check_sums(xxhash.xxh64_intdigest, 16, *stored)
        return records.scan(_scan, _ENCODINGS, "a OneRec example")


# Places are positive. An absent field is at ZERO and one outside the record at FAULT, and so is whatever it leads to.
@inlined
def _field(data: np.ndarray, low: int, high: int, table: int, entry: int) -> Any:
    if not 0 < table <= high - 4:
        return FAULT if table else ZERO
    vtable = table - int64(np.int32(read32(data, table)))
    if not low <= vtable <= high - 4 or vtable + int64(read16(data, vtable)) > high:
        return FAULT
    offset = int64(read16(data, vtable + entry)) if entry + 2 <= read16(data, vtable) else ZERO
    return FAULT if table + offset >= high else table + offset if offset else ZERO


@inlined
def _target(data: np.ndarray, high: int, at: int) -> Any:
    return at + int64(read32(data, at)) if 0 < at <= high - 4 else FAULT if at else ZERO


@inlined
def _vector(data: np.ndarray, high: int, at: int, width: int) -> tuple[Any, Any]:
    at = _target(data, high, at)
    if not 0 < at <= high - 4:
        return (FAULT, FAULT) if at else (ZERO, ZERO)
    stop = at + 4 + int64(read32(data, at)) * width
    return (at + 4, stop) if stop <= high else (FAULT, FAULT)


@serial
def _scan(
    data: np.ndarray, starts: np.ndarray, stops: np.ndarray, settings: np.ndarray, spans: np.ndarray, faults: np.ndarray
) -> int:
    count = ZERO
    for row in range(len(starts)):
        found = _example(data, starts[row], stops[row], settings, spans, count, row)
        count, faults[row] = max(count, found), found < 0
    return count


@inlined
def _example(data: np.ndarray, low: int, high: int, kinds: np.ndarray, spans: np.ndarray, count: int, row: int) -> Any:
    if high - low < 8 or read32(data, low + 4) != _IDENTIFIER:
        return FAULT
    first, last = _vector(data, high, _field(data, low, high, _target(data, high, low), _FIRST), _OFFSET)
    room = _MAX_SHARING * (high - low)
    for at in range(first, last, 4):
        feature = _target(data, high, at)
        key, key_stop = _vector(data, high, _field(data, low, high, feature, _FIRST), _BYTE)
        tensor = _target(data, high, _field(data, low, high, feature, _SECOND))
        tag_at = _field(data, low, high, tensor, _SECOND)
        tag = int64(read8(data, tag_at)) if tag_at > 0 else tag_at
        if key <= 0 or not 0 <= tag < len(kinds):
            return FAULT
        encoding, values = kinds[tag], _target(data, high, _field(data, low, high, tensor, _THIRD))
        width = _OFFSET if encoding == BYTES else WIDTHS[encoding]
        start, stop = _vector(data, high, _field(data, low, high, values, _FIRST), width)
        room -= key_stop - key + stop - start
        if start < 0 or room < 0:
            return FAULT
        if encoding != BYTES or start == stop:
            count = add(spans, count, row, key, key_stop, encoding if start < stop else NOTHING, start, stop)
            continue
        for item in range(start, stop, 4):
            text_at = _field(data, low, high, _target(data, high, item), _FIRST) if tag == _BINARY else item
            text, text_stop = _vector(data, high, text_at, _BYTE)
            room -= text_stop - text
            if text < 0 or room < 0:
                return FAULT
            count = add(spans, count, row, key, key_stop, encoding, text, text_stop)
    return FAULT if first < 0 else count
