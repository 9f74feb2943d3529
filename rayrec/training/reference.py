"""A config's training done the slow and obvious way: one process, plain torch, `torch.optim`."""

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
    """Adagrad with one sum for each row, of the mean of its squared gradients."""

    def __init__(self, parameters: list[nn.Parameter], lr: float, eps: float) -> None:
        super().__init__(parameters, {"lr": lr, "eps": eps})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                gradient, state = weight.grad.to_dense(), self.state[weight]
                state["sum"] = state.get("sum", 0) + gradient.square().mean(1, keepdim=True)
                weight -= group["lr"] * gradient / (state["sum"].sqrt() + group["eps"])


class Lamb(torch.optim.Optimizer):
    """LAMB (You et al., 2020). Biases and norms, which have one dimension, get no weight decay."""

    def __init__(self, parameters: list[nn.Parameter], config: OptimizerConfig) -> None:
        super().__init__(parameters, {"lr": config.lr})
        self.config = config
        self.steps = 0

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        self.steps += 1
        beta1, beta2 = self.config.betas
        (group,) = self.param_groups
        for weight in group["params"]:
            state = self.state[weight]
            state["mean"] = beta1 * state.get("mean", 0) + (1 - beta1) * weight.grad
            state["squares"] = beta2 * state.get("squares", 0) + (1 - beta2) * weight.grad**2
            mean = state["mean"] / (1 - beta1**self.steps)
            squares = state["squares"] / (1 - beta2**self.steps)
            update = mean / (squares.sqrt() + self.config.eps)
            if weight.ndim > 1:
                update += self.config.weight_decay * weight
            trust_ratio = weight.norm() / update.norm() if weight.any() and update.any() else 1
            weight -= group["lr"] * update * trust_ratio


def plain_optimizer(config: OptimizerConfig, parameters: list[nn.Parameter], sparse: bool) -> torch.optim.Optimizer:
    """The optimizer that `config` names. Those for `sparse` gradients leave the weight decay to `add_sparse_decay`."""
    decay = 0 if sparse else config.weight_decay
    match config.name:
        case "sgd":
            return torch.optim.SGD(parameters, config.lr, weight_decay=decay)
        case "momentum":
            return torch.optim.SGD(parameters, config.lr, momentum=config.betas[0], weight_decay=decay)
        case "adagrad":
            return torch.optim.Adagrad(parameters, config.lr, weight_decay=decay, eps=config.eps)
        case "rowwise_adagrad":
            return RowwiseAdagrad(parameters, config.lr, config.eps)
        case "adam" if sparse:
            return torch.optim.SparseAdam(parameters, config.lr, config.betas, config.eps)
        case "adam":
            return torch.optim.Adam(parameters, config.lr, config.betas, config.eps, decay)
        case "adamw":
            return torch.optim.AdamW(parameters, config.lr, config.betas, config.eps, decay)
        case "lamb":
            return Lamb(parameters, config)
    raise NotImplementedError(f"The optimizer {config.name} has no reference.")


def add_sparse_decay(weight: nn.Parameter, decay: float) -> None:
    """Add weight decay to a table's sparse gradient, so only to the rows that the step used."""
    if weight.grad is None:
        # The step did not look the table up. An empty gradient changes no row, but Adam counts the step.
        weight.grad = torch.zeros_like(weight).to_sparse(1)
    weight.grad = weight.grad.coalesce()
    weight.grad.values().add_(weight.detach()[weight.grad.indices()[0]], alpha=decay)


class Reference:
    """A network with unsharded tables, and its training on a few whole batches without dropout."""

    def __init__(self, config: Config, task: Task, batches: list[Rows]) -> None:
        self.config = config
        self.task = task
        self.batches = [task.collate(rows, (config.seed, step)) for step, rows in enumerate(batches)]
        tables = Tables(
            ReferenceCollection(collection, config.embeddings, config.seed)
            for collection in collections_of(task.tables())
        )
        self.collections = tables.collections
        model = build_model(task, config.seed).eval()
        self.network = Network(model, tables, ProcessGroup(), forward=model)
        with fused_kernels(False):  # this pass only shows the tables which keys the batches use
            for batch in self.batches:
                task.loss(self.network, batch)
        for rows in self.collections.values():
            rows.make_rows()

    def train(self) -> None:
        """Make one step on each batch."""
        config = self.config
        collections = self.collections.values()
        dense = [parameter for parameter in self.network.model.parameters() if parameter.requires_grad]
        optimizers = [plain_optimizer(config.optimizer, dense, sparse=False)] if dense else []
        optimizers += [plain_optimizer(rows.collection.optimizer, [rows.weight], sparse=True) for rows in collections]
        schedules = [torch.optim.lr_scheduler.LambdaLR(optimizer, config.schedule.lr_scale) for optimizer in optimizers]
        clipped_together = [[parameter] for parameter in dense] if config.train.clip_each or not dense else [dense]
        with fused_kernels(False), torch.sparse.check_sparse_tensor_invariants(False):
            for batch in self.batches:
                (self.task.loss(self.network, batch) / batch.num_targets).backward()
                for parameter in dense:
                    if parameter.grad is None:  # the real step gives an unused parameter a gradient of zero
                        parameter.grad = torch.zeros_like(parameter)
                for parameters in clipped_together:
                    nn.utils.clip_grad_norm_(parameters, config.train.clip_norm or np.inf)
                for rows in collections:
                    add_sparse_decay(rows.weight, rows.collection.optimizer.weight_decay)
                for optimizer, schedule in zip(optimizers, schedules, strict=True):
                    optimizer.step()
                    optimizer.zero_grad()
                    schedule.step()
