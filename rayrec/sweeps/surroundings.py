"""What every trial of a sweep relies on, and how long the sweep waits when that fails."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from rayrec.checkpoints.fences import FolderLost
from rayrec.config.schema import Config
from rayrec.data.files import find_files
from rayrec.data.source import SYNTHETIC
from rayrec.errors import Unavailable, UserError
from rayrec.storage import Location
from rayrec.training.plan import Plan

T = TypeVar("T")

PAUSES: Sequence[float] = (1, 2, 4, 8, 15, 15, 15)
"""Seconds before each further attempt, a minute in all."""


@dataclass(frozen=True)
class Surroundings:
    """The input and the folder of a sweep, as they were when it started. No fault of theirs is a verdict on a trial."""

    root: Location
    base: Config  # the sweep's own config, which could be planned at the start
    inputs: dict[str, str]  # its fingerprints
    pauses: Sequence[float]

    def check_folder(self) -> None:
        """Without this, a write would make a new folder where shared storage has gone away."""
        if not (self.root / "sweep.json").exists():
            raise Unavailable(
                f"{self.root / 'sweep.json'} cannot be seen. On several nodes, run.dir must be on shared storage."
            )

    def check_inputs(self, plan: Plan) -> None:
        """Scores compare only if all trials read the same files, unless the files are what is searched."""
        searched = training_inputs(plan.config) != training_inputs(self.base)
        found = (Plan.of(self.base) if searched else plan).fingerprints()
        for name in sorted(found.keys() | self.inputs.keys()):
            if found.get(name) != self.inputs.get(name):
                change = "is new" if name not in self.inputs else "is gone" if name not in found else "has changed"
                raise Unavailable(f"The input is not as it was when the sweep began: {name} {change}.")

    def fault(self, config: Config) -> str | None:
        """What is wrong, at this moment, around the trial that has `config`."""
        try:
            self.check_folder()
            plan = Plan.of(self.base)
            self.check_inputs(plan)
            plan.check_warm_start()
            check_inputs_exist(config)
        except (UserError, OSError) as error:
            return str(error)
        return None

    def patiently(self, use_folder: Callable[[], T]) -> T:
        """Call a function that reads or writes the sweep's folder, again and again while storage fails."""
        pauses = iter(self.pauses)
        while True:
            try:
                self.check_folder()
                return use_folder()
            except (UserError, OSError) as error:
                if isinstance(error, FolderLost) or (pause := next(pauses, None)) is None:
                    raise Unavailable(str(error)) from None
            time.sleep(pause)


def training_inputs(config: Config) -> list[str]:
    return [name for data in (config.data, *config.data.sources.values()) for name in data.train or []]


def check_inputs_exist(config: Config) -> None:
    for name in training_inputs(config):
        if not name.startswith(SYNTHETIC):
            find_files(name)
