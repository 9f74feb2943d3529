"""Opening a session model's input, whether a row of it is a click or a session."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.config import SYNTHETIC, DataConfig
from rayrec.data.features import cells, times
from rayrec.data.files import InputFile, find_files
from rayrec.data.formats import format_of, sample_table
from rayrec.data.formats.text_layout import MAX_ROW_BYTES
from rayrec.data.rows import Columns, Problem, Rows
from rayrec.data.sessions.config import SessionFeatures
from rayrec.data.sessions.vocabulary import session_items
from rayrec.data.source import Source
from rayrec.errors import UserError

_USUAL_NAMES = {
    "session": ("sessionid", "session"),
    "item": ("itemid", "item"),
    "time": ("eventdate", "timestamp", "time", "date"),
    "order": ("timeframe",),
}
_YOOCHOOSE_LINE = re.compile(r"\d+,\d{4}-\d\d-\d\dT[^,]*,\d+,[^,]*")
_YOOCHOOSE_COLUMNS = ["session_id", "timestamp", "item_id", "category"]


@dataclass(frozen=True)
class SessionRows:
    """Checks rows that are sessions already."""

    items: str

    @property
    def columns(self) -> Columns:
        return {self.items: "list"}

    def encode(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        return {"length": np.bincount(session_items(table[self.items], self.items)[0], minlength=len(table))}, []


@dataclass(frozen=True)
class EventRows:
    """Checks rows that are clicks, and gives each its `time` in seconds and its `order` in the session."""

    session: str
    item: str
    time: str
    order: str | None
    time_format: str | None

    @property
    def columns(self) -> Columns:
        # The time counts as a label, so that rows of nothing but separators are passed over.
        columns: Columns = {self.session: "id", self.item: "id", self.time: "label"}
        return columns | ({self.order: "number"} if self.order and self.order != self.time else {})

    def encode(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        time = order = times.seconds(table[self.time].combine_chunks(), self.time_format)
        complaint = f"{times.NO_TIME} (see features.events.time_format)"
        problems = cells.problems(table[self.time].combine_chunks(), ~np.isfinite(time), self.time, complaint)
        if self.order and self.order != self.time:
            order = cells.numbers(table[self.order], self.order)[0]
            problems += cells.problems(
                table[self.order].combine_chunks(), ~np.isfinite(order), self.order, "is no number"
            )
        for name in (self.session, self.item):
            text = cells.id_text(table[name], name)
            problems += cells.problems(text, pc.binary_length(text).to_numpy() == 0, name, "is no id")
        return {"time": time, "order": order}, problems


def open_input(inputs: Sequence[str], features: SessionFeatures, data: DataConfig) -> Source:
    """In file order. Its encoder is a SessionRows or an EventRows."""
    if inputs[0].startswith(SYNTHETIC):
        return Source(inputs, SessionRows(features.items), data)
    if features.layout == "sessions":
        return Source(inputs, SessionRows(features.items), data)
    file = max(find_files(inputs[0]), key=lambda file: file.size)
    is_text = format_of(file, {features.items: "list"}, data) == "text"
    lines = _first_lines(file, data, is_text)[:30]
    if lines and _YOOCHOOSE_LINE.fullmatch(lines[0]) and not data.columns:
        data = data.model_copy(update={"columns": _YOOCHOOSE_COLUMNS})
    rows = [re.split(r"[\t,;|]", line) for line in lines]
    for names in [*rows, *(line.split() for line in lines[:1]), *filter(None, [data.columns])]:
        if events := _event_columns([name.strip(' "\ufeff') for name in names], features):
            return Source(inputs, events, data)
    if features.layout == "events" or (is_text and _looks_like_a_table(rows, lines)):
        raise UserError(
            f"{file} looks like a log of clicks, but its session, item and time columns are not recognised. Set "
            "features.events.session, .item and .time (and data.columns if it has no header), or "
            "features.layout=sessions if each line is a session and there is no header."
        )
    return Source(inputs, SessionRows(features.items), data)


def _looks_like_a_table(rows: list[list[str]], lines: list[str]) -> bool:
    """It has a header, or nearly all its lines have one width, which sessions rarely do."""
    if len(lines) > 1 and [bool(re.search(r"\d", line)) for line in lines] == [False, *[True] * (len(lines) - 1)]:
        return True
    width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
    return width > 2 and count >= max(20, 0.8 * len(rows))


def _first_lines(file: InputFile, data: DataConfig, is_text: bool) -> list[str]:
    """Of other formats than text, the names of the columns that are not lists, as a header."""
    if not is_text:
        return ["\t".join(each.name for each in sample_table(file, data, 1).table.schema if not each.type.num_fields)]
    with file.reading(file.codec()) as stream:
        return [line for line in stream.read(MAX_ROW_BYTES).decode(errors="replace").splitlines() if line.strip()]


def _event_columns(names: Sequence[str], features: SessionFeatures) -> EventRows | None:
    def bare(name: str) -> str:
        return re.sub(r"[\s_-]", "", name).casefold()

    present, found = {bare(name): name for name in names}, {}
    for role, usual in _USUAL_NAMES.items():
        chosen = getattr(features.events, role)
        found[role] = next((present[name] for name in ([bare(chosen)] if chosen else usual) if name in present), None)
    if not (found["session"] and found["item"] and found["time"]):
        return None
    order = found["order"] or features.events.order
    return EventRows(found["session"], found["item"], found["time"], order, features.events.time_format)
