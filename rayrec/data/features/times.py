"""Dates and times, however they are stored."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

NO_TIME = "is not a date or time as in 2016-05-09T14:30, nor a Unix time"
_UNIX, _ISO = "unix", "iso"
# Spellings that can be read only one way. 05/06/2016 is not among them.
_DATES = ("%Y/%m/%d", "%d.%m.%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")
_PLAIN_FORMATS = (_UNIX, _ISO, *(date + clock for date in _DATES for clock in ("", " %H:%M", " %H:%M:%S")))


def seconds(column: pa.Array, time_format: str | None = None) -> np.ndarray:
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
        if 2 * ((low <= numbers) & (numbers < high)).sum() > len(numbers):  # as Unix times, 1970 or after 2600
            dates = _parse_times(pa.array(np.nan_to_num(numbers).clip(0, high).astype(np.int64)), [layout])
            if 2 * np.isfinite(dates).sum() > len(dates):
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
