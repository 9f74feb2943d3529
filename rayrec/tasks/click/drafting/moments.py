"""Finding the columns that say when a row happened."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rayrec.data.columns import time_numbers, times
from rayrec.data.formats.base import fold
from rayrec.tasks.click.drafting import names
from rayrec.tasks.click.drafting.columns import MOSTLY, Column

_DATE_TEXT = r"^(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?\.\d\d?\.\d{4}|(\w+, )?\w+ \w+,? \d{4})\b|^\d{4}-\d\d-\d\dT"
_COUNTS_PERIODS = r"day|week|(day|week) (index|idx|no|num|number|id)|date (id|idx|index)"
_YEAR_1990, _YEAR_1995, _YEAR_2005, _YEAR_2033, _YEAR_2100 = 6.3e8, 7.9e8, 1.1e9, 1.99e9, 4.1e9


class Moments(NamedTuple):
    """The time of each row, as training will read it."""

    seconds: np.ndarray
    """NaN where a row has none."""
    reading: str
    """How the cells are read, such as `Unix milliseconds`."""
    is_counter: bool = False
    """Whether the values only number the days, so that they give an order and no date."""
    doubt: str | None = None
    """Why the user should confirm the reading."""


def moments_of(column: Column) -> Moments | None:
    """The times that a column holds, or None if it holds none."""
    if pa.types.is_time(column.stored) or pa.types.is_duration(column.stored):
        return None
    if column.numeric_fraction >= MOSTLY:
        return _moments_of_numbers(column)
    if column.fraction_matching(_DATE_TEXT) < 0.5:
        return None
    seconds = _seconds(column, column.filled)
    return Moments(seconds, "dates") if np.isfinite(seconds).sum() >= MOSTLY * column.filled.sum() else None


def numbered_days(column: Column, other_names: Collection[str]) -> Moments | None:
    """The order of the rows, if they are stored by a number such as `day=17`. Beside a month, that gives no order."""
    if not re.fullmatch(_COUNTS_PERIODS, " ".join(column.words)) or {"month", "year"} & set(map(fold, other_names)):
        return None
    if not np.isfinite(column.numbers).all() or column.num_distinct < 3 or not column.is_partition:
        return None
    return Moments(column.numbers, "numbers that count up with time", is_counter=True)


def _seconds(column: Column, rows: np.ndarray) -> np.ndarray:
    seconds = np.full(len(column.values), np.nan)
    seconds[rows] = times.seconds(column.values.filter(rows))
    return seconds


def _moments_of_numbers(column: Column) -> Moments | None:
    """Numbers may as well be ids or amounts, so those in a column that is not named like a time must fit closely."""
    is_named = names.is_a_time(column.name)
    if names.hint_of(column.name) and not is_named:
        return None
    rows = np.isfinite(column.numbers)
    if is_named:
        rows &= column.numbers > 0  # 0 and -1 stand for "never"
    numbers = column.numbers[rows]
    if not len(numbers) or numbers.min() < time_numbers.SHORT_HOUR_DIGITS.low:
        return None
    seconds = _seconds(column, rows)
    known = seconds[np.isfinite(seconds)]
    if len(known) < MOSTLY * len(numbers) or known.min() < _YEAR_1990 or known.max() > _YEAR_2100:
        return None
    if layout := time_numbers.digit_layout(numbers):
        if not is_named and len(np.unique(known)) < 3:
            return None
        return Moments(seconds, f"{layout.name} numbers")
    unit = ("seconds", "milliseconds", "microseconds", "nanoseconds")[round(np.log10(numbers[0] / known[0]) / 3)]
    if is_named:
        return Moments(seconds, f"Unix {unit}")
    is_recent = known.min() > _YEAR_2005 and np.ptp(known) < 1e8
    is_nameless = re.fullmatch(r"(column|slot|_c)?\d+", column.name) is not None
    if known.max() < _YEAR_2033 and (is_recent or (is_nameless and known.min() > _YEAR_1995)):
        return Moments(seconds, f"Unix {unit}", doubt="only its values suggest that, so add it as a field if it is ids")
    return None


def reads_two_ways(column: Column) -> bool:
    """Whether the cells are YYMMDDHH numbers of the year 2020, of which some also spell a date as YYYYMMDD.

    The rows by which training chooses its reading may all be of that kind.
    """
    numbers = column.known_numbers
    if not len(numbers) or np.isnan(time_numbers.SHORT_HOUR_DIGITS.seconds(numbers)).any():
        return False
    is_date = np.isfinite(time_numbers.DATE_DIGITS.seconds(numbers))
    return bool(is_date.any() and not is_date.all())
