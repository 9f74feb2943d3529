"""From records to Arrow columns, for every format that stores a row at a time.

A format's compiled scanner only notes where values lie: a span is a row, a key, an encoding and a range of bytes.
Decoding the spans and sorting them into columns is the same for all.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numba import int64, uint64

from rayrec.data.rows import Columns
from rayrec.errors import UserError
from rayrec.kernels.jit import inlined, mix64, serial
from rayrec.kernels.words import copy16, read8, read64, swap_bytes

# Numbers that kernels pass on are NumPy's: for each Python int, numba would compile the callee again.
ZERO, FAULT = int64(0), int64(-1)
NOTHING, CELL, BYTES, VARINTS = map(int64, range(4))
"""A CELL is text that stands alone, and BYTES an item of a list. All later encodings are any number of values."""
INT8, INT16, INT32, INT64, FLOAT32, FLOAT64 = map(int64, range(4, 10))
BIG_FLOAT32, BIG_FLOAT64, BIG_UINT8, BIG_INT8 = map(int64, (10, 11, 12, 16))
"""Big-endian. Each kind of integer is followed by its three wider ones."""
WIDTHS = np.array([1, 1, 1, 1, 1, 2, 4, 8, 4, 8, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8])
ROW, KEY, KEY_STOP, ENCODING, START, STOP = range(6)
PADDING = bytes(16)  # kernels read and copy whole words
LIST_KINDS = ("numbers", "ids", "list")
MAX_KEYS = 2**14
_MAX_EXTRA_CELLS = 2**26  # in a chunk
_LENGTH_SALT = uint64(0x9E3779B97F4A7C15)  # spreads a key's length over its hash, so that no byte of the key cancels it
_TEXT, _FLOATS, _SINGLES = 3 << int(CELL), 15 << int(FLOAT32), 5 << int(FLOAT32)  # sets of encodings, as bits

Scanner = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray], int]
"""(data, starts, stops, settings, spans, faults) -> the number of spans. A faulty record leaves none."""


@inlined
def add(spans: np.ndarray, count: int, row: int, key: int, key_stop: int, encoding: int, start: int, stop: int) -> Any:
    """A key is a range of bytes, or else a column's number. Spans that do not fit are only counted."""
    if count < len(spans):
        at = uint64(count)
        spans[at, ROW], spans[at, KEY], spans[at, KEY_STOP] = row, key, key_stop
        spans[at, ENCODING], spans[at, START], spans[at, STOP] = encoding, start, stop
    return count + 1


@dataclass
class Spans:
    data: np.ndarray
    spans: np.ndarray  # in the order of their rows
    faults: np.ndarray  # for each record, whether it could not be scanned
    nbytes: int  # of the records
    offset: int = 0  # of the data in its file

    @classmethod
    def scan(
        cls,
        scanner: Scanner,
        text: bytes,
        starts: np.ndarray,
        stops: np.ndarray,
        settings: Sequence[int] = (),
        room: int = 0,
    ) -> "Spans":
        """The scanner may write to `room` further bytes after the text."""
        data, faults = np.empty(len(text) + len(PADDING) + room, np.uint8), np.empty(len(starts), bool)
        data[: len(text)], data[len(text) :][: len(PADDING)] = np.frombuffer(text, np.uint8), 0
        arguments = data, starts, stops, np.array(settings, np.int64)
        spans = np.empty((len(text) // 6, 6), np.int32)
        if (count := scanner(*arguments, spans, faults)) > len(spans):
            scanner(*arguments, spans := np.empty((count, 6), np.int32), faults)
        return cls(data, spans[:count], faults, len(text))

    def number_keys(self) -> list[str]:
        """Replace keys that are ranges of bytes by numbers, and give their names. It can be done once."""
        ranges = np.empty((MAX_KEYS, 2), np.int32)
        count = _number_keys(self.data, self.spans, np.zeros((2 * MAX_KEYS, 2), np.uint64), ranges)
        if count < 0:
            raise UserError(f"Its rows name more than {MAX_KEYS:,} different columns.")
        return [self.data[start:stop].tobytes().decode(errors="replace") for start, stop in ranges[:count].tolist()]

    def columns(self, names: Sequence[str], stored: Mapping[str, str], kinds: Columns) -> dict[str, pa.Array]:
        """Each wanted column, from the key `stored` gives for it. `names` are those of the keys, by number."""
        self._check_not_too_sparse(sum(kinds[name] == "extra" for name in stored))
        places = {name: at for at, name in enumerate(dict.fromkeys(stored.values()))}
        targets = np.array([places.get(name, -1) for name in names], np.int64)
        lengths = np.zeros((len(places), len(self.faults) + 1), np.int32)
        seen, text_bytes = np.zeros((2, len(places)), np.int64)
        _measure(self.data, self.spans, targets, lengths, seen, text_bytes)
        offsets, longest = lengths.cumsum(axis=1, dtype=np.int32), lengths.max(axis=1).tolist()
        # Each column has a stretch of `words`, or of `ends` and `text`.
        firsts = np.cumsum([0, *(offsets[:, -1] + 1).tolist()])
        text_firsts = np.cumsum([0, *(text_bytes + len(PADDING)).tolist()])
        words, ends = np.empty(firsts[-1], np.int64), np.empty(firsts[-1], np.int32)
        text, floats = np.empty(text_firsts[-1], np.uint8), words.view(np.float64)
        ends[firsts[:-1]] = text_firsts[:-1]
        _decode(self.data, self.spans, targets, seen, firsts.copy(), words, floats, ends, text)
        columns = {}
        for name, key in stored.items():
            at, kind = places[key], kinds[name]
            found, first, count = int(seen[at]), int(firsts[at]), int(offsets[at, -1])
            if found & _TEXT and found & ~_TEXT:
                own = self.spans[(targets[self.spans[:, KEY]] == at) & (self.spans[:, ENCODING] != NOTHING)]
                place = self.offset + int(own[1 + np.diff(own[:, ENCODING] <= BYTES).argmax(), START])
                raise UserError(f"Column {name} holds numbers in some rows and text in others, as at byte {place}.")
            if found & ~_TEXT:
                values = pa.array((floats if found & _FLOATS else words)[first : first + count])
                values = values.cast(pa.float32()) if not found & ~_SINGLES and "number" not in kind else values
            elif found or kind != "extra":
                buffers = [None, pa.py_buffer(ends[first:]), pa.py_buffer(text)]
                values = pa.Array.from_buffers(pa.binary(), count, buffers)
                with suppress(pa.ArrowInvalid):  # the encoder names the cell
                    values = values.cast(pa.float64()) if "number" in kind else values
            else:
                values = pa.nulls(0)
            is_list = longest[at] > 1 or (kind in LIST_KINDS and found != 1 << CELL)
            columns[name] = _by_row(values, offsets[at], is_list, kind)
        return columns

    def _check_not_too_sparse(self, num_extra: int) -> None:
        """When all of a file's columns are read, keys that differ from row to row would take quadratic memory."""
        num_cells = num_extra * len(self.faults)
        if num_cells > max(_MAX_EXTRA_CELLS, 8 * self.nbytes):
            raise UserError(
                f"Its rows name {num_extra:,} different columns, nearly all of them empty in each row, which is too "
                "many to read at once. If the names are ids, store them as the values of one column."
            )


def _by_row(values: pa.Array, offsets: np.ndarray, is_list: bool, kind: str) -> pa.Array:
    if not is_list and len(values) == len(offsets) - 1:
        return values
    missing = offsets[1:] == offsets[:-1]
    if is_list:
        return pa.ListArray.from_arrays(offsets, values, mask=pa.array(missing) if kind == "numbers" else None)
    present = pa.py_buffer(np.packbits(~missing, bitorder="little"))
    return values.take(pa.Array.from_buffers(pa.int32(), len(missing), [present, pa.py_buffer(offsets)]))


@serial
def _number_keys(data: np.ndarray, spans: np.ndarray, slots: np.ndarray, ranges: np.ndarray) -> int:
    """A slot holds a key's 64-bit hash, which stands for the key, and its number from 1."""
    count, previous, number = 0, -1, 0
    for at in range(len(spans)):
        start, stop = int64(spans[at, KEY]), int64(spans[at, KEY_STOP])
        if start != previous:
            previous, digest = start, uint64(stop - start) * _LENGTH_SALT
            for place in range(start, stop, 8):
                digest = mix64(digest + (read64(data, place) << uint64(8 * max(0, place + 8 - stop))))
            slot = digest % uint64(2 * MAX_KEYS)
            while slots[slot, 1] and slots[slot, 0] != digest:
                slot = (slot + uint64(1)) % uint64(2 * MAX_KEYS)
            if not slots[slot, 1]:
                if count == MAX_KEYS:
                    return -1
                ranges[count, 0], ranges[count, 1] = start, stop
                count += 1
                slots[slot, 0], slots[slot, 1] = digest, count
            number = int64(slots[slot, 1]) - 1
        spans[at, KEY] = number
    return count


@serial
def _measure(
    data: np.ndarray, spans: np.ndarray, targets: np.ndarray, lengths: np.ndarray, seen: np.ndarray, sizes: np.ndarray
) -> None:
    for at in range(len(spans)):
        column, encoding = targets[uint64(spans[at, KEY])], spans[at, ENCODING]
        if column < 0 or encoding == NOTHING:
            continue
        start, stop = int64(spans[at, START]), int64(spans[at, STOP])
        count = 0
        if encoding <= BYTES:
            count = 1
            sizes[column] += stop - start
        elif encoding == VARINTS:
            for place in range(start, stop):
                count += read8(data, place) < 128
        else:
            count = int64(np.uint32(stop - start) // np.uint32(WIDTHS[encoding]))
        lengths[column, uint64(spans[at, ROW] + 1)] += count
        seen[column] |= min(count, 1) << encoding


@serial
def _decode(
    data: np.ndarray,
    spans: np.ndarray,
    targets: np.ndarray,
    seen: np.ndarray,
    cursors: np.ndarray,
    words: np.ndarray,
    floats: np.ndarray,
    ends: np.ndarray,
    text: np.ndarray,
) -> None:
    """Writes exactly as many values as `_measure` counted."""
    for at in range(len(spans)):
        column, encoding = targets[uint64(spans[at, KEY])], spans[at, ENCODING]
        if column < 0 or encoding == NOTHING or (encoding > BYTES and seen[column] & _TEXT):
            continue
        start, stop = int64(spans[at, START]), int64(spans[at, STOP])
        first = to = cursors[column]
        width = WIDTHS[encoding]
        if encoding <= BYTES:
            end = int64(ends[uint64(to)])
            for done in range(0, stop - start, 16):
                copy16(data, start + done, text, end + done)
            to += 1
            ends[uint64(to)] = end + stop - start
        elif encoding == VARINTS:
            value = shift = 0
            for place in range(start, stop):
                byte = int64(read8(data, place))
                value, shift = value | (byte & 127) << min(shift, 63), shift + 7
                if byte < 128:
                    words[uint64(to)], to, value, shift = value, to + 1, 0, 0
        else:
            spare = uint64(64 - 8 * width)
            while start + width <= stop:
                word = swap_bytes(read64(data, start)) if encoding >= BIG_FLOAT32 else read64(data, start) << spare
                if _FLOATS >> encoding & 1 and width == 4:
                    floats[uint64(to)] = np.uint32(word >> spare).view(np.float32)
                elif BIG_UINT8 <= encoding < BIG_INT8:
                    words[uint64(to)] = word >> spare
                else:  # a float64 too, as the two arrays are one
                    words[uint64(to)] = int64(word) >> int64(spare)
                start, to = start + width, to + 1
        if seen[column] & _FLOATS and not (_FLOATS | _TEXT) >> encoding & 1:
            for place in range(first, to):
                floats[place] = words[place]
        cursors[column] = to
