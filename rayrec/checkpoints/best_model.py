"""Choosing the weights that a run ends with: those of its best checkpoint, or a better `model/` that it already has."""

from dataclasses import dataclass

from rayrec.checkpoints.history import read_lines
from rayrec.checkpoints.manifest import Damaged
from rayrec.checkpoints.run_folder import RunFolder
from rayrec.checkpoints.snapshot import Snapshot, committed_model
from rayrec.checkpoints.state import RunState
from rayrec.config.schema import Config
from rayrec.distributed.agreement import on_rank_zero
from rayrec.distributed.process_group import ProcessGroup
from rayrec.storage import Location
from rayrec.tasks.base import Curves, Metrics, Task


@dataclass(frozen=True)
class KeptModel:
    """Stored weights, with their validation."""

    snapshot: Snapshot
    metrics: Metrics
    curves: Curves

    @property
    def step(self) -> int:
        return self.snapshot.state["step"]


def choose_model(config: Config, task: Task, state: RunState, group: ProcessGroup) -> KeptModel:
    """The weights that `model/` is to hold. Every rank calls this, and all get the same answer."""
    folder = RunFolder.of(config)
    if state.best_step is None:
        step, metrics, curves = state.step, state.metrics, state.curves
    else:
        step, metrics, curves = state.best_step, state.best_metrics, state.best_curves
    checkpoint, existing = on_rank_zero(group, lambda: (folder.checkpoint(step), _existing_model(folder)))
    if existing and existing.step == step:
        if damage_in(checkpoint, group):
            return KeptModel(existing.snapshot, metrics, curves)
    elif existing and config.eval.keep == "best":
        # It can be the better one only if checkpoints were lost since it was made.
        is_better = _beats(existing.metrics, metrics, config.metric, task)
        if is_better and not damage_in(existing.snapshot.folder, group):
            return existing
    return KeptModel(Snapshot.open(checkpoint), metrics, curves)


def damage_to_best(folder: RunFolder, step: int, group: ProcessGroup) -> str | None:
    """Why the weights of `step` are whole in neither their checkpoint nor `model/`; None if they are."""
    checkpoint, existing = on_rank_zero(group, lambda: (folder.checkpoint(step), _existing_model(folder)))
    damage = damage_in(checkpoint, group)
    if damage and existing and existing.step == step and not damage_in(existing.snapshot.folder, group):
        return None
    return damage


def damage_in(folder: Location, group: ProcessGroup) -> str | None:
    """What is wrong with the weights in `folder`, or None. Every rank calls this and reads a part of them."""
    damage = None
    try:
        Snapshot.open(folder).check_weights(group.rank, group.size)
    except Damaged as error:
        damage = str(error)
    return next(filter(None, group.all_gather(damage)), None)


def _existing_model(folder: RunFolder) -> KeptModel | None:
    """The model that the run folder holds already, unless its manifest is missing or damaged."""
    try:
        model = Snapshot.open(committed_model(folder.model) or folder.model)
    except Damaged:
        return None
    metrics = model.state.get("metrics") or _logged_validation(folder, model.state["step"])
    return KeptModel(model, metrics, model.state.get("curves", {}))


def _logged_validation(folder: RunFolder, step: int) -> Metrics:
    """The metrics that were logged at `step`, for a model of format 1, which does not hold its own."""
    for line in read_lines(folder.root / "metrics.jsonl"):
        if line["step"] == step and "loss" not in line:
            return {name: value for name, value in line.items() if name not in ("step", "epoch")}
    return {}


def _beats(metrics: Metrics, rival: Metrics, metric: str, task: Task) -> bool:
    """Whether `metrics` are better than `rival` by `metric`. Any value beats an undefined one."""
    score = metrics.get(metric)
    other = rival.get(metric)
    if score is None or other is None:
        return score is not None
    return score > other if task.higher_is_better[metric] else score < other
