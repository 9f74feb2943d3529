"""One training step, the same for every task and any number of ranks.

1. Each rank collates its rows, computes their summed loss, and takes the gradients of the dense parameters and of the
   vectors that it looked up.
2. One all-reduce sums the dense gradients over the ranks, and with them the `Totals`.
3. The dense parameters and the tables are updated by the gradient of the mean loss over all ranks' targets.

A step is refused by multiplying its gradient by zero on the device, so the host need not wait for a GPU to decide.
On a GPU, the first step runs the proof in `proof.py`. If that holds, the steps take the fast path in `fast_path.py`.
"""

import math
import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from itertools import chain
from typing import NamedTuple

import torch

from rayrec.config.schema import Config
from rayrec.data.batches import Batch
from rayrec.data.loader import prefetch
from rayrec.data.rows import Rows
from rayrec.distributed.device_copies import start_copy_to_host
from rayrec.distributed.process_group import ProcessGroup
from rayrec.ops.backend import fast_gpu_path
from rayrec.optim.dense import DenseParameters
from rayrec.optim.loss_scale import MAX_CONSECUTIVE_SKIPS, LossScale
from rayrec.runtime.network import build_network, uncompiled
from rayrec.runtime.out_of_memory import BUILDING, STEPPING, explaining_lack_of_memory
from rayrec.runtime.process import can_compute_in_background, computing_like_this_thread
from rayrec.tasks.base import Task
from rayrec.training.dense_pass import Backward, differentiate, micro_batches, seed_dropout
from rayrec.training.fast_path import FastPath, PreparedStep
from rayrec.training.proof import prove_fast_path


class Totals(NamedTuple):
    """A step's sums over all ranks. They travel with the dense gradients, so agreeing on them costs no exchange."""

    loss: float
    targets: float
    stop_votes: float
    save_votes: float
    table_gradients: float  # their sum, only under fp16 and only to show an overflow


PendingTotals = Callable[[], Totals]
"""Returns a step's totals. On a GPU it waits until the step is done, so it is best called a step later.

`TrainStep.loss_scale` has counted a step once its totals have been read."""

_LOSS, _TARGETS, _TABLE_GRADIENTS = map(Totals._fields.index, ("loss", "targets", "table_gradients"))


class _PendingOverflow(NamedTuple):
    """Whether an fp16 step overflowed, which the device knows before the host does."""

    on_device: torch.Tensor
    on_host: Callable[[], torch.Tensor]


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
        self.fast_path: FastPath | None = None
        """Set on a GPU, once it has passed its proof."""
        self._has_chosen_path = group.device.type != "cuda"
        self._prepared: PreparedStep | None = None
        self._pending_overflow: _PendingOverflow | None = None

    @classmethod
    def fresh(cls, config: Config, group: ProcessGroup, task: Task | None = None) -> "TrainStep":
        """A step whose weights all have their initial values."""
        train_step = cls(config, task or config.build_task(), group)
        train_step.network.tables.initialize()
        return train_step

    def working_ahead(
        self, batches: Iterator[Batch], first_number: int, note: Callable[[str], None] = warnings.warn
    ) -> Generator[Batch, None, None]:
        """Pass on the `batches` of the steps from `first_number`. The fast path prepares each while the last trains.

        All ranks must take the same number of batches, and close this generator before `batches`.
        """
        first = next(batches, None)
        if first is None:
            return
        batches = chain([first], batches)
        self._choose_path(first.rows, note)
        fast_path = self.fast_path
        # Nodes may differ in their threading libraries, and all ranks must route on the same process group.
        if fast_path is None or not all(self.group.all_gather(can_compute_in_background())):
            yield from batches
            return
        background_group = self.group.for_background
        set_up_thread = computing_like_this_thread(self.group.device)

        def prepare_each() -> Generator[tuple[Batch, PreparedStep | None], None, None]:
            set_up_thread()
            yield from fast_path.prepare_each(batches, first_number, background_group)

        with closing(prefetch(prepare_each())) as ahead:
            for batch, self._prepared in ahead:
                yield batch

    @explaining_lack_of_memory(STEPPING)
    def step(
        self, rows: Rows, number: int, lr_scale: float = 1, stop: bool = False, save: bool = False
    ) -> PendingTotals:
        """Train on this rank's `rows` of the step `number`, from 0, at `lr_scale` times the learning rates.

        `stop` and `save` are this rank's votes. From the first step that is not finite on any rank, no weight changes
        and the loss reads NaN.
        """
        self._choose_path(rows, warnings.warn)
        seed_dropout(self.config.seed, number, self.group)
        self.network.tables.begin_step()
        if self.fast_path is None:
            self._plain_step(rows, number, lr_scale, stop, save)
        else:
            self._fast_step(self.fast_path, rows, number, lr_scale, stop, save)
        with self.group.watch.phase("update"):
            totals = start_copy_to_host(torch.where(self._is_healthy, self.dense.extras, math.nan))
        overflow = self._pending_overflow

        def wait() -> Totals:
            if overflow is self._pending_overflow:
                self._record_overflow()
            return Totals(*totals().tolist())

        return wait

    def _choose_path(self, rows: Rows, note: Callable[[str], None]) -> None:
        """Decide once, with all ranks, between a GPU's fast path and its plain one."""
        if self._has_chosen_path:
            return
        self._has_chosen_path = True
        if self.config.train.kernels == "auto":
            self.fast_path = prove_fast_path(self.config, self.task, self.network, self.dense, rows, note)
        if self.fast_path is None:
            self.network.forward = uncompiled(self.network, self.config, self.task).forward

    def _plain_step(self, rows: Rows, number: int, lr_scale: float, stop: bool, save: bool) -> None:
        """A CPU's step, and a GPU's without the fast path: one thing after another."""
        network, watch = self.network, self.group.watch
        loss_factor = self._loss_factor(self.loss_scale)
        batches = (
            network.to_device(self.task.collate(part, (self.config.seed, number)))
            for part in micro_batches(rows, self.config.train.accumulate)
        )
        backward = differentiate(self.task, network, self.dense, batches, loss_factor)
        with watch.phase("backward"):
            self._write_totals(backward, stop, save)
        self.group.all_reduce(self.dense.message)
        with watch.phase("update"):
            num_updates = self._num_updates(number)
            scale = self._update_dense(loss_factor, lr_scale, num_updates)
            self._record_overflow()
            network.tables.update(backward.table_gradients, scale, lr_scale, num_updates)

    def _fast_step(self, path: FastPath, rows: Rows, number: int, lr_scale: float, stop: bool, save: bool) -> None:
        """The same step on a GPU's fast path."""
        tables, watch = self.network.tables, self.group.watch
        prepared, self._prepared = self._prepared, None
        with watch.phase("forward"):
            if prepared is None or prepared.collated.rows is not rows or prepared.collated.number != number:
                prepared = path.prepare(path.collate(rows, number), self.group)
            # Under fp16 the rates must wait, as Adam's depend on whether the last step was skipped.
            sent = path.send(prepared, lr_scale, None if self._in_fp16 else self._num_updates(number))
            backward = path.differentiate(sent, self._loss_factor_on_device())
        with watch.phase("backward"):
            self._write_totals(backward, stop, save)
        with watch.phase("update"):
            with self.group.all_reducing(self.dense.message), fast_gpu_path(path.uses_triton):
                sums = tables.sum_gradients(backward.table_gradients)
            self._record_overflow()  # of the last step; the device has this one's passes to get on with
            num_updates = self._num_updates(number)
            scale = self._update_dense(self._loss_factor(self.loss_scale), lr_scale, num_updates)
            with fast_gpu_path(path.uses_triton):
                tables.apply(sums, scale, lr_scale, num_updates, sent.rates)

    def _loss_factor(self, loss_scale: LossScale) -> float:
        """What the backward pass multiplies the summed loss by.

        The number of targets on all ranks is not known yet, so it divides by the batch size instead.
        """
        return loss_scale.value / self.config.train.batch_size

    def _loss_factor_on_device(self) -> float | torch.Tensor:
        """`_loss_factor` without waiting to hear whether the last step overflowed: the device picks among the two."""
        if self._pending_overflow is None:
            return self._loss_factor(self.loss_scale)
        config = self.config.train.loss_scale
        lowered, kept = (self._loss_factor(self.loss_scale.after(overflowed, config)) for overflowed in (True, False))
        return torch.where(self._pending_overflow.on_device, lowered, kept)

    def _record_overflow(self) -> None:
        """Count the last fp16 step in `loss_scale`, unless that is done. It waits until that step has ended."""
        pending, self._pending_overflow = self._pending_overflow, None
        if pending is not None:
            self.loss_scale.record(bool(pending.on_host()), self.config.train.loss_scale)

    def _num_updates(self, number: int) -> int:
        """How many updates came before the step `number`, for Adam's bias correction."""
        return self.earlier_updates + number - self.loss_scale.skipped

    def _write_totals(self, backward: Backward, stop: bool, save: bool) -> None:
        """Put this rank's part of the Totals behind the dense gradients. Values on the device stay there."""
        totals = self.dense.extras
        known_on_host = Totals(0.0, backward.num_targets, stop, save, 0.0)
        if totals.is_cpu:
            totals.copy_(torch.tensor(known_on_host))
        else:  # a number that is a kernel's argument needs no copy
            totals.zero_()
            for place, value in enumerate(known_on_host):
                if value:
                    totals[place].fill_(value)
        totals[_LOSS] = backward.loss
        if self._in_fp16:
            for gradient in backward.table_gradients:
                totals[_TABLE_GRADIENTS] += gradient.sum()

    def _update_dense(self, loss_factor: float, lr_scale: float, num_updates: int) -> torch.Tensor:
        """Clip and apply the dense gradients. Returns the scale that makes any gradient that of the mean loss."""
        to_mean = 1 / (loss_factor * self.dense.extras[_TARGETS].clamp(min=1))
        scale = self._may_update() * to_mean
        if self.config.train.clip_norm:
            self.dense.clip(self.config.train.clip_norm / to_mean, self.config.train.clip_each)
        self.dense.update(scale, lr_scale, num_updates)
        return scale

    def _may_update(self) -> torch.Tensor:
        """Whether this step may change the weights. All ranks agree, as they have summed the same message.

        A gradient that is not finite ends training. Under fp16 it only skips the step and adapts the loss scale,
        unless the loss itself is not finite or the overflows go on.
        """
        is_finite = self.dense.message.sum().abs() < math.inf
        if not self._in_fp16:
            self._is_healthy &= is_finite
            return self._is_healthy
        overflowed = ~is_finite
        self._pending_overflow = _PendingOverflow(overflowed, start_copy_to_host(overflowed))
        self._is_healthy &= self.dense.extras[_LOSS].isfinite()
        if self.loss_scale.after(True, self.config.train.loss_scale).skipped_in_a_row >= MAX_CONSECUTIVE_SKIPS:
            self._is_healthy &= is_finite
        return self._is_healthy & is_finite
