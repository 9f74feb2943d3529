"""A sweep while it runs: what the driver does with its trials, whether they run on Ray or in this process."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from rayrec.config.loading import load_config
from rayrec.config.schema import Config
from rayrec.errors import Interrupted, RunFailed, Unavailable, UserError
from rayrec.inspection.wording import counted
from rayrec.sweeps.sweep import Sweep
from rayrec.sweeps.trial import Trial
from rayrec.sweeps.trial_table import TrialTable
from rayrec.training.launch import Driver


@dataclass
class RunningSweep:
    """Hands out a sweep's trials with their configs, and records and shows what they report."""

    sweep: Sweep
    table: TrialTable
    driver: Driver
    trial_overrides: dict[str, Any]  # config keys that are set alike in every trial
    storage_failed: bool = False  # so nothing more can be recorded
    _told: set[str] = field(default_factory=set)

    def start_next(self, unfinished_first: bool = False) -> tuple[Trial, Config] | None:
        """The next trial that can start, and its config. None if there is none now."""
        while trial := self.sweep.next_trial(unfinished_first):
            overrides = self.trial_overrides | {"run.dir": str(self.sweep.folder_of(trial)), "run.tensorboard": False}
            try:
                config = load_config(self.sweep.config_of(trial), overrides)
            except UserError as error:  # each value was valid, but not this combination
                self._record(trial.model_copy(update={"status": "failed", "reason": str(error)}))
                continue
            self.table.show(trial)
            return trial, config
        return None

    def take(self, reported: Trial) -> None:
        """Record a trial that has validated or ended. If it is not to go on, its record then says `stopped`."""
        if self.sweep.trials[reported.name].status != "running":  # it was restarted after its verdict
            return
        self.sweep.stop_if_due(reported)
        self._record(reported)

    def note(self, text: str) -> None:
        """Pass on a trial's note, unless another trial has said the same, as all do of the data that they share."""
        message = text.partition(": ")[2] or text
        if message not in self._told:
            self._told.add(message)
            self.driver.note(text)

    def give_up(self, outage: str) -> None:
        """Start no more trials. Those that are running may finish."""
        self.sweep.outage = self.sweep.outage or outage

    @contextmanager
    def using_storage(self) -> Iterator[None]:
        """End the sweep cleanly if its folder fails."""
        try:
            yield
        except Unavailable as outage:
            self.storage_failed = True
            self.give_up(f"Its folder cannot be used: {outage}")

    def _record(self, trial: Trial) -> None:
        self.sweep.update(trial)
        self.table.show(trial)


def check_finished(sweep: Sweep, driver: Driver) -> None:
    """Raise Interrupted or RunFailed if a sweep that has stopped running still lacks trials."""
    if sweep.outage and not driver.stopping:
        lines = [
            f"The sweep is not finished. {sweep.outage}",
            f"It has finished {counted(len(sweep.finished()), 'trial')}. Repeat the command to run the others.",
        ]
        if ranking := sweep.ranking():
            lines.append(f"The best so far: {sweep.folder_of(ranking[0])}")
        raise RunFailed("\n".join(lines))
    if sweep.outage or not sweep.is_over():
        raise Interrupted(f"Stopped after {counted(len(sweep.finished()), 'trial')}.")
