"""One verdict from several metrics, with a known rate of false alarms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rayrec.errors import UserError, did_you_mean
from rayrec.tasks.jackknife import BETTER, CONFIDENCE, UNDECIDED, WORSE, Difference

CALIBRATION_TOLERANCE = 0.1
"""How much further from 1 calibration may move by default. Its paired interval is so narrow that, without this, the
small drift between any two trainings would close the gate about every other time."""

_ROUTINE = ("auc", "gauc", "logloss", "calibration", "hr", "mrr")  # `ne` and `ndcg` would repeat these


@dataclass(frozen=True)
class Check:
    """A metric that takes part in the verdict."""

    metric: str
    tolerance: float = 0
    """A difference counts only where it is surely larger than this."""
    required: bool = True
    """Whether there is no verdict if the metric is undefined on the rows."""


@dataclass(frozen=True)
class Decision:
    verdicts: dict[Check, str]
    undefined: list[str]
    """The metrics that could not be tested."""
    confidence: float
    """Of the interval that each check used."""

    @property
    def verdict(self) -> str:
        """A gain in one metric makes up for no loss in another."""
        return next((each for each in (WORSE, BETTER) if each in self.verdicts.values()), UNDECIDED)

    @property
    def metric(self) -> str:
        """The first metric that gives the verdict."""
        return next(check.metric for check, verdict in self.verdicts.items() if verdict == self.verdict)

    def as_json(self) -> dict[str, Any]:
        return {
            "checks": {
                check.metric: {"verdict": verdict, "tolerance": check.tolerance}
                for check, verdict in self.verdicts.items()
            },
            "undefined": self.undefined,
            "confidence": self.confidence,
            "false_alarm_rate": round((1 - CONFIDENCE) / 2, 6),
        }


def choose_checks(requested: Sequence[str], own_metric: str, known: Sequence[str]) -> list[Check]:
    """The `requested` metrics, which may be joined by commas.

    By default, the metric that chose model A and those among the `known` that judge the ranking and the probabilities.
    """
    parts = (part.strip() for text in requested for part in ([text] if text in known else text.split(",")))
    names = list(dict.fromkeys(filter(None, parts)))
    for name in names or [own_metric]:
        if name not in known:
            listed = ", ".join(known)
            raise UserError(f"{name} cannot decide.{did_you_mean(name, known)} Set --metric to one of {listed}.")
    if names:
        return [Check(name) for name in names]
    checks = [Check(own_metric)]
    for name in known:
        kind = name.partition("/")[0].partition("@")[0]
        if kind in _ROUTINE and name != own_metric:
            checks.append(Check(name, CALIBRATION_TOLERANCE if kind == "calibration" else 0, required=False))
    return checks


def decide(checks: Sequence[Check], differences: Mapping[str, Difference]) -> Decision:
    """The checks share the chance of an error equally (Bonferroni), which holds however their metrics correlate."""
    measured = [check for check in checks if check.required or check.metric in differences]  # gauc needs groups
    undefined = [check for check in measured if not differences[check.metric].has_interval]
    if needed := [check.metric for check in undefined if check.required]:
        raise UserError(
            f"{needed[0]} is undefined on these rows, or without one group of them, so there is no verdict. "
            "Choose another with --metric."
        )
    tested = [check for check in measured if check not in undefined]
    confidence = 1 - (1 - CONFIDENCE) / len(tested)
    verdicts = {check: differences[check.metric].verdict(confidence, check.tolerance) for check in tested}
    return Decision(verdicts, [check.metric for check in undefined], confidence)
