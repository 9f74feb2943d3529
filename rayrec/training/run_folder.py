"""What a run folder holds, and whether it belongs to the run that wants it."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rayrec.data.batches import Position
from rayrec.errors import UserError
from rayrec.storage import Location
from rayrec.training.config import Config
from rayrec.training.config_file import flatten, to_yaml, validate
from rayrec.training.snapshot import MANIFEST, Damaged, Snapshot
from rayrec.training.stored_format import FORMAT_VERSION, migrated

# Keys that may differ between starts of one run: none changes the rows of a batch or what a step does with them.
_FREE_KEYS = re.compile(
    r"(cache|checkpoint|cluster|run)\..*|train\.(epochs|max_steps|log_every|accumulate|compile|kernels)|data\.(max_bad_rows|(sources\..*\.)?test)"
    r"|code|eval\.(at|patience|every|each_epoch)|embeddings\.(placement|disk_dir|replicate_below)"
)
_OUTPUTS = (
    "config.yaml",
    "metrics.jsonl",
    "checkpoints",
    "model",
    "result.json",
    "report.html",
    "rejected.jsonl",
    "prepared",
)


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

    def checkpoint_after(self, epochs: int) -> Snapshot:
        for step in self.checkpoint_steps():
            with suppress(Damaged):
                found = Snapshot.open(self.checkpoint(step))
                if Position(*found.state["position"]) == Position(epochs):
                    return found
        raise UserError(
            f"{self.root} has no checkpoint from the end of epoch {epochs}. See checkpoint.every_epochs and .keep."
        )

    def prune(self, newest: int, keep: int) -> None:
        """Keep the last `keep` checkpoints up to step `newest`, and the best one that each of them names."""
        kept = set()
        for step in [step for step in self.checkpoint_steps() if step <= newest][:keep]:
            with suppress(Damaged):
                kept |= {step, Snapshot.open(self.checkpoint(step)).state["best_step"]}
        if unwanted := set(self.checkpoint_steps(complete=False)) - kept:
            self.checkpoint(newest).sync()
        for step in unwanted:
            (self.checkpoint(step) / MANIFEST).delete()  # first, so that a half-deleted one does not count
            self.checkpoint(step).delete()

    def delete_weights(self) -> None:
        (self.root / "checkpoints").delete()
        self.model.delete()

    def check_is_ours(self, marker: str = "run.json", outputs: Sequence[str] = _OUTPUTS) -> None:
        if self.root.info().is_file:
            raise UserError(f"run.dir is a file: {self.root}")
        if not (self.root / marker).exists() and (held := [name for name in outputs if (self.root / name).exists()]):
            raise UserError(
                f"{self.root} holds other work, whose {held[0]} would be overwritten. Choose another run.dir."
            )

    def claim(self, config: Config, inputs: Mapping[str, str]) -> None:
        """Record `config` and its input files here, unless the folder holds the work of a different run."""
        if self.identity.exists() and (self.checkpoint_steps() or self.model.exists()):
            try:
                held = self.identity.read_json()
            except ValueError:
                raise Damaged(f"{self.identity} is damaged, so it is unknown which run this folder holds.") from None
            check_same_run(self.root, held, config, inputs)
            if not self.checkpoint_steps():
                raise UserError(f"{self.root} holds a model, but no checkpoint to go on from. Choose another run.dir.")
        self.identity.write_json({"format": FORMAT_VERSION, "config": config.as_dict(), "inputs": inputs})
        (self.root / "config.yaml").write(to_yaml(config.as_dict()).encode())


def check_same_run(
    root: Location,
    held: Mapping[str, Any],
    config: Config,
    inputs: Mapping[str, str],
    more: Mapping[str, Any] = {},
    also_fixed: str = "",
) -> None:
    """`held` has the folder's `config` and `inputs`, and the sections of `more`."""
    held = migrated(held, root, for_resuming=True)
    before = dict(flatten(validate(held["config"]).as_dict() | {name: held[name] for name in more}))
    now = dict(flatten(config.as_dict() | dict(more)))
    if config.eval.max_batches is None and not also_fixed:  # then it does not decide which rows validate
        before["eval.batch_size"] = config.eval.batch_size
    changes = [
        f"  {key}: {before.get(key)} there, {now.get(key)} here"
        for key in now | before
        if before.get(key) != now.get(key) and (re.fullmatch(also_fixed, key) or not _FREE_KEYS.fullmatch(key))
    ]
    if changes:
        raise UserError("\n".join([f"{root} holds a different run. Choose another run.dir.", *changes[:10]]))
    files = held["inputs"]
    changes = [
        f"  {name} {'is new' if name not in files else 'is gone' if name not in inputs else 'has changed'}"
        for name in sorted(files.keys() | inputs.keys())
        if files.get(name) != inputs.get(name)
    ]
    if changes:
        advice = "Restore it, or start a new run.dir with train.init_from set to this one."
        raise UserError("\n".join([f"The input of the run in {root} is not as it was. {advice}", *changes[:10]]))


def find_model(name: str | Location) -> Snapshot:
    """`name` is a run folder, its `model/`, or one of its checkpoints, which may be named `checkpoints/epoch-N`."""
    run = RunFolder(name if isinstance(name, Location) else Location.of(name))
    if by_epoch := re.search(r"/checkpoints/epoch-(\d{1,9})$", run.root.path):
        return RunFolder(run.root.parent.parent).checkpoint_after(int(by_epoch[1]))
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


def newest_checkpoint(config: Config) -> Location | None:
    steps = RunFolder.of(config).checkpoint_steps() if config.run.dir else []
    return RunFolder.of(config).checkpoint(steps[0]) if steps else None


def first_weights(config: Config) -> Snapshot | None:
    """`train.init_from`, unless the run has checkpoints of its own: then it is not needed, and may be gone."""
    if not config.train.init_from or newest_checkpoint(config):
        return None
    found = find_model(config.train.init_from)
    if config.train.init_optimizers and found.is_model:
        checkpoint = RunFolder(found.folder.parent).checkpoint(found.state["step"])
        if not (checkpoint / MANIFEST).exists():
            raise UserError(f"train.init_optimizers needs the checkpoint of {found.folder}, but {checkpoint} is gone.")
        return Snapshot.open(checkpoint)
    return found
