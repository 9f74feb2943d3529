"""One training step, the same for every task and any number of ranks.

1. Each rank collates its rows, computes their summed loss, and takes the gradients of the dense parameters and of the
   vectors that it looked up.
2. One all-reduce sums the dense gradients over the ranks, and with them the `Totals`.
3. The dense parameters and the tables are updated by the gradient of the mean loss over all ranks' targets.

Under bf16 and fp32 nothing here waits for a GPU. A step is refused by multiplying its gradient by zero on the device.
"""

import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import xxhash

from rayrec.config.schema import Config
from rayrec.data.rows import Rows, count_rows, slice_rows
from rayrec.distributed.process_group import ProcessGroup
from rayrec.optim.dense import DenseParameters
from rayrec.optim.loss_scale import MAX_CONSECUTIVE_SKIPS, LossScale
from rayrec.runtime.network import build_network
from rayrec.runtime.out_of_memory import BUILDING, STEPPING, explaining_lack_of_memory
from rayrec.tasks.base import Task


class Totals(NamedTuple):
    """A step's sums over all ranks. They travel with the dense gradients, so agreeing on them costs no exchange."""

    loss: float
    targets: float
    stop_votes: float
    save_votes: float
    table_gradients: float  # their sum, only under fp16 and only to show an overflow


PendingTotals = Callable[[], Totals]
"""Returns a step's totals. On a GPU it waits until the step is done, so it is best called a step later."""

_LOSS, _TARGETS, _TABLE_GRADIENTS = map(Totals._fields.index, ("loss", "targets", "table_gradients"))


class _Backward(NamedTuple):
    """What one rank's forward and backward passes give, besides the dense gradients."""

    loss: torch.Tensor  # summed over the targets
    num_targets: int
    table_gradients: Sequence[torch.Tensor]  # one for each lookup


class TrainStep:
    """A rank's network with its optimizer state, and the step that trains it."""

    def __init__(self, config: Config, task: Task, group: ProcessGroup) -> None:
        """The tables are zero until they are initialized, as by `fresh`, or loaded from a checkpoint."""
        self.config = config
        self.task = task
        self.group = group
        self.network = build_network(config, task, group)
        with explaining_lack_of_memory(BUILDING):
            self.dense = DenseParameters(self.network.model, config.optimizer, group.device, len(Totals._fields))
        self._in_fp16 = config.train.precision == "fp16"
        self._is_healthy = torch.tensor(True, device=self.group.device)  # false for good once training diverges
        self.loss_scale = LossScale(value=config.train.loss_scale.initial if self._in_fp16 else 1)
        self.earlier_updates = 0
        """How many updates the optimizers' state had seen before this run took it over."""

    @classmethod
    def fresh(cls, config: Config, group: ProcessGroup, task: Task | None = None) -> "TrainStep":
        """A step whose weights all have their initial values."""
        train_step = cls(config, task or config.build_task(), group)
        train_step.network.tables.initialize()
        return train_step

    @explaining_lack_of_memory(STEPPING)
    def step(
        self, rows: Rows, number: int, lr_scale: float = 1, stop: bool = False, save: bool = False
    ) -> PendingTotals:
        """Train on this rank's `rows` of the step `number`, from 0, at `lr_scale` times the learning rates.

        `stop` and `save` are this rank's votes. From the first step that is not finite on any rank, no weight changes
        and the loss reads NaN.
        """
        self._seed_dropout(number)
        self.network.tables.begin_step()
        # The number of targets on all ranks is not known yet, so the backward pass divides by the batch size instead.
        loss_factor = self.loss_scale.value / self.config.train.batch_size
        backward = self._forward_and_backward(rows, number, loss_factor)
        with self.group.watch.phase("backward"):
            self._write_totals(backward, stop, save)
        self.group.all_reduce(self.dense.message)
        with self.group.watch.phase("update"):
            self._update(backward.table_gradients, number, loss_factor, lr_scale)
            return _copy_to_host(torch.where(self._is_healthy, self.dense.extras, math.nan))

    def _seed_dropout(self, number: int) -> None:
        """Seed torch from the run's seed, the step and the rank, so that a checkpoint needs no random state."""
        seed = xxhash.xxh64_intdigest(struct.pack("<3q", self.config.seed, number, self.group.rank))
        torch.default_generator.manual_seed(seed)
        if self.group.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def _forward_and_backward(self, rows: Rows, number: int, loss_factor: float) -> _Backward:
        """Differentiate `loss_factor` times the summed loss. The dense gradients are left in `dense.message`.

        The rows go through in `train.accumulate` micro-batches; a task with tables always has just one. A rank without
        rows makes one empty pass, because lookups are collectives.
        """
        network, watch = self.network, self.group.watch
        num_rows = max(1, count_rows(rows))
        micro_batch_size = math.ceil(num_rows / self.config.train.accumulate)
        total_loss = torch.zeros((), device=self.group.device)
        num_targets = 0
        for start in range(0, num_rows, micro_batch_size):
            with watch.phase("forward"):
                batch = self.task.collate(slice_rows(rows, start, start + micro_batch_size), (self.config.seed, number))
                loss = self.task.loss(network, network.to_device(batch))
            with watch.phase("backward"):
                vectors = network.tables.looked_up()
                leaves = [*vectors, *self.dense.parameters.values()]
                gradients = torch.autograd.grad(
                    loss, leaves, torch.full_like(loss, loss_factor), materialize_grads=True
                )
                self.dense.set_gradients(gradients[len(vectors) :], add=start > 0)
                total_loss = total_loss + loss.detach()
                num_targets += batch.num_targets
        return _Backward(total_loss, num_targets, gradients[: len(vectors)])

    def _write_totals(self, backward: _Backward, stop: bool, save: bool) -> None:
        """Put this rank's part of the Totals behind the dense gradients. Values on the device stay there."""
        totals = self.dense.extras
        known_on_host = Totals(0.0, backward.num_targets, stop, save, 0.0)
        totals.copy_(self.group.to_device(torch.tensor(known_on_host)))
        totals[_LOSS] = backward.loss
        if self._in_fp16:
            for gradient in backward.table_gradients:
                totals[_TABLE_GRADIENTS] += gradient.sum()

    def _update(
        self, table_gradients: Sequence[torch.Tensor], number: int, loss_factor: float, lr_scale: float
    ) -> None:
        """Clip the dense gradients, and apply all gradients as those of the mean loss."""
        num_updates = self.earlier_updates + number - self.loss_scale.skipped  # for Adam's bias correction
        to_mean = 1 / (loss_factor * self.dense.extras[_TARGETS].clamp(min=1))
        scale = self._may_update() * to_mean
        if self.config.train.clip_norm:
            self.dense.clip(self.config.train.clip_norm / to_mean, self.config.train.clip_each)
        self.dense.update(scale, lr_scale, num_updates)
        self.network.tables.update(table_gradients, scale, lr_scale, num_updates)

    def _may_update(self) -> torch.Tensor:
        """Whether this step may change the weights. All ranks agree, as they have summed the same message.

        A gradient that is not finite ends training. Under fp16 it only skips the step and adapts the loss scale,
        unless the loss itself is not finite or the overflows go on.
        """
        is_finite = self.dense.message.sum().abs() < math.inf
        if not self._in_fp16:
            self._is_healthy &= is_finite
            return self._is_healthy
        self.loss_scale.record(not is_finite, self.config.train.loss_scale)
        may_recover = self.loss_scale.skipped_in_a_row < MAX_CONSECUTIVE_SKIPS
        self._is_healthy &= self.dense.extras[_LOSS].isfinite() & may_recover
        return self._is_healthy & is_finite


def _copy_to_host(totals: torch.Tensor) -> PendingTotals:
    """Start copying the totals from the device, without waiting for it."""
    if totals.is_cpu:
        return lambda: Totals(*totals.tolist())
    on_host = totals.to("cpu", non_blocking=True)
    copied = torch.cuda.Event()
    copied.record()

    def wait() -> Totals:
        copied.synchronize()
        return Totals(*on_host.tolist())

    return wait
