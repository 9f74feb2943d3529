"""A config's training done the slow and obvious way: one process, plain torch, `torch.optim`."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from rayrec.config.schema import Config
from rayrec.data.rows import Rows
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.config import EmbeddingsConfig
from rayrec.embeddings.initial_values import initial_values
from rayrec.embeddings.sharded import NO_STAND_IN, Leading
from rayrec.embeddings.shards import SIGHTINGS_TO_READ
from rayrec.ops.backend import fused_kernels
from rayrec.optim.config import OptimizerConfig
from rayrec.runtime.network import build_model
from rayrec.tasks.base import Network, Task


class ReferenceTables:
    """A sparse `nn.Embedding` over only the ids that are met, so that any config fits. Row 0 is the zero default."""

    def __init__(self, table_rows: Sequence[int] | None, config: EmbeddingsConfig, seed: int) -> None:
        self.table_rows, self.config, self.seed = table_rows, config, seed
        self.rows: dict[tuple[int, int], int] = {}
        self.weight = nn.Parameter(torch.zeros(1, config.dim))
        self._sightings: Counter[int] = Counter()
        self._admitted: set[int] = set()
        self._leading_sightings: Counter[tuple[int, int]] = Counter()
        self.collecting = True

    def __call__(self, ids: np.ndarray, leading: Leading | None = None) -> torch.Tensor:
        if self.collecting:
            for key in self._keys(ids):
                self.rows.setdefault(key, len(self.rows) + 1)
            return torch.zeros(*ids.shape, self.config.dim)
        was_full = len(self._admitted) == self.config.max_rows
        if self.table_rows is None:
            self._admit(ids.ravel().tolist())
        vectors = nn.functional.embedding(torch.from_numpy(self.rows_of(ids)), self.weight, padding_idx=0, sparse=True)
        if leading is None:
            return vectors
        own = vectors.flatten(0, -2)
        read = own.clone()
        for place, stand_in in self._waiting(ids, leading, was_full):
            passes_gradient = own[place] - own[place].detach()
            read[place] = passes_gradient if stand_in == NO_STAND_IN else passes_gradient + own[stand_in]
        return read.view_as(vectors)

    def rows_of(self, ids: np.ndarray) -> np.ndarray:
        rows = [self.rows.get(key, 0) if self.table_rows or key[1] in self._admitted else 0 for key in self._keys(ids)]
        return np.array(rows, np.int64).reshape(ids.shape)

    def make_rows(self) -> None:
        tables, ids = np.array(list(self.rows), np.int64).T
        values = np.zeros((len(ids) + 1, self.config.dim), np.float32)
        for table in np.unique(tables):
            chosen = tables == table
            values[1:][chosen] = initial_values(self.seed, table, ids[chosen], self.config.dim, self.config.init_range)
        self.weight, self.collecting = nn.Parameter(torch.from_numpy(values)), False

    def _keys(self, ids: np.ndarray) -> list[tuple[int, int]]:
        """Each id's table, and its row there."""
        offsets, tables = np.cumsum([0, *(self.table_rows or [])[:-1]]), np.zeros_like(ids)
        if len(offsets) == ids.shape[1]:
            tables += np.arange(len(offsets), dtype=ids.dtype)
        elif len(offsets) > 1:
            tables = offsets.searchsorted(ids, "right") - 1
            ids = ids - offsets[tables]
        return list(zip(tables.ravel().tolist(), ids.ravel().tolist(), strict=True))

    def _waiting(self, ids: np.ndarray, leading: Leading, was_full: bool) -> list[tuple[int, int]]:
        """The place and stand-in of each `leading` id that has been met too rarely as such to read its row."""
        keys, met, min_count = self._keys(ids), self._leading_sightings, self.config.min_count
        leaders = [keys[place] for place in leading.places]
        met.update([key for key in leaders if not was_full or met[key] >= min_count])
        pairs = zip(leading.places.tolist(), leading.stand_ins.tolist(), strict=True)
        return [(place, stand_in) for place, stand_in in pairs if met[keys[place]] < max(min_count, SIGHTINGS_TO_READ)]

    def _admit(self, ids: Iterable[int]) -> None:
        self._sightings.update(ids)
        for id_ in sorted(self._sightings.keys() - self._admitted):
            if self._sightings[id_] >= self.config.min_count and len(self._admitted) != self.config.max_rows:
                self._admitted.add(id_)


class RowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, parameters: Any, lr: float, eps: float) -> None:
        super().__init__(parameters, {"lr": lr, "eps": eps})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                gradient, state = weight.grad.to_dense(), self.state[weight]
                state["sum"] = state.get("sum", 0) + gradient.square().mean(1, keepdim=True)
                weight -= group["lr"] * gradient / (state["sum"].sqrt() + group["eps"])


class Lamb(torch.optim.Optimizer):
    def __init__(self, parameters: Any, config: OptimizerConfig) -> None:
        super().__init__(parameters, {"lr": config.lr})
        self.config, self.steps = config, 0

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (beta1, beta2), (group,), self.steps = self.config.betas, self.param_groups, self.steps + 1
        for weight in group["params"]:
            state = self.state[weight]
            state["mean"] = beta1 * state.get("mean", 0) + (1 - beta1) * weight.grad
            state["squares"] = beta2 * state.get("squares", 0) + (1 - beta2) * weight.grad**2
            mean, squares = state["mean"] / (1 - beta1**self.steps), state["squares"] / (1 - beta2**self.steps)
            update = mean / (squares.sqrt() + self.config.eps) + self.config.weight_decay * (weight.ndim > 1) * weight
            weight -= group["lr"] * update * (weight.norm() / update.norm() if weight.any() and update.any() else 1)


def plain_optimizer(config: OptimizerConfig, parameters: list[nn.Parameter], sparse: bool) -> torch.optim.Optimizer:
    """Sparse ones take no weight decay: `add_sparse_decay` does it."""
    decay = 0 if sparse else config.weight_decay
    if config.name in ("sgd", "momentum"):
        return torch.optim.SGD(parameters, config.lr, config.betas[0] * (config.name == "momentum"), weight_decay=decay)
    if config.name == "lamb":
        return Lamb(parameters, config)
    if config.name == "adagrad":
        return torch.optim.Adagrad(parameters, config.lr, weight_decay=decay, eps=config.eps)
    if config.name == "rowwise_adagrad":
        return RowwiseAdagrad(parameters, config.lr, config.eps)
    if sparse:
        return torch.optim.SparseAdam(parameters, config.lr, config.betas, config.eps)
    return torch.optim.Adam(parameters, config.lr, config.betas, config.eps, decay)


def add_sparse_decay(weight: nn.Parameter, decay: float) -> None:
    assert weight.grad is not None
    weight.grad = weight.grad.coalesce()
    weight.grad.values().add_(weight.detach()[weight.grad.indices()[0]], alpha=decay)


class Reference:
    def __init__(self, config: Config, task: Task, batches: list[Rows]) -> None:
        self.config, self.batches, self.task = config, batches, task
        self.tables = {
            name: ReferenceTables(rows, config.embeddings, config.seed) for name, rows in self.task.table_rows().items()
        }
        self.network = Network(build_model(config, self.task).eval(), self.tables, ProcessGroup())  # type: ignore[arg-type]
        with torch.no_grad(), fused_kernels(False):
            for rows in batches:
                self.task.loss(self.network, rows)
        for tables in self.tables.values():
            tables.make_rows()

    def train(self) -> None:
        config, weights = self.config, [tables.weight for tables in self.tables.values()]
        dense = list(self.network.model.parameters())
        optimizers = [plain_optimizer(config.optimizer, dense, sparse=False)]
        optimizers += [plain_optimizer(config.embeddings.optimizer, [weight], sparse=True) for weight in weights]
        schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, config.schedule.lr_scale) for optimizer in optimizers]
        with fused_kernels(False), torch.sparse.check_sparse_tensor_invariants(False):
            for step, rows in enumerate(self.batches):
                self.network.step_seed = config.seed, step
                loss, targets = self.task.loss(self.network, rows)
                (loss / targets).backward()
                for clipped in [[each] for each in dense] if config.train.clip_each else [dense]:
                    nn.utils.clip_grad_norm_(clipped, config.train.clip_norm or np.inf)
                for weight in weights:
                    add_sparse_decay(weight, config.embeddings.optimizer.weight_decay)
                for optimizer, schedule in zip(optimizers, schedules, strict=True):
                    optimizer.step()
                    optimizer.zero_grad()
                    schedule.step()
