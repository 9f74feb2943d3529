"""The table of trials, live on a terminal and as one line a trial elsewhere."""

from collections.abc import Iterable
from typing import Self

from rich.table import Table
from rich.text import Text

from rayrec.reports.numbers import metric_text
from rayrec.reports.page import as_text
from rayrec.sweeps.sweep import Sweep
from rayrec.sweeps.trial import Trial
from rayrec.training import status
from rayrec.training.status import say

_LIVE_ROWS = 16
_STYLES = {"running": "cyan", "stopped": "dim", "diverged": "red", "failed": "red"}


def display_order(sweep: Sweep) -> list[Trial]:
    """Completed trials from best to worst, then the others, and reruns last."""
    order = ["completed", "running", "stopped", "diverged", "failed"]
    return sorted(
        sweep.trials.values(),
        key=lambda trial: (
            trial.rerun_seed is not None,
            order.index(trial.status),
            -(sweep.signed_score(trial) or 0),
            trial.name,
        ),
    )


def table_rows(sweep: Sweep, trials: Iterable[Trial]) -> list[list[str]]:
    """The header, and a row for each trial."""
    rows = [["trial", "status", sweep.metric, *sweep.tune.space, "steps", "seconds"]]
    for trial in trials:
        score = trial.metrics.get(sweep.metric)
        cells = [
            trial.name,
            trial.status,
            "-" if score is None else metric_text(score),
            *map(as_text, sweep.searched_values(trial).values()),
        ]
        rows.append([*cells, str(trial.steps), f"{trial.seconds:.1f}"])
    return rows


def short_reason(trial: Trial) -> str:
    """Why a trial ended early, in one line. Of a traceback, that is the last."""
    return trial.reason.strip().rpartition("\n")[2]


class TrialTable:
    """Shows a sweep's progress on standard error, for the length of a `with` block."""

    def __init__(self, sweep: Sweep) -> None:
        self._sweep = sweep
        self._done: dict[str, float] = {}  # the fraction of each running trial, where it is known

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """Leave the last table on the terminal."""
        if status.is_live() and self._sweep.trials:
            status.keep(self._table())

    def show(self, changed: Trial) -> None:
        """Bring the display up to date after a trial has started, validated or ended."""
        if changed.status in ("diverged", "failed"):
            say(f"trial {changed.name} {changed.status}: {short_reason(changed)}")
        elif changed.status != "running" and not status.is_live():
            header, row = table_rows(self._sweep, [changed])
            say("  ".join(f"{name} {cell}" for name, cell in zip(header, row, strict=True)).replace(" status", "", 1))
        self.show_progress(changed.name, changed.curve[-1][0] if changed.curve else 0)

    def show_progress(self, name: str, fraction_done: float) -> None:
        self._done[name] = fraction_done
        if status.is_live():
            status.draw(self._table())

    def _table(self) -> Table:
        sweep = self._sweep
        trials = sorted(display_order(sweep), key=lambda trial: trial.status != "running")[:_LIVE_ROWS]
        header, *rows = table_rows(sweep, trials)
        for trial, row in zip(trials, rows, strict=True):
            if trial.status == "running":
                row[1] = f"{self._done.get(trial.name, 0):.0%} done"
        header = [name.replace(".", ".\n") for name in header]  # a key takes a line for each of its parts
        widths = [max(map(len, "\n".join(column).split("\n"))) + 2 for column in zip(header, *rows, strict=True)]
        # A narrow terminal does without the steps and the seconds, before any value is folded.
        shown = len(header) if sum(widths) <= status.width() else len(header) - 2
        table = Table(box=None, caption=self._caption(), caption_justify="left", pad_edge=False)
        for place, name in enumerate(header[:shown]):
            table.add_column(Text(name), overflow="fold", no_wrap=place < 3)
        for trial, row in zip(trials, rows, strict=True):
            table.add_row(*map(Text, row[:shown]), style=_STYLES.get(trial.status))
        return table

    def _caption(self) -> str:
        sweep = self._sweep
        budget = "" if sweep.tune.minutes else f" of {sweep.space.num_trials}"
        caption = f"{len(sweep.finished())}{budget} trials done"
        if reruns := [trial for trial in sweep.trials.values() if trial.rerun_seed is not None]:
            done = sum(trial.status != "running" for trial in reruns)
            caption += f", and {done} of {len(sweep.contenders()) * sweep.tune.rerun_seeds} reruns"
        if len(sweep.trials) > _LIVE_ROWS:
            caption += f" ({_LIVE_ROWS} are shown)"
        return caption
