"""OneRec, OneFlow's format: each record is a FlatBuffer of named tensors, between two XXH64 checksums.

The scanner is compiled because the flatbuffers library walks a record in Python, which is far too slow to feed a
training step. Every offset is checked against the record's bounds, `low` and `high`, before it is followed.
"""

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

OPENING = re.compile(rb"\^ONEREC\$")
_ENCODINGS = (NOTHING, INT8, INT16, INT32, INT64, FLOAT32, FLOAT64, BYTES, BYTES)  # by a tensor's tag
_BINARY = 8  # the tag of a tensor whose strings are each wrapped in a table
_IDENTIFIER = int.from_bytes(b"1REC", "little")
_FIRST, _SECOND, _THIRD = map(int64, (4, 6, 8))  # where a vtable has a table's fields
_BYTE, _OFFSET = int64(1), int64(4)
_MAX_SHARING = 8  # values may be shared, but must not swell a record beyond this many times its size


class OneRecReader(ExampleReader):
    """Reads each tensor of a record as a column, flattened."""

    framing = Framing(header=24, length_at=12, length_bytes=4, alignment=8, trailer=8)
    opening = re.compile(rb"\^ONEREC\$\0{4}")

    def spans(self, records: Records) -> Spans:
        payload_sums = records.words(records.bounds[1:] - 8, ">u8")
        header_sums = records.words(records.starts - 8, ">u8")
        records.verify_checksums(xxhash.xxh64_intdigest, 16, payload_sums, header_sums)
        return records.scan(_scan, _ENCODINGS, "a OneRec example")


# Offsets are positive. An absent field is at ZERO and one outside the record at FAULT, as is whatever it leads to.
@inlined
def _field(data: np.ndarray, low: int, high: int, table: int, entry: int) -> Any:
    """The offset of a table's field, which lies at `entry` in the table's vtable."""
    if not 0 < table <= high - 4:
        return FAULT if table else ZERO
    vtable = table - int64(np.int32(read32(data, table)))
    if not low <= vtable <= high - 4 or vtable + int64(read16(data, vtable)) > high:
        return FAULT
    offset = int64(read16(data, vtable + entry)) if entry + 2 <= read16(data, vtable) else ZERO
    return FAULT if table + offset >= high else table + offset if offset else ZERO


@inlined
def _dereference(data: np.ndarray, high: int, at: int) -> Any:
    """The offset to which the reference at `at` points."""
    return at + int64(read32(data, at)) if 0 < at <= high - 4 else FAULT if at else ZERO


@inlined
def _vector(data: np.ndarray, high: int, at: int, width: int) -> tuple[Any, Any]:
    """The start and stop of the items of the vector to which `at` points. Each item has `width` bytes."""
    at = _dereference(data, high, at)
    if not 0 < at <= high - 4:
        return (FAULT, FAULT) if at else (ZERO, ZERO)
    stop = at + 4 + int64(read32(data, at)) * width
    return (at + 4, stop) if stop <= high else (FAULT, FAULT)


@serial
def _scan(
    data: np.ndarray, starts: np.ndarray, stops: np.ndarray, settings: np.ndarray, spans: np.ndarray, faults: np.ndarray
) -> int:
    """The `Scanner` of OneRec. `settings` are the encodings, by a tensor's tag."""
    count = ZERO
    for row in range(len(starts)):
        new_count = _scan_example(data, starts[row], stops[row], settings, spans, count, row)
        count = max(count, new_count)
        faults[row] = new_count < 0
    return count


@inlined
def _scan_example(
    data: np.ndarray, low: int, high: int, kinds: np.ndarray, spans: np.ndarray, count: int, row: int
) -> Any:
    """Add the spans of one record. Returns the new number of spans, or FAULT."""
    if high - low < 8 or read32(data, low + 4) != _IDENTIFIER:
        return FAULT
    first, last = _vector(data, high, _field(data, low, high, _dereference(data, high, low), _FIRST), _OFFSET)
    budget = _MAX_SHARING * (high - low)
    for at in range(first, last, 4):
        feature = _dereference(data, high, at)
        key, key_stop = _vector(data, high, _field(data, low, high, feature, _FIRST), _BYTE)
        tensor = _dereference(data, high, _field(data, low, high, feature, _SECOND))
        tag_at = _field(data, low, high, tensor, _SECOND)
        tag = int64(read8(data, tag_at)) if tag_at > 0 else tag_at
        if key <= 0 or not 0 <= tag < len(kinds):
            return FAULT
        encoding = kinds[tag]
        values = _dereference(data, high, _field(data, low, high, tensor, _THIRD))
        width = _OFFSET if encoding == BYTES else WIDTHS[encoding]
        start, stop = _vector(data, high, _field(data, low, high, values, _FIRST), width)
        budget -= key_stop - key + stop - start
        if start < 0 or budget < 0:
            return FAULT
        if encoding != BYTES or start == stop:
            count = add(spans, count, row, key, key_stop, encoding if start < stop else NOTHING, start, stop)
            continue
        for item in range(start, stop, 4):
            text_at = _field(data, low, high, _dereference(data, high, item), _FIRST) if tag == _BINARY else item
            text, text_stop = _vector(data, high, text_at, _BYTE)
            budget -= text_stop - text
            if text < 0 or budget < 0:
                return FAULT
            count = add(spans, count, row, key, key_stop, encoding, text, text_stop)
    return FAULT if first < 0 else count
