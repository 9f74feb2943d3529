"""The protobuf files of PaddlePaddle v1: a header that lists the slots, then samples. A file is one split.

The scanner is compiled because the protobuf library makes a Python object of each slot, which is far too slow to feed a
training step.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile
from rayrec.data.formats.base import (
    Chunk,
    LazyChunk,
    find_stored_names,
    numbered_slots,
    optional_advice,
    with_empty_columns,
)
from rayrec.data.formats.frames import MAX_RECORD_BYTES, FramedReader, Framing, Records
from rayrec.data.formats.protobuf import DELIMITED, VARINT, add_repeated, field, varint
from rayrec.data.formats.spans import BYTES, FAULT, FLOAT32, KEY, ROW, VARINTS, ZERO, Spans, add
from rayrec.data.rows import Columns
from rayrec.errors import UserError
from rayrec.kernels.jit import inlined, serial

OPENING = re.compile(rb"[\x80-\xff]{0,2}[\x00-\x7f]\x0a[\x04-\x08]\x08[\x00-\x06]\x10")
SEQUENCE = "sequence"
_SLOT_DEF = re.compile(rb"\x0a[\x04-\x08]\x08([\x00-\x06])\x10([\x80-\xff]{0,4}[\x00-\x7f])")
_DENSE, _SPARSE, _WEIGHTED, _INDEX, _SHAPED_DENSE, _INDEXES, _STRING = range(7)  # the types of slot
_VECTORS, _IDS, _ID_LISTS, _SUBSEQUENCES = 2, 3, 4, 5  # a sample's fields
# The parts of a slot, each of which can be a column. All but the last are a VectorSlot's field numbers less 1.
_VALUES, _MEMBERS, _DIMS, _TEXT, _LENGTHS = range(5)
_PARTS = 5
_ENCODINGS = np.array([FLOAT32, VARINTS, VARINTS, BYTES])
_SUFFIXES = {
    _DENSE: {_VALUES: ""},
    _SPARSE: {_MEMBERS: "", _LENGTHS: "_lengths"},
    _WEIGHTED: {_MEMBERS: "", _VALUES: "_values"},
    _INDEX: {_MEMBERS: ""},
    _SHAPED_DENSE: {_VALUES: "", _DIMS: "_shape"},
    _INDEXES: {_MEMBERS: "", _DIMS: "_shape"},
    _STRING: {_TEXT: ""},
}
_NO_ID = 2**32 - 1  # -1 as a uint32


class PaddleProtoReader(FramedReader):
    """Reads a row for each sample, or for each sequence of samples if they are joined."""

    framing = Framing(header=0)

    def __init__(self, file: InputFile, columns: Columns, config: DataConfig) -> None:
        super().__init__(file, config)
        self.columns = columns
        self.joins_sequences = config.join_sequences or "list" in columns.values()
        self._read_header()
        samples = next(self.first_records(), None)
        if samples and not _beginnings(samples)[0]:
            raise UserError(f"{self.name} is damaged: its first sample, at byte {self.data_start}, begins no sequence.")
        slot_names = config.first_columns(len(self.types)) or config.columns or numbered_slots(len(self.types))
        if len(slot_names) != len(self.types):
            advice = optional_advice(slot_names[-1]) if len(slot_names) > len(self.types) else "Name each, in order."
            raise UserError(
                f"{self.name} has {len(self.types)} slots, but data.columns names {len(slot_names)}. {advice}"
            )
        self.key_names = _key_names(slot_names, self.types)
        available = [name for name in self.key_names if name]
        if SEQUENCE not in slot_names:
            available.append(SEQUENCE)
        self.stored_names = find_stored_names(columns, available, self.name, config.optional_columns)
        if samples and not columns:  # of the columns that describe a slot or a sequence, only those in use are listed
            used = {self.key_names[key] for key in np.unique(self._spans(samples).spans[:, KEY])} | set(slot_names)
            if not _beginnings(samples).all():
                used.add(SEQUENCE)
            self.present = [name for name in available if name in used]

    def _read_header(self) -> None:
        """Take each slot's type and size from the first record, and move `data_start` past it."""
        first = next(self.first_records(), None)
        header = next(first.payloads()) if first else b""
        slots = _SLOT_DEF.findall(header)
        self.types = [kind[0] for kind, _ in slots]
        indexes_come_last = self.types == sorted(self.types, key=lambda kind: kind in (_INDEX, _INDEXES))
        if not first or not slots or _SLOT_DEF.sub(b"", header) or not indexes_come_last:
            raise UserError(f"{self.name} is not Paddle's proto format, or its header at byte 0 is damaged.")
        self.dims = [sum((byte & 127) << 7 * at for at, byte in enumerate(dim)) for _, dim in slots]  # varints
        self.data_start = int(first.bounds[1])

    def chunks(self, split: int) -> Iterator[Chunk]:
        first_sequence = 0
        blocks = self._whole_sequences() if self.joins_sequences else self.records_of(split)
        for records in blocks:
            begins = _beginnings(records)
            places = records.places[begins] if self.joins_sequences else records.places
            yield LazyChunk(partial(self.table, records, first_sequence), places.tolist(), int(records.bounds[-1]))
            first_sequence += int(begins.sum())

    def table(self, records: Records, first_sequence: int = 0) -> pa.Table:
        spans = self._spans(records)
        sequences = np.cumsum(_beginnings(records)) - 1
        if self.joins_sequences:
            spans.spans[:, ROW] = sequences[spans.spans[:, ROW]]
            sequences = np.arange(sequences[-1] + 1)
            spans = replace(spans, faults=spans.faults[: len(sequences)])
        slots = {name: stored for name, stored in self.stored_names.items() if stored in self.key_names}
        arrays = spans.columns(self.key_names, slots, self.columns)
        stored = {name: arrays[name] if name in slots else first_sequence + sequences for name in self.stored_names}
        return with_empty_columns(pa.table(stored), self.columns)

    def _spans(self, records: Records) -> Spans:
        return records.scan(_scan, [*self.types, *self.dims], "a sample of the slots that the header lists")

    def _whole_sequences(self) -> Iterator[Records]:
        """The file's samples, in blocks that never cut a sequence."""
        text = b""
        offset = self.data_start
        for records in self.records_of(0):
            begins = np.flatnonzero(_beginnings(records))
            cut = int(records.bounds[begins[-1]]) if len(begins) else 0
            if len(begins) and (whole := text + records.text[:cut]):
                yield Records.follow(whole, offset, self.framing, limit=len(whole))
                text = b""
                offset += len(whole)
            text += records.text[cut : records.bounds[-1]]
            if len(text) > MAX_RECORD_BYTES:
                raise UserError(f"{self.name}: the sequence at byte {offset} is over {MAX_RECORD_BYTES // 2**20} MiB.")
        if text:
            yield Records.follow(text, offset, self.framing, limit=len(text))


def _key_names(slot_names: list[str], types: list[int]) -> list[str]:
    """The column for each key of a span, which is `slot * _PARTS + part`. Empty where a slot has no such part."""
    names = [""] * (len(types) * _PARTS)
    for slot, (name, kind) in enumerate(zip(slot_names, types, strict=True)):
        for part, suffix in _SUFFIXES[kind].items():
            names[slot * _PARTS + part] = name + suffix
    return names


def _beginnings(records: Records) -> np.ndarray:
    """Whether each sample begins a sequence. It does unless it opens by setting field 1 to false."""
    data = np.frombuffer(records.text, np.uint8)
    last = len(records.text) - 1
    return (data[np.minimum(records.starts, last)] != 8) | (data[np.minimum(records.starts + 1, last)] != 0)


@serial
def _scan(
    data: np.ndarray, starts: np.ndarray, stops: np.ndarray, settings: np.ndarray, spans: np.ndarray, faults: np.ndarray
) -> int:
    """The `Scanner` of samples. `settings` are the slots' types, then their sizes."""
    count = ZERO
    for row in range(len(starts)):
        new_count = _scan_sample(data, starts[row], stops[row], settings, spans, count, row)
        if new_count < 0:  # the file will be refused, and each further sample could cost a search through all the slots
            for later in range(row, len(starts)):
                faults[later] = True
            break
        count = new_count
        faults[row] = False
    return count


@inlined
def _next_slot(slots: np.ndarray, slot: int, number: int) -> Any:
    """The first slot from `slot` on that a sample keeps in field `number`; the number of slots if there is none."""
    while slot < len(slots) // 2 and number != (
        _IDS if slots[slot] == _INDEX else _ID_LISTS if slots[slot] == _INDEXES else _VECTORS
    ):
        slot += 1
    return slot


@inlined
def _scan_sample(
    data: np.ndarray, at: int, end: int, slots: np.ndarray, spans: np.ndarray, count: int, row: int
) -> Any:
    """Add the spans of one sample, which must fill every slot. Returns the new number of spans, or FAULT."""
    num_slots = len(slots) // 2
    filled = 0
    slot = ZERO
    last_number = ZERO
    while at < end and count >= 0:
        number, wire, start, at = field(data, at, end)
        if not max(1, last_number) <= number <= _SUBSEQUENCES or wire not in (VARINT, DELIMITED):
            return FAULT
        if number != last_number:
            slot = ZERO
        last_number = number
        if number == _IDS:
            while start < at:
                value, stop = varint(data, start, at)
                slot = _next_slot(slots, slot, number)
                if stop < 0 or slot == num_slots or not (0 <= value < slots[num_slots + slot] or value == _NO_ID):
                    return FAULT
                if value != _NO_ID:
                    count = add(spans, count, row, slot * _PARTS + _MEMBERS, ZERO, VARINTS, start, stop)
                start = stop
                slot += 1
                filled += 1
        elif (wire == VARINT) != (number == 1):
            return FAULT
        elif number == _SUBSEQUENCES:
            first, wire, place, stop = field(data, start, at)
            owner = varint(data, place, stop)[0] if first == 1 and wire == VARINT else FAULT
            if not 0 <= owner < num_slots:
                return FAULT
            key = owner * _PARTS + _LENGTHS
            count = add_repeated(data, stop, at, first + 1, VARINTS, spans, count, (row, key, ZERO))
        elif number != 1:
            slot = _next_slot(slots, slot, number)
            if slot == num_slots:
                return FAULT
            count = _scan_vector(data, start, at, slots[slot], slots[num_slots + slot], spans, count, row, slot)
            slot += 1
            filled += 1
    return count if filled == num_slots else FAULT


@inlined
def _scan_vector(
    data: np.ndarray, at: int, end: int, kind: int, dim: int, spans: np.ndarray, count: int, row: int, slot: int
) -> Any:
    """Add the spans of one VectorSlot message, checked against its type and size. Returns as `_scan_sample` does."""
    num_values = num_ids = num_texts = 0
    while at < end:
        number, _, start, stop = field(data, at, end)
        if not 0 < number <= len(_ENCODINGS):
            return FAULT
        key = slot * _PARTS + number - 1
        count = add_repeated(data, at, stop, number, _ENCODINGS[number - 1], spans, count, (row, key, ZERO))
        if count < 0:
            return FAULT
        if number - 1 == _VALUES:
            num_values += (stop - start) // 4
        num_texts += number - 1 == _TEXT
        while number - 1 == _MEMBERS and start < stop:
            value, start = varint(data, start, stop)
            if start < 0 or not 0 <= value < dim:
                return FAULT
            num_ids += 1
        at = stop
    if kind in (_DENSE, _SHAPED_DENSE):
        fits = not num_ids and (num_values == dim or (kind == _SHAPED_DENSE and not dim))
    else:
        fits = num_values == (num_ids if kind == _WEIGHTED else 0)
    return count if fits and num_texts == (kind == _STRING) else FAULT
