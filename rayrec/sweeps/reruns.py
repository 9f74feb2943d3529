"""Comparing a sweep's best trials on fresh seeds, to tell whether the winner's lead is noise."""

import math
import statistics
from typing import TypedDict

from rayrec.sweeps.sweep import Sweep
from rayrec.sweeps.trial import Trial

# Student's t for a two-sided 95% interval, by degrees of freedom; the last serves, cautiously, for more.
_T_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)

_ScoresBySeed = dict[int, float]


class RerunScores(TypedDict):
    """One trial's scores over its fresh seeds."""

    mean: float
    stdev: float
    seeds: int


class Reruns(TypedDict):
    """The `reruns` entry of a sweep's result.json."""

    trials: dict[str, RerunScores]
    verdict: str


def summarize_reruns(sweep: Sweep) -> Reruns | None:
    """The scores of the top trials on fresh seeds, and whether the winner's lead holds. None if nothing was rerun."""
    by_trial = {trial.name: _rerun_scores(sweep, trial) for trial in sweep.contenders()}
    by_trial = {name: scores for name, scores in by_trial.items() if len(scores) > 1}
    if not by_trial:
        return None
    trials = {
        name: RerunScores(
            mean=statistics.mean(scores.values()), stdev=statistics.stdev(scores.values()), seeds=len(scores)
        )
        for name, scores in by_trial.items()
    }
    return Reruns(trials=trials, verdict=_verdict(sweep.ranking()[0].name, by_trial, sweep.sign))


def _rerun_scores(sweep: Sweep, original: Trial) -> _ScoresBySeed:
    return {
        trial.rerun_seed: trial.metrics[sweep.metric] or 0
        for trial in sweep.trials.values()
        if trial.number == original.number and trial.status == "completed" and trial.rerun_seed
    }


def _verdict(winner: str, by_trial: dict[str, _ScoresBySeed], sign: int) -> str:
    if winner not in by_trial:
        return f"Trial {winner} did not complete on fresh seeds."
    rivals = [name for name in by_trial if name != winner]
    if not rivals:
        return f"Only trial {winner} was rerun, so there is nothing to compare it with."
    if ahead := [name for name in rivals if _clearly_leads(by_trial[name], by_trial[winner], sign)]:
        return f"On fresh seeds, trial {winner} falls behind {', '.join(ahead)} (paired 95% intervals)."
    close = [name for name in rivals if not _clearly_leads(by_trial[winner], by_trial[name], sign)]
    if close:
        return f"On fresh seeds, trial {winner} is not clearly better than {', '.join(close)}: its lead may be noise."
    return f"On fresh seeds, trial {winner} stays ahead of {', '.join(rivals)} (paired 95% intervals)."


def _clearly_leads(winner: _ScoresBySeed, rival: _ScoresBySeed, sign: int) -> bool:
    """Whether the 95% interval of the winner's lead, paired by seed, lies above zero."""
    leads = [sign * (winner[seed] - rival[seed]) for seed in winner.keys() & rival.keys()]
    if len(leads) < 2:
        return False
    degrees_of_freedom = min(len(leads) - 1, len(_T_95))
    standard_error = statistics.stdev(leads) / math.sqrt(len(leads))
    return statistics.mean(leads) > _T_95[degrees_of_freedom - 1] * standard_error
