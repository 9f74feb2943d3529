"""Numbers that stand for times: dates in digits such as 20160509, Unix times, and counters.

One number may be any of them. So a `NumberReading` is chosen once for a column, and then reads each number by itself.
"""

from typing import NamedTuple

import numpy as np

_LEAST_UNIX_TIME = 1e8  # in 1973; smaller numbers are counters, offsets or durations


class DigitLayout(NamedTuple):
    """A way to write a time as one number, such as 2016050914."""

    name: str
    low: int
    high: int
    least_share: float
    """A column has this layout if more than this share of its cells spell a time in it."""

    def covers(self, numbers: np.ndarray) -> np.ndarray:
        return (self.low <= numbers) & (numbers < self.high)

    def seconds(self, numbers: np.ndarray) -> np.ndarray:
        """The time that each number spells, or NaN if it spells none."""
        in_range = self.covers(numbers)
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
HOUR_DIGITS = DigitLayout("YYYYMMDDHH", 1990_01_01_00, 2100_01_01_00, 0.9)
SHORT_HOUR_DIGITS = DigitLayout("YYMMDDHH", 10_01_01_00, 40_01_01_00, 0.9)
# The first that fits is taken. Numbers in the ranges of the last two may also be counters or Unix times, but only one
# in a hundred of those spells a time, so nearly all cells must.
_DIGIT_LAYOUTS = (
    DATE_DIGITS,
    DigitLayout("YYYYMMDDHHMM", 1990_01_01_0000, 2100_01_01_0000, 0.5),
    DigitLayout("YYYYMMDDHHMMSS", 1990_01_01_000000, 2100_01_01_000000, 0.5),
    HOUR_DIGITS,
    SHORT_HOUR_DIGITS,
)


class NumberReading(NamedTuple):
    """How the numbers of a column are read as times.

    A number in the range of a layout is never taken for a Unix time, even if it spells no date. So if the reading does
    not suit a column, that gives bad rows, and not a wrong order.
    """

    layouts: tuple[DigitLayout, ...]
    """A number is read in the first of these whose range has it. Any other is a Unix time, or a counter."""
    least: float = -np.inf
    """A number that is in no layout's range and below this is no time."""

    @classmethod
    def of(cls, sample: np.ndarray) -> "NumberReading":
        """The reading that suits some numbers of a column. Those that are NaN say nothing."""
        sample = sample[np.isfinite(sample)]
        if layout := digit_layout(sample):
            return cls(tuple(dict.fromkeys([layout, *_DIGIT_LAYOUTS])), _LEAST_UNIX_TIME)
        as_times = ANY_TIME.seconds(sample)
        is_counter = 2 * (as_times < _LEAST_UNIX_TIME).sum() > len(sample)
        return PLAIN if is_counter or np.isnan(as_times).any() else ANY_TIME

    def seconds(self, numbers: np.ndarray) -> np.ndarray:
        """Each number as seconds since 1970, or NaN if it is no time."""
        # No Unix time in seconds reaches 1e11, so larger ones are in milli-, micro- or nanoseconds.
        seconds = numbers / 1000.0 ** np.searchsorted([1e11, 1e14, 1e17], np.nan_to_num(numbers))
        seconds[numbers < self.least] = np.nan
        for layout in reversed(self.layouts):
            if (rows := layout.covers(numbers)).any():
                seconds[rows] = layout.seconds(numbers[rows])
        return seconds


ANY_TIME = NumberReading(_DIGIT_LAYOUTS)
"""For a column that is known to hold times."""
PLAIN = NumberReading(())
"""For counters, and for Unix times in the range of a layout."""


def digit_layout(numbers: np.ndarray) -> DigitLayout | None:
    """The layout in which the numbers spell dates, or None if they are Unix times or no times."""
    num_known = np.isfinite(numbers).sum()  # empty cells must not change how the others are read
    for layout in _DIGIT_LAYOUTS:
        enough = layout.least_share * num_known
        if layout.covers(numbers).sum() > enough and np.isfinite(layout.seconds(numbers)).sum() > enough:
            return layout
    return None


def depend_on_reading(numbers: np.ndarray) -> bool:
    """Whether the times that the numbers stand for depend on the `NumberReading` that is chosen for them."""
    return any(layout.covers(numbers).any() for layout in _DIGIT_LAYOUTS)
