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
from rayrec.data.formats.base import Chunk, LazyChunk, Reader
from rayrec.data.formats.protobuf import varint
from rayrec.data.formats.spans import Scanner, Spans
from rayrec.errors import UserError
from rayrec.kernels.jit import serial
from rayrec.kernels.words import read32, read64

MAX_RECORD_BYTES = 2**26
_HEAD_BYTES = 2**16
_MAX_RECORDS = 2**16  # in a chunk


class Framing(NamedTuple):
    header: int = 8  # bytes before the payload; 0 for a varint length
    length_at: int = 0
    length_bytes: int = 8
    alignment: int = 1  # the payload is padded to a multiple of this
    trailer: int = 0


@dataclass(frozen=True)
class Records:
    text: bytes
    offset: int  # of the text in the file
    bounds: np.ndarray  # record i takes up text[bounds[i] : bounds[i + 1]]
    starts: np.ndarray  # of the payloads
    stops: np.ndarray
    needed: int  # how long the text would have to be to hold one more record

    @classmethod
    def follow(cls, text: bytes, offset: int, framing: Framing, at: int = 0, limit: int = _MAX_RECORDS) -> "Records":
        """The whole records from `at` on."""
        bounds, starts, stops = np.empty((3, min(limit, len(text)) + 2), np.int64)
        bounds[0] = at
        count = _follow(np.frombuffer(text, np.uint8), *framing, bounds, starts, stops)
        return cls(text, offset, bounds[: count + 1], starts[:count], stops[:count], int(bounds[count + 1]))

    def __len__(self) -> int:
        return len(self.starts)

    def part(self, first: int, last: int) -> "Records":
        bounds = self.bounds[first : last + 1]
        shift = int(bounds[0])
        starts, stops = self.starts[first:last] - shift, self.stops[first:last] - shift
        return Records(self.text[shift : bounds[-1]], self.offset + shift, bounds - shift, starts, stops, 0)

    @property
    def places(self) -> np.ndarray:
        return self.offset + self.bounds[:-1]

    def payloads(self) -> Iterator[bytes]:
        return map(self.text.__getitem__, map(slice, self.starts.tolist(), self.stops.tolist()))

    def words(self, at: np.ndarray, dtype: str) -> np.ndarray:
        """The numbers that lie at these places of the text."""
        return np.ndarray(len(self.text) - np.dtype(dtype).itemsize + 1, dtype, self.text, strides=(1,))[at]

    def refuse(self, wrong: np.ndarray, reason: str) -> None:
        if wrong.any():
            raise UserError(f"The record at byte {self.places[wrong.argmax()]} is damaged: {reason}.")

    def check_sums(
        self, checksum: Callable[[bytes], int], size: int, stored: np.ndarray, of_lengths: np.ndarray
    ) -> None:
        """Each payload has the sum `stored`, and the first `size` bytes of each record the sum `of_lengths`."""
        heads = self.words(self.bounds[:-1], f"V{size}").tolist()
        sums = {head: checksum(head) for head in set(heads)}
        wrong = np.fromiter(map(sums.__getitem__, heads), np.uint64, len(self)) != of_lengths
        wrong |= np.fromiter(map(checksum, self.payloads()), np.uint64, len(self)) != stored
        self.refuse(wrong, "its checksum does not match")

    def scan(self, scanner: Scanner, settings: Sequence[int], what: str) -> Spans:
        spans = Spans.scan(scanner, self.text, self.starts, self.stops, settings)
        self.refuse(spans.faults, f"it is not {what}")
        return replace(spans, offset=self.offset)


class FramedReader(Reader):
    unit = "record"
    framing: Framing
    opening: re.Pattern[bytes] | None = None
    """How nearly every record starts. With it, a file can be entered in the middle."""

    def __init__(self, file: InputFile, config: DataConfig) -> None:
        self.file, self.name, self.codec, self.chunk_bytes = file, str(file), file.codec(), config.chunk_bytes
        self.data_start = 0
        first = next(self.first_records(), None)
        self.reach = 8 * int(np.diff(first.bounds).max()) if first else 0  # of the search for a border
        self.split_bytes = max(self.chunk_bytes, 16 * self.reach) if self.opening and not self.codec else file.size

    @abstractmethod
    def table(self, records: Records) -> pa.Table: ...

    def split_sizes(self) -> list[int]:
        whole, rest = divmod(self.file.size, max(1, self.split_bytes))
        return [self.split_bytes * (TYPICAL_COMPRESSION if self.codec else 1)] * whole + [rest] * (rest > 0)

    def chunks(self, split: int) -> Iterator[Chunk]:
        return map(self._chunk, self.records_of(split))

    def _chunk(self, records: Records) -> Chunk:
        return LazyChunk(lambda: self.table(records), records.places.tolist(), int(records.bounds[-1]))

    def first_records(self) -> Iterator[Records]:
        return self._records(self.data_start, None, _HEAD_BYTES)

    def records_of(self, split: int) -> Iterator[Records]:
        """A split must end exactly where the next one starts, so no damage makes a record drop out unnoticed."""
        start = self._border(split * self.split_bytes) if split else self.data_start
        later = map(self._border, range((split + 1) * self.split_bytes, self.file.size, self.split_bytes))
        return iter(()) if start is None else self._records(start, next(filter(None, later), None), self.chunk_bytes)

    def line_numbers(self, places: Sequence[int]) -> list[int]:
        numbers: list[int] = []
        before = 0
        for records in self._records(self.data_start, places[-1] or None, self.chunk_bytes) if places else ():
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
            window = stream.read_at(min(2 * self.reach, self.file.size - near + self.reach), near - self.reach)
        at = 0
        while (found := self.opening.search(window, at)) and found.start() < self.reach:
            starts = Records.follow(window, 0, self.framing, found.start()).bounds[:-1]
            starts = starts[starts >= self.reach][:3].tolist()
            if len(starts) == 3 and all(self.opening.match(window, start) for start in starts):
                return near - self.reach + starts[0]
            at = found.start() + 1
        return None

    def _records(self, start: int, stop: int | None, size: int) -> Iterator[Records]:
        """Reads about `size` bytes at a time. A length field never decides how much is asked for."""
        stop = stop or (None if self.codec else self.file.size)
        with self.file.reading(self.codec, lambda: start) as stream:
            stream.read(start) if self.codec else stream.seek(start)
            text, needed = b"", 1
            while start != stop:
                if needed > len(text):
                    wanted, left = max(size, len(text)), stop - start - len(text) if stop else 2**62
                    fits = needed <= min(len(text) + left, MAX_RECORD_BYTES)
                    if not (more := stream.read(left if left < 1.5 * wanted else wanted) if fits else b""):
                        if text or stop:
                            raise UserError(self._cut_message(start, needed))
                        return
                    text += more
                records = Records.follow(text, start, self.framing)
                used = int(records.bounds[-1])
                text, start, needed = text[used:], start + used, records.needed - used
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
    for count in range(len(bounds) - 1):
        at = bounds[count]
        length, start = int64(0), at + header
        if not header:
            length, start = varint(data, at, len(data))
            if start < 0:
                start = len(data) + 1 if at + 10 > len(data) else at + 2 * MAX_RECORD_BYTES
        elif start <= len(data):
            length = int64(read64(data, at + length_at) if length_bytes == 8 else read32(data, at + length_at))
        if not 0 <= length <= MAX_RECORD_BYTES:
            length = MAX_RECORD_BYTES + 1
        starts[count], stops[count] = start, start + length
        bounds[count + 1] = start + ((length + alignment - 1) & -alignment) + trailer
        if bounds[count + 1] > len(data):
            return count
    return len(bounds) - 2
