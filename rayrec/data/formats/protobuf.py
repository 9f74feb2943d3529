"""Protocol Buffers' wire format, for compiled scanners. Nothing here reads at or past `end`."""

from typing import Any

import numpy as np
from numba import int64

from rayrec.data.formats.spans import BYTES, FAULT, FLOAT32, VARINTS, WIDTHS, ZERO, add
from rayrec.kernels.jit import inlined
from rayrec.kernels.words import read8

VARINT, FIXED64, DELIMITED, FIXED32 = 0, 1, 2, 5


@inlined
def varint(data: np.ndarray, at: int, end: int) -> tuple[Any, Any]:
    """The value of the varint at `at`, and the offset after it. That offset is FAULT if the varint is broken."""
    value = shift = ZERO
    while at < end and shift < 64:
        byte = int64(read8(data, at))
        value |= (byte & 127) << shift
        shift += 7
        at += 1
        if byte < 128:
            return value, at
    return ZERO, FAULT


@inlined
def field(data: np.ndarray, at: int, end: int) -> tuple[Any, Any, Any, Any]:
    """The number and wire type of the field at `at`, and where its value starts and stops. A broken one is number 0."""
    if at + 1 < end:
        first = int64(read8(data, at))
        size = int64(read8(data, at + 1))
        if first & 0x87 == DELIMITED and size < 128:  # nearly always
            return first >> 3 if at + 2 + size <= end else ZERO, first & 7, at + 2, at + 2 + size
    tag, start = varint(data, at, end)
    wire = tag & 7
    stop = FAULT
    if wire in (FIXED32, FIXED64):
        stop = start + (4 if wire == FIXED32 else 8)
    elif wire in (VARINT, DELIMITED) and start > 0:
        size, stop = varint(data, start, end)
        if wire == DELIMITED:
            start, stop = stop, stop + size if stop > 0 and 0 <= size <= end else FAULT
    return tag >> 3 if tag > 0 and 0 < stop <= end else ZERO, wire, start, stop


@inlined
def add_repeated(
    data: np.ndarray, at: int, end: int, number: int, encoding: int, spans: np.ndarray, count: int, owner: tuple
) -> Any:
    """Add spans for the values, packed or not, of field `number` of a message.

    `owner` is their row, key and end of key. Returns the new number of spans, or FAULT.
    """
    while at < end:
        field_number, wire, start, at = field(data, at, end)
        if field_number == number:
            if encoding == VARINTS:
                is_valid = wire in (VARINT, DELIMITED) and (start == at or read8(data, at - 1) < 128)
            elif encoding == BYTES:
                is_valid = wire == DELIMITED
            else:
                unpacked = FIXED32 if encoding == FLOAT32 else FIXED64
                is_valid = wire in (unpacked, DELIMITED) and not (at - start) & (WIDTHS[encoding] - 1)
            if not is_valid:
                return FAULT
            count = add(spans, count, owner[0], owner[1], owner[2], encoding, start, at)
        elif not 0 < field_number <= 4:  # no list in these formats has more fields
            return FAULT
    return count
