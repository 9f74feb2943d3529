"""Opening a session model's input, whether a row of it is a click or a session."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rayrec.data.config import SYNTHETIC, DataConfig
from rayrec.data.features import cells
from rayrec.data.files import InputFile, find_files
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
_UNIX, _ISO = "unix", "iso"
# Spellings that can be read only one way. 05/06/2016 is not among them.
_DATES = ("%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")
_PLAIN_FORMATS = (_UNIX, _ISO, *(date + clock for date in _DATES for clock in ("", " %H:%M", " %H:%M:%S")))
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
        time = order = _seconds(table[self.time].combine_chunks(), self.time_format)
        complaint = "is not a date or time as in 2016-05-09T14:30, nor a Unix time (see features.events.time_format)"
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
    lines = _first_lines(file)[:30]
    if lines and _YOOCHOOSE_LINE.fullmatch(lines[0]) and not data.columns:
        data = data.model_copy(update={"columns": _YOOCHOOSE_COLUMNS})
    rows = [re.split(r"[\t,;|]", line) for line in lines]
    for names in [*rows, *(line.split() for line in lines[:1]), *filter(None, [data.columns])]:
        if events := _event_columns([name.strip(' "\ufeff') for name in names], features):
            return Source(inputs, events, data)
    if features.layout == "events" or (file.first_bytes(4) != b"PAR1" and _looks_like_a_table(rows, lines)):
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


def _first_lines(file: InputFile) -> list[str]:
    """Of Parquet, the names of the columns that are not lists, as a header."""
    with suppress(OSError, pa.ArrowInvalid):  # the reader says what is wrong
        if file.first_bytes(4) == b"PAR1":
            with file.location.open() as opened:
                return ["\t".join(each.name for each in pq.read_schema(opened) if not pa.types.is_nested(each.type))]
        with file.stream(file.codec()) as stream:
            return [line for line in stream.read(MAX_ROW_BYTES).decode(errors="replace").splitlines() if line.strip()]
    return []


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


def _seconds(column: pa.Array, time_format: str | None) -> np.ndarray:
    """Since 1970, reading a time without a zone as UTC; NaN where a cell is no time."""
    text = pa.types.is_binary(column.type) or "string" in str(column.type)
    if time_format and not pa.types.is_temporal(column.type):
        return _parse_times(column, [time_format])
    if text or pa.types.is_temporal(column.type):
        for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                times = (column.cast(pa.string()) if text else column).cast(kind, safe=False)
                return times.cast(pa.int64()).to_numpy(zero_copy_only=False) / 1e6
    try:
        numbers = (column.cast(pa.string()) if text else column).cast(pa.float64(), safe=False).to_numpy(False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        numbers = _parse_times(column, _PLAIN_FORMATS)
    for low, high, layout in (
        (1990_01_01, 2100_01_01, "%Y%m%d"),
        (1990_01_01_000000, 2100_01_01_000000, "%Y%m%d%H%M%S"),
    ):
        if len(numbers) and ((low <= numbers) & (numbers < high)).all():  # as Unix times, 1970 or after 2600
            dates = _parse_times(pa.array(numbers.astype(np.int64)), [layout])
            if np.isfinite(dates).all():
                return dates
    # No Unix time in seconds reaches 1e11, so larger ones are in milli-, micro- or nanoseconds.
    return numbers / 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], np.nan_to_num(numbers))


def _parse_times(column: pa.Array, formats: Sequence[str]) -> np.ndarray:
    coded = column.dictionary_encode(null_encoding="encode")
    return np.array([_parse_time(cell, formats) for cell in coded.dictionary.to_pylist()]).take(
        coded.indices.to_numpy()
    )


def _parse_time(cell: object, formats: Sequence[str]) -> float:
    text = (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)).strip()
    for layout in formats:
        with suppress(ValueError):
            if layout == _UNIX:
                return float(text)
            time = datetime.fromisoformat(text) if layout == _ISO else datetime.strptime(text, layout)
            return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return np.nan
