"""Choosing the columns that put a log's clicks in order. A day alone would leave a session in the order of the file."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from rayrec.data.columns import times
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


def bare(name: str) -> str:
    """A column's name without what differs between `session_id` and `SessionId`."""
    return re.sub(r"[\s_-]", "", name).casefold()


def usual_time_column(names: list[str]) -> str | None:
    """The column to start from, by its name alone."""
    present = {bare(name): name for name in names}
    others = [name for pattern in (_TIME_NAME, _DATE_NAME) for name in present if pattern.fullmatch(name)]
    return next((present[name] for name in (*_FIRST_CHOICES, *others) if name in present), None)


def columns_of_times(sample: pa.Table) -> list[str]:
    return [name for name in sample.column_names if _times(sample, name) is not None or _is_clock(sample, name)]


def finest_timing(start: Timing, sample: pa.Table, events: EventColumns, source: str) -> Timing:
    """`start`, refined by the columns of `sample`, which are all but the session and the item."""
    if start.order:
        if start.time and _is_clock(sample, start.order) and start.order != start.time:
            return replace(start, order=None, clock=(ClockColumn(start.order),))
        return replace(
            start, order_holds_times=_times(sample, start.order) is not None and not _is_numeric(sample, start.order)
        )
    if start.time is None or not len(sample):
        return start
    timing = start
    if (not events.time and _times(sample, start.time, start.time_format) is None) or _is_clock(sample, start.time):
        named = [name for name in sample.column_names if _has_usual_name(name)]
        dated = [name for name in named if _times(sample, name, start.time_format) is not None]
        timing = replace(start, time=next(iter(dated), start.time))
    assert timing.time
    known = _times(sample, timing.time, timing.time_format)
    others = [name for name in sample.column_names if name != timing.time]
    if known is None:  # counters, or cells that will be reported as bad rows
        counts_days = _DATE_NAME.fullmatch(bare(timing.time)) and _is_numeric(sample, timing.time)
        rivals = [name for name in others if _TIME_NAME.fullmatch(bare(name)) or _is_clock(sample, name)]
        if counts_days and rivals and not events.time:
            raise _unclear_order(source, timing.time, rivals)
        return start

    finer = _finer_columns(sample, others, known)
    if len(finer) == 1:
        if events.time:
            return replace(timing, order=finer[0], order_holds_times=True)
        return Timing(finer[0])
    if _resolution(known) < _DAY:
        return timing

    clocks = [name for name in others if _is_clock(sample, name)]
    clocks = (
        [name for name in clocks if name == start.time] or [name for name in clocks if _has_usual_name(name)] or clocks
    )
    if len(clocks) == 1:
        return replace(timing, clock=(ClockColumn(clocks[0]),))
    parts = [ClockColumn(name, _CLOCK_UNITS[bare(name)]) for name in others if bare(name) in _CLOCK_UNITS]
    unclear = (
        finer
        or clocks
        or [name for name in others if _TIME_NAME.fullmatch(bare(name)) and _times(sample, name) is None]
    )
    if unclear and not events.time:
        raise _unclear_order(source, timing.time, unclear)
    if any(part.unit_seconds == 3600 for part in parts) and all(_is_numeric(sample, part.name) for part in parts):
        return replace(timing, clock=tuple(parts))
    return timing


def _unclear_order(source: str, days: str, rivals: list[str]) -> UserError:
    return UserError(
        f"{source}: column {days} holds only days, and it is unclear whether {' or '.join(rivals)} gives the order of "
        "a session's clicks. Set features.events.order to the column that does, or features.events.time to one that "
        f"holds exact times. With features.events.time={days}, the clicks of a day keep the order of the file."
    )


def _finer_columns(sample: pa.Table, names: list[str], known: np.ndarray) -> list[str]:
    """The columns that may give the moments of `known` more exactly. One with a usual name leaves no doubt."""
    step = _resolution(known)
    found = {name: values for name in names if (values := _times(sample, name)) is not None}

    def agrees(name: str) -> bool:
        tolerance = 2 * _DAY if step == _DAY else step  # the date may be that of another zone
        return bool(np.mean(np.abs(found[name] - known) < tolerance) > 0.5)

    usual = [name for name in found if _TIME_NAME.fullmatch(bare(name)) and (step == _DAY or agrees(name))]
    if usual:
        finest = min(usual, key=lambda name: _resolution(found[name]))
        # A column of times may begin with nothing but midnights.
        return [finest] if step == _DAY or _resolution(found[finest]) < step else []
    return [name for name in found if step >= 3600 and _resolution(found[name]) < step and agrees(name)]


def _resolution(seconds: np.ndarray) -> float:
    """The coarsest unit, up to a day, of which all the times are whole multiples."""
    seconds = seconds[np.isfinite(seconds)]
    of_day = seconds % _DAY
    if (of_day == of_day[0]).all() and of_day[0] % 900 == 0:  # midnight, in any zone
        return _DAY
    return next((unit for unit in (3600, 60, 1) if not (seconds % unit).any()), 0)


def _has_usual_name(name: str) -> bool:
    return bool(_TIME_NAME.fullmatch(bare(name)) or _DATE_NAME.fullmatch(bare(name)))


def _times(sample: pa.Table, name: str, time_format: str | None = None) -> np.ndarray | None:
    """A column's times in seconds, if most of its cells are dates or times."""
    if name not in sample.column_names or sample[name].type.num_fields or _is_clock(sample, name):
        return None
    seconds = times.seconds(sample[name].combine_chunks(), time_format)
    return seconds if _mostly((seconds > _EARLIEST_TIME) & (seconds < _LATEST_TIME)) else None


def _is_clock(sample: pa.Table, name: str) -> bool:
    if name not in sample.column_names or sample[name].type.num_fields:
        return False
    return _mostly(np.isfinite(times.seconds_of_day(sample[name].combine_chunks())))


def _is_numeric(sample: pa.Table, name: str) -> bool:
    return not sample[name].type.num_fields and _mostly(np.isfinite(times.plain_numbers(sample[name].combine_chunks())))


def _mostly(flags: np.ndarray) -> bool:
    return bool(2 * flags.sum() > len(flags))
