"""The details of a click that a model may see besides its item: its time and its type of event."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import cells, lists, times
from rayrec.data.ragged import Ragged
from rayrec.data.rows import Columns, Problem
from rayrec.tasks.catalogue.vocabulary import item_text
from rayrec.tasks.session.features.config import SessionFeatures

TIMES, TYPES = "times", "types"
"""In a table of sessions, the columns of lists that have a value for each item."""
NUM_GAPS = 32
_UNLISTED = "is not among features.event_types"


def detail_columns(features: SessionFeatures) -> Columns:
    """The columns that a table of sessions must have besides its items."""
    wanted = {TIMES: features.time_gaps, TYPES: bool(features.event_types)}
    return {name: "ids" for name, is_wanted in wanted.items() if is_wanted}


def type_numbers(column: pa.Array, name: str, features: SessionFeatures, problems: list[Problem]) -> np.ndarray:
    """The place of each cell among `features.event_types`, from 1, or 0 if it is missing."""
    text = item_text(column, name, features.spelling, problems)
    listed = item_text(pa.array(["", *features.event_types]), name, features.spelling)
    numbers = pc.index_in(text, listed).fill_null(-1).to_numpy()
    problems += cells.problems(column, numbers < 0, name, _UNLISTED)
    return numbers.clip(min=0).astype(np.int32)


def read_details(
    table: pa.Table, is_real: Ragged, features: SessionFeatures, problems: list[Problem]
) -> dict[str, np.ndarray]:
    """For each of the `detail_columns` of a table of sessions, the value of each real item.

    Times are in seconds, and types are their numbers. An empty cell gives NaN or 0 for all its items.
    """
    details = {}
    for name in detail_columns(features):
        lengths, values = lists.split(table[name], None)
        of_values: list[Problem] = []
        if name == TYPES:
            numbers = type_numbers(values, name, features, of_values)
        else:
            numbers = times.seconds(values, features.events.time_format)
            is_given = values.is_valid().to_numpy(zero_copy_only=False)
            of_values += cells.problems(values, is_given & ~np.isfinite(numbers), name, times.NO_TIME)
        rows = np.repeat(np.arange(len(table)), lengths)
        problems += [problem._replace(row=int(rows[problem.row])) for problem in of_values]
        fits = lengths == is_real.lengths
        for row in np.flatnonzero(~fits & (lengths > 0)).tolist():
            problems.append(Problem(row, name, f"it has {lengths[row]} values for {is_real.lengths[row]} items"))
        of_items = np.full(len(is_real.values), 0 if name == TYPES else np.nan, numbers.dtype)
        of_items[fits[is_real.row_numbers()]] = numbers[fits[rows]]
        details[name] = of_items[is_real.values]
    return details


def as_stored(name: str, values: np.ndarray, features: SessionFeatures) -> pa.Array:
    """Values of `read_details` in a form that it reads back unchanged."""
    if name == TYPES:
        return pa.array(["", *features.event_types]).take(values)
    return pa.array(np.nan_to_num(values * 1e6).round().astype(np.int64), pa.timestamp("us"), mask=np.isnan(values))


def gap_buckets(seconds: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """`Clicks.gaps` for the times of clicks that lie end to end, where sessions begin at `starts`."""
    gaps = np.diff(seconds, prepend=np.nan)
    gaps[starts[starts < len(gaps)]] = np.nan
    return np.nan_to_num(1 + np.log2(1 + gaps.clip(min=0))).clip(max=NUM_GAPS - 1).astype(np.int32)
