"""Reading a feature out of encoded rows as one value for each row, and counting those values against its profile."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rayrec.data.ragged import Ragged
from rayrec.data.rows import Rows
from rayrec.profiles.profile import Counts, FeatureProfile, Measure, Shares
from rayrec.tasks.watched import Watched

Predictions = Mapping[str, pa.Array | np.ndarray]
"""What `Task.predict` gives for a batch."""
_FEWEST_FOR_TYPICAL = 10  # the median of fewer would give away the value of a row


class Values(NamedTuple):
    """A feature's value in each row. A list gives one of its values, so that long lists do not outweigh short ones."""

    values: np.ndarray
    is_missing: np.ndarray
    is_unknown: np.ndarray
    """Whether a vocabulary lacks it."""

    @property
    def is_usable(self) -> np.ndarray:
        return ~(self.is_missing | self.is_unknown)

    def where(self, is_kept: np.ndarray) -> "Values":
        return Values(*(array[is_kept] for array in self))


def values_of(feature: Watched, rows: Rows) -> Values:
    array = rows[feature.array]
    none = np.zeros(len(array), bool)
    if isinstance(array, Ragged):
        return _values_of_lists(feature, array, rows.get(feature.dropped or "", 0))
    values = array if feature.place is None else np.ascontiguousarray(array[:, feature.place])
    is_missing = none
    if feature.missing_flag is not None:
        is_missing = array[:, feature.missing_flag] != 0
    elif feature.missing is not None:
        is_missing = values == feature.missing
    if values.dtype.kind == "f":
        is_missing = is_missing | ~np.isfinite(values)
    return Values(values, is_missing, none if feature.unknown is None else values == feature.unknown)


def flat_values(feature: Watched, lists: Ragged) -> np.ndarray:
    return lists.values if feature.place is None else lists.values[:, feature.place]


def _values_of_lists(feature: Watched, lists: Ragged, num_dropped: np.ndarray | int) -> Values:
    num_kept = (lists.lengths - feature.start_marks - feature.end_marks).clip(min=0)
    lengths = num_kept + num_dropped
    is_missing = lengths == 0
    if feature.kind == "length":
        return Values(lengths, is_missing, np.zeros(len(lists), bool))
    picks = (np.random.default_rng(0).random(len(lists)) * lengths).astype(np.int64)
    is_kept = picks < num_kept
    flat = flat_values(feature, lists)
    values = np.zeros(len(lists), flat.dtype)
    values[is_kept] = flat[(lists.offsets[:-1] + feature.start_marks + picks)[is_kept]]
    is_unknown = ~is_kept
    if feature.unknown is not None:
        is_unknown |= values == feature.unknown
    if feature.missing is not None:
        is_missing |= values == feature.missing
    found = Values(values, is_missing, is_unknown & ~is_missing)
    return found.where(is_kept) if feature.is_detail else found


def watched_score(column: str) -> Watched:
    """An output column as a feature of the arrays that `score_arrays` gives."""
    return Watched(column, "score", column)


def score_arrays(predictions: Predictions) -> Rows:
    """The columns of `predict` that hold scores, by name. Of a list of scores the first is taken, which is the best."""
    arrays = {}
    for name, column in predictions.items():
        if isinstance(column, np.ndarray):
            if column.dtype.kind == "f" and column.ndim == 1:
                arrays[name] = column
        elif pa.types.is_floating(column.type):
            arrays[name] = column.to_numpy(zero_copy_only=False)
        elif pa.types.is_list(column.type) and pa.types.is_floating(column.type.value_type):
            lengths = column.value_lengths().to_numpy()
            starts = np.cumsum(lengths) - lengths
            arrays[name] = np.where(lengths > 0, np.append(column.flatten().to_numpy(), 0)[starts], np.nan)
    return arrays


def are_unseen(values: Values, profile: FeatureProfile) -> np.ndarray:
    """For each row, whether its id is outside the vocabulary or, without one, not among those of the profile."""
    if profile.seen is None:
        return values.is_unknown
    return ~profile.seen.contains(values.values) & ~values.is_missing


def count(feature: Watched, values: Values, profile: FeatureProfile, clump: float) -> Counts:
    """The shares of `values` for each measure that applies. `clump` rows count as one independent row."""
    counts: Counts = {}

    def add(measure: Measure, hits: np.ndarray | int, num_rows: int) -> None:
        if num_rows and np.size(hits):
            shares = np.atleast_1d(hits) / num_rows
            counts[measure] = Shares(shares.round(6).tolist(), round(num_rows / min(clump, len(values.values)), 3))

    num_missing, num_rows = int(values.is_missing.sum()), len(values.values)
    if feature.kind == "id":
        add("unseen", int(are_unseen(values, profile).sum()), num_rows - num_missing)
    if feature.only_unseen:
        return counts
    if feature.kind != "length":  # the ids of the same lists say when those are empty
        add("missing", num_missing, num_rows)
    usable = values.values[values.is_usable]
    if feature.kind != "id":
        add("values", np.searchsorted(np.sort(usable).astype(np.float64), profile.cuts), len(usable))
    elif profile.familiar:
        slots = np.sort(usable % profile.familiar.size)
        add("values", slots.searchsorted(profile.common, "right") - slots.searchsorted(profile.common), len(usable))
        add("familiar", int(profile.familiar.contains(usable).sum()), len(usable))
    return counts


def typical_size(feature: Watched, values: Values) -> float | None:
    """The median size of the numbers that are not zero, in the user's units and to three digits."""
    numbers = values.values[values.is_usable].astype(np.float64)
    if feature.unscaled:
        numbers = feature.unscaled(numbers)
    elif feature.kind not in ("length", "score"):
        return None
    sizes = np.abs(numbers[numbers != 0])
    return float(f"{np.median(sizes):.3g}") if len(sizes) >= _FEWEST_FOR_TYPICAL else None
