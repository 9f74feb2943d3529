"""Opening a session model's input, whether a row of it is a click or a session."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import cells, times
from rayrec.data.columns.time_numbers import ANY_TIME
from rayrec.data.config import LEAVE_ONE_OUT, SYNTHETIC, DataConfig
from rayrec.data.files import InputFile, find_files
from rayrec.data.formats.base import fold
from rayrec.data.formats.registry import format_of
from rayrec.data.formats.sample import first_rows, sample_table
from rayrec.data.formats.session_lines import first_lines, has_column_of_items, split_header
from rayrec.data.formats.text import TextReader
from rayrec.data.rows import Columns, Problem, Rows
from rayrec.data.source import Source
from rayrec.data.time_reading import reading_of
from rayrec.errors import UserError
from rayrec.tasks.catalogue.vocabulary import item_text, session_items
from rayrec.tasks.session.features.config import SessionFeatures
from rayrec.tasks.session.features.details import TYPES, detail_columns, read_details, type_numbers
from rayrec.tasks.session.features.lookalikes import sign_of_a_table
from rayrec.tasks.session.features.timing import Timing, bare_name, columns_of_times, finest_timing, usual_time_column

_YOOCHOOSE_LINE = re.compile(r"\d+,\d{4}-\d\d-\d\dT[^,]*,\d+,[^,]*")
_YOOCHOOSE_COLUMNS = ["session_id", "timestamp", "item_id", "category"]
_HEADER_LINES = 30
_SAMPLE_ROWS = 1000


@dataclass(frozen=True)
class SessionRows:
    """An encoder for rows that are sessions already. It only checks them, and gives their lengths."""

    items: str
    features: SessionFeatures

    @property
    def columns(self) -> Columns:
        items: Columns = {self.items: "list"}
        return items | detail_columns(self.features)

    def encode(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        problems: list[Problem] = []
        clicks = session_items(table[self.items], self.items, self.features, problems)
        read_details(table, clicks.is_real, self.features, problems)
        return {"length": np.bincount(clicks.rows, minlength=len(table))}, problems


@dataclass(frozen=True)
class EventRows:
    """An encoder for a log of clicks.

    It checks each, and gives its `time` in seconds, its `order` in the session and perhaps its type, as TYPES.
    """

    session: str
    item: str
    timing: Timing
    features: SessionFeatures
    event_type: str | None = None

    @property
    def time(self) -> str | None:
        """The column of times. None for a log without one, whose clicks all get the time 0."""
        return self.timing.time

    @property
    def order(self) -> str | None:
        return self.timing.order

    @property
    def time_format(self) -> str | None:
        return self.timing.time_format

    @property
    def columns(self) -> Columns:
        # Times count as labels, which every reader hands over as they are stored, and every row must have.
        columns: Columns = {self.session: "id", self.item: "id"}
        if self.time:
            columns[self.time] = "label"
        if self.order and self.order != self.time:
            columns[self.order] = "label" if self.timing.order_holds_times else "number"
        for part in self.timing.clock:
            columns[part.name] = "number" if part.unit_seconds else "label"
        if self.event_type:
            columns[self.event_type] = "id"
        return columns

    def encode(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        problems: list[Problem] = []

        def read(name: str, parse: Callable[[pa.Array], np.ndarray], complaint: str) -> np.ndarray:
            column = table[name].combine_chunks()
            values = parse(column)
            problems.extend(cells.problems(column, ~np.isfinite(values), name, complaint))
            return values

        def read_numbers(name: str) -> np.ndarray:
            return read(name, lambda column: cells.numbers(column, name)[0], "is no number")

        time = np.zeros(len(table))
        if self.time:
            complaint = f"{times.NO_TIME} (see features.events.time_format)"
            time = read(
                self.time, lambda column: times.seconds(column, self.time_format, self.timing.reading), complaint
            )
        for part in self.timing.clock:
            if part.unit_seconds:
                time = time + read_numbers(part.name) * float(part.unit_seconds)
            else:
                time = time + read(part.name, times.seconds_of_day, times.NO_TIME_OF_DAY)
        if not self.order or self.order == self.time:
            order = time
        elif self.timing.order_holds_times:
            order = read(self.order, lambda column: times.seconds(column, reading=ANY_TIME), times.NO_TIME)
        else:
            order = read_numbers(self.order)
        for name in (self.session, self.item):
            ids = item_text(table[name], name, self.features.spelling, problems)
            is_missing = pc.binary_length(ids).to_numpy() == 0
            problems += cells.problems(cells.plain(table[name]), is_missing, name, "is no id")
        rows = {"time": time, "order": order}
        if self.event_type:
            rows[TYPES] = type_numbers(cells.plain(table[self.event_type]), self.event_type, self.features, problems)
        return rows, problems


def open_input(inputs: Sequence[str], features: SessionFeatures, data: DataConfig) -> Source:
    """Open session data in file order. The source's encoder, SessionRows or EventRows, says which layout it has."""
    sessions = SessionRows(features.items, features)
    if inputs[0].startswith(SYNTHETIC) or features.layout == "sessions":
        return Source(inputs, sessions, data)
    file = max(find_files(inputs[0]), key=lambda file: file.size)
    is_text = format_of(file, sessions.columns, data) == "text"
    lines = first_lines(file) if is_text else []
    if lines and _YOOCHOOSE_LINE.fullmatch(lines[0]) and not data.columns:
        data = data.model_copy(update={"columns": _YOOCHOOSE_COLUMNS})
    headers = _possible_headers(lines, data) if is_text else [_plain_columns(sample_table(file, data, 1).table)]
    for names in [*headers, data.columns or []]:
        if events := _event_columns(names, features, data):
            log = _with_finest_timing(events, file, data, is_text)
            _check_details(log, file)
            return _open_log(inputs, log, data)

    sign = None
    if features.layout == "events":
        sign = "features.layout says so"
    elif is_text and not has_column_of_items(file, features.items, data):
        sign = sign_of_a_table(lines)
    if sign:
        raise UserError(
            f"{file} looks like a log of clicks ({sign}), but its session, item and time columns are not recognised. "
            "Name them in features.events.session, .item and, if it has one, .time; or without a header, as in "
            "data.columns=[session,item,time]. If a row is a session, name its column of items in features.items, or "
            "set features.layout=sessions if each line holds nothing but items."
        )
    return Source(inputs, sessions, data)


def _check_details(log: EventRows, file: InputFile) -> None:
    if log.features.time_gaps and not log.time:
        raise UserError(f"{file} has no column of times for features.time_gaps. Name it in features.events.time.")
    if log.features.event_types and not log.event_type:
        raise UserError(f"{file} has no column for features.event_types. Name it in features.events.type.")


def _open_log(inputs: Sequence[str], log: EventRows, data: DataConfig) -> Source:
    """Open a log of clicks, with one reading for all the numbers in its column of times."""
    source = Source(inputs, log, data)
    if not log.time or log.time_format:
        return source
    reading = reading_of(source, lambda table: table[log.time])
    return source.replace(encoder=replace(log, timing=replace(log.timing, reading=reading)))


def _possible_headers(lines: list[str], data: DataConfig) -> list[list[str]]:
    """The first lines of a text file, each cut into names in the ways that a header might be."""
    rows = [split_header(line, data) for line in lines[:_HEADER_LINES]] + [line.split() for line in lines[:1]]
    return [[name.strip(' "') for name in names] for names in rows]


def _plain_columns(table: pa.Table) -> list[str]:
    """The names of the columns that hold neither lists nor structs."""
    return [column.name for column in table.schema if not column.type.num_fields]


def _event_columns(names: list[str], features: SessionFeatures, data: DataConfig) -> EventRows | None:
    """The encoder for a log with these columns, judged by their names alone. None if they are not those of a log."""
    events = features.events
    present = {bare_name(name): name for name in names}

    def find(chosen: str | None, *usual: str) -> str | None:
        return next((present[name] for name in ([bare_name(chosen)] if chosen else usual) if name in present), None)

    session = find(events.session, "sessionid", "session", "userid", "user")
    item = find(events.item, "itemid", "item")
    time = find(events.time) if events.time else usual_time_column(names)
    is_declared = features.layout == "events" or events.session or events.item or events.order or data.columns
    may_lack_times = is_declared or data.valid == [LEAVE_ONE_OUT]
    if not (session and item) or (not time and (events.time or not may_lack_times)):
        return None
    order = find(events.order, "timeframe") or events.order
    event_type = find(events.type, "eventtype", "event", "type", "action") or events.type
    timing = Timing(time, events.time_format, order)
    return EventRows(session, item, timing, features, event_type if features.event_types else None)


def _with_finest_timing(log: EventRows, file: InputFile, data: DataConfig, is_text: bool) -> EventRows:
    """The log with the most exact times that the first rows of `file` offer."""
    events = log.features.events
    if not events.finest_time:
        return log
    sample = _text_sample(log, file, data) if is_text else sample_table(file, data, _SAMPLE_ROWS).table
    sample = sample.select(
        [name for name in _plain_columns(sample) if fold(name) not in map(fold, (log.session, log.item))]
    )
    if not log.time and not log.order and (unnamed := columns_of_times(sample)):
        raise UserError(
            f"{file}: column {unnamed[0]} seems to hold times. Set features.events.time if it is the time of a click, "
            "or features.events.finest_time=false to keep the clicks in the order of the file."
        )
    return replace(log, timing=finest_timing(log.timing, sample, events, str(file)))


def _text_sample(log: EventRows, file: InputFile, data: DataConfig) -> pa.Table:
    """The first rows, with every column that has a name of its own."""
    layout = TextReader(file, log.columns, data).layout
    names = [name.strip() for name in layout.names] if layout else []
    counts = Counter(map(fold, names))
    columns: Columns = {name: "extra" for name in names if name and counts[fold(name)] == 1}
    reader = TextReader(file, log.columns | columns, data.model_copy(update={"block_mb": 1}))
    return first_rows(reader, _SAMPLE_ROWS)
