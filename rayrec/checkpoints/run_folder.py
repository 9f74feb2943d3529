"""What a run folder holds, and whether it belongs to the run that wants it."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, NotRequired, TypedDict

from rayrec import plugins
from rayrec.checkpoints.manifest import MANIFEST, Damaged
from rayrec.checkpoints.snapshot import Snapshot, committed_model
from rayrec.checkpoints.stored_format import FORMAT_VERSION, migrated
from rayrec.config.keys import may_change_on_resume
from rayrec.config.loading import flatten, to_yaml, validate
from rayrec.config.own_code import check_same_code, code_digests
from rayrec.config.schema import Config
from rayrec.data.batches import Position
from rayrec.errors import UserError
from rayrec.storage import Location

_OUTPUTS = (
    "config.yaml",
    "metrics.jsonl",
    "checkpoints",
    "model",
    "result.json",
    "report.html",
    "rejected.jsonl",
    "prepared",
    "mlflow.json",
)
_CHECKPOINT = re.compile(r"step-(?P<step>\d+)(\.(?P<term>\d+-\d+))?")


class Identity(TypedDict):
    """The content of `run.json`, by which a repeated command knows whether the folder holds its own run."""

    format: int
    config: dict[str, Any]
    inputs: Mapping[str, str]
    """The fingerprint of each training and validation file."""
    code: NotRequired[dict[str, str]]
    """The digests of the plug-ins' code. Format 1 has none."""


class _StoredCheckpoint(NamedTuple):
    """A folder in `checkpoints/`, finished or not. They sort by who wrote them, and then by step."""

    term: str
    step: int
    folder: Location


@dataclass(frozen=True)
class RunFolder:
    """The layout of a run folder, and the operations on the checkpoints in it."""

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
        """`run.json` or, on an object store, its newest copy, which no late write of an earlier owner can replace."""
        copies = [] if self.root.is_local else list((self.root / ".identities").children())
        return copies[-1] if copies else self.root / "run.json"

    def checkpoint(self, step: int) -> Location:
        """Where the checkpoint of `step` is, or would be on a disk."""
        return self.checkpoints().get(step, self.root / "checkpoints" / f"step-{step:09}")

    def new_checkpoint(self, step: int) -> Location:
        """Where this process writes the checkpoint of `step`."""
        name = f"step-{step:09}.{self._term}" if self._term else f"step-{step:09}"
        return self.root / "checkpoints" / name

    def checkpoints(self) -> dict[int, Location]:
        """The finished checkpoints by step, newest first.

        An owner that was taken over may still finish one. That does not count if a later owner has taken its step
        again, or has pruned its files.
        """
        finished = [stored for stored in self._stored_checkpoints() if (stored.folder / MANIFEST).exists()]
        last_term = max((stored.term for stored in finished), default="")
        counted: dict[int, Location] = {}
        lowest_step = math.inf
        for term, step, folder in sorted(finished, reverse=True):
            if step < lowest_step and (term == last_term or _has_all_files(folder)):
                counted[step] = folder
                lowest_step = step
        return counted

    def checkpoint_steps(self) -> list[int]:
        """The steps of the finished checkpoints, newest first."""
        return list(self.checkpoints())

    def checkpoint_after(self, epochs: int) -> Snapshot:
        """The checkpoint from the end of so many epochs."""
        for folder in self.checkpoints().values():
            with suppress(Damaged):
                snapshot = Snapshot.open(folder)
                if Position(*snapshot.state["position"]) == Position(epochs):
                    return snapshot
        raise UserError(
            f"{self.root} has no checkpoint from the end of epoch {epochs}. See checkpoint.every_epochs and .keep."
        )

    def prune(self, newest: int, keep: int) -> None:
        """Keep the last `keep` checkpoints up to step `newest`, and the best one that each of them names."""
        counted = self.checkpoints()
        kept = set()
        for step in [step for step in counted if step <= newest][:keep]:
            with suppress(Damaged):
                best_step = Snapshot.open(counted[step]).state["best_step"]
                kept.add(counted[step])
                if best_step is not None and best_step in counted:
                    kept.add(counted[best_step])
        unwanted = [stored.folder for stored in self._stored_checkpoints() if stored.folder not in kept]
        if unwanted and newest in counted:
            counted[newest].sync()
        for folder in unwanted:
            (folder / MANIFEST).delete_at_once()  # first, so that a half-deleted one does not count
            folder.delete_at_once()

    def delete_weights(self) -> None:
        (self.root / "checkpoints").delete()
        self.model.delete()

    def delete_stale_drafts(self) -> None:
        """Delete the drafts that a killed process left beside their targets, as the tasks that prepare data do."""
        stale = [file for file in self.root.children() if file.draft_of in (*_OUTPUTS, "run.json")]
        stale += [file for file in self.model.children() if file.draft_of]
        prepared = (self.root / "prepared").children(recursive=True)
        stale += [file for file in prepared if file.draft_of or file.name.startswith(".parts-")]
        for file in stale:
            file.delete_at_once()

    def check_is_ours(self, marker: str = "run.json", outputs: Sequence[str] = _OUTPUTS) -> None:
        """Refuse a folder in which a file that rayrec did not write would be overwritten."""
        if self.root.info().is_file:
            raise UserError(f"run.dir is a file: {self.root}")
        if (self.root / marker).exists():
            if not is_identity(self.root / marker):
                raise UserError(
                    f"{self.root / marker} is damaged or another tool's, and the work beside it would be overwritten. "
                    "Choose another run.dir."
                )
        elif taken := [name for name in outputs if (self.root / name).exists()]:
            raise UserError(
                f"{self.root} holds other work, whose {taken[0]} would be overwritten. Choose another run.dir."
            )

    def claim(self, config: Config, inputs: Mapping[str, str]) -> None:
        """Record `config` and its input files here, unless the folder holds the work of a different run."""
        has_model = any(info.is_file for info in self.model.children(recursive=True).values())
        if self.identity.exists() and (self.checkpoint_steps() or has_model):
            try:
                recorded = self.identity.read_json()
            except ValueError:
                raise Damaged(f"{self.identity} is damaged, so it is unknown which run this folder holds.") from None
            check_same_run(self.root, recorded, config, inputs)
            if not self.checkpoint_steps():
                raise UserError(f"{self.root} holds a model, but no checkpoint to go on from. Choose another run.dir.")
        identity = Identity(format=FORMAT_VERSION, config=config.as_dict(), inputs=inputs, code=code_digests(config))
        if self._term:
            (self.root / ".identities" / f"{self._term}.json").write_json(identity)
        (self.root / "run.json").write_json(identity)
        (self.root / "config.yaml").write(to_yaml(config.as_dict()).encode())

    @property
    def _term(self) -> str:
        """The name that sets this process's checkpoints apart on an object store. On a disk it is empty."""
        return self.root.fence.term if self.root.fence else ""

    def _stored_checkpoints(self) -> list[_StoredCheckpoint]:
        # A name without a term is from a disk: the latest work there, and the earliest in a copy on an object store.
        no_term = "latest" if self.root.is_local else ""
        return [
            _StoredCheckpoint(name["term"] or no_term, int(name["step"]), folder)
            for folder in (self.root / "checkpoints").children()
            if (name := _CHECKPOINT.fullmatch(folder.name))
        ]


def is_identity(file: Location) -> bool:
    """Whether `file` is a `run.json` or `sweep.json` that rayrec wrote. Other tools use those names too."""
    try:
        recorded = file.read_json() if file.info().is_file else {}
        has_sections = recorded["config"].keys() >= {"task", "data", "embeddings"}
        return isinstance(recorded["format"], int) and "inputs" in recorded and has_sections
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return False


def _has_all_files(checkpoint: Location) -> bool:
    try:
        return Snapshot.open(checkpoint).has_all_files()
    except Damaged:
        return False


def check_same_run(
    root: Location,
    recorded: Mapping[str, Any],
    config: Config,
    inputs: Mapping[str, str],
    more: Mapping[str, Any] = {},
    also_fixed: str = "",
) -> None:
    """Refuse to go on with the work in `root` if its settings, input files or code are not the present ones.

    `recorded` is the folder's `run.json` or `sweep.json`. A sweep gives its further sections in `more`, and in
    `also_fixed` a pattern of the keys that it may not change although a single run may.
    """
    recorded = migrated(recorded, root, for_resuming=True)
    before = dict(flatten(validate(recorded["config"]).as_dict() | {name: recorded[name] for name in more}))
    now = dict(flatten(config.as_dict() | dict(more)))
    changes = [
        f"  {key}: {before.get(key)} there, {now.get(key)} here"
        for key in now | before
        if before.get(key) != now.get(key) and (re.fullmatch(also_fixed, key) or not may_change_on_resume(config, key))
    ]
    if changes:
        raise UserError("\n".join([f"{root} holds a different run. Choose another run.dir.", *changes[:10]]))
    _check_same_inputs(root, recorded["inputs"], inputs)
    for digests in [recorded.get("code", {}), *_code_of_trials(root)]:
        check_same_code(digests, plugins.registry.digests, config.run.accept_code, f"The work in {root}")


def _check_same_inputs(root: Location, before: Mapping[str, str], now: Mapping[str, str]) -> None:
    changes = []
    for name in sorted(before.keys() | now.keys()):
        if name not in before:
            changes.append(f"  {name} is new")
        elif name not in now:
            changes.append(f"  {name} is gone")
        elif before[name] != now[name]:
            changes.append(f"  {name} has changed")
    if changes:
        advice = "Restore it, or start a new run.dir with train.init_from set to this one."
        raise UserError("\n".join([f"The input of the run in {root} is not as it was. {advice}", *changes[:10]]))


def _code_of_trials(root: Location) -> list[dict[str, str]]:
    """The code digests of a sweep's trials. Each has its own, since a sweep may search among the user's models."""
    identities = [RunFolder(trial).identity for trial, info in (root / "trials").children().items() if not info.is_file]
    return [identity.read_json().get("code", {}) for identity in identities if is_identity(identity)]


def find_model(name: str | Location) -> Snapshot:
    """Open the weights that `name` stands for.

    It is a run folder, its `model/`, or one of its checkpoints, which may be named `checkpoints/epoch-N`.
    """
    run = RunFolder(name if isinstance(name, Location) else Location.of(name))
    if by_epoch := re.search(r"/checkpoints/epoch-(\d{1,9})$", run.root.path):
        return RunFolder(run.root.parent.parent).checkpoint_after(int(by_epoch[1]))
    if by_step := re.search(r"/checkpoints/step-(\d+)$", run.root.path):
        run = RunFolder(RunFolder(run.root.parent.parent).checkpoints().get(int(by_step[1]), run.root))
    if not run.root.exists():
        raise UserError(f"{run.root} does not exist.")
    if not run.root.info().is_file:
        for folder in (run.root, run.model):
            if not folder.info().is_file and (committed := committed_model(folder)):
                return Snapshot.open(committed)
        if steps := run.checkpoint_steps():
            raise UserError(
                f"The run in {run.root} has not finished. Its newest checkpoint: {run.checkpoint(steps[0])}"
            )
    raise UserError(f"{run.root} holds no model. Name a run folder, its model/ or one of its checkpoints.")


def newest_checkpoint(config: Config) -> Location | None:
    return next(iter(RunFolder.of(config).checkpoints().values()), None) if config.run.dir else None


def warm_start_weights(config: Config) -> Snapshot | None:
    """The weights that `train.init_from` names, or None once the run has checkpoints and no longer needs them."""
    if not config.train.init_from or newest_checkpoint(config):
        return None
    snapshot = find_model(config.train.init_from)
    if config.train.init_optimizers and snapshot.is_model:
        checkpoint = RunFolder(snapshot.run_root).checkpoint(snapshot.state["step"])
        if not (checkpoint / MANIFEST).exists():
            raise UserError(
                f"train.init_optimizers needs the checkpoint of {snapshot.folder}, but {checkpoint} is gone."
            )
        return Snapshot.open(checkpoint)
    return snapshot
