"""Dates and times, however they are stored."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

NO_TIME = "is not a date or time as in 2016-05-09T14:30, nor a Unix time"
NO_TIME_OF_DAY = "is not a time of day as in 14:30:05"
_CLOCK = re.compile(r"(\d\d?):([0-5]\d)(?::([0-6]\d(?:\.\d+)?))? ?([ap]m)?(?:z|[-+]\d\d(?::?\d\d)?)?")
_UNIX, _ISO = "unix", "iso"
# Spellings that can be read only one way. 05/06/2016 is not among them.
_DATES = ("%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")
_PLAIN_FORMATS = (_UNIX, _ISO, *(date + clock for date in _DATES for clock in ("", " %H:%M", " %H:%M:%S")))
# The range and layout of dates that are written as one number. As Unix times they would be in 1970 or after 2600.
_NUMERIC_DATES = ((1990_01_01, 2100_01_01, "%Y%m%d"), (1990_01_01_000000, 2100_01_01_000000, "%Y%m%d%H%M%S"))


def seconds(column: pa.Array, time_format: str | None = None) -> np.ndarray:
    """Each cell as seconds since 1970, or NaN if it is no time. A time without a zone is read as UTC."""
    is_temporal = pa.types.is_temporal(column.type)
    if time_format and not is_temporal:
        return _parse_times(column, [time_format])
    is_text = pa.types.is_binary(column.type) or "string" in str(column.type)

    def cast(target: pa.DataType) -> pa.Array:
        source = column.cast(pa.string()) if is_text else column
        return source.cast(target, safe=False)

    if is_text or is_temporal:
        for kind in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
            with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                return cast(kind).cast(pa.int64()).to_numpy(zero_copy_only=False) / 1e6
    try:
        numbers = cast(pa.float64()).to_numpy(zero_copy_only=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        numbers = _parse_times(column, _PLAIN_FORMATS)
    return _seconds_of_numbers(numbers)


def _seconds_of_numbers(numbers: np.ndarray) -> np.ndarray:
    """Read numbers as dates such as 20160509 if most are, and otherwise as Unix times in whichever unit fits."""
    for low, high, layout in _NUMERIC_DATES:
        if 2 * ((low <= numbers) & (numbers < high)).sum() > len(numbers):
            dates = _parse_times(pa.array(np.nan_to_num(numbers).clip(0, high).astype(np.int64)), [layout])
            if 2 * np.isfinite(dates).sum() > len(dates):
                return dates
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
