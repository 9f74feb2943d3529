"""A sweep's state: which trials have run, which comes next, and what is kept of each."""

import math
import time
from collections.abc import Iterator, Mapping
from textwrap import shorten
from typing import Any

from rayrec.checkpoints.run_folder import RunFolder, check_same_run
from rayrec.checkpoints.snapshot import Snapshot
from rayrec.checkpoints.stored_format import FORMAT_VERSION
from rayrec.config.loading import check_section, flatten, merge, to_yaml
from rayrec.config.schema import Config
from rayrec.errors import UserError
from rayrec.inspection.wording import as_yaml
from rayrec.settings import Settings
from rayrec.storage import Location
from rayrec.sweeps import outages
from rayrec.sweeps.asha import Asha
from rayrec.sweeps.config import TuneConfig
from rayrec.sweeps.folder import SweepFolder, whole_model
from rayrec.sweeps.search import OptunaSearch, RandomSearch
from rayrec.sweeps.space import Space
from rayrec.sweeps.trial import Trial
from rayrec.tasks.base import Metrics
from rayrec.training.plan import Plan

_BUDGET_KEYS = ("trials", "minutes", "concurrency", "rerun_top", "rerun_seeds")  # may change when a sweep resumes


class _WithTune(Settings):
    """Holds the section under its name, so that its errors name keys as `tune.KEY`."""

    tune: TuneConfig


def read_space(settings: Mapping[str, Any]) -> Space:
    """The checked search space of a config's settings. Its base config validates at each of ASHA's rungs."""
    if not settings.get("tune"):
        raise UserError("The config has no `tune` section. The shipped criteo-sweep shows one.")
    known = [f"tune.{name}" for name in TuneConfig.model_fields]
    tune = check_section(_WithTune, {"tune": settings["tune"]}, lambda: known).tune
    base = {key: value for key, value in settings.items() if key != "tune"}
    if tune.rung_fractions:
        base = merge(base, {"eval.at": tune.rung_fractions})
    return Space(tune, base)


class Sweep:
    """The trials of one sweep, kept in step with its folder. It runs none of them, and knows nothing of Ray.

    After `claim`, the caller takes trials from `next_trial` and gives their records back to `update`, until `is_over`.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.space = read_space(settings)
        self.tune = self.space.tune
        self.base = self.space.base
        if not self.base.data.has_validation:
            raise UserError("A sweep chooses on validation rows. Set data.valid.")
        self.root = RunFolder.of(self.base).root
        self.metric = self.base.metric
        self.sign = 1 if self.base.build_task().higher_is_better[self.metric] else -1
        self.plan = Plan.of(self.base)
        self.plan.check_warm_start()
        if any(key.startswith(("data.train", "data.sources")) for key in self.tune.space):
            for config in self.space.possible_configs():  # so that a wrong path is never taken for an outage
                outages.check_inputs_exist(config)
        self.folder = SweepFolder(self.root)
        # Trials score no test rows, and must not train on them either.
        self.without_test: dict[str, Any] = {"data.test": None}
        if self.plan.files_left_out:
            self.without_test["data.held_back"] = sorted(str(file.location) for file in self.plan.files_left_out)
        self.guard = outages.OutageGuard(
            self.root, self.space.config(self.without_test), self.plan.fingerprints(), outages.PAUSES
        )
        self.trials: dict[str, Trial] = {}
        self.outage: str | None = None  # one that has outlasted all waiting: no more trials start
        self._deadline = math.inf
        self._clock_zero = time.time()
        self._asha = Asha(self.tune.rung_fractions, self.tune.reduction)
        self._search = self._new_search()  # now, so that a missing Optuna is refused before anything is written
        self._running: set[str] = set()
        self._winners_with_weights: set[str] = set()  # their weights have been seen, or are being made again

    def as_dict(self) -> dict[str, Any]:
        """The whole config, with its `tune` section."""
        tune = self.tune.model_dump(mode="json")
        tune["space"] = {
            key: dimension.model_dump(mode="json", exclude_none=True) for key, dimension in self.tune.space.items()
        }
        return self.base.as_dict() | {"tune": tune}

    def summary(self) -> dict[str, list[str]]:
        """What the `tune` section says, as entries for the lines that introduce the sweep."""
        tune = self.as_dict()["tune"]
        space = [f"{key}={as_yaml(dimension)}" for key, dimension in tune.pop("space").items()]
        sweep = [f"{self.tune.search} search for the best {self.metric}"]
        defaults = TuneConfig.model_fields
        sweep += [f"tune.{key}={value}" for key, value in tune.items() if value != defaults[key].default]
        if done := len(self.finished()):
            sweep.append(f"({done:,} done earlier)")
        return {"sweep": sweep, "space": [shorten(entry, 200, placeholder=" ...") for entry in space]}

    def check_folder(self) -> None:
        """Refuse a folder that holds anything other than a sweep, before a lock is put in it."""
        self.folder.read_identity()

    def claim(self) -> None:
        """Take up the trials that the folder holds, unless they are another sweep's."""
        stored = self.folder.read_identity()
        inputs = self.guard.fingerprints
        search = {key: value for key, value in self.as_dict()["tune"].items() if key not in _BUDGET_KEYS}
        self.trials, unrecorded = self.folder.read_trials()
        if stored:
            self._check_same_sweep(stored, search, unrecorded)
        if stored and stored["format"] == 1:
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
        for trial in self.finished():  # a resumed sweep searches and stops by the trials before it, too
            self._search.tell(trial, self.signed_score(trial))
        for trial in self.trials.values():
            if trial.rerun_seed is not None:
                continue
            for fraction_done, score in trial.curve:
                self._asha.passes(trial.name, fraction_done, self.sign * score)

    def start_clock(self) -> None:
        """Start counting against `tune.minutes`, from the time that earlier starts have used."""
        self._clock_zero = time.time() - max((trial.sweep_seconds for trial in self.trials.values()), default=0)
        self._deadline = self._clock_zero + 60 * (self.tune.minutes or math.inf)

    def next_trial(self, unfinished_first: bool = False) -> Trial | None:
        """Record the next trial as running, and return it. None if no trial can start now.

        New trials come before those that an earlier start left, whose processes may still live, unless
        `unfinished_first`.
        """
        trial = None if self.outage else next(self._startable(unfinished_first), None)
        if trial is None:
            return None
        if trial.number and not trial.values:
            trial.draws = self._search.ask(trial.number)
            trial.values = self.space.values(trial.draws)
        if trial.trained_again:
            self._winners_with_weights.add(trial.name)
            self._delete_weights(trial)
        self._running.add(trial.name)
        self._store(trial)
        return trial

    def is_over(self) -> bool:
        return not self._running and next(self._startable(), None) is None

    def config_of(self, trial: Trial) -> Config:
        """A trial's config as the user would run it, without the settings that place it in the sweep."""
        if trial.rerun_seed is None:
            return self.space.config(trial.values)
        return self.space.config(trial.values | {"seed": trial.rerun_seed})

    def searched_values(self, trial: Trial) -> dict[str, Any]:
        """A trial's value for each key of the space."""
        values = self.space.base_values() | trial.values
        return {key: values[key] for key in self.tune.space}

    def folder_of(self, trial: Trial) -> Location:
        return self.root / "trials" / trial.name

    def stop_if_due(self, trial: Trial) -> None:
        """Mark a trial that has just validated as stopped, if ASHA finds it weak or the sweep's time is up."""
        if trial.status != "running" or trial.rerun_seed is not None:
            return
        fraction_done, score = trial.curve[-1]
        if fraction_done >= 1:
            return
        passes = self._asha.passes(trial.name, fraction_done, self.sign * score)
        if not trial.may_be_stopped:
            return
        if time.time() >= self._deadline:
            trial.status = "stopped"
            trial.reason = "Out of time."
        elif not passes:
            trial.status = "stopped"

    def update(self, trial: Trial) -> None:
        """Store a trial's new record. If it has ended, tell the search, and keep only the best trial's weights."""
        best_before = self.ranking()[:1]
        self._store(trial)
        if trial.status == "running":
            return
        self._running.discard(trial.name)
        if trial.rerun_seed is None and not trial.trained_again:
            self._search.tell(trial, self.signed_score(trial))
        if trial.status == "stopped":  # it is still winding down, and deletes its own
            return
        for candidate in [trial, *best_before]:
            if candidate not in self.ranking()[:1]:
                self._delete_weights(candidate)

    def exported_model(self, trial: Trial) -> Snapshot | None:
        """The sweep's own model/, if it is whole and has the values of this trial."""
        model = whole_model(self.folder.model)
        if model and self._searched_settings(model.config) == self._searched_settings(self.config_of(trial)):
            return model
        return None

    def signed_score(self, trial: Trial) -> float | None:
        """A trial's score, negated if need be so that higher is better. None if it has none."""
        score = trial.metrics.get(self.metric)
        return None if score is None else self.sign * score

    def baseline_metrics(self) -> Metrics | None:
        """The metrics of trial 0, which has the base config's values. None unless it has completed."""
        baseline = self.trials["000"]
        return baseline.metrics if baseline.status == "completed" else None

    def finished(self) -> list[Trial]:
        """The trials of the search that have ended in any way. Reruns are not among them."""
        return [trial for trial in self.trials.values() if trial.status != "running" and trial.rerun_seed is None]

    def ranking(self) -> list[Trial]:
        """The completed trials of the search, best first."""
        completed = [trial for trial in self.finished() if trial.status == "completed"]
        return sorted(completed, key=lambda trial: (-(self.signed_score(trial) or 0), trial.number))

    def contenders(self) -> list[Trial]:
        """The trials that are rerun on fresh seeds, with the winner first.

        If fewer than `tune.rerun_top` have completed, the stopped trials that came furthest and scored best fill up.
        """
        ranking = self.ranking()
        if not ranking:
            return []

        def merit(trial: Trial) -> tuple[int, float, int]:
            rungs = self._asha.rungs_reached(trial.curve[-1][0])
            return rungs, self.sign * trial.curve[-1][1], -trial.number

        stopped = [trial for trial in self.finished() if trial.status == "stopped" and trial.curve]
        return [*ranking, *sorted(stopped, key=merit, reverse=True)][: self.tune.rerun_top]

    def _startable(self, unfinished_first: bool = False) -> Iterator[Trial]:
        """The trials that could start now: those of the search, and then what follows it."""
        unfinished = [trial for trial in self.trials.values() if trial.status == "running"]
        left = [trial for trial in unfinished if trial.name not in self._running]
        if unfinished_first:
            yield from left
        budget = self.space.num_trials if time.time() < self._deadline else 1  # trial 0 runs in any case
        for number in range(budget):
            if f"{number:03}" not in self.trials:
                yield Trial(name=f"{number:03}", number=number)
        if not unfinished_first:
            yield from left
        if all(trial.rerun_seed is not None for trial in unfinished):
            yield from self._after_the_search()

    def _after_the_search(self) -> Iterator[Trial]:
        """The winner again if its weights are gone, and the reruns of the top trials on fresh seeds."""
        ranking = self.ranking()
        if ranking and not self._has_weights(ranking[0]):
            yield ranking[0].model_copy(update={"status": "running", "trained_again": True})
        for trial in self.contenders():
            for offset in range(1, self.tune.rerun_seeds + 1):
                name = f"{trial.name}-rerun-{offset}"
                if name not in self.trials:
                    yield Trial(name=name, number=trial.number, values=trial.values, rerun_seed=self.base.seed + offset)

    def _delete_weights(self, trial: Trial) -> None:
        self.guard.retry(RunFolder(self.folder_of(trial)).delete_weights)

    def _has_weights(self, winner: Trial) -> bool:
        """Whether the winner's model exists. It is gone if deleted by hand, or if a better trial's record was lost."""
        if winner.name not in self._winners_with_weights:
            model_folder = RunFolder(self.folder_of(winner)).model
            if not self.guard.retry(lambda: whole_model(model_folder) or self.exported_model(winner)):
                return False
            self._winners_with_weights.add(winner.name)
        return True

    def _searched_settings(self, config: Config) -> dict[str, Any]:
        """The config's settings at and below the keys of the space."""
        searched = tuple(f"{key}." for key in self.tune.space)
        return {key: value for key, value in flatten(config.as_dict()) if f"{key}.".startswith(searched)}

    def _check_same_sweep(
        self, stored: Mapping[str, Any], search: Mapping[str, Any], unrecorded: list[Location]
    ) -> None:
        """Refuse a folder that holds another sweep. If nothing came of that one, its trials are deleted instead."""
        has_model = self.folder.model.exists()
        if has_model and not self.trials:
            raise UserError(f"{self.root} holds a model, but no trials to go on from. Choose another run.dir.")
        try:
            # Unlike a run, a sweep cannot be given more epochs: its finished trials would not get them.
            inputs = self.guard.fingerprints
            more = {"tune": search}
            check_same_run(self.root, stored, self.base, inputs, more, also_fixed=r"train\..*|eval\..*")
        except UserError:
            if has_model or unrecorded or any(map(self._holds_work, self.trials.values())):
                raise
            for trial in self.trials.values():
                self.folder_of(trial).delete()
            self.trials.clear()

    def _holds_work(self, trial: Trial) -> bool:
        """Whether a trial has a score or a checkpoint that would be lost with it."""
        if trial.status == "running":
            return bool(RunFolder(self.folder_of(trial)).checkpoint_steps())
        return trial.status in ("completed", "stopped")

    def _store(self, trial: Trial) -> None:
        trial.sweep_seconds = time.time() - self._clock_zero
        self.trials[trial.name] = trial
        self.guard.retry(lambda: trial.write(self.folder_of(trial)))

    def _new_search(self) -> RandomSearch:
        return OptunaSearch(self.space, len(self.trials)) if self.tune.search == "optuna" else RandomSearch(self.space)
