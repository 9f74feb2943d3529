"""The report.html of a sweep."""

import math
from collections import Counter
from typing import Any

from rayrec.config.loading import to_yaml
from rayrec.reports.charts import Axis, Chart, Point, Series, Style
from rayrec.reports.numbers import metric_text
from rayrec.reports.page import Section, as_text, render
from rayrec.sweeps.reruns import Reruns
from rayrec.sweeps.sweep import Sweep
from rayrec.sweeps.trial import Trial
from rayrec.sweeps.trial_table import display_order, short_reason, table_rows


def sweep_report(sweep: Sweep, reruns: Reruns | None) -> bytes:
    """The page of a sweep in which at least one trial has completed."""
    best = sweep.ranking()[0]
    facts = {
        f"best {sweep.metric}": metric_text(best.metrics[sweep.metric]),
        "best trial": best.name,
        f"the config's own {sweep.metric}": metric_text((sweep.baseline_metrics() or {}).get(sweep.metric)),
    }
    facts |= {status: str(count) for status, count in Counter(trial.status for trial in sweep.finished()).items()}
    charts = _TrialCharts(sweep, best)
    winning, own = (sweep.searched_values(trial) for trial in (best, sweep.trials["000"]))
    values = [[key, as_text(winning[key]), as_text(own[key])] for key in sweep.tune.space]
    sections = [
        Section("The best settings", table=[["key", f"trial {best.name}", "the config's own"], *values]),
        Section(
            f"Validation {sweep.metric} against each parameter",
            "Orange is the winner, green has the config's own values, and blue is any other completed trial. "
            "A grey trial was stopped early, so its score is that of a partly trained model.",
            [charts.score_against(key) for key in sweep.tune.space],
        ),
        Section("Progress", charts=[charts.learning_curves(), charts.scores_in_order()]),
    ]
    if reruns:
        sections.append(_reruns_section(reruns))
    sections.append(_trials_section(sweep))
    subtitle = f"The trials were chosen by {sweep.tune.search} search. Every score is on the validation rows."
    return render(sweep.root.name, subtitle, facts, sections, to_yaml(sweep.as_dict()))


class _TrialCharts:
    """Charts with one series for each trial of the search that has a score."""

    def __init__(self, sweep: Sweep, best: Trial) -> None:
        self._sweep = sweep
        self._best = best
        self._trials = [  # from worst to best, so that the best is drawn on top
            trial
            for trial in reversed(display_order(sweep))
            if trial.rerun_seed is None and sweep.signed_score(trial) is not None
        ]

    def score_against(self, key: str) -> Chart:
        values: list[Any] = [self._sweep.searched_values(trial)[key] for trial in self._trials]
        dimension = self._sweep.tune.space[key]
        categories = []
        if dimension.bounds is None or None in values:
            categories = list(dict.fromkeys(map(as_text, sorted(values, key=_place_on_axis))))
            values = [categories.index(as_text(value)) for value in values]
        series = [self._dot(trial, value) for trial, value in zip(self._trials, values, strict=True)]
        log = bool(dimension.log_uniform) and not categories and min(values) > 0
        return Chart(key, Axis("", log, categories), Axis(self._sweep.metric), series)

    def learning_curves(self) -> Chart:
        series = [
            self._series(trial, [(100 * done, score) for done, score in trial.curve], line=True)
            for trial in self._trials
        ]
        return Chart("Learning curves", Axis("% of the trial"), Axis(self._sweep.metric), series)

    def scores_in_order(self) -> Chart:
        series = [self._dot(trial, trial.number) for trial in self._trials]
        return Chart("In the order tried", Axis("trial"), Axis(self._sweep.metric), series)

    def _dot(self, trial: Trial, x: float) -> Series:
        return self._series(trial, [(x, trial.metrics[self._sweep.metric] or 0)], line=False)

    def _series(self, trial: Trial, points: list[Point], line: bool) -> Series:
        return Series(points, self._style(trial), line, f"trial {trial.name}")

    def _style(self, trial: Trial) -> Style:
        if trial is self._best:
            return "best"
        if trial.number == 0:
            return "start"
        return "main" if trial.status == "completed" else "faint"


def _place_on_axis(value: Any) -> tuple[float, int, str]:
    """A key that sorts choices: numbers by their size, and anything else, such as layer widths, short ones first."""
    text = as_text(value)
    return value if isinstance(value, int | float) else math.inf, len(text), text


def _reruns_section(reruns: Reruns) -> Section:
    rows = [
        [name, metric_text(scores["mean"]), metric_text(scores["stdev"], like=scores["mean"]), str(scores["seeds"])]
        for name, scores in reruns["trials"].items()
    ]
    return Section("Fresh seeds", reruns["verdict"], table=[["trial", "mean", "standard deviation", "seeds"], *rows])


def _trials_section(sweep: Sweep) -> Section:
    trials = display_order(sweep)
    header, *rows = table_rows(sweep, trials)
    with_reasons = [[*row, short_reason(trial)] for row, trial in zip(rows, trials, strict=True)]
    return Section("Trials", table=[[*header, ""], *with_reasons])
