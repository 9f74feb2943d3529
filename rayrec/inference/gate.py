"""One verdict from several metrics, with a known rate of false alarms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict

from rayrec.errors import UserError, did_you_mean
from rayrec.tasks.comparison import ComparedMetric
from rayrec.tasks.jackknife import BETTER, CONFIDENCE, UNDECIDED, WORSE, Difference


@dataclass(frozen=True)
class Check:
    """A metric that takes part in the verdict."""

    metric: str
    tolerance: float = 0
    """A difference counts only where it is surely larger than this."""
    required: bool = True
    """Whether there is no verdict if the metric is undefined on the rows."""


class CheckJson(TypedDict):
    verdict: str
    tolerance: float


class DecisionJson(TypedDict):
    """The `gate` in the result of `compare`."""

    checks: dict[str, CheckJson]
    undefined: list[str]
    confidence: float
    false_alarm_rate: float


@dataclass(frozen=True)
class Decision:
    """The verdict of each check, and the one that follows from them."""

    verdicts: dict[Check, str]
    undefined: list[str]
    """The metrics that could not be tested."""
    confidence: float
    """The confidence of the interval that each check used."""

    @property
    def verdict(self) -> str:
        """B is worse if it is worse in any metric: a gain in one makes up for no loss in another."""
        if WORSE in self.verdicts.values():
            return WORSE
        return BETTER if BETTER in self.verdicts.values() else UNDECIDED

    @property
    def metric(self) -> str:
        """The first metric that gives the verdict."""
        return next(check.metric for check, verdict in self.verdicts.items() if verdict == self.verdict)

    def as_json(self) -> DecisionJson:
        checks = {
            check.metric: CheckJson(verdict=verdict, tolerance=check.tolerance)
            for check, verdict in self.verdicts.items()
        }
        false_alarm_rate = round((1 - CONFIDENCE) / 2, 6)
        return DecisionJson(
            checks=checks, undefined=self.undefined, confidence=self.confidence, false_alarm_rate=false_alarm_rate
        )


def choose_checks(requested: Sequence[str], model_metric: str, metrics: Sequence[ComparedMetric]) -> list[Check]:
    """The checks of the `requested` metrics, which may be joined by commas.

    By default they are of `model_metric`, which chose model A, and of those `metrics` that the task tests by default.
    """
    known = [metric.name for metric in metrics]
    if not known:
        raise UserError("The two models have no metric in common.")
    parts = (part.strip() for text in requested for part in ([text] if text in known else text.split(",")))
    names = list(dict.fromkeys(filter(None, parts)))
    for name in names or [model_metric]:
        if name not in known:
            listed = ", ".join(known)
            raise UserError(f"{name} cannot decide.{did_you_mean(name, known)} Set --metric to one of {listed}.")
    if names:
        return [Check(name) for name in names]
    checks = [Check(model_metric)]
    for metric in metrics:
        if metric.by_default and metric.name != model_metric:
            checks.append(Check(metric.name, metric.tolerance, required=False))
    return checks


def decide(checks: Sequence[Check], differences: Mapping[str, Difference]) -> Decision:
    """Judge each check. They share the error rate equally (Bonferroni), which holds however their metrics correlate."""
    measured = [check for check in checks if check.required or check.metric in differences]  # some need groups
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
