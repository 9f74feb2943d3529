"""The table of trials, live on a terminal and as one line a trial elsewhere."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from rayrec.reports.numbers import metric_text
from rayrec.reports.page import as_text
from rayrec.sweeps.sweep import Sweep
from rayrec.sweeps.trial import Trial
from rayrec.training.monitor import say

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


class TrialTable(ExitStack):
    """Shows a sweep's progress on standard error, for the length of a `with` block."""

    def __init__(self, sweep: Sweep) -> None:
        super().__init__()
        self._sweep = sweep
        console = Console(stderr=True)
        self._live = Live(console=console, auto_refresh=False, redirect_stdout=False) if console.is_terminal else None

    def __enter__(self) -> Self:
        if self._live:
            self.enter_context(self._live)
        return self

    def show(self, changed: Trial) -> None:
        """Bring the display up to date after a trial has started, validated or ended."""
        if changed.status in ("diverged", "failed"):
            say(f"trial {changed.name} {changed.status}: {short_reason(changed)}")
        elif changed.status != "running" and not self._live:
            header, row = table_rows(self._sweep, [changed])
            say("  ".join(f"{name} {cell}" for name, cell in zip(header, row, strict=True)).replace(" status", "", 1))
        if self._live:
            self._live.update(self._table(), refresh=True)

    def _table(self) -> Table:
        sweep = self._sweep
        trials = sorted(display_order(sweep), key=lambda trial: trial.status != "running")[:_LIVE_ROWS]
        header, *rows = table_rows(sweep, trials)
        budget = "" if sweep.tune.minutes else f" of {sweep.space.num_trials}"
        table = Table(box=None, caption=f"{len(sweep.finished())}{budget} trials done", caption_justify="left")
        for name in header:
            table.add_column(Text(name.replace(".", ".\n")), overflow="fold")
        for trial, row in zip(trials, rows, strict=True):
            table.add_row(*map(Text, row), style=_STYLES.get(trial.status))
        return table
