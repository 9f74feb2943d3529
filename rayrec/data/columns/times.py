"""Dates and times, however they are stored."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns.cells import plain
from rayrec.data.columns.time_numbers import HOUR_DIGITS, PLAIN, NumberReading

NO_TIME = "is not a date or time as in 2016-05-09T14:30, nor a Unix time"
NO_TIME_OF_DAY = "is not a time of day as in 14:30:05"
_CLOCK = re.compile(r"(\d\d?):([0-5]\d)(?::([0-6]\d(?:\.\d+)?))? ?([ap]m)?(?:z|[-+]\d\d(?::?\d\d)?)?")
_UNIX, _ISO = "unix", "iso"
# Spellings that can be read only one way. 05/06/2016 is not among them.
_DATES = ("%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y", "%a, %d %b %Y")
_PLAIN_FORMATS = (_ISO, *(date + clock for date in _DATES for clock in ("", " %H:%M", " %H:%M:%S")))
# As BigQuery, Go, Java and HTTP write it. Arrow and Python know only Z and +00:00.
_NAMED_UTC = r"\s*(Z|\+00:?00)?\s*(UTC|GMT|\[UTC\])\s*$"


def seconds(column: pa.Array, time_format: str | None = None, reading: NumberReading | None = None) -> np.ndarray:
    """Each cell as seconds since 1970, or NaN if it is no time. A time without a zone is read as UTC.

    Without a `reading` for numbers, one is chosen to suit these cells. So whoever reads a column in parts must give it.
    """
    column = plain(column)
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

    def of_numbers(numbers: np.ndarray) -> np.ndarray:
        return (reading or NumberReading.of(numbers)).seconds(numbers)

    if (is_text or is_temporal) and (parsed := timestamps(column)) is not None:
        return parsed
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return of_numbers(cast(column, pa.float64()).to_numpy(zero_copy_only=False))
    if is_text:
        column = pc.replace_substring_regex(column.cast(pa.large_binary()), _NAMED_UTC, "")
        if (parsed := timestamps(column)) is not None:
            return parsed
    numbers = plain_numbers(column)
    moments = of_numbers(numbers)
    moments[np.isnan(numbers)] = _parse_times(column.filter(np.isnan(numbers)), _PLAIN_FORMATS)
    return moments


def cutoff_seconds(text: str, reading: NumberReading | None = None) -> float:
    """The moment that `after:TEXT` names, or NaN if it names none. `reading` is that of the column that it cuts.

    Stored runs that cut a YYYYMMDDHH column may hold their cut as the date that those digits are in Unix time: an odd
    moment between 2033 and 2036. It stands for the hour that the digits spell.
    """
    if reading == PLAIN:
        return float(seconds(pa.array([text]), reading=PLAIN)[0])
    moment = seconds(pa.array([text]))
    spelled = HOUR_DIGITS.seconds(moment)
    is_odd = moment[0] % 900 != 0
    return float(spelled[0] if is_odd and np.isfinite(spelled[0]) else moment[0])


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
    column = plain(column)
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
