"""`rayrec time`: where a step's time goes."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import repeat
from typing import TypedDict

import torch

from rayrec.data.batches import Position
from rayrec.data.loader import Loader
from rayrec.distributed.process_group import ProcessGroup
from rayrec.errors import UserError
from rayrec.training.plan import Plan, Reporter
from rayrec.training.step import TrainStep
from rayrec.training.streams import Streams

WARM_UP_STEPS = 10
PHASES = ("data", "forward", "backward", "exchange", "update", "other")


class StepTimes(TypedDict):
    """What `rayrec time --json` prints."""

    steps: int
    batch_size: int
    workers: int
    device: str
    threads: int  # of each worker
    fed: bool  # whether each step had a fresh batch
    rows_per_second: float
    ms_per_step: float
    ms: dict[str, float]  # of each of PHASES in a step


@dataclass(frozen=True)
class TimeSteps:
    """A WorkerJob that times training steps. Without `feed_data`, every step trains on the first batch."""

    steps: int
    feed_data: bool

    def __call__(self, plan: Plan, group: ProcessGroup, loader: Loader, reporter: Reporter) -> StepTimes:
        config = plan.config
        watch = group.watch
        train_step = TrainStep.fresh(config, group, plan.task)
        if group.device.type == "cuda":
            watch.settle = torch.cuda.synchronize
        with ExitStack() as stack:
            stream = stack.enter_context(closing(Streams(plan, loader, group).training(Position(), endless=True)))
            first = next(stream)
            if first.size < config.train.batch_size:
                raise UserError(f"The data has {first.size} rows, fewer than one batch of {config.train.batch_size}.")
            if not self.feed_data:
                stream.close()  # reading ahead would take a core from the step
            for step in range(WARM_UP_STEPS):
                train_step.step(first.rows, step, config.schedule.lr_scale(step))
            source = stream if self.feed_data else repeat(first)
            batches = stack.enter_context(closing(train_step.working_ahead(source, WARM_UP_STEPS)))
            num_rows = 0
            watch.reset()
            for step in range(WARM_UP_STEPS, WARM_UP_STEPS + self.steps):
                with watch.phase("data"):
                    batch = next(batches)
                num_rows += batch.size
                train_step.step(batch.rows, step, config.schedule.lr_scale(step))
            seconds = sum(watch.seconds.values())
            phases = {phase: 1000 * watch.seconds[phase] / self.steps for phase in PHASES}
        return {
            "steps": self.steps,
            "batch_size": config.train.batch_size,
            "workers": group.size,
            "device": group.device.type,
            "threads": torch.get_num_threads(),
            "fed": self.feed_data,
            "rows_per_second": num_rows / seconds,
            "ms_per_step": 1000 * seconds / self.steps,
            "ms": phases,
        }
