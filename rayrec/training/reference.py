"""A config's training done the slow and obvious way: one process, plain torch, `torch.optim`."""

from typing import Any

import numpy as np
import torch
from torch import nn

from rayrec.config.schema import Config
from rayrec.data.rows import Rows
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.lookup import Tables
from rayrec.embeddings.reference import ReferenceCollection
from rayrec.embeddings.spec import collections_of
from rayrec.ops.backend import fused_kernels
from rayrec.optim.config import OptimizerConfig
from rayrec.runtime.network import build_model
from rayrec.tasks.base import Task
from rayrec.tasks.network import Network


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
    if weight.grad is None:  # the step did not look these tables up
        return
    weight.grad = weight.grad.coalesce()
    weight.grad.values().add_(weight.detach()[weight.grad.indices()[0]], alpha=decay)


class Reference:
    """The first steps of a config, on some whole batches."""

    def __init__(self, config: Config, task: Task, batches: list[Rows]) -> None:
        self.config, self.task = config, task
        self.batches = [task.collate(rows, (config.seed, step)) for step, rows in enumerate(batches)]
        tables = Tables(
            ReferenceCollection(each, config.embeddings, config.seed) for each in collections_of(task.tables())
        )
        self.collections = tables.collections
        self.network = Network(build_model(config, task).eval(), tables, ProcessGroup())
        with fused_kernels(False):
            for batch in self.batches:
                task.loss(self.network, batch)
        for rows in self.collections.values():
            rows.make_rows()

    def train(self) -> None:
        config, collections = self.config, self.collections.values()
        dense = list(self.network.model.parameters())
        optimizers = [plain_optimizer(config.optimizer, dense, sparse=False)]
        optimizers += [plain_optimizer(rows.collection.optimizer, [rows.weight], sparse=True) for rows in collections]
        schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, config.schedule.lr_scale) for optimizer in optimizers]
        with fused_kernels(False), torch.sparse.check_sparse_tensor_invariants(False):
            for batch in self.batches:
                (self.task.loss(self.network, batch) / batch.num_targets).backward()
                for clipped in [[each] for each in dense] if config.train.clip_each else [dense]:
                    nn.utils.clip_grad_norm_(clipped, config.train.clip_norm or np.inf)
                for rows in collections:
                    add_sparse_decay(rows.weight, rows.collection.optimizer.weight_decay)
                for optimizer, schedule in zip(optimizers, schedules, strict=True):
                    optimizer.step()
                    optimizer.zero_grad()
                    schedule.step()
