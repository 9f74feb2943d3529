"""One trial: its record, and running it through the ordinary loop."""

import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel

from rayrec.config.schema import Config
from rayrec.errors import Diverged, Interrupted, RunFailed, UserError
from rayrec.storage import Location
from rayrec.sweeps.space import Draws
from rayrec.tasks.base import Metrics
from rayrec.training.events import Event
from rayrec.training.launch import Driver, Executor, run_in_folder
from rayrec.training.monitor import size_text
from rayrec.training.plan import Plan
from rayrec.training.status import say, titled

Status = Literal["running", "completed", "stopped", "diverged", "failed"]


class Trial(BaseModel):
    """The record of one trial, as its trial.json holds it."""

    name: str
    number: int
    """Its place in the search, where 0 is the base config. A rerun has its original's."""
    rerun_seed: int | None = None
    draws: Draws = {}
    values: dict[str, Any] = {}
    """The config keys that it changes."""
    status: Status = "running"
    reason: str = ""
    metrics: Metrics = {}
    """The validation metrics of the kept model, or of the last validation if the trial did not complete."""
    curve: list[tuple[float, float]] = []
    """The fraction of the trial done, and the score, at each validation."""
    steps: int = 0
    seconds: float = 0
    sweep_seconds: float = 0
    """How long the sweep had run when this was recorded."""
    trained_again: bool = False
    """Whether it runs a second time because it had won, but its weights were gone."""

    @classmethod
    def read(cls, folder: Location) -> "Trial":
        return cls.model_validate_json((folder / "trial.json").read())

    def write(self, folder: Location) -> None:
        (folder / "trial.json").write(self.model_dump_json(indent=2).encode())

    @property
    def may_be_stopped(self) -> bool:
        return self.number > 0 and self.rerun_seed is None and not self.trained_again


class Attempt(NamedTuple):
    """How one attempt at a trial ended."""

    trial: Trial
    error: Exception | None
    """What ended it early. The trial then has the status and reason that it keeps if the error is its own fault."""


def attempt_trial(
    trial: Trial, config: Config, execute: Executor, report: Callable[[Trial], bool], note: Callable[[str], None] = say
) -> Attempt:
    """Train a trial once, from its last checkpoint, and return its new record.

    `report` is called after each validation. If it says not to go on, Interrupted is raised.
    """
    trial = trial.model_copy(deep=True)
    began = time.time()
    done = 0.0

    def follow(event: Event) -> None:
        nonlocal done
        if event["kind"] == "note":
            note(f"Trial {trial.name}: {event['text']}")
        elif event["kind"] == "size" and trial.name == "000":
            note(titled("model size", f"{size_text(event)} (trial 000)"))
        elif event["kind"] == "progress":
            done = event["done"]
        elif event["kind"] == "line" and config.metric in (line := event["line"]):
            trial.metrics = {name: value for name, value in line.items() if name not in ("step", "epoch")}
            trial.steps = line["step"]
            trial.seconds = time.time() - began
            if line[config.metric] is not None:
                trial.curve = [*(point for point in trial.curve if point[0] < done), (done, line[config.metric])]
                if not report(trial.model_copy()):
                    raise Interrupted

    failure = None
    try:
        result = run_in_folder(replace(Plan.of(config), makes_profile=False), execute, Driver(follow), began)
        trial.status = "completed"
        trial.metrics = result["metrics"]
        trial.steps = result["steps"]
        if trial.metrics[config.metric] is None:
            trial.status = "failed"
            trial.reason = f"Its validation {config.metric} is undefined."
    except Interrupted:
        raise
    except Exception as error:
        failure = error
        trial.status = "diverged" if isinstance(error, Diverged) else "failed"
        trial.reason = str(error) if isinstance(error, UserError | RunFailed | OSError) else traceback.format_exc()
    trial.seconds = time.time() - began
    return Attempt(trial, failure)
