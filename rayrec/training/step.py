"""One training step, the same for every task and any number of ranks."""

import math
import struct
from collections.abc import Callable
from typing import NamedTuple

import torch
import xxhash

from rayrec.data.rows import Rows
from rayrec.embeddings.group import Group
from rayrec.tasks.base import Network, Task
from rayrec.training.config import Config
from rayrec.training.dense import DenseParameters
from rayrec.training.runtime import build_network


class Totals(NamedTuple):
    """Sums over all ranks. They travel with the dense gradients, so agreeing on them costs no exchange."""

    loss: float
    targets: float
    stop_votes: float
    save_votes: float


class Stepper:
    def __init__(self, config: Config, task: Task, network: Network) -> None:
        self.config, self.task, self.network, self.group = config, task, network, network.group
        self.dense = DenseParameters(network.model, config.optimizer, self.group.device, len(Totals._fields))
        self._healthy = torch.tensor(True, device=self.group.device)
        self._per_row = torch.tensor(1 / config.train.batch_size, device=self.group.device)

    @classmethod
    def fresh(cls, config: Config, group: Group, task: Task | None = None) -> "Stepper":
        task = task or config.build_task()
        network = build_network(config, task, group)
        network.initialize_tables()
        return cls(config, task, network)

    def step(
        self, rows: Rows, number: int, rate: float = 1, stop: bool = False, save: bool = False
    ) -> Callable[[], Totals]:
        """Train on this rank's `rows`, at `rate` times the learning rates.

        The result waits for a GPU, so it is best called a step later. From the first step that is not finite on any
        rank, no weight changes and the loss reads NaN.
        """
        network, group, watch = self.network, self.group, self.group.watch
        self._seed_dropout(number)
        network.step_seed = self.config.seed, number
        with watch.phase("forward"):
            loss, targets = self.task.loss(network, rows)
        with watch.phase("backward"):
            lookups = [tables.lookup.vectors for tables in network.tables.values() if tables.lookup]
            inputs = [*lookups, *self.dense.parameters.values()]
            gradients = torch.autograd.grad(loss, inputs, self._per_row, materialize_grads=True)
            self.dense.set_gradients(gradients[len(lookups) :])
            self.dense.extras.copy_(group.put(torch.tensor([0.0, targets, stop, save])))
            self.dense.extras[0] = loss.detach()
        group.sum_(self.dense.message)
        with watch.phase("update"):
            self._healthy &= self.dense.message.sum().isfinite()
            # The backward pass divided by the batch size; this makes it the global count of targets.
            scale = self._healthy * self.config.train.batch_size / self.dense.extras[1].clamp(min=1)
            self.dense.update(scale, rate, number)
            for tables, gradient in zip(network.tables.values(), gradients, strict=False):
                tables.update(gradient, scale, rate, number)
            return self._fetch(torch.where(self._healthy, self.dense.extras, math.nan))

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
