"""The warnings of `predict` and `eval` about features that training knew well, and that are now all but lost."""

import warnings
from collections.abc import Sequence
from typing import Literal

import numpy as np

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.data.rows import Rows, count_rows
from rayrec.errors import DriftWarning
from rayrec.profiles.comparison import compare, word_for_missing, word_for_unseen
from rayrec.profiles.profile import FeatureProfile, Measure, usable_profile
from rayrec.profiles.sampling import thinned
from rayrec.profiles.time_budget import TimeBudget
from rayrec.profiles.values import are_unseen, values_of
from rayrec.tasks.watched import Watched

COMPARED_ROWS = 2048
_GLANCED_ROWS = 32
_FEWEST_ROWS = 8
_FALSE_ALARM_RATE = 1e-4  # a model is called far more often than a gate is
_SUSPECT_FROM, _NEARLY_ALL = 0.7, 0.9
_KNOWN_WELL_UP_TO = 0.5  # of missing or unseen values in training


class LostFeatures:
    """Looks for lost features in the rows that a model scores, and warns of each once."""

    def __init__(self, snapshot: Snapshot, features: Sequence[Watched]) -> None:
        self._features = features
        self._profile = usable_profile(snapshot)
        self._warned: set[str] = set()
        self._budget = TimeBudget()

    def check(self, rows: Rows) -> None:
        """Warn of what these encoded rows have lost. Calls are skipped once they would take over 1% of the time."""
        if count_rows(rows) < _FEWEST_ROWS or self._budget.is_spent:
            return
        with self._budget.spending():
            lost = self._lost_in(rows)
        self._warned.update(lost)
        for sentence in lost.values():
            warnings.warn(f"{sentence} `rayrec drift` shows more.", DriftWarning, stacklevel=2)

    def _lost_in(self, rows: Rows) -> dict[str, str]:
        """A sentence for each lost feature that has not been warned of."""
        if self._profile is None:
            return {}
        profiles, few_rows = self._profile.by_name(self._features), thinned(rows, _GLANCED_ROWS)
        suspects = [
            feature
            for feature in self._features
            if feature.name in profiles and feature.name not in self._warned and feature.array in rows
            if _seems_lost(feature, profiles[feature.name], few_rows)
        ]
        if not suspects:
            return {}
        # The rows may all be those of one new user, so the full test decides.
        rows = thinned(rows, COMPARED_ROWS)
        figures = compare(self._features, self._profile, rows, {}, false_alarm_rate=_FALSE_ALARM_RATE)["features"]
        lost = {}
        for feature in suspects:
            entry, room = figures[feature.name], profiles[feature.name].free_share
            cases: list[tuple[Literal["missing", "unseen"], str, float]] = [
                ("unseen", word_for_unseen(feature), room),
                ("missing", word_for_missing(feature), 1),
            ]
            for flag, word, most in cases:
                change = entry[flag]
                is_lost = change and flag in entry["flags"] and change["now"] >= _NEARLY_ALL * most
                if change and is_lost and _was_known_well(profiles[feature.name], flag, most):
                    lost[feature.name] = (
                        f"{feature.name} is {word} in {change['now']:.0%} of these rows, against "
                        f"{change['expected']:.0%} in rows like those of training."
                    )
        return lost


def _seems_lost(feature: Watched, profile: FeatureProfile, rows: Rows) -> bool:
    """A quick look at a few rows, which spares most calls the full comparison."""
    values = values_of(feature, rows)
    num_missing = int(np.count_nonzero(values.is_missing))
    num_unseen = np.count_nonzero(are_unseen(values, profile))
    if num_unseen > _SUSPECT_FROM * profile.free_share * (len(values.values) - num_missing):
        return _was_known_well(profile, "unseen", profile.free_share)
    return num_missing > _SUSPECT_FROM * len(values.values) and _was_known_well(profile, "missing")


def _was_known_well(profile: FeatureProfile, measure: Measure, most: float = 1) -> bool:
    shares = [baseline[measure].shares[0] for baseline in profile.baselines if measure in baseline]
    return bool(shares) and max(shares) <= _KNOWN_WELL_UP_TO * most
