"""How many rows are worth one independent row, for each feature.

Rows often come in clumps, such as those of one user. Twenty rows of a user say no more about users' ages than one does,
and a test that took them for twenty would raise false alarms. The factor is the design effect of survey sampling.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rayrec.profiles.profile import FeatureProfile
from rayrec.profiles.values import Values, are_unseen

_LARGEST_CLUMP = 1000  # so that a column that is sorted, or stuck at one value, is still tested on many rows
_CLUMPED_FROM = 2
_ALIKE_FROM = 0.5
_DIVERSE_BELOW = 0.1


class _Neighbours(NamedTuple):
    """How much neighbouring rows have in common beyond chance, from 0 to 1."""

    repeats: float
    """By having the same value."""
    likeness: float
    """By that, or by having similar ones."""

    def clump(self, rows_per_clump: float) -> float:
        of_repeats = (1 + self.repeats) / max(1 - self.repeats, 1e-9)
        return min(max(of_repeats, 1 + (rows_per_clump - 1) * self.likeness), _LARGEST_CLUMP)


def is_diverse(values: Values) -> bool:
    usable = values.values[values.is_usable]
    return len(usable) > 1 and _chance_of_repeat(usable) < _DIVERSE_BELOW


def note_clumps(columns: Mapping[str, Values], profiles: Mapping[str, FeatureProfile]) -> None:
    """Record in each profile how its feature clumps in the training rows."""
    rows_per_clump = _clump_size(columns, profiles)
    for name, values in columns.items():
        if neighbours := _neighbours(values, profiles[name]):
            profiles[name].clump = round(neighbours.clump(rows_per_clump), 2)
            if rows_per_clump >= _CLUMPED_FROM or neighbours.likeness >= _ALIKE_FROM:
                profiles[name].likeness = round(neighbours.likeness, 3)


def clumps_of(columns: Mapping[str, Values], profiles: Mapping[str, FeatureProfile]) -> dict[str, float]:
    """For each feature of some new rows, how many of them are worth one."""
    rows_per_clump = _clump_size(columns, profiles)
    found = {name: _neighbours(values, profiles[name]) for name, values in columns.items()}
    clumps = {name: neighbours.clump(rows_per_clump) for name, neighbours in found.items() if neighbours}
    # A feature with one value in all rows shows nothing itself. Those that clumped with it in training stand in for it.
    of_peers = [clump for name, clump in clumps.items() if (profiles[name].likeness or 0) >= _ALIKE_FROM]
    for name in columns.keys() - clumps.keys():
        likeness = profiles[name].likeness
        clumps[name] = 1 + (rows_per_clump - 1) * (1 if likeness is None else likeness)
        if likeness and likeness >= _ALIKE_FROM:
            clumps[name] = max(clumps[name], min([profiles[name].clump, *of_peers]))
    return clumps


def _clump_size(columns: Mapping[str, Values], profiles: Mapping[str, FeatureProfile]) -> float:
    """The size of the average row's clump, by the feature with the longest runs of values that are otherwise rare."""
    sizes = [1.0]
    for name, values in columns.items():
        profile = profiles[name]
        may_clump = profile.likeness is None or profile.likeness >= _ALIKE_FROM
        if profile.is_diverse and may_clump and len(usable := values.values[values.is_usable]):
            borders = np.flatnonzero(usable[1:] != usable[:-1]) + 1
            runs = np.diff(borders, prepend=0, append=len(usable))
            sizes.append(float((runs**2).sum() / len(usable)))
    return min(max(sizes), _LARGEST_CLUMP)


def _neighbours(values: Values, profile: FeatureProfile) -> _Neighbours | None:
    """None if all the values are the same."""
    column = values.values
    if len(column) < 2 or (chance := _chance_of_repeat(column)) == 1:
        return None
    repeats = max(0, (np.mean(column[1:] == column[:-1]) - chance) / (1 - chance))
    traits = [values.is_missing, are_unseen(values, profile)]
    if profile.cuts:
        traits.append(np.searchsorted(profile.cuts, column))
    if profile.familiar:
        traits.append(profile.familiar.contains(column))
    return _Neighbours(float(repeats), float(max(repeats, *map(_autocorrelation, traits))))


def _chance_of_repeat(values: np.ndarray) -> float:
    """The probability that two different rows have the same value."""
    ascending = np.sort(values)
    counts = np.diff(np.flatnonzero(ascending[1:] != ascending[:-1]), prepend=-1, append=len(values) - 1)
    return float((counts * (counts - 1)).sum() / (len(values) * (len(values) - 1)))


def _autocorrelation(trait: np.ndarray) -> float:
    if (trait == trait[0]).all():
        return 0
    centred = trait - trait.mean()
    return float((centred[1:] * centred[:-1]).sum() / (centred * centred).sum())
