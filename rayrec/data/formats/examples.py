"""TFRecord and OFRecord: each record is a protobuf map from names to lists."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numba import int64

from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile
from rayrec.data.formats.frames import FramedReader, Framing, Records
from rayrec.data.formats.keyed import Keys
from rayrec.data.formats.protobuf import DELIMITED, add_repeated, field
from rayrec.data.formats.spans import BYTES, FAULT, FLOAT32, FLOAT64, NOTHING, VARINTS, ZERO, Spans, add
from rayrec.data.rows import Columns
from rayrec.errors import UserError
from rayrec.kernels.jit import inlined, serial

_CRC_MASK = np.uint32(0xA282EAD8)
_FIRST = int64(1)


class ExampleReader(FramedReader):
    """Records that name their columns."""

    def __init__(self, file: InputFile, columns: Columns, config: DataConfig) -> None:
        super().__init__(file, config)
        self.keys = Keys(self._first_spans(), columns, config, self.name)
        self.present = self.keys.present

    @abstractmethod
    def spans(self, records: Records) -> Spans: ...

    def table(self, records: Records) -> pa.Table:
        return self.keys.table(self.spans(records))

    def _first_spans(self) -> Iterator[Spans]:
        for records in self.first_records():
            try:
                spans = self.spans(records)
            except UserError as error:
                raise UserError(f"{self.name}: {error}") from None
            yield spans


class TFRecordReader(ExampleReader):
    framing = Framing(header=12, trailer=4)
    opening = re.compile(rb".{4}\0{4}.{4}\x0a", re.DOTALL)

    def spans(self, records: Records) -> Spans:
        from google_crc32c import value as crc32c

        stored = [unmasked(records.words(at, "<u4")) for at in (records.stops, records.starts - 4)]
        records.check_sums(crc32c, 8, *stored)
        return records.scan(_scan, [True, BYTES, FLOAT32, VARINTS], "a tf.train.Example")


class OFRecordReader(ExampleReader):
    framing = Framing()
    opening = re.compile(rb".{4}\0{4}\x0a", re.DOTALL)

    def spans(self, records: Records) -> Spans:
        records.refuse(records.starts == records.stops, "it is empty")
        return records.scan(_scan, [False, BYTES, FLOAT32, FLOAT64, VARINTS, VARINTS], "an OFRecord")


def unmasked(stored: np.ndarray) -> np.ndarray:
    """TFRecord stores each CRC-32C turned and shifted."""
    turned = stored - _CRC_MASK
    return turned << np.uint32(15) | turned >> np.uint32(17)


@serial
def _scan(
    data: np.ndarray, starts: np.ndarray, stops: np.ndarray, settings: np.ndarray, spans: np.ndarray, faults: np.ndarray
) -> int:
    """settings[0] says whether the map is wrapped in a message; settings[n] is the encoding of a Feature's field n."""
    count = ZERO
    for row in range(len(starts)):
        found, at, end = count, starts[row], stops[row]
        while at < end and found >= 0:
            number, wire, start, at = field(data, at, end) if settings[0] else (_FIRST, int64(DELIMITED), at, end)
            if not number or wire != DELIMITED:
                found = FAULT
            while number == 1 and start < at and found >= 0:  # number 2 would be a SequenceExample's lists
                inner, wire, entry, start = field(data, start, at)
                is_entry = inner == 1 and wire == DELIMITED
                found = _entry(data, entry, start, settings, spans, found, row) if is_entry else FAULT
        count, faults[row] = max(count, found), found < 0
    return count


@inlined
def _entry(data: np.ndarray, at: int, end: int, settings: np.ndarray, spans: np.ndarray, count: int, row: int) -> Any:
    key = key_stop = feature = feature_stop = at
    while at < end:
        number, wire, start, at = field(data, at, end)
        if wire != DELIMITED or not 0 < number <= 2:
            return FAULT
        if number == 1:
            key, key_stop = start, at
        else:
            feature, feature_stop = start, at
    before = count
    if feature < feature_stop:
        number, wire, start, stop = field(data, feature, feature_stop)
        if wire != DELIMITED or not 0 < number < len(settings) or stop != feature_stop:
            return FAULT
        count = add_repeated(data, start, stop, _FIRST, settings[number], spans, count, (row, key, key_stop))
    return add(spans, count, row, key, key_stop, NOTHING, at, at) if count == before else count
