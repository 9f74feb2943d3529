"""MindRecord, without its index. A split is a row group: scalars in a raw page, and arrays in a blob page."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numba import int64

from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile
from rayrec.data.formats.base import Chunk, LazyChunk, Reader, find_stored_names, with_empty_columns
from rayrec.data.formats.frames import Framing, Records
from rayrec.data.formats.spans import (
    BYTES,
    FAULT,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    INT64,
    KEY,
    ROW,
    VARINTS,
    WIDTHS,
    ZERO,
    add,
)
from rayrec.data.rows import Columns
from rayrec.errors import UserError
from rayrec.kernels.jit import inlined, serial
from rayrec.kernels.words import read8
from rayrec.upstream.formats.mindrecord_header import ByteRange, Header
from rayrec.upstream.formats.msgpack_scanner import big_endian, scan_maps

OPENING = re.compile(rb'.{4}\0{4}\{"', re.DOTALL)  # the header's length, then its JSON
_PACKED = VARINTS  # in the scanner's settings: integers of 1, 2, 4 or 8 bytes each
_ENCODINGS = {"bytes": BYTES, "string": BYTES, "int32": INT32, "int64": INT64, "float32": FLOAT32, "float64": FLOAT64}


class MindRecordReader(Reader):
    """Reads versions 2.0 and 3.0 of MindSpore's format. A place is a row's number."""

    def __init__(self, file: InputFile, columns: Columns, config: DataConfig) -> None:
        self.file = file
        self.name = str(file)
        self.codec = file.codec()
        self.columns = columns
        self.chunk_bytes = config.chunk_bytes
        with closing(_RangeReader(file, self.codec)) as ranges:
            header = Header.read(ranges.read, self.name)
        self.groups = header.groups()
        self.types = header.types
        self.blob_fields = header.blob_fields
        self.packs_integers = header.version != "2.0"
        self.present = list(self.types)
        self.stored_names = find_stored_names(columns, self.present, self.name, config.optional_columns)
        self.first_rows = [0, *accumulate(group.num_rows for group in self.groups)]
        end = max((byte_range.stop for group in self.groups for byte_range in (group.raw, group.blob)), default=0)
        if end > file.size and not self.codec:
            raise UserError(f"{self.name} is cut short or damaged: it ends at byte {file.size}, its pages at {end}.")

    def split_sizes(self) -> list[int]:
        sizes = [group.raw.size + group.blob.size for group in self.groups]
        return [sum(sizes)] if self.codec else sizes

    def chunks(self, split: int) -> Iterator[Chunk]:
        # Raw and blob pages alternate in the file, so each kind has a reader that only moves forward.
        with (
            closing(_RangeReader(self.file, self.codec)) as raw_pages,
            closing(_RangeReader(self.file, self.codec)) as blob_pages,
        ):
            group_numbers = range(len(self.groups)) if self.codec else [split]
            for number in group_numbers:
                group = self.groups[number]
                raw = self._read_records(raw_pages, group.raw, group.num_rows)
                blob = self._read_records(blob_pages, group.blob, group.num_rows)
                yield from self._group_chunks(raw, blob, self.first_rows[number])

    def _group_chunks(self, raw: Records, blob: Records, first_row: int) -> Iterator[Chunk]:
        """Cut a row group into chunks of about `chunk_bytes`."""
        bytes_before = raw.bounds + blob.bounds
        cuts = np.searchsorted(bytes_before, [*range(0, bytes_before[-1], self.chunk_bytes), bytes_before[-1]])
        for first, last in pairwise(np.unique(cuts).tolist()):
            decode = partial(self._table, raw.part(first, last), blob.part(first, last))
            nbytes = int(bytes_before[last] - bytes_before[first])
            yield LazyChunk(decode, range(first_row + first, first_row + last), nbytes)

    def _read_records(self, ranges: "_RangeReader", byte_range: ByteRange, count: int) -> Records:
        """The `count` length-prefixed records that must fill a part of a page exactly."""
        items = Records.follow(ranges.read(byte_range), byte_range.start, Framing(), limit=count)
        if len(items) != count or items.bounds[-1] != byte_range.size:
            raise UserError(
                f"{self.name} is damaged near byte {byte_range.start + items.bounds[-1]}: rows do not add up."
            )
        return items

    def _table(self, raw: Records, blob: Records) -> pa.Table:
        """Decode the wanted columns, given the raw and the blob record of each row."""
        in_blob = {name: field for name, field in self.stored_names.items() if field in self.blob_fields}
        columns = self._msgpack_columns(
            raw, {name: field for name, field in self.stored_names.items() if name not in in_blob}
        )
        if in_blob and any(self.types[field] not in _ENCODINGS for field in self.blob_fields):
            columns |= self._msgpack_columns(blob, in_blob)  # the earliest files, whose types are `number` and `array`
        elif in_blob:
            encodings = [_ENCODINGS[self.types[field]] for field in self.blob_fields]
            settings = [
                _PACKED if self.packs_integers and encoding in (INT32, INT64) else encoding for encoding in encodings
            ]
            spans = blob.scan(_scan, settings, "what the schema says")
            columns |= spans.columns(self.blob_fields, in_blob, self.columns)
        return with_empty_columns(pa.table({name: columns[name] for name in self.stored_names}), self.columns)

    def _msgpack_columns(self, items: Records, fields: dict[str, str]) -> dict[str, pa.Array]:
        if not fields:
            return {}
        spans = items.scan(scan_maps, (), "a msgpack map")
        names = spans.number_keys()
        if unknown := [key for key, name in enumerate(names) if name not in self.types]:
            rows = spans.spans[spans.spans[:, KEY] == unknown[0], ROW]
            items.refuse(np.arange(len(items)) == rows[0], "it has a field that the schema lacks")
        return spans.columns(names, fields, self.columns)


class _RangeReader:
    """Reads byte ranges of a file. A compressed one is decompressed once, as long as they come in order."""

    def __init__(self, file: InputFile, codec: str | None) -> None:
        self.file = file
        self.codec = codec
        self.opened = ExitStack()
        self.position = 2**63  # past every range, so that the first read opens the stream

    def close(self) -> None:
        self.opened.close()

    def read(self, byte_range: ByteRange) -> bytes:
        content = b""
        if self.codec:
            content = self._decompress(byte_range)
        elif byte_range.stop <= self.file.size:
            with self.file.reading(None) as stream:
                content = stream.read_at(byte_range.size, byte_range.start)
        if len(content) < byte_range.size:
            raise UserError(f"{self.file} is cut short or damaged: it ends before byte {byte_range.stop}.")
        return content

    def _decompress(self, byte_range: ByteRange) -> bytes:
        with self.file.explaining(lambda: self.position):
            if byte_range.start < self.position:
                self.close()
                self.stream = self.opened.enter_context(self.file.stream(self.codec))
                self.position = 0
            for _skipped in self._read_until(byte_range.start):
                pass
            return b"".join(self._read_until(byte_range.stop))

    def _read_until(self, stop: int) -> Iterator[bytes]:
        while self.position < stop and (block := self.stream.read(min(stop - self.position, 2**20))):
            self.position += len(block)
            yield block


@serial
def _scan(
    data: np.ndarray, starts: np.ndarray, stops: np.ndarray, settings: np.ndarray, spans: np.ndarray, faults: np.ndarray
) -> int:
    """The `Scanner` of blobs. `settings` are the fields' encodings. If there are several, each follows its length."""
    count = ZERO
    for row in range(len(starts)):
        new_count = count
        at = starts[row]
        end = stops[row]
        for key in range(len(settings)):
            size = end - at
            encoding = settings[key]
            if len(settings) > 1:
                size = big_endian(data, at, at + 8) if at + 8 <= end else FAULT
                at += 8
            if new_count < 0 or not 0 <= size <= end - at or size % WIDTHS[encoding]:
                new_count = FAULT
            elif encoding == _PACKED:
                new_count = _scan_packed(data, at, at + size, spans, new_count, row, key)
            else:
                new_count = add(spans, new_count, row, key, key, encoding, at, at + size)
            at = at + size if new_count >= 0 else end
        faults[row] = new_count < 0 or at != end
        count = count if faults[row] else new_count
    return count


@inlined
def _scan_packed(data: np.ndarray, start: int, end: int, spans: np.ndarray, count: int, row: int, key: int) -> Any:
    """Add the spans of a packed list of integers. Returns the new number of spans, or FAULT.

    The list is a count, two bits for the width of each value, and the values. Neighbours of one width share a span.
    """
    length = big_endian(data, start, start + 4) if start + 4 <= end else FAULT
    first = at = start + 4 + (length + 3) // 4
    if length < 0 or at + length > end:
        return FAULT
    last_code = ZERO
    for number in range(length):
        code = int64(read8(data, start + 4 + (number >> 2))) >> (6 - 2 * (number & 3)) & 3
        if code != last_code and first < at:
            count = add(spans, count, row, key, key, INT8 + last_code, first, at)
            first = at
        at += 1 << code
        last_code = code
    return add(spans, count, row, key, key, INT8 + last_code, first, at) if at == end else FAULT
