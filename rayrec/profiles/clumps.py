"""How many rows are worth one independent row, for each feature.

Rows often come in clumps, such as those of one user. Twenty rows of a user say no more about users' ages than one does,
and a test that took them for twenty would raise false alarms. The factor is the design effect of survey sampling.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from rayrec.data.rows import Rows, count_rows
from rayrec.profiles.profile import FeatureProfile
from rayrec.profiles.values import Values, are_unseen

_LARGEST_CLUMP = 1000  # so that a column that is sorted, or stuck at one value, is still tested on many rows
_CLUMPED_FROM = 2
_ALIKE_FROM = 0.5
_LEAST_LIKENESS = 0.2  # the rows of one user cannot show how much that user's tastes differ from those of others
_DIVERSE_BELOW = 0.1


class _Neighbours(NamedTuple):
    """How much neighbouring rows have in common beyond chance, from 0 to 1."""

    repeats: float
    """By having the same value."""
    likeness: float
    """By that, or by having similar ones."""
    chance: float
    """The probability that any two rows have the same value."""

    def clump(self, rows_per_clump: float) -> float:
        of_repeats = (1 + self.repeats) / max(1 - self.repeats, 1e-9)
        return min(max(of_repeats, _design_effect(rows_per_clump, self.likeness)), _LARGEST_CLUMP)


def note_clumps(columns: Mapping[str, Values], profiles: Mapping[str, FeatureProfile]) -> dict[str, float]:
    """Record in each profile how its feature clumps in the training rows, and return what `clumps_of` would."""
    found = {name: _neighbours(values, profiles[name]) for name, values in columns.items()}
    for name, neighbours in found.items():
        profiles[name].is_diverse = neighbours is not None and neighbours.chance < _DIVERSE_BELOW
    rows_per_clump = _clump_size(columns, profiles)
    for name, neighbours in found.items():
        if neighbours:
            profiles[name].clump = round(neighbours.clump(rows_per_clump), 2)
            if rows_per_clump >= _CLUMPED_FROM or neighbours.likeness >= _ALIKE_FROM:
                profiles[name].likeness = round(neighbours.likeness, 3)
    return {name: profiles[name].clump for name in columns}


def clumps_of(columns: Mapping[str, Values], profiles: Mapping[str, FeatureProfile]) -> dict[str, float]:
    """For each feature of some new rows, how many of them are worth one."""
    rows_per_clump = _clump_size(columns, profiles)
    found = {name: _neighbours(values, profiles[name]) for name, values in columns.items()}
    clumps = {name: neighbours.clump(rows_per_clump) for name, neighbours in found.items() if neighbours}
    # A feature with one value in all rows shows nothing itself. Those that clumped with it in training stand in for it.
    of_peers = [clump for name, clump in clumps.items() if (profiles[name].likeness or 0) >= _ALIKE_FROM]
    for name in columns.keys() - clumps.keys():
        likeness = profiles[name].likeness
        clumps[name] = _design_effect(rows_per_clump, 1 if likeness is None else likeness)
        if likeness and likeness >= _ALIKE_FROM:
            clumps[name] = max(clumps[name], min([profiles[name].clump, *of_peers]))
    return clumps


def clumps_of_scores(clumps: Iterable[float], rows: Rows, scores: Mapping[str, np.ndarray]) -> dict[str, float]:
    """The same for the scores of some of the `rows`, which are as clumped as the most clumped of their features."""
    largest = max(clumps, default=1)
    return {name: max(1, largest * len(array) / count_rows(rows)) for name, array in scores.items()}


def _design_effect(rows_per_clump: float, likeness: float) -> float:
    return 1 + (rows_per_clump - 1) * max(likeness, _LEAST_LIKENESS)


def _clump_size(columns: Mapping[str, Values], profiles: Mapping[str, FeatureProfile]) -> float:
    """The size of the average row's clump, by the feature with the longest runs of one value that are not by chance."""
    sizes = [1.0]
    for name, values in columns.items():
        profile = profiles[name]
        has_clumped = (profile.likeness or 0) >= _ALIKE_FROM
        if profile.is_diverse and (has_clumped or profile.likeness is None):
            sizes.append(_run_size(values))
        elif has_clumped and profile.clump < _LARGEST_CLUMP:  # such as a user's gender, but not the day of a sorted log
            sizes.append(min(_run_size(values), profile.clump))
    return min(max(sizes), _LARGEST_CLUMP)


def _run_size(values: Values) -> float:
    """The length of the run of equal values that the average row is in."""
    usable = values.values[values.is_usable]
    runs = np.diff(np.flatnonzero(usable[1:] != usable[:-1]), prepend=-1, append=len(usable) - 1)
    return float(runs @ runs / max(1, len(usable)))


def _neighbours(values: Values, profile: FeatureProfile) -> _Neighbours | None:
    """None if all the values are the same."""
    column = values.values
    if len(column) < 2 or (chance := _chance_of_repeat(column)) == 1:
        return None
    repeats = max(0, (np.count_nonzero(column[1:] == column[:-1]) / (len(column) - 1) - chance) / (1 - chance))
    traits = [values.is_missing, are_unseen(values, profile)]
    if profile.cuts:
        traits.append(column > profile.cuts[len(profile.cuts) // 2])
    if profile.familiar:
        traits.append(profile.familiar.contains(column))
    return _Neighbours(float(repeats), float(max(repeats, *map(_autocorrelation, traits))), chance)


def _chance_of_repeat(values: np.ndarray) -> float:
    """The probability that two different rows have the same value."""
    ascending = np.sort(values)
    counts = np.diff(np.flatnonzero(ascending[1:] != ascending[:-1]), prepend=-1, append=len(values) - 1)
    return float(counts @ (counts - 1) / (len(values) * (len(values) - 1)))


def _autocorrelation(trait: np.ndarray) -> float:
    """For a trait that each row has or lacks: 1 if neighbours always agree, and 0 if they do so by chance."""
    share = np.count_nonzero(trait) / len(trait)
    if share in (0, 1):
        return 0
    return 1 - np.count_nonzero(trait[1:] != trait[:-1]) / (2 * share * (1 - share) * (len(trait) - 1))
