"""Choosing the columns that put a log's clicks in order. A day alone would leave a session in the order of the file."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from rayrec.data.columns import times
from rayrec.data.columns.time_numbers import NumberReading
from rayrec.errors import UserError
from rayrec.tasks.session.features.config import EventColumns

_DAY = 86_400
_EARLIEST_TIME = 1e8  # in 1973; smaller numbers are counters, offsets or durations
_LATEST_TIME = 4e9  # in 2096
_OF_A_CLICK = "(event|click|action|view|hit|log|unix|epoch)?"
_TIME_NAME = re.compile(rf"{_OF_A_CLICK}(timestamp|datetime|time|ts)(utc|s|sec|ms|millis|us|micros|ns)?|timeofday")
_DATE_NAME = re.compile(rf"{_OF_A_CLICK}(date|day|dt)")
_FIRST_CHOICES = ("eventdate", "timestamp", "time", "date")
_CLOCK_UNITS = {"hour": 3600, "minute": 60, "second": 1}


@dataclass(frozen=True)
class ClockColumn:
    """A column that holds the time of day, or a part of it, and is added to a date."""

    name: str
    unit_seconds: int | None = None  # None if its cells read 14:30:05


@dataclass(frozen=True)
class Timing:
    """Where a click's time is, and what orders a session. Without either, the order of the file does."""

    time: str | None
    time_format: str | None = None
    order: str | None = None
    order_holds_times: bool = False
    clock: tuple[ClockColumn, ...] = ()
    reading: NumberReading | None = None
    """How numbers in the column `time` are read. It is set once the log is open."""


def bare_name(name: str) -> str:
    """A column's name without what differs between `session_id` and `SessionId`."""
    return re.sub(r"[\s_-]", "", name).casefold()


def usual_time_column(names: list[str]) -> str | None:
    """The column that is likeliest to hold the time, by its name alone."""
    present = {bare_name(name): name for name in names}
    others = [name for pattern in (_TIME_NAME, _DATE_NAME) for name in present if pattern.fullmatch(name)]
    return next((present[name] for name in (*_FIRST_CHOICES, *others) if name in present), None)


def columns_of_times(sample: pa.Table) -> list[str]:
    """The columns whose cells are mostly dates, times or times of day."""
    return [name for name in sample.column_names if _times(sample, name) is not None or _is_clock(sample, name)]


def finest_timing(start: Timing, sample: pa.Table, events: EventColumns, source: str) -> Timing:
    """Refine the timing that the columns' names suggest (`start`) by looking at their values.

    `sample` has the first rows of the file `source`, in all columns but the session and the item.
    """
    if start.order:
        return _with_order_examined(start, start.order, sample)
    if start.time is None or not len(sample):
        return start
    time = _column_with_dates(start.time, start.time_format, sample, events)
    timing = replace(start, time=time)
    seconds = _times(sample, time, start.time_format)
    others = [name for name in sample.column_names if name != time]
    if seconds is None:  # counters, or cells that will be reported as bad rows
        counts_days = _DATE_NAME.fullmatch(bare_name(time)) and _is_numeric(sample, time)
        rivals = [name for name in others if _TIME_NAME.fullmatch(bare_name(name)) or _is_clock(sample, name)]
        if counts_days and rivals and not events.time:
            raise _unclear_order(source, time, rivals)
        return start

    finer = _finer_columns(sample, others, seconds)
    if len(finer) == 1:
        if events.time:
            return replace(timing, order=finer[0], order_holds_times=True)
        return Timing(finer[0])
    if _resolution(seconds) < _DAY:
        return timing

    # The column holds only days, so the time of day must come from others.
    clocks = _likeliest_clocks(sample, others, start.time)
    if len(clocks) == 1:
        return replace(timing, clock=(ClockColumn(clocks[0]),))
    unreadable = [name for name in others if _TIME_NAME.fullmatch(bare_name(name)) and _times(sample, name) is None]
    rivals = finer or clocks or unreadable
    if rivals and not events.time:
        raise _unclear_order(source, time, rivals)
    return replace(timing, clock=_clock_in_parts(sample, others) or timing.clock)


def _with_order_examined(timing: Timing, order: str, sample: pa.Table) -> Timing:
    """The timing, given what its `order` column holds: the time of day, dates and times, or numbers."""
    if timing.time and order != timing.time and _is_clock(sample, order):
        return replace(timing, order=None, clock=(ClockColumn(order),))
    return replace(timing, order_holds_times=_times(sample, order) is not None and not _is_numeric(sample, order))


def _column_with_dates(time: str, time_format: str | None, sample: pa.Table, events: EventColumns) -> str:
    """The column `time`, or another with a usual name if this one shows no dates."""
    is_a_wrong_guess = not events.time and _times(sample, time, time_format) is None
    if is_a_wrong_guess or _is_clock(sample, time):
        for name in sample.column_names:
            if _has_usual_name(name) and _times(sample, name, time_format) is not None:
                return name
    return time


def _likeliest_clocks(sample: pa.Table, names: list[str], preferred: str) -> list[str]:
    """The columns that hold a time of day: the `preferred` one, or else those with usual names, or else all."""
    clocks = [name for name in names if _is_clock(sample, name)]
    if preferred in clocks:
        return [preferred]
    return [name for name in clocks if _has_usual_name(name)] or clocks


def _clock_in_parts(sample: pa.Table, names: list[str]) -> tuple[ClockColumn, ...]:
    """The columns of hours, minutes and seconds, if there is one of hours and all hold numbers."""
    parts = tuple(ClockColumn(name, _CLOCK_UNITS[bare_name(name)]) for name in names if bare_name(name) in _CLOCK_UNITS)
    has_hours = any(part.unit_seconds == _CLOCK_UNITS["hour"] for part in parts)
    return parts if has_hours and all(_is_numeric(sample, part.name) for part in parts) else ()


def _unclear_order(source: str, days: str, rivals: list[str]) -> UserError:
    return UserError(
        f"{source}: column {days} holds only days, and it is unclear whether {' or '.join(rivals)} gives the order of "
        "a session's clicks. Set features.events.order to the column that does, or features.events.time to one that "
        f"holds exact times. With features.events.time={days}, the clicks of a day keep the order of the file."
    )


def _finer_columns(sample: pa.Table, names: list[str], known: np.ndarray) -> list[str]:
    """The columns that may give the moments of `known` more exactly. One with a usual name leaves no doubt."""
    step = _resolution(known)
    times_of = {name: values for name in names if (values := _times(sample, name)) is not None}

    def agrees(name: str) -> bool:
        tolerance = 2 * _DAY if step == _DAY else step  # the date may be that of another zone
        return bool(np.mean(np.abs(times_of[name] - known) < tolerance) > 0.5)

    usual = [name for name in times_of if _TIME_NAME.fullmatch(bare_name(name)) and (step == _DAY or agrees(name))]
    if usual:
        finest = min(usual, key=lambda name: _resolution(times_of[name]))
        # A column of times may begin with nothing but midnights.
        return [finest] if step == _DAY or _resolution(times_of[finest]) < step else []
    return [name for name in times_of if step >= 3600 and _resolution(times_of[name]) < step and agrees(name)]


def _resolution(seconds: np.ndarray) -> float:
    """The coarsest unit, up to a day, of which all the times are whole multiples."""
    seconds = seconds[np.isfinite(seconds)]
    of_day = seconds % _DAY
    if (of_day == of_day[0]).all() and of_day[0] % 900 == 0:  # midnight, in any zone
        return _DAY
    return next((unit for unit in (3600, 60, 1) if not (seconds % unit).any()), 0)


def _has_usual_name(name: str) -> bool:
    return bool(_TIME_NAME.fullmatch(bare_name(name)) or _DATE_NAME.fullmatch(bare_name(name)))


def _times(sample: pa.Table, name: str, time_format: str | None = None) -> np.ndarray | None:
    """A column's times in seconds, if most of its cells are dates or times."""
    if name not in sample.column_names or sample[name].type.num_fields or _is_clock(sample, name):
        return None
    seconds = times.seconds(sample[name].combine_chunks(), time_format)
    return seconds if _mostly((seconds > _EARLIEST_TIME) & (seconds < _LATEST_TIME)) else None


def _is_clock(sample: pa.Table, name: str) -> bool:
    """Whether most cells of a column are times of day, such as 14:30:05."""
    if name not in sample.column_names or sample[name].type.num_fields:
        return False
    return _mostly(np.isfinite(times.seconds_of_day(sample[name].combine_chunks())))


def _is_numeric(sample: pa.Table, name: str) -> bool:
    return not sample[name].type.num_fields and _mostly(np.isfinite(times.plain_numbers(sample[name].combine_chunks())))


def _mostly(flags: np.ndarray) -> bool:
    return bool(2 * flags.sum() > len(flags))
