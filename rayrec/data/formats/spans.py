"""Turning records into Arrow columns, for every format that stores a row at a time.

A format's compiled scanner only notes where values lie: a span is a row, a key, an encoding and a range of bytes.
Decoding the spans and sorting them into columns is the same for all formats.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numba import int64, uint64

from rayrec.data.formats.base import MAX_KEYS
from rayrec.data.rows import Columns
from rayrec.errors import UserError
from rayrec.kernels.jit import inlined, mix64, serial
from rayrec.kernels.words import copy16, read8, read64, swap_bytes

# Numbers that kernels pass on are NumPy's: for each Python int, numba would compile the callee again.
ZERO, FAULT = int64(0), int64(-1)
NOTHING, CELL, BYTES, VARINTS = map(int64, range(4))
"""The encodings of a span. NOTHING only shows that a key exists. A CELL is a text that stands alone, and BYTES a text
in a list. A span of any later encoding holds any number of values."""
INT8, INT16, INT32, INT64, FLOAT32, FLOAT64 = map(int64, range(4, 10))
BIG_FLOAT32, BIG_FLOAT64, BIG_UINT8, BIG_INT8 = map(int64, (10, 11, 12, 16))
"""Big-endian. Each kind of integer is followed by its three wider ones."""
WIDTHS = np.array([1, 1, 1, 1, 1, 2, 4, 8, 4, 8, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8])  # bytes a value, by encoding
ROW, KEY, KEY_STOP, ENCODING, START, STOP = range(6)  # the columns of an array of spans
PADDING = bytes(16)  # kernels read and copy whole words
LIST_KINDS = ("numbers", "ids", "list")
_MAX_EXTRA_CELLS = 2**26  # in a chunk
_LENGTH_SALT = uint64(0x9E3779B97F4A7C15)  # spreads a key's length over its hash, so that no byte of the key cancels it


def _encoding_set(*encodings: int) -> int:
    """A set of encodings, as one bit for each."""
    return sum(1 << int(encoding) for encoding in encodings)


_TEXT = _encoding_set(CELL, BYTES)
_FLOATS = _encoding_set(FLOAT32, FLOAT64, BIG_FLOAT32, BIG_FLOAT64)
_SINGLES = _encoding_set(FLOAT32, BIG_FLOAT32)

Scanner = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray], int]
"""A kernel `(data, starts, stops, settings, spans, faults) -> the number of spans`.

Record i is `data[starts[i] : stops[i]]`, and `settings` are the format's own. The kernel calls `add` for each value,
and sets `faults[i]` for a record that it cannot read, which leaves no spans.
"""


@inlined
def add(spans: np.ndarray, count: int, row: int, key: int, key_stop: int, encoding: int, start: int, stop: int) -> Any:
    """Append a span and return the new count. Spans that do not fit are only counted.

    The key is a range of bytes, or else the number of a column.
    """
    if count < len(spans):
        at = uint64(count)
        spans[at, ROW], spans[at, KEY], spans[at, KEY_STOP] = row, key, key_stop
        spans[at, ENCODING], spans[at, START], spans[at, STOP] = encoding, start, stop
    return count + 1


@dataclass
class Spans:
    """Where the values of some records lie in a buffer."""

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
        scratch_bytes: int = 0,
    ) -> "Spans":
        """Run a scanner over a padded copy of `text`. It may write to `scratch_bytes` more after the padding."""
        data = np.empty(len(text) + len(PADDING) + scratch_bytes, np.uint8)
        data[: len(text)] = np.frombuffer(text, np.uint8)
        data[len(text) : len(text) + len(PADDING)] = 0
        faults = np.empty(len(starts), bool)
        arguments = data, starts, stops, np.array(settings, np.int64)
        spans = np.empty((len(text) // 6, 6), np.int32)  # nearly always enough
        count = scanner(*arguments, spans, faults)
        if count > len(spans):
            spans = np.empty((count, 6), np.int32)
            scanner(*arguments, spans, faults)
        return cls(data, spans[:count], faults, len(text))

    def number_keys(self) -> list[str]:
        """Replace keys that are ranges of bytes by numbers, in place, and return their names. Call it once only."""
        ranges = np.empty((MAX_KEYS, 2), np.int32)
        count = _number_keys(self.data, self.spans, np.zeros((2 * MAX_KEYS, 2), np.uint64), ranges)
        if count < 0:
            raise UserError(f"Its rows name more than {MAX_KEYS:,} different columns.")
        return [self.data[start:stop].tobytes().decode(errors="replace") for start, stop in ranges[:count].tolist()]

    def columns(self, names: Sequence[str], stored: Mapping[str, str], kinds: Columns) -> dict[str, pa.Array]:
        """Decode the wanted columns. `stored` gives the key of each, and `names` are the keys by number."""
        self._check_not_too_sparse(sum(kinds[name] == "extra" for name in stored))
        positions = {key: at for at, key in enumerate(dict.fromkeys(stored.values()))}
        targets = np.array([positions.get(name, -1) for name in names], np.int64)
        decoded = _DecodedColumns(self, targets, len(positions))
        columns = {}
        for name, key in stored.items():
            at = positions[key]
            if decoded.mixes_text_and_numbers(at):
                place = self._first_change_of_type(targets, at)
                raise UserError(f"Column {name} holds numbers in some rows and text in others, as at byte {place}.")
            columns[name] = decoded.column(at, kinds[name])
        return columns

    def _first_change_of_type(self, targets: np.ndarray, column: int) -> int:
        """The byte offset in the file at which a column first turns from text to numbers, or the other way."""
        spans = self.spans[(targets[self.spans[:, KEY]] == column) & (self.spans[:, ENCODING] != NOTHING)]
        is_text = spans[:, ENCODING] <= BYTES
        return self.offset + int(spans[1 + np.diff(is_text).argmax(), START])

    def _check_not_too_sparse(self, num_extra: int) -> None:
        """Refuse to read all the columns if the keys differ from row to row, which would take quadratic memory."""
        num_cells = num_extra * len(self.faults)
        if num_cells > max(_MAX_EXTRA_CELLS, 8 * self.nbytes):
            raise UserError(
                f"Its rows name {num_extra:,} different columns, nearly all of them empty in each row, which is too "
                "many to read at once. If the names are ids, store them as the values of one column."
            )


class _DecodedColumns:
    """The values of the wanted columns, column after column in shared buffers.

    Column i starts at `firsts[i]` of `words` if it holds numbers, and at `firsts[i]` of `ends`, which are offsets into
    `text`, if it holds text. `targets` gives the column of each key, or -1 for one that is not wanted.
    """

    def __init__(self, spans: Spans, targets: np.ndarray, num_columns: int) -> None:
        lengths = np.zeros((num_columns, len(spans.faults) + 1), np.int32)
        encodings, text_bytes = np.zeros((2, num_columns), np.int64)
        _measure(spans.data, spans.spans, targets, lengths, encodings, text_bytes)
        self.encodings = encodings.tolist()  # the set of those met in each column
        self.offsets = lengths.cumsum(axis=1, dtype=np.int32)  # of each row's values within its column
        self.max_lengths = lengths.max(axis=1).tolist()

        firsts = np.cumsum([0, *(self.offsets[:, -1] + 1).tolist()])
        text_firsts = np.cumsum([0, *(text_bytes + len(PADDING)).tolist()])
        self.firsts = firsts.tolist()
        self.words = np.empty(firsts[-1], np.int64)
        self.floats = self.words.view(np.float64)
        self.ends = np.empty(firsts[-1], np.int32)
        self.ends[firsts[:-1]] = text_firsts[:-1]
        self.text = np.empty(text_firsts[-1], np.uint8)
        _decode(spans.data, spans.spans, targets, encodings, firsts, self.words, self.floats, self.ends, self.text)

    def mixes_text_and_numbers(self, at: int) -> bool:
        return bool(self.encodings[at] & _TEXT and self.encodings[at] & ~_TEXT)

    def column(self, at: int, kind: str) -> pa.Array:
        """A column with one cell a row: lists if a row has several values or `kind` asks for lists."""
        is_list = self.max_lengths[at] > 1 or (kind in LIST_KINDS and self.encodings[at] != 1 << CELL)
        return _by_row(self._values(at, kind), self.offsets[at], is_list, kind)

    def _values(self, at: int, kind: str) -> pa.Array:
        encodings = self.encodings[at]
        first = self.firsts[at]
        count = int(self.offsets[at, -1])
        wants_numbers = "number" in kind
        if encodings & ~_TEXT:
            buffer = self.floats if encodings & _FLOATS else self.words
            values = pa.array(buffer[first : first + count])
            if not encodings & ~_SINGLES and not wants_numbers:  # an id is spelt by its stored type
                return values.cast(pa.float32())
            return values
        if not encodings and kind == "extra":
            return pa.nulls(0)
        buffers = [None, pa.py_buffer(self.ends[first:]), pa.py_buffer(self.text)]
        values = pa.Array.from_buffers(pa.binary(), count, buffers)
        if wants_numbers:
            with suppress(pa.ArrowInvalid):  # the encoder names the cell that is no number
                return values.cast(pa.float64())
        return values


def _by_row(values: pa.Array, offsets: np.ndarray, is_list: bool, kind: str) -> pa.Array:
    """Group a column's values into one cell a row: a list, or else the single value or a null."""
    if not is_list and len(values) == len(offsets) - 1:
        return values
    missing = offsets[1:] == offsets[:-1]
    if is_list:
        return pa.ListArray.from_arrays(offsets, values, mask=pa.array(missing) if kind == "numbers" else None)
    present = pa.py_buffer(np.packbits(~missing, bitorder="little"))
    return values.take(pa.Array.from_buffers(pa.int32(), len(missing), [present, pa.py_buffer(offsets)]))


@serial
def _number_keys(data: np.ndarray, spans: np.ndarray, slots: np.ndarray, ranges: np.ndarray) -> int:
    """Number the distinct keys, put the bytes of each in `ranges`, and return their count, or -1 for too many.

    `slots` is a hash table. A slot holds a key's 64-bit hash, which stands for the key, and its number from 1.
    """
    count = 0
    previous = -1
    number = 0
    for at in range(len(spans)):
        start, stop = int64(spans[at, KEY]), int64(spans[at, KEY_STOP])
        if start != previous:
            previous = start
            digest = uint64(stop - start) * _LENGTH_SALT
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
    """For each column, count its values by row in `lengths`, its encodings in `seen` and its text in `sizes`."""
    for at in range(len(spans)):
        column = targets[uint64(spans[at, KEY])]
        encoding = spans[at, ENCODING]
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
    """Write each span's values at its column's cursor: exactly as many as `_measure` counted."""
    for at in range(len(spans)):
        column = targets[uint64(spans[at, KEY])]
        encoding = spans[at, ENCODING]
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
                value |= (byte & 127) << min(shift, 63)
                shift += 7
                if byte < 128:
                    words[uint64(to)] = value
                    to += 1
                    value = shift = 0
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
                start += width
                to += 1
        if seen[column] & _FLOATS and not (_FLOATS | _TEXT) >> encoding & 1:  # integers in a column of floats
            for place in range(first, to):
                floats[place] = words[place]
        cursors[column] = to
