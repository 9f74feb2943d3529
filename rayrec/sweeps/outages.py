"""Noticing and waiting out an outage: a time in which a sweep's input or folder is missing, changed or failing."""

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
class OutageGuard:
    """Checks that a sweep's input and folder are as they were at its start, so that no outage fails a trial."""

    root: Location
    base: Config  # the sweep's own config, which could be planned at the start
    fingerprints: dict[str, str]  # of that config's input files
    pauses: Sequence[float]

    def check_folder(self) -> None:
        """Raise if the sweep's folder is gone. A write would make a new one where shared storage has gone away."""
        if not (self.root / "sweep.json").exists():
            raise Unavailable(
                f"{self.root / 'sweep.json'} cannot be seen. On several nodes, run.dir must be on shared storage."
            )

    def check_inputs(self, plan: Plan) -> None:
        """Raise if the input has changed, since scores compare only if all trials read the same files.

        Where the files are what is searched, those of the sweep's own config are checked.
        """
        input_is_searched = training_inputs(plan.config) != training_inputs(self.base)
        now = (Plan.of(self.base) if input_is_searched else plan).fingerprints()
        for name in sorted(now.keys() | self.fingerprints.keys()):
            if now.get(name) == self.fingerprints.get(name):
                continue
            if name not in self.fingerprints:
                change = "is new"
            elif name not in now:
                change = "is gone"
            else:
                change = "has changed"
            raise Unavailable(f"The input is not as it was when the sweep began: {name} {change}.")

    def current_outage(self, config: Config) -> str | None:
        """Describe what is wrong, at this moment, with the input or the folder of a trial. None if nothing is."""
        try:
            self.check_folder()
            plan = Plan.of(self.base)
            self.check_inputs(plan)
            plan.check_warm_start()
            check_inputs_exist(config)
        except (UserError, OSError) as error:
            return str(error)
        return None

    def retry(self, use_folder: Callable[[], T]) -> T:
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
    """The files, folders and globs that a config trains on, as it names them."""
    return [name for data in (config.data, *config.data.sources.values()) for name in data.train or []]


def check_inputs_exist(config: Config) -> None:
    for name in training_inputs(config):
        if not name.startswith(SYNTHETIC):
            find_files(name)
