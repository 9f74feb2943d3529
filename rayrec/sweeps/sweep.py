"""A sweep's books: which trials have run, which comes next, and what is kept of each."""

import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

from rayrec.checkpoints.run_folder import RunFolder, check_same_run
from rayrec.checkpoints.snapshot import Snapshot
from rayrec.checkpoints.stored_format import FORMAT_VERSION
from rayrec.config.loading import check_section, flatten, merge, to_yaml
from rayrec.config.schema import Config
from rayrec.errors import UserError
from rayrec.settings import Settings
from rayrec.storage import Location
from rayrec.sweeps import surroundings
from rayrec.sweeps.config import TuneConfig
from rayrec.sweeps.folder import SweepFolder, whole_model
from rayrec.sweeps.searching import OptunaSearch, RandomSearch
from rayrec.sweeps.space import Space
from rayrec.sweeps.trial import Trial
from rayrec.training.plan import Plan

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
        self.plan.check_warm_start()
        if any(key.startswith(("data.train", "data.sources")) for key in self.tune.space):
            for config in self.space.possible_configs():  # so that a wrong path is never taken for an outage
                surroundings.check_inputs_exist(config)
        self.folder = SweepFolder(self.root)
        # Trials score no test rows, and must not train on them either.
        self.without_test: dict[str, Any] = {"data.test": None}
        if self.plan.files_left_out:
            self.without_test["data.held_back"] = sorted(map(str, self.plan.files_left_out))
        self.surroundings = surroundings.Surroundings(
            self.root, self.space.config(self.without_test), self.plan.fingerprints(), surroundings.PAUSES
        )
        self.trials: dict[str, Trial] = {}
        self.fault: str | None = None  # of the surroundings, that has outlasted all waiting: no more trials start
        self.deadline, self._clock_zero = math.inf, time.time()
        self._search = self._new_search()  # now, so that a missing Optuna is refused before anything is written
        self._running: set[str] = set()
        self._weighed: set[str] = set()  # winners whose weights have been seen, or are being made again

    def as_dict(self) -> dict[str, Any]:
        tune = self.tune.model_dump(mode="json")
        tune["space"] = {key: each.model_dump(mode="json", exclude_none=True) for key, each in self.tune.space.items()}
        return self.base.as_dict() | {"tune": tune}

    def check_folder(self) -> None:
        self.folder.read_identity()

    def claim(self) -> None:
        """Take up the trials that the folder holds, unless they are another sweep's."""
        held, inputs = self.folder.read_identity(), self.surroundings.inputs
        search = {key: value for key, value in self.as_dict()["tune"].items() if key not in _BUDGET_KEYS}
        self.trials, unrecorded = self.folder.read_trials()
        if held:
            self._check_same_sweep(held, search, unrecorded)
        if held and held["format"] == 1:
            # Format 1 took any outage for a failed trial. One that fails by its own settings will do so again.
            for trial in [trial for trial in self.trials.values() if trial.status == "failed"]:
                trial.status, trial.reason = "running", ""
                trial.write(self.folder_of(trial))
        if self.tune.search == "optuna":  # it draws other values for them, which their checkpoints would not fit
            for folder in unrecorded:
                RunFolder(folder).delete_weights()
        identity = {"format": FORMAT_VERSION, "config": self.base.as_dict(), "inputs": inputs, "tune": search}
        self.folder.identity.write_json(identity)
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
        trial = None if self.fault else next(self._startable(), None)
        if trial:
            if trial.number and not trial.values:
                trial.draws = self._search.ask(trial.number)
                trial.values = self.space.values(trial.draws)
            if trial.trained_again:
                self._weighed.add(trial.name)
                self.surroundings.patiently(RunFolder(self.folder_of(trial)).delete_weights)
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
        if trial.rerun_seed is None and not trial.trained_again:
            self._search.tell(trial, self.gain(trial))
        # Only the best keeps its weights. A stopped trial is still winding down, and deletes its own.
        for loser in [] if trial.status == "stopped" else [trial, *best_before]:
            if loser not in self.ranking()[:1]:
                self.surroundings.patiently(RunFolder(self.folder_of(loser)).delete_weights)

    def exported_model(self, trial: Trial) -> Snapshot | None:
        """The sweep's own model/, if it is whole and has the values of this trial."""
        model = whole_model(self.folder.model)
        if model and self._searched_values(model.config) == self._searched_values(self.config_of(trial)):
            return model
        return None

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
            for winner in self.ranking()[:1]:
                if not self._has_weights(winner):
                    yield winner.model_copy(update={"status": "running", "trained_again": True})
            for trial in self.ranking()[: self.tune.rerun_top]:
                for offset in range(1, self.tune.rerun_seeds + 1):
                    if (name := f"{trial.name}-rerun-{offset}") not in self.trials:
                        yield Trial(
                            name=name, number=trial.number, values=trial.values, rerun_seed=self.base.seed + offset
                        )

    def _has_weights(self, winner: Trial) -> bool:
        """They are missing if they were deleted by hand, or if a better trial's record was lost."""
        if winner.name not in self._weighed:
            own = RunFolder(self.folder_of(winner)).model
            if not self.surroundings.patiently(lambda: whole_model(own) or self.exported_model(winner)):
                return False
            self._weighed.add(winner.name)
        return True

    def _searched_values(self, config: Config) -> dict[str, Any]:
        searched = tuple(f"{key}." for key in self.tune.space)
        return {key: value for key, value in flatten(config.as_dict()) if f"{key}.".startswith(searched)}

    def _check_same_sweep(self, held: Mapping[str, Any], search: Mapping[str, Any], unrecorded: list[Location]) -> None:
        """A sweep of which nothing came gives way to one whose config has been mended since."""
        has_model = self.folder.model.exists()
        if has_model and not self.trials:
            raise UserError(f"{self.root} holds a model, but no trials to go on from. Choose another run.dir.")
        try:
            # Unlike a run, a sweep cannot be given more epochs: its finished trials would not get them.
            inputs, more = self.surroundings.inputs, {"tune": search}
            check_same_run(self.root, held, self.base, inputs, more, also_fixed=r"train\..*|eval\..*")
        except UserError:
            if has_model or unrecorded or any(map(self._holds_work, self.trials.values())):
                raise
            for trial in self.trials.values():
                self.folder_of(trial).delete()
            self.trials.clear()

    def _holds_work(self, trial: Trial) -> bool:
        if trial.status == "running":
            return bool(RunFolder(self.folder_of(trial)).checkpoint_steps())
        return trial.status in ("completed", "stopped")

    def _store(self, trial: Trial) -> None:
        trial.sweep_seconds = time.time() - self._clock_zero
        self.trials[trial.name] = trial
        self.surroundings.patiently(lambda: trial.write(self.folder_of(trial)))

    def _new_search(self) -> RandomSearch:
        return OptunaSearch(self.space, len(self.trials)) if self.tune.search == "optuna" else RandomSearch(self.space)
