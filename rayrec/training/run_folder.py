"""What a run folder holds, and whether it belongs to the run that wants it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rayrec.errors import UserError
from rayrec.storage import Location
from rayrec.training.config import Config
from rayrec.training.config_file import flatten, to_yaml, validate
from rayrec.training.snapshot import FORMAT_VERSION, MANIFEST, Damaged, Snapshot, check_format

# Keys that may differ between starts of one run: none changes the rows of a batch or what a step does with them.
_FREE_KEYS = re.compile(
    r"(cluster|checkpoint|run)\..*|train\.(epochs|max_steps|log_every|compile|kernels)|data\.(max_bad_rows|test)"
    r"|eval\.(patience|every|each_epoch)|embeddings\.(placement|disk_dir|replicate_below)"
)
_OUTPUTS = ("config.yaml", "metrics.jsonl", "checkpoints", "model", "result.json", "report.html", "rejected.jsonl")


@dataclass(frozen=True)
class RunFolder:
    root: Location

    @classmethod
    def of(cls, config: Config) -> "RunFolder":
        assert config.run.dir
        return cls(Location.of(config.run.dir))

    @property
    def model(self) -> Location:
        return self.root / "model"

    @property
    def identity(self) -> Location:
        return self.root / "run.json"

    def checkpoint(self, step: int) -> Location:
        return self.root / "checkpoints" / f"step-{step:09}"

    def checkpoint_steps(self, complete: bool = True) -> list[int]:
        """Newest first."""
        names = [re.fullmatch(r"step-(\d+)", child.name) for child in (self.root / "checkpoints").children()]
        steps = sorted((int(name[1]) for name in names if name), reverse=True)
        return [step for step in steps if not complete or (self.checkpoint(step) / MANIFEST).exists()]

    def prune(self, newest: int, keep: int) -> None:
        """Keep the last `keep` checkpoints up to step `newest`, and the best one that each of them names."""
        kept = set()
        for step in [step for step in self.checkpoint_steps() if step <= newest][:keep]:
            with suppress(Damaged):
                kept |= {step, Snapshot.open(self.checkpoint(step)).state["best_step"]}
        for step in set(self.checkpoint_steps(complete=False)) - kept:
            (self.checkpoint(step) / MANIFEST).delete()  # first, so that a half-deleted one does not count
            self.checkpoint(step).delete()

    def check_is_ours(self) -> None:
        if self.root.info().is_file:
            raise UserError(f"run.dir is a file: {self.root}")
        if not self.identity.exists() and (held := [name for name in _OUTPUTS if (self.root / name).exists()]):
            raise UserError(f"{self.root} is no run folder, and its {held[0]} would be overwritten. Choose another.")

    def claim(self, config: Config, inputs: Mapping[str, str]) -> None:
        """Record `config` and its input files here, unless the folder holds the work of a different run."""
        if self.identity.exists() and (self.checkpoint_steps() or self.model.exists()):
            try:
                held = self.identity.read_json()
            except ValueError:
                raise Damaged(f"{self.identity} is damaged, so it is unknown which run this folder holds.") from None
            check_format(held["format"], self.root)
            self._check_same_config(validate(held["config"]), config)
            self._check_same_inputs(held["inputs"], inputs)
            if not self.checkpoint_steps():
                raise UserError(f"{self.root} holds a model, but no checkpoint to go on from. Choose another run.dir.")
        self.identity.write_json({"format": FORMAT_VERSION, "config": config.as_dict(), "inputs": inputs})
        (self.root / "config.yaml").write(to_yaml(config.as_dict()).encode())

    def _check_same_config(self, held: Config, wanted: Config) -> None:
        before: dict[str, Any] = dict(flatten(held.as_dict()))
        changes = [
            f"  {key}: {before.get(key)} there, {value} here"
            for key, value in flatten(wanted.as_dict())
            if before.get(key) != value and not _FREE_KEYS.fullmatch(key)
        ]
        if changes:
            raise UserError("\n".join([f"{self.root} holds a different run. Choose another run.dir.", *changes[:10]]))

    def _check_same_inputs(self, held: Mapping[str, str], found: Mapping[str, str]) -> None:
        changes = [
            f"  {name} {'is new' if name not in held else 'is gone' if name not in found else 'has changed'}"
            for name in sorted(held.keys() | found.keys())
            if held.get(name) != found.get(name)
        ]
        if changes:
            advice = "Restore it, or start a new run.dir with train.init_from set to this one."
            raise UserError(
                "\n".join([f"The input of the run in {self.root} is not as it was. {advice}", *changes[:10]])
            )


def find_model(name: str | Location) -> Snapshot:
    """`name` is a run folder, its `model/`, or one of its checkpoints."""
    run = RunFolder(name if isinstance(name, Location) else Location.of(name))
    if not run.root.exists():
        raise UserError(f"{run.root} does not exist.")
    if not run.root.info().is_file:
        for folder in (run.root, run.model):
            if (folder / MANIFEST).exists():
                return Snapshot.open(folder)
        if steps := run.checkpoint_steps():
            raise UserError(
                f"The run in {run.root} has not finished. Its newest checkpoint: {run.checkpoint(steps[0])}"
            )
    raise UserError(f"{run.root} holds no model. Name a run folder, its model/ or one of its checkpoints.")
