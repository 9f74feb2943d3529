"""PaddleRec's text: slots as `name:value` or `id:slot` tokens, and MultiSlot, with a count before each slot."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numba import int64

from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile
from rayrec.data.formats.base import find_stored_names, fold, numbered_slots, with_empty_columns
from rayrec.data.formats.lines import KeyedLinesReader, LinesReader
from rayrec.data.formats.spans import BYTES, FAULT, LIST_KINDS, ZERO, Spans, add
from rayrec.data.rows import Columns
from rayrec.errors import UserError
from rayrec.kernels.jit import inlined, serial
from rayrec.kernels.words import read8

_SPACE, _COLON, _DIGIT_ZERO = b" :0"
_SLOT_LINE = re.compile(rb"\s*[\w.-]+:[^\s,;|]*(\s+[\w.-]+:[^\s,;|]*)+\s*")


def is_slot_text(lines: list[bytes], expected_columns: list[str]) -> bool:
    """Whether most lines are `name:value` tokens. They name their own columns, so the expected ones do not matter."""
    return 2 * sum(bool(_SLOT_LINE.fullmatch(line)) for line in lines) > len(lines)


def is_multislot_text(lines: list[bytes], expected_columns: list[str]) -> bool:
    """Whether nearly all lines parse into as many slots, none empty, and cannot be rows of one cell a column."""
    widths_of_a_table = (len(expected_columns), len(expected_columns) - 1)  # with and without the label
    if any(b"\t" in line for line in lines) or len(lines[0].split()) in widths_of_a_table:
        return False
    num_slots = [len(counts) if counts and all(counts) else 0 for counts in map(_slot_counts, lines)]
    return max(num_slots) > 1 and num_slots.count(max(num_slots)) >= 0.75 * len(num_slots)


class SlotReader(KeyedLinesReader):
    """Reads lines of `name:value` tokens. A name that comes several times makes a list."""

    names_come_last = False

    def spans(self, text: bytes, starts: np.ndarray, stops: np.ndarray) -> Spans:
        return Spans.scan(_scan_named, text, starts, stops, [self.names_come_last])

    def fault(self, line: bytes) -> str:
        token = next((token for token in line.split() if not re.match(rb"[^:]+:", token)), line)
        return f"{token[:60].decode(errors='replace')!r} should read name:value"


class IdSlotReader(SlotReader):
    """Reads lines of `id:slot` tokens, which is PaddleRec's older order. A slot's number is its column's name."""

    names_come_last = True
    described_as = "PaddleRec id:slot"

    def fault(self, line: bytes) -> str:
        token = next((token for token in line.split() if not re.match(rb"[^:]*:.", token)), line)
        return f"{token[:60].decode(errors='replace')!r} should read id:slot"


class MultiSlotReader(LinesReader):
    """Reads MultiSlot lines. Slots have no names, so the first line is matched with the config's columns."""

    def __init__(self, file: InputFile, columns: Columns, config: DataConfig) -> None:
        super().__init__(file, columns, config)
        lines = [line for line in self._head.splitlines() if line.strip()]
        del self._head
        if not lines:
            return
        if not (counts := next(filter(None, map(_slot_counts, lines)), None)):
            raise UserError(f"{self.name} is not MultiSlot: a line should give each slot's count, then its values.")
        numbered = numbered_slots(len(counts))
        if config.columns or set(map(fold, columns)) <= set(numbered):
            choices = [config.columns or numbered]
            while fewer := config.first_columns(len(choices[-1]) - 1):
                choices.append(fewer)
        else:
            choices = _paddlerec_orders(config.usual_columns or list(columns), columns, counts)
        for names in choices:
            if widths := _widths(counts, names, columns):
                break
        else:
            raise UserError(
                f"{self.name} has {len(counts)} slots with {sum(counts)} values in a line, and it is not clear which "
                "columns they are. Name each slot, in order, in data.columns, and any last ones that it lacks "
                "in data.optional_columns too."
            )
        self.present = names
        self.widths = widths
        self.stored_names = find_stored_names(columns, self.present, self.name, config.optional_columns)

    def spans(self, text: bytes, starts: np.ndarray, stops: np.ndarray) -> Spans:
        return Spans.scan(_scan_counted, text, starts, stops, self.widths)

    def table(self, spans: Spans) -> pa.Table:
        return with_empty_columns(pa.table(spans.columns(self.present, self.stored_names, self.columns)), self.columns)

    def fault(self, line: bytes) -> str:
        counts = _slot_counts(line)
        if not counts:
            return "the counts do not match the values that follow them"
        if len(counts) != len(self.widths):
            return f"the line has {len(counts)} slots, not {len(self.widths)}"
        slot = next((at for at, width in enumerate(self.widths) if width not in (1, counts[at])), 0)
        return f"slot {slot + 1} has {counts[slot]} values, not {self.widths[slot]}"


def _slot_counts(line: bytes) -> list[int] | None:
    """The number of values in each slot of a MultiSlot line. None if the line is not one."""
    tokens = line.split()
    counts = []
    at = 0
    while at < len(tokens) and tokens[at].isdigit() and len(tokens[at]) < 10:
        counts.append(int(tokens[at]))
        at += 1 + counts[-1]
    return counts if at == len(tokens) else None


def _paddlerec_orders(usual: list[str], kinds: Columns, counts: list[int]) -> list[list[str]]:
    """The orders of columns that fit these slots, if PaddleRec's Criteo reader wrote them.

    It writes the label, the ids, and the dense values in one last slot. Rows to be scored may lack the label. `usual`
    has the dense columns before the ids. Ready-made ids are read as numbers too, so kinds cannot tell the two apart.
    """
    labels = [name for name in usual if kinds.get(name, "label") == "label"]
    rest = [name for name in usual if name not in labels]
    first_kind = kinds[rest[0]] if rest else ""
    num_dense = {"number": counts[-1], "numbers": 1}.get(first_kind, 0)
    if num_dense and (counts[-1] == 1 or any(kinds[name] != first_kind for name in rest[:num_dense])):
        return []
    order = rest[num_dense:] + rest[:num_dense]
    choices = [labels + order]
    if "label" not in kinds.values():
        choices.append(order)
    return [names for names in choices if len(names) - max(1, num_dense) == len(counts) - 1]


def _widths(counts: list[int], names: Sequence[str], kinds: Columns) -> list[int] | None:
    """How many names each slot takes. With more names than slots, a slot of 13 values may be I1 to I13."""
    widths = []
    used = 0
    for count in counts:
        spread = len(names) > len(counts) and used < len(names) and kinds.get(names[used]) not in LIST_KINDS
        widths.append(max(1, count) if spread else 1)
        used += widths[-1]
    return widths if used == len(names) else None


@inlined
def next_token(data: np.ndarray, at: int, end: int) -> tuple[Any, Any]:
    """The start and stop of the next token between white space. They are equal at the end of the line."""
    while at < end and read8(data, at) <= _SPACE:
        at += 1
    stop = at
    while read8(data, stop) > _SPACE:  # a line end or padding follows every line
        stop += 1
    return at, stop


@serial
def _scan_named(
    data: np.ndarray, starts: np.ndarray, stops: np.ndarray, settings: np.ndarray, spans: np.ndarray, faults: np.ndarray
) -> int:
    """The `Scanner` of `name:value` lines, or of `value:name` lines if `settings[0]` is set."""
    count = ZERO
    for row in range(len(starts)):
        new_count = count
        start, stop = next_token(data, starts[row], stops[row])
        while start < stop and new_count >= 0:
            colon = start
            while colon < stop and read8(data, colon) != _COLON:
                colon += 1
            if settings[0] and colon + 1 < stop:
                new_count = add(spans, new_count, row, colon + 1, stop, BYTES, start, colon)
            elif not settings[0] and start < colon < stop:
                new_count = add(spans, new_count, row, start, colon, BYTES, colon + 1, stop)
            else:
                new_count = FAULT
            start, stop = next_token(data, stop, stops[row])
        faults[row] = new_count <= count
        count = max(count, new_count)
    return count


@serial
def _scan_counted(
    data: np.ndarray, starts: np.ndarray, stops: np.ndarray, widths: np.ndarray, spans: np.ndarray, faults: np.ndarray
) -> int:
    """The `Scanner` of MultiSlot lines. `widths` says how many columns each slot fills."""
    count = ZERO
    for row in range(len(starts)):
        new_count = _scan_counted_line(data, starts[row], stops[row], widths, spans, count, row)
        count = max(count, new_count)
        faults[row] = new_count < 0
    return count


@inlined
def _scan_counted_line(
    data: np.ndarray, at: int, end: int, widths: np.ndarray, spans: np.ndarray, count: int, row: int
) -> Any:
    """Add the spans of one MultiSlot line. Returns the new number of spans, or FAULT."""
    key = ZERO
    for slot in range(len(widths)):
        start, at = next_token(data, at, end)
        length = ZERO
        for place in range(start, at):
            digit = int64(read8(data, place)) - _DIGIT_ZERO
            if not 0 <= digit <= 9:
                return FAULT
            length = length * 10 + digit
        if not 0 < at - start < 10 or (widths[slot] > 1 and length != widths[slot]):
            return FAULT
        for number in range(length):
            start, at = next_token(data, at, end)
            if start == at:
                return FAULT
            count = add(spans, count, row, key + number * (widths[slot] > 1), ZERO, BYTES, start, at)
        key += widths[slot]
    return count if next_token(data, at, end)[0] == end else FAULT
