"""One training step, the same for every task and any number of ranks."""

import math
import struct
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import xxhash

from rayrec.config.schema import Config
from rayrec.data.rows import Rows, count_rows, slice_rows
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.sharded import ShardedTables
from rayrec.optim.dense import DenseParameters
from rayrec.optim.loss_scale import MOST_SKIPS_IN_A_ROW, LossScale
from rayrec.runtime.network import build_network
from rayrec.runtime.out_of_memory import BUILDING, STEPPING, explaining_lack_of_memory
from rayrec.tasks.base import StepSeed, Task
from rayrec.tasks.network import Network


class Totals(NamedTuple):
    """Sums over all ranks. They travel with the dense gradients, so agreeing on them costs no exchange."""

    loss: float
    targets: float
    stop_votes: float
    save_votes: float
    table_gradients: float  # their sum under fp16, only to show an overflow


class TrainStep:
    def __init__(self, config: Config, task: Task, network: Network[ShardedTables]) -> None:
        self.config, self.task, self.network, self.group = config, task, network, network.group
        with explaining_lack_of_memory(BUILDING):
            self.dense = DenseParameters(network.model, config.optimizer, self.group.device, len(Totals._fields))
        self._healthy = torch.tensor(True, device=self.group.device)
        self._in_fp16 = config.train.precision == "fp16"
        self.loss_scale = LossScale(value=config.train.loss_scale.initial if self._in_fp16 else 1)
        self.earlier_updates = 0  # that the optimizers' state had seen before this run

    @classmethod
    def fresh(cls, config: Config, group: ProcessGroup, task: Task | None = None) -> "TrainStep":
        task = task or config.build_task()
        network = build_network(config, task, group)
        network.tables.initialize()
        return cls(config, task, network)

    @explaining_lack_of_memory(STEPPING)
    def step(
        self, rows: Rows, number: int, lr_scale: float = 1, stop: bool = False, save: bool = False
    ) -> Callable[[], Totals]:
        """Train on this rank's `rows`, at `lr_scale` times the learning rates.

        The result waits for a GPU, so it is best called a step later. From the first step that is not finite on any
        rank, no weight changes and the loss reads NaN.
        """
        network, group, train, extras = self.network, self.group, self.config.train, self.dense.extras
        self._seed_dropout(number)
        network.tables.begin_step()
        # The count of targets is not known yet, so the backward pass divides by the batch size.
        factor = self.loss_scale.value / train.batch_size
        loss, targets, table_gradients = self._backward(rows, (self.config.seed, number), factor)
        with group.watch.phase("backward"):
            extras.copy_(group.to_device(torch.tensor([0.0, targets, stop, save, 0.0])))
            extras[0] = loss
            for gradient in table_gradients if self._in_fp16 else ():
                extras[-1] += gradient.sum()
        group.all_reduce(self.dense.message)
        with group.watch.phase("update"):
            updates = self.earlier_updates + number - self.loss_scale.skipped
            unscale = 1 / (factor * extras[1].clamp(min=1))
            scale = self._may_update() * unscale
            if train.clip_norm:
                self.dense.clip(train.clip_norm / unscale, train.clip_each)
            self.dense.update(scale, lr_scale, updates)
            network.tables.update(table_gradients, scale, lr_scale, updates)
            return self._fetch(torch.where(self._healthy, extras, math.nan))

    def _backward(self, rows: Rows, seed: StepSeed, factor: float) -> tuple[torch.Tensor, int, Sequence[torch.Tensor]]:
        """The summed loss, its count of targets, and the tables' gradients. The dense ones are left in `dense`."""
        network, watch, size = self.network, self.group.watch, count_rows(rows)
        part_size = -(-size // self.config.train.accumulate) or 1
        total, targets = torch.zeros((), device=self.group.device), 0
        for start in range(0, size or 1, part_size):
            with watch.phase("forward"):
                batch = self.task.collate(slice_rows(rows, start, start + part_size), seed)
                loss = self.task.loss(network, network.to_device(batch))
            with watch.phase("backward"):
                lookups = network.tables.looked_up()
                inputs = [*lookups, *self.dense.parameters.values()]
                gradients = torch.autograd.grad(loss, inputs, torch.full_like(loss, factor), materialize_grads=True)
                self.dense.set_gradients(gradients[len(lookups) :], add=start > 0)
                total, targets = total + loss.detach(), targets + batch.num_targets
        return total, targets, gradients[: len(lookups)]

    def _may_update(self) -> torch.Tensor:
        """The same on every rank, as all have summed the same message."""
        finite = self.dense.message.sum().abs() < math.inf
        if not self._in_fp16:
            self._healthy &= finite
            return self._healthy
        self.loss_scale.record(not finite, self.config.train.loss_scale)
        self._healthy &= self.dense.extras[0].isfinite() & (self.loss_scale.skipped_in_a_row < MOST_SKIPS_IN_A_ROW)
        return self._healthy & finite

    def _seed_dropout(self, number: int) -> None:
        """So that a checkpoint needs no random state."""
        seed = xxhash.xxh64_intdigest(struct.pack("<3q", self.config.seed, number, self.group.rank))
        torch.default_generator.manual_seed(seed)
        if self.group.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    @staticmethod
    def _fetch(totals: torch.Tensor) -> Callable[[], Totals]:
        if totals.is_cpu:
            return lambda: Totals(*totals.tolist())
        on_host, copied = totals.to("cpu", non_blocking=True), torch.cuda.Event()
        copied.record()

        def wait() -> Totals:
            copied.synchronize()
            return Totals(*on_host.tolist())

        return wait
