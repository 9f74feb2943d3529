"""Setting up the weights and the state that training starts from."""

from collections.abc import Callable

from rayrec.checkpoints.best_model import damage_to_best
from rayrec.checkpoints.manifest import Damaged
from rayrec.checkpoints.run_folder import RunFolder, newest_checkpoint, warm_start_weights
from rayrec.checkpoints.snapshot import Snapshot
from rayrec.checkpoints.state import RunState
from rayrec.config.schema import Config
from rayrec.data.batches import Position
from rayrec.distributed.agreement import on_rank_zero
from rayrec.distributed.process_group import ProcessGroup
from rayrec.tasks.base import Task
from rayrec.training.step import TrainStep

Note = Callable[[str], None]


def restore(config: Config, task: Task, group: ProcessGroup, note: Note) -> tuple[TrainStep, RunState]:
    """Resume from the newest checkpoint that is not damaged. Without any, start from `train.init_from` or afresh."""
    folder = RunFolder.of(config)
    train_step = TrainStep(config, task, group)
    checkpoints = on_rank_zero(group, folder.checkpoints)
    for step, location in checkpoints.items():
        try:
            checkpoint = Snapshot.open(location)
            checkpoint.load(train_step.network, train_step.dense)
        except Damaged as error:
            note(f"The checkpoint of step {step} cannot be used: {error}")
            train_step.network.tables.clear()
            continue
        state = RunState.model_validate(checkpoint.state)
        train_step.loss_scale = state.loss_scale  # one object, so the next checkpoint has the step's changes
        train_step.earlier_updates = state.earlier_updates
        _forget_best_if_damaged(folder, state, group, note)
        note(f"Resuming after step {step}.")
        return train_step, state
    if checkpoints:
        raise Damaged(f"Every checkpoint in {folder.root} is damaged. Choose another run.dir to start again.")
    train_step.network.tables.initialize()
    if snapshot := warm_start_weights(config):
        _warm_start(train_step, snapshot, config.train.init_optimizers, note)
    return train_step, RunState(loss_scale=train_step.loss_scale, earlier_updates=train_step.earlier_updates)


def _warm_start(train_step: TrainStep, snapshot: Snapshot, with_optimizers: bool, note: Note) -> None:
    """Load another run's weights, and perhaps the state of its optimizers."""
    carry_over = train_step.task.carry_over_from(snapshot.build_task())
    for text in carry_over.notes():
        note(text)
    snapshot.load(train_step.network, train_step.dense if with_optimizers else None, carry_over)
    if with_optimizers:
        earlier = RunState.model_validate(snapshot.state)
        train_step.earlier_updates = earlier.earlier_updates + earlier.step - earlier.loss_scale.skipped


def expected_start(config: Config) -> Position | None:
    """The position in the data at which training will begin, so that reading can start before the workers do.

    It is None if the newest checkpoint is damaged, or if nothing is left to read.
    """
    position = Position()
    if newest := newest_checkpoint(config):
        try:
            position = Position(*Snapshot.open(newest).state["position"])
        except Damaged:
            return None
    return position if position.epoch < config.train.last_epoch else None


def _forget_best_if_damaged(folder: RunFolder, state: RunState, group: ProcessGroup, note: Note) -> None:
    """Check the best checkpoint now, since it becomes the model at the end of the run."""
    if state.best_step is None or state.best_step == state.step:
        return
    if damage := damage_to_best(folder, state.best_step, group):
        note(f"The best checkpoint so far is lost, so the best from here on is kept: {damage}")
        state.best_step = None
        state.best_metrics = {}
        state.evaluations_since_best = 0
