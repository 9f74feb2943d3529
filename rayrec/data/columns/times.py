"""Dates and times, however they are stored."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

NO_TIME = "is not a date or time as in 2016-05-09T14:30, nor a Unix time"
NO_TIME_OF_DAY = "is not a time of day as in 14:30:05"
_CLOCK = re.compile(r"(\d\d?):([0-5]\d)(?::([0-6]\d(?:\.\d+)?))? ?([ap]m)?(?:z|[-+]\d\d(?::?\d\d)?)?")
_UNIX, _ISO = "unix", "iso"
# Spellings that can be read only one way. 05/06/2016 is not among them.
_DATES = ("%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%a, %d %b %Y")
_PLAIN_FORMATS = (_UNIX, _ISO, *(date + clock for date in _DATES for clock in ("", " %H:%M", " %H:%M:%S")))
# As BigQuery, Go, Java and HTTP write it. Arrow and Python know only Z and +00:00.
_NAMED_UTC = r"\s*(Z|\+00:?00)?\s*(UTC|GMT|\[UTC\])\s*$"


class DigitLayout(NamedTuple):
    """A way to write a time as one number, such as 2016050914."""

    name: str
    low: int
    high: int
    least_share: float
    """A column has this layout if more than this share of its cells spell a time in it."""

    def seconds(self, numbers: np.ndarray) -> np.ndarray:
        """The time that each number spells, or NaN if it spells none."""
        in_range = (self.low <= numbers) & (numbers < self.high)
        clock_digits = len(self.name.partition("DD")[2])
        digits = np.where(in_range, numbers, self.low).astype(np.int64) * 10 ** (6 - clock_digits)
        year = digits // 10**10 + (0 if self.name.startswith("YYYY") else 2000)
        month, day, hour, minute, second = (digits // 10**power % 100 for power in (8, 6, 4, 2, 0))
        months = (12 * (year - 1970) + month - 1).astype("datetime64[M]")
        days = months.astype("datetime64[D]") + (day - 1)
        is_date = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
        is_time = in_range & is_date & (hour < 24) & (minute < 60) & (second < 60)
        return np.where(is_time, 86_400 * days.astype(np.int64) + 3600 * hour + 60 * minute + second, np.nan)


DATE_DIGITS = DigitLayout("YYYYMMDD", 1990_01_01, 2100_01_01, 0.5)
SHORT_HOUR_DIGITS = DigitLayout("YYMMDDHH", 10_01_01_00, 40_01_01_00, 0.9)
_HOUR_DIGITS = DigitLayout("YYYYMMDDHH", 1990_01_01_00, 2100_01_01_00, 0.9)
# The first that fits is taken. Numbers in the ranges of the last two may also be counters or Unix times, but only one
# in a hundred of those spells a time, so nearly all cells must.
_DIGIT_LAYOUTS = (
    DATE_DIGITS,
    DigitLayout("YYYYMMDDHHMM", 1990_01_01_0000, 2100_01_01_0000, 0.5),
    DigitLayout("YYYYMMDDHHMMSS", 1990_01_01_000000, 2100_01_01_000000, 0.5),
    _HOUR_DIGITS,
    SHORT_HOUR_DIGITS,
)


def seconds(column: pa.Array, time_format: str | None = None) -> np.ndarray:
    """Each cell as seconds since 1970, or NaN if it is no time. A time without a zone is read as UTC."""
    is_temporal = pa.types.is_temporal(column.type)
    if time_format and not is_temporal:
        return _parse_times(column, [time_format])
    is_text = pa.types.is_binary(column.type) or "string" in str(column.type)

    def cast(cells: pa.Array, target: pa.DataType) -> pa.Array:
        return (cells.cast(pa.string()) if is_text else cells).cast(target, safe=False)

    def timestamps(cells: pa.Array) -> np.ndarray | None:
        for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                return cast(cells, kind).cast(pa.int64()).to_numpy(zero_copy_only=False) / 1e6
        return None

    if (is_text or is_temporal) and (parsed := timestamps(column)) is not None:
        return parsed
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return _seconds_of_numbers(cast(column, pa.float64()).to_numpy(zero_copy_only=False))
    if is_text:
        column = pc.replace_substring_regex(column.cast(pa.large_binary()), _NAMED_UTC, "")
        if (parsed := timestamps(column)) is not None:
            return parsed
    return _seconds_of_numbers(_parse_times(column, _PLAIN_FORMATS))


def cutoff_seconds(text: str) -> float:
    """The moment that `after:TEXT` names, or NaN if it names none.

    Stored runs that cut a YYYYMMDDHH column may hold their cut as the date that those digits are in Unix time: an odd
    moment between 2033 and 2036. It stands for the hour that the digits spell.
    """
    moment = seconds(pa.array([text]))
    spelled = _HOUR_DIGITS.seconds(moment)
    is_odd = moment[0] % 900 != 0
    return float(spelled[0] if is_odd and np.isfinite(spelled[0]) else moment[0])


def digit_layout(numbers: np.ndarray) -> DigitLayout | None:
    """The layout in which the numbers spell dates, or None if they are Unix times or no times."""
    num_known = np.isfinite(numbers).sum()  # empty cells must not change how the others are read
    for layout in _DIGIT_LAYOUTS:
        enough = layout.least_share * num_known
        in_range = (layout.low <= numbers) & (numbers < layout.high)
        if in_range.sum() > enough and np.isfinite(layout.seconds(numbers)).sum() > enough:
            return layout
    return None


def _seconds_of_numbers(numbers: np.ndarray) -> np.ndarray:
    """Read numbers as dates such as 20160509 if most are, and otherwise as Unix times in whichever unit fits."""
    if layout := digit_layout(numbers):
        return layout.seconds(numbers)
    # No Unix time in seconds reaches 1e11, so larger ones are in milli-, micro- or nanoseconds.
    return numbers / 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], np.nan_to_num(numbers))


def seconds_of_day(column: pa.Array) -> np.ndarray:
    """Each cell such as 14:30:05 or 2:30 PM as seconds since midnight, and NaN for all others."""
    if pa.types.is_time(column.type) or pa.types.is_duration(column.type):
        counts = column.view(pa.int32() if column.type.bit_width == 32 else pa.int64())
        return counts.to_numpy(zero_copy_only=False) / 1000.0 ** ["s", "ms", "us", "ns"].index(column.type.unit)
    return _parse_distinct(column, _parse_clock)


def plain_numbers(column: pa.Array) -> np.ndarray:
    """The cells that are numbers, as they are; NaN for all others."""
    return _parse_times(column, [_UNIX])


def _parse_times(column: pa.Array, formats: Sequence[str]) -> np.ndarray:
    return _parse_distinct(column, lambda text: _parse_time(text, formats))


def _parse_distinct(column: pa.Array, parse: Callable[[str], float]) -> np.ndarray:
    """Apply `parse` to the text of every cell, calling it once for each distinct one."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_null(column.type):
        return np.full(len(column), np.nan)
    coded = column.dictionary_encode(null_encoding="encode")
    cells = coded.dictionary.to_pylist()
    texts = (cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell) for cell in cells)
    return np.array([parse(text.strip()) for text in texts], np.float64).take(coded.indices.to_numpy())


def _parse_clock(text: str) -> float:
    if not (clock := _CLOCK.fullmatch(text.lower())):
        return np.nan
    hour = int(clock[1])
    if clock[4]:
        hour = hour % 12 + (12 if clock[4] == "pm" else 0)
    return 3600 * hour + 60 * int(clock[2]) + float(clock[3] or 0)


def _parse_time(text: str, formats: Sequence[str]) -> float:
    for layout in formats:
        with suppress(ValueError):
            if layout == _UNIX:
                return float(text)
            time = datetime.fromisoformat(text) if layout == _ISO else datetime.strptime(text, layout)
            return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return np.nan
