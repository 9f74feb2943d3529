"""MindRecord, without its index. A split is a row group: scalars in a raw page, and arrays in a blob page."""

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
from rayrec.data.formats.base import Chunk, LazyChunk, Reader, find_columns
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
from rayrec.upstream.formats.mindrecord_header import Header, Stretch
from rayrec.upstream.formats.msgpack import big_endian, scan_maps

_PACKED = VARINTS  # in the scanner's settings: integers of 1, 2, 4 or 8 bytes each
_ENCODINGS = {"bytes": BYTES, "string": BYTES, "int32": INT32, "int64": INT64, "float32": FLOAT32, "float64": FLOAT64}


class MindRecordReader(Reader):
    def __init__(self, file: InputFile, columns: Columns, config: DataConfig) -> None:
        self.file, self.name, self.codec = file, str(file), file.codec()
        self.columns, self.chunk_bytes = columns, config.chunk_bytes
        with closing(_Cursor(file, self.codec)) as cursor:
            header = Header.read(cursor.read, self.name)
        self.groups, self.types, self.blob_fields = header.groups(), header.types, header.blob_fields
        self.packs_integers = header.version != "2.0"
        self.present = list(self.types)
        self.stored = {name: self.present[at] for name, at in find_columns(columns, self.present, self.name).items()}
        self.first_rows = [0, *accumulate(group.num_rows for group in self.groups)]
        end = max((sum(stretch) for group in self.groups for stretch in (group.raw, group.blob)), default=0)
        if end > file.size and not self.codec:
            raise UserError(f"{self.name} is cut short or damaged: it ends at byte {file.size}, its pages at {end}.")

    def split_sizes(self) -> list[int]:
        sizes = [group.raw.size + group.blob.size for group in self.groups]
        return [sum(sizes)] if self.codec else sizes

    def chunks(self, split: int) -> Iterator[Chunk]:
        with closing(_Cursor(self.file, self.codec)) as raws, closing(_Cursor(self.file, self.codec)) as blobs:
            for number in range(len(self.groups)) if self.codec else [split]:
                group, first_row = self.groups[number], self.first_rows[number]
                raw, blob = self._items(raws, group.raw, group.num_rows), self._items(blobs, group.blob, group.num_rows)
                sizes = raw.bounds + blob.bounds
                cuts = np.searchsorted(sizes, [*range(0, sizes[-1], self.chunk_bytes), sizes[-1]])
                for first, last in pairwise(np.unique(cuts).tolist()):
                    decode = partial(self._table, raw.part(first, last), blob.part(first, last))
                    yield LazyChunk(decode, range(first_row + first, first_row + last), int(sizes[last] - sizes[first]))

    def _items(self, cursor: "_Cursor", stretch: Stretch, count: int) -> Records:
        items = Records.follow(cursor.read(stretch), stretch.start, Framing(), limit=count)
        if len(items) != count or items.bounds[-1] != stretch.size:
            raise UserError(f"{self.name} is damaged near byte {stretch.start + items.bounds[-1]}: rows do not add up.")
        return items

    def _table(self, raw: Records, blob: Records) -> pa.Table:
        in_blob = {name: field for name, field in self.stored.items() if field in self.blob_fields}
        columns = self._unpacked(raw, {name: field for name, field in self.stored.items() if name not in in_blob})
        if in_blob and any(self.types[field] not in _ENCODINGS for field in self.blob_fields):
            columns |= self._unpacked(blob, in_blob)  # the earliest files, whose types are `number` and `array`
        elif in_blob:
            encodings = [_ENCODINGS[self.types[field]] for field in self.blob_fields]
            settings = [_PACKED if self.packs_integers and each in (INT32, INT64) else each for each in encodings]
            spans = blob.scan(_scan, settings, "what the schema says")
            columns |= spans.columns(self.blob_fields, in_blob, self.columns)
        return pa.table({name: columns[name] for name in self.columns})

    def _unpacked(self, items: Records, fields: dict[str, str]) -> dict[str, pa.Array]:
        if not fields:
            return {}
        spans = items.scan(scan_maps, (), "a msgpack map")
        names = spans.number_keys()
        if unknown := [key for key, name in enumerate(names) if name not in self.types]:
            rows = spans.spans[spans.spans[:, KEY] == unknown[0], ROW]
            items.refuse(np.arange(len(items)) == rows[0], "it has a field that the schema lacks")
        return spans.columns(names, fields, self.columns)


class _Cursor:
    """Reads stretches of a file. A compressed one is unpacked once, as long as they come in order."""

    def __init__(self, file: InputFile, codec: str | None) -> None:
        self.file, self.codec, self.opened, self.position = file, codec, ExitStack(), 2**63

    def close(self) -> None:
        self.opened.close()

    def read(self, stretch: Stretch) -> bytes:
        if not self.codec:
            with self.file.reading(None) as stream:
                pieces = [stream.read_at(stretch.size, stretch.start)] if sum(stretch) <= self.file.size else []
        else:
            with self.file.explaining(lambda: self.position):
                if stretch.start < self.position:
                    self.close()
                    self.stream, self.position = self.opened.enter_context(self.file.stream(self.codec)), 0
                for _ in self._pieces(stretch.start):
                    pass
                pieces = list(self._pieces(sum(stretch)))
        if len(content := b"".join(pieces)) < stretch.size:
            raise UserError(f"{self.file} is cut short or damaged: it ends before byte {sum(stretch)}.")
        return content

    def _pieces(self, stop: int) -> Iterator[bytes]:
        while self.position < stop and (piece := self.stream.read(min(stop - self.position, 2**20))):
            self.position += len(piece)
            yield piece


@serial
def _scan(
    data: np.ndarray, starts: np.ndarray, stops: np.ndarray, settings: np.ndarray, spans: np.ndarray, faults: np.ndarray
) -> int:
    """`settings` are the encodings of the fields. Where there are several, each follows its length."""
    count = ZERO
    for row in range(len(starts)):
        found, at, end = count, starts[row], stops[row]
        for key in range(len(settings)):
            size, encoding = end - at, settings[key]
            if len(settings) > 1:
                size, at = big_endian(data, at, at + 8) if at + 8 <= end else FAULT, at + 8
            if found < 0 or not 0 <= size <= end - at or size % WIDTHS[encoding]:
                found = FAULT
            elif encoding == _PACKED:
                found = _packed(data, at, at + size, spans, found, row, key)
            else:
                found = add(spans, found, row, key, key, encoding, at, at + size)
            at = at + size if found >= 0 else end
        faults[row] = found < 0 or at != end
        count = count if faults[row] else found
    return count


@inlined
def _packed(data: np.ndarray, start: int, end: int, spans: np.ndarray, count: int, row: int, key: int) -> Any:
    """A count, two bits for the width of each value, and the values. Neighbours of one width share a span."""
    length = big_endian(data, start, start + 4) if start + 4 <= end else FAULT
    first = at = start + 4 + (length + 3) // 4
    if length < 0 or at + length > end:
        return FAULT
    last_code = ZERO
    for number in range(length):
        code = int64(read8(data, start + 4 + (number >> 2))) >> (6 - 2 * (number & 3)) & 3
        if code != last_code and first < at:
            count, first = add(spans, count, row, key, key, INT8 + last_code, first, at), at
        at, last_code = at + (1 << code), code
    return add(spans, count, row, key, key, INT8 + last_code, first, at) if at == end else FAULT
