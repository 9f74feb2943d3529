"""Binary records that name their columns, and the scanner of protobuf maps from names to lists of values."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numba import int64

from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile
from rayrec.data.formats.frames import FramedReader, Records
from rayrec.data.formats.keyed import KeyedColumns
from rayrec.data.formats.protobuf import DELIMITED, add_repeated, field
from rayrec.data.formats.spans import FAULT, NOTHING, ZERO, Spans, add
from rayrec.data.rows import Columns
from rayrec.errors import UserError
from rayrec.kernels.jit import inlined, serial

_FIELD_1 = int64(1)


class ExampleReader(FramedReader):
    """The base of readers whose records name their columns. A subclass gives the framing and `spans`."""

    def __init__(self, file: InputFile, columns: Columns, config: DataConfig) -> None:
        super().__init__(file, config)
        self.keys = KeyedColumns(self._first_spans(), columns, config, self.name)
        self.present = self.keys.present

    @abstractmethod
    def spans(self, records: Records) -> Spans:
        """Check the records, and find their keys and values."""

    def table(self, records: Records) -> pa.Table:
        return self.keys.table(self.spans(records))

    def _first_spans(self) -> Iterator[Spans]:
        for records in self.first_records():
            try:
                spans = self.spans(records)
            except UserError as error:
                raise UserError(f"{self.name}: {error}") from None
            yield spans


def scan_feature_maps(records: Records, encodings: Sequence[int], description: str, *, wrapped: bool) -> Spans:
    """Find the values in records that are each a protobuf `map<string, Feature>`.

    `encodings` has one item for each field of a Feature, in the order of their numbers. A `wrapped` map is field 1 of
    an outer message. `description` says in an error what a record should have been.
    """
    return records.scan(_scan, [wrapped, *encodings], description)


@serial
def _scan(
    data: np.ndarray, starts: np.ndarray, stops: np.ndarray, settings: np.ndarray, spans: np.ndarray, faults: np.ndarray
) -> int:
    """The `Scanner` of feature maps.

    `settings[0]` says whether the map is wrapped in a message, and `settings[n]` is the encoding of a Feature's field
    n.
    """
    count = ZERO
    for row in range(len(starts)):
        new_count = count
        at = starts[row]
        end = stops[row]
        while at < end and new_count >= 0:
            number, wire, start, at = field(data, at, end) if settings[0] else (_FIELD_1, int64(DELIMITED), at, end)
            if not number or wire != DELIMITED:
                new_count = FAULT
            while number == 1 and start < at and new_count >= 0:  # number 2 would be a SequenceExample's lists
                inner, wire, entry, start = field(data, start, at)
                is_entry = inner == 1 and wire == DELIMITED
                new_count = _scan_entry(data, entry, start, settings, spans, new_count, row) if is_entry else FAULT
        count = max(count, new_count)
        faults[row] = new_count < 0
    return count


@inlined
def _scan_entry(
    data: np.ndarray, at: int, end: int, settings: np.ndarray, spans: np.ndarray, count: int, row: int
) -> Any:
    """Add the spans of one entry of the map. Returns the new number of spans, or FAULT."""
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
        count = add_repeated(data, start, stop, _FIELD_1, settings[number], spans, count, (row, key, key_stop))
    return add(spans, count, row, key, key_stop, NOTHING, at, at) if count == before else count
