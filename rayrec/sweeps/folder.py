"""What a sweep's folder holds from earlier starts."""

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from rayrec.checkpoints.run_folder import RunFolder, find_model
from rayrec.checkpoints.snapshot import Snapshot
from rayrec.checkpoints.stored_format import migrated
from rayrec.errors import UserError
from rayrec.storage import Location
from rayrec.sweeps.trial import Trial

_OUTPUTS = ("config.yaml", "best.yaml", "trials", "trials.csv", "model", "result.json", "report.html", "prepared")


@dataclass(frozen=True)
class SweepFolder:
    """The files of a sweep's folder."""

    root: Location

    @property
    def identity(self) -> Location:
        """The file that says which sweep the folder belongs to."""
        return self.root / "sweep.json"

    @property
    def model(self) -> Location:
        return self.root / "model"

    def read_identity(self) -> dict[str, Any] | None:
        """The content of sweep.json, or None in a new folder. Refuses a folder that holds anything else's work."""
        RunFolder(self.root).check_is_ours(self.identity.name, _OUTPUTS)
        if not self.identity.exists():
            return None
        identity = self.identity.read_json()
        migrated(identity, self.root)  # refuses a later format
        return identity

    def read_trials(self) -> tuple[dict[str, Trial], list[Location]]:
        """The trials by name, and the folders whose record is missing or damaged."""
        trials = {}
        unrecorded = []
        for folder, info in (self.root / "trials").children().items():
            if info.is_file:
                continue
            try:
                trials[folder.name] = Trial.read(folder)
            except (FileNotFoundError, ValidationError):
                unrecorded.append(folder)
        return trials, unrecorded


def whole_model(folder: Location) -> Snapshot | None:
    """The model in `folder`, unless any of it is missing or damaged."""
    try:
        model = find_model(folder)
        model.check_weights(0, 1)
    except UserError:
        return None
    return model


def holds_work(root: Location) -> bool:
    """Whether a folder holds a run or a sweep that a repeated command would go on with, and not start afresh."""
    if root.info().is_file:
        return False
    run = RunFolder(root)
    return bool(run.checkpoint_steps() or (root / "trials").children() or run.model.children())
