"""Where a start of a run begins: at the newest whole checkpoint, at another run's weights, or afresh."""

from collections.abc import Callable

from rayrec.checkpoints.best_model import loss_of_best
from rayrec.checkpoints.run_folder import RunFolder, newest_checkpoint, warm_start_weights
from rayrec.checkpoints.snapshot import Damaged, Snapshot
from rayrec.checkpoints.state import RunState
from rayrec.config.schema import Config
from rayrec.data.batches import Position
from rayrec.distributed.process_group import ProcessGroup
from rayrec.distributed.rank_zero import on_first_rank
from rayrec.runtime.network import build_network
from rayrec.tasks.base import Task
from rayrec.training.step import TrainStep

Note = Callable[[str], None]


def restore(config: Config, task: Task, group: ProcessGroup, note: Note) -> tuple[TrainStep, RunState]:
    folder = RunFolder.of(config)
    train_step = TrainStep(config, task, build_network(config, task, group))
    checkpoints = on_first_rank(group, folder.checkpoints)
    for step, location in checkpoints.items():
        try:
            checkpoint = Snapshot.open(location)
            checkpoint.load(train_step.network, train_step.dense)
        except Damaged as error:
            note(f"The checkpoint of step {step} cannot be used: {error}")
            train_step.network.tables.clear()
            continue
        state = RunState.model_validate(checkpoint.state)
        train_step.loss_scale, train_step.earlier_updates = state.loss_scale, state.earlier_updates
        _check_best(folder, state, group, note)
        note(f"Resuming after step {step}.")
        return train_step, state
    if checkpoints:
        raise Damaged(f"Every checkpoint in {folder.root} is damaged. Choose another run.dir to start again.")
    train_step.network.tables.initialize()
    if first := warm_start_weights(config):
        first.load(train_step.network, train_step.dense if config.train.init_optimizers else None, may_grow=True)
        if config.train.init_optimizers:
            theirs = RunState.model_validate(first.state)
            train_step.earlier_updates = theirs.earlier_updates + theirs.step - theirs.loss_scale.skipped
    return train_step, RunState(loss_scale=train_step.loss_scale, earlier_updates=train_step.earlier_updates)


def expected_start(config: Config) -> Position | None:
    """Where `restore` will begin, if the newest checkpoint is whole. None if nothing is left to read."""
    position = Position()
    if newest := newest_checkpoint(config):
        try:
            position = Position(*Snapshot.open(newest).state["position"])
        except Damaged:
            return None
    return position if position.epoch < config.train.last_epoch else None


def _check_best(folder: RunFolder, state: RunState, group: ProcessGroup, note: Note) -> None:
    """The best checkpoint becomes the model at the end, so it too must be whole."""
    if state.best_step is None or state.best_step == state.step:
        return
    if damage := loss_of_best(folder, state.best_step, group):
        note(f"The best checkpoint so far is lost, so the best from here on is kept: {damage}")
        state.best_step, state.best_metrics, state.evaluations_since_best = None, {}, 0
