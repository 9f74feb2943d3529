"""A sweep's books: which trials have run, which comes next, and what is kept of each."""

import math
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from rayrec.errors import UserError
from rayrec.settings import Settings
from rayrec.storage import Location
from rayrec.sweeps.config import TuneConfig
from rayrec.sweeps.searching import OptunaSearch, RandomSearch
from rayrec.sweeps.space import Space
from rayrec.sweeps.trial import Trial
from rayrec.training.config import Config
from rayrec.training.config_file import check_section, merge, to_yaml
from rayrec.training.plan import Plan
from rayrec.training.run_folder import RunFolder, check_same_run
from rayrec.training.stored_format import FORMAT_VERSION

_OUTPUTS = ("config.yaml", "best.yaml", "trials", "trials.csv", "model", "result.json", "report.html", "prepared")
_BUDGET_KEYS = ("trials", "minutes", "concurrency", "rerun_top", "rerun_seeds")


class _WithTune(Settings):
    tune: TuneConfig


def read_space(settings: Mapping[str, Any]) -> Space:
    if not settings.get("tune"):
        raise UserError("The config has no `tune` section. The shipped criteo-sweep shows one.")
    known = [f"tune.{name}" for name in TuneConfig.model_fields]
    tune = check_section(_WithTune, {"tune": settings["tune"]}, lambda: known).tune
    own = {key: value for key, value in settings.items() if key != "tune"}
    return Space(tune, merge(own, {"eval.at": tune.rung_shares}) if tune.rung_shares else own)


class Sweep:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.space = read_space(settings)
        self.tune, self.base = self.space.tune, self.space.base
        if not self.base.data.has_validation:
            raise UserError("A sweep chooses on validation rows. Set data.valid.")
        self.root, self.metric = RunFolder.of(self.base).root, self.base.metric
        self.sign = 1 if self.base.build_task().higher_is_better[self.metric] else -1
        self.plan = Plan.of(self.base)
        self.plan.check_first_weights()
        self.trials: dict[str, Trial] = {}
        self.deadline, self._clock_zero = math.inf, time.time()
        self._search = self._new_search()  # now, so that a missing Optuna is refused before anything is written
        self._running: set[str] = set()

    def as_dict(self) -> dict[str, Any]:
        tune = self.tune.model_dump(mode="json")
        tune["space"] = {key: each.model_dump(mode="json", exclude_none=True) for key, each in self.tune.space.items()}
        return self.base.as_dict() | {"tune": tune}

    def check_folder(self) -> None:
        RunFolder(self.root).check_is_ours("sweep.json", _OUTPUTS)

    def claim(self) -> None:
        """Take up the trials that the folder holds, unless they are another sweep's."""
        identity, inputs = self.root / "sweep.json", self.plan.fingerprints()
        search = {key: value for key, value in self.as_dict()["tune"].items() if key not in _BUDGET_KEYS}
        for folder in (self.root / "trials").children():
            with suppress(FileNotFoundError, NotADirectoryError, ValidationError):
                self.trials[folder.name] = Trial.read(folder)
        held = identity.read_json() if self.trials else {}
        try:
            if held:
                # Unlike a run, a sweep cannot be given more epochs: its finished trials would not get them.
                check_same_run(self.root, held, self.base, inputs, {"tune": search}, also_fixed=r"train\..*|eval\..*")
        except UserError:
            if any(trial.status not in ("failed", "diverged") for trial in self.trials.values()):
                raise
            self.trials.clear()  # nothing came of them, and the config has been mended since
            (self.root / "trials").delete()
        identity.write_json({"format": FORMAT_VERSION, "config": self.base.as_dict(), "inputs": inputs, "tune": search})
        (self.root / "config.yaml").write(to_yaml(self.as_dict()).encode())
        self._search = self._new_search()
        for trial in self.finished():
            self._search.tell(trial, self.gain(trial))

    def start_clock(self) -> None:
        """Earlier starts count against the budget."""
        self._clock_zero = time.time() - max((trial.sweep_seconds for trial in self.trials.values()), default=0)
        self.deadline = self._clock_zero + 60 * (self.tune.minutes or math.inf)

    def next_trial(self) -> Trial | None:
        """None if no trial can start now."""
        trial = next(self._startable(), None)
        if trial:
            if trial.number and not trial.values:
                trial.draws = self._search.ask(trial.number)
                trial.values = self.space.values(trial.draws)
            self._running.add(trial.name)
            self._store(trial)
        return trial

    def is_over(self) -> bool:
        return not self._running and next(self._startable(), None) is None

    def config_of(self, trial: Trial) -> Config:
        """As the user would run it."""
        return self.space.config(trial.values | ({} if trial.rerun_seed is None else {"seed": trial.rerun_seed}))

    def folder_of(self, trial: Trial) -> Location:
        return self.root / "trials" / trial.name

    def update(self, trial: Trial) -> None:
        best_before = self.ranking()[:1]
        self._store(trial)
        if trial.status == "running":
            return
        self._running.discard(trial.name)
        if trial.rerun_seed is None:
            self._search.tell(trial, self.gain(trial))
        # Only the best keeps its weights. A stopped trial is still winding down, and deletes its own.
        for loser in [] if trial.status == "stopped" else [trial, *best_before]:
            if loser not in self.ranking()[:1]:
                RunFolder(self.folder_of(loser)).delete_weights()

    def gain(self, trial: Trial) -> float | None:
        score = trial.metrics.get(self.metric)
        return None if score is None else self.sign * score

    def finished(self) -> list[Trial]:
        """Of the search, without reruns."""
        return [trial for trial in self.trials.values() if trial.status != "running" and trial.rerun_seed is None]

    def ranking(self) -> list[Trial]:
        completed = [trial for trial in self.finished() if trial.status == "completed"]
        return sorted(completed, key=lambda trial: (-(self.gain(trial) or 0), trial.number))

    def _startable(self) -> Iterator[Trial]:
        for number in range(self.space.num_trials if time.time() < self.deadline else 1):
            if f"{number:03}" not in self.trials:
                yield Trial(name=f"{number:03}", number=number)
        unfinished = [trial for trial in self.trials.values() if trial.status == "running"]
        yield from (trial for trial in unfinished if trial.name not in self._running)
        if all(trial.rerun_seed is not None for trial in unfinished):
            for trial in self.ranking()[: self.tune.rerun_top]:
                for offset in range(1, self.tune.rerun_seeds + 1):
                    if (name := f"{trial.name}-rerun-{offset}") not in self.trials:
                        yield Trial(
                            name=name, number=trial.number, values=trial.values, rerun_seed=self.base.seed + offset
                        )

    def _store(self, trial: Trial) -> None:
        trial.sweep_seconds = time.time() - self._clock_zero
        self.trials[trial.name] = trial
        trial.write(self.folder_of(trial))

    def _new_search(self) -> RandomSearch:
        return OptunaSearch(self.space, len(self.trials)) if self.tune.search == "optuna" else RandomSearch(self.space)
