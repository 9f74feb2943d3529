"""Files of records that each start with their length. A split is a byte range, or the whole of a compressed file."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numba import int64

from rayrec.data.config import DataConfig
from rayrec.data.files import TYPICAL_COMPRESSION, InputFile
from rayrec.data.formats.base import Chunk, LazyChunk, Reader, even_split_sizes
from rayrec.data.formats.protobuf import varint
from rayrec.data.formats.spans import Scanner, Spans
from rayrec.errors import UserError
from rayrec.kernels.jit import serial
from rayrec.kernels.words import read32, read64

MAX_RECORD_BYTES = 2**26
_HEAD_BYTES = 2**16
_MAX_RECORDS = 2**16  # in a chunk


class Framing(NamedTuple):
    """Where a format puts a record's length, and what surrounds its payload."""

    header: int = 8  # bytes before the payload; 0 for a varint length
    length_at: int = 0  # the offset of the length in the header
    length_bytes: int = 8
    alignment: int = 1  # the payload is padded to a multiple of this
    trailer: int = 0  # bytes after the padded payload


@dataclass(frozen=True)
class Records:
    """Consecutive records in a buffer, with the offsets of each."""

    text: bytes
    offset: int  # of the text in the file
    bounds: np.ndarray  # record i takes up text[bounds[i] : bounds[i + 1]]
    starts: np.ndarray  # of the payloads
    stops: np.ndarray
    needed: int  # how long the text would have to be to hold one more record

    @classmethod
    def follow(cls, text: bytes, offset: int, framing: Framing, at: int = 0, limit: int = _MAX_RECORDS) -> "Records":
        """Find up to `limit` whole records in `text`, by following their lengths from offset `at`."""
        bounds, starts, stops = np.empty((3, min(limit, len(text)) + 2), np.int64)
        bounds[0] = at
        count = _follow(np.frombuffer(text, np.uint8), *framing, bounds, starts, stops)
        return cls(text, offset, bounds[: count + 1], starts[:count], stops[:count], int(bounds[count + 1]))

    def __len__(self) -> int:
        return len(self.starts)

    def part(self, first: int, last: int) -> "Records":
        """The records from `first` up to `last`, in a buffer of their own."""
        bounds = self.bounds[first : last + 1]
        shift = int(bounds[0])
        starts, stops = self.starts[first:last] - shift, self.stops[first:last] - shift
        return Records(self.text[shift : bounds[-1]], self.offset + shift, bounds - shift, starts, stops, 0)

    @property
    def places(self) -> np.ndarray:
        """The byte offset of each record in its file."""
        return self.offset + self.bounds[:-1]

    def payloads(self) -> Iterator[bytes]:
        return map(self.text.__getitem__, map(slice, self.starts.tolist(), self.stops.tolist()))

    def words(self, at: np.ndarray, dtype: str) -> np.ndarray:
        """The numbers of this type that start at these offsets of the text, which need not be aligned."""
        return np.ndarray(len(self.text) - np.dtype(dtype).itemsize + 1, dtype, self.text, strides=(1,))[at]

    def refuse(self, wrong: np.ndarray, reason: str) -> None:
        """Raise for the first record that the mask `wrong` marks, if there is one."""
        if wrong.any():
            raise UserError(f"The record at byte {self.places[wrong.argmax()]} is damaged: {reason}.")

    def verify_checksums(
        self, checksum: Callable[[bytes], int], header_bytes: int, payload_sums: np.ndarray, header_sums: np.ndarray
    ) -> None:
        """Refuse a record whose payload, or whose first `header_bytes`, do not have the stored checksum."""
        headers = self.words(self.bounds[:-1], f"V{header_bytes}").tolist()
        sums = {header: checksum(header) for header in set(headers)}
        wrong = np.fromiter(map(sums.__getitem__, headers), np.uint64, len(self)) != header_sums
        wrong |= np.fromiter(map(checksum, self.payloads()), np.uint64, len(self)) != payload_sums
        self.refuse(wrong, "its checksum does not match")

    def scan(self, scanner: Scanner, settings: Sequence[int], description: str) -> Spans:
        """Run a scanner over the payloads. `description` says in an error what a record should have been."""
        spans = Spans.scan(scanner, self.text, self.starts, self.stops, settings)
        self.refuse(spans.faults, f"it is not {description}")
        return replace(spans, offset=self.offset)


class FramedReader(Reader):
    """The base of readers of length-prefixed records. A place is a record's byte offset."""

    unit = "record"
    framing: Framing
    opening: re.Pattern[bytes] | None = None
    """How nearly every record starts. With it, a file can be entered in the middle."""

    def __init__(self, file: InputFile, config: DataConfig) -> None:
        self.file = file
        self.name = str(file)
        self.codec = file.codec()
        self.chunk_bytes = config.chunk_bytes
        self.data_start = 0
        first = next(self.first_records(), None)
        # How far to each side of a nominal border the start of a record is looked for.
        self.search_bytes = 8 * int(np.diff(first.bounds).max()) if first else 0
        self.split_bytes = (
            max(self.chunk_bytes, 16 * self.search_bytes) if self.opening and not self.codec else file.size
        )

    @abstractmethod
    def table(self, records: Records) -> pa.Table:
        """Decode the wanted columns of some records."""

    def split_sizes(self) -> list[int]:
        sizes = even_split_sizes(self.file.size, max(1, self.split_bytes))
        return [size * TYPICAL_COMPRESSION for size in sizes] if self.codec else sizes

    def chunks(self, split: int) -> Iterator[Chunk]:
        return map(self._chunk, self.records_of(split))

    def _chunk(self, records: Records) -> Chunk:
        return LazyChunk(lambda: self.table(records), records.places.tolist(), int(records.bounds[-1]))

    def first_records(self) -> Iterator[Records]:
        """The records from the start of the file, in small reads."""
        return self._records(self.data_start, None, _HEAD_BYTES)

    def records_of(self, split: int) -> Iterator[Records]:
        """The records of a split. They must end exactly where the next split starts, so none drops out unnoticed."""
        start = self._border(split * self.split_bytes) if split else self.data_start
        later_borders = map(self._border, range((split + 1) * self.split_bytes, self.file.size, self.split_bytes))
        if start is None:
            return iter(())
        return self._records(start, next(filter(None, later_borders), None), self.chunk_bytes)

    def line_numbers(self, places: Sequence[int]) -> list[int]:
        if not places:
            return []
        numbers: list[int] = []
        before = 0
        for records in self._records(self.data_start, places[-1] or None, self.chunk_bytes):
            here = places[len(numbers) : np.searchsorted(places, records.places[-1], side="right")]
            numbers += (before + 1 + np.searchsorted(records.places, here)).tolist()
            before += len(records)
            if len(numbers) == len(places):
                break
        return numbers + [before + 1] * (len(places) - len(numbers))

    def _border(self, near: int) -> int | None:
        """Where a record starts soon after `near`. If none is sure to, the split before takes this one's records.

        The records are followed from well before `near`: a false start soon fails or falls into step.
        """
        assert self.opening
        with self.file.reading(None) as stream:
            window = stream.read_at(
                min(2 * self.search_bytes, self.file.size - near + self.search_bytes), near - self.search_bytes
            )
        at = 0
        while (candidate := self.opening.search(window, at)) and candidate.start() < self.search_bytes:
            starts = Records.follow(window, 0, self.framing, candidate.start()).bounds[:-1]
            starts = starts[starts >= self.search_bytes][:3].tolist()
            if len(starts) == 3 and all(self.opening.match(window, start) for start in starts):
                return near - self.search_bytes + starts[0]
            at = candidate.start() + 1
        return None

    def _records(self, start: int, stop: int | None, read_bytes: int) -> Iterator[Records]:
        """The records between two offsets, or to the end of the file, read about `read_bytes` at a time.

        A length field never decides how much is read, so a damaged one cannot exhaust the memory.
        """
        if not stop:
            stop = None if self.codec else self.file.size
        with self.file.reading(self.codec, lambda: start) as stream:
            if self.codec:
                stream.read(start)
            else:
                stream.seek(start)
            text = b""
            needed = 1
            while start != stop:
                if needed > len(text):
                    wanted = max(read_bytes, len(text))
                    remaining = stop - start - len(text) if stop else 2**62
                    more = b""
                    if needed <= min(len(text) + remaining, MAX_RECORD_BYTES):
                        more = stream.read(remaining if remaining < 1.5 * wanted else wanted)
                    if not more:
                        if text or stop:
                            raise UserError(self._cut_message(start, needed))
                        return
                    text += more
                records = Records.follow(text, start, self.framing)
                used = int(records.bounds[-1])
                text = text[used:]
                start += used
                needed = records.needed - used
                if len(records):
                    yield records

    def _cut_message(self, start: int, needed: int) -> str:
        reason = f"over the limit of {MAX_RECORD_BYTES // 2**20} MiB" if needed > MAX_RECORD_BYTES else "not all there"
        unpacked = " of its unpacked content" if self.codec else ""
        return f"{self.name} is cut short or damaged: the record at byte {start}{unpacked} is {reason}."


@serial
def _follow(
    data: np.ndarray,
    header: int,
    length_at: int,
    length_bytes: int,
    alignment: int,
    trailer: int,
    bounds: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
) -> int:
    """Fill in the offsets of the whole records from `bounds[0]` on, and return their number.

    The bound after the last of them is where the next, incomplete record would end.
    """
    for count in range(len(bounds) - 1):
        at = bounds[count]
        length = int64(0)
        start = at + header
        if not header:
            length, start = varint(data, at, len(data))
            if start < 0:
                start = len(data) + 1 if at + 10 > len(data) else at + 2 * MAX_RECORD_BYTES
        elif start <= len(data):
            length = int64(read64(data, at + length_at) if length_bytes == 8 else read32(data, at + length_at))
        if not 0 <= length <= MAX_RECORD_BYTES:
            length = MAX_RECORD_BYTES + 1
        starts[count] = start
        stops[count] = start + length
        bounds[count + 1] = start + ((length + alignment - 1) & -alignment) + trailer
        if bounds[count + 1] > len(data):
            return count
    return len(bounds) - 2
