"""Asynchronous successive halving (ASHA), from Li et al., "A System for Massively Parallel Hyperparameter Tuning".

The rule is that of Tune's ASHAScheduler, which offers no public way to hand it the trials of a sweep's earlier starts.
Rungs are fractions of a trial, so that trials of different lengths compare.
"""

from collections.abc import Sequence

import numpy as np

_ROUNDING = 1e-9  # a validation that is planned for a rung reaches it, however its fraction was rounded


class Asha:
    """The scores that trials had at each rung, and the decision whether a trial goes on."""

    def __init__(self, rung_fractions: Sequence[float], reduction: int) -> None:
        """One trial in `reduction` passes each rung. Without rungs, every trial goes on."""
        self._percentile = 100 * (1 - 1 / reduction)
        self._scores: dict[float, dict[str, float]] = {rung: {} for rung in sorted(rung_fractions, reverse=True)}

    def rungs_reached(self, fraction_done: float) -> int:
        return sum(fraction_done * (1 + _ROUNDING) >= rung for rung in self._scores)

    def passes(self, trial_name: str, fraction_done: float, signed_score: float) -> bool:
        """Record a validation, and say whether the trial may go on. A higher `signed_score` is better.

        The score counts at the highest rung that the trial has reached and has no score at yet.
        """
        if fraction_done >= 1:
            return True
        for rung, scores in self._scores.items():
            if fraction_done * (1 + _ROUNDING) >= rung and trial_name not in scores:
                is_weak = bool(scores) and signed_score < np.nanpercentile(list(scores.values()), self._percentile)
                scores[trial_name] = signed_score
                return not is_weak
        return True
