"""A task's model and loss in the usual PyTorch loop: eager, with sparse `nn.Embedding` tables and `torch.optim`."""

from functools import partial

import torch
from torch import nn

from rayrec.config.schema import Config
from rayrec.data.rows import Rows
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.lookup import Keys, Tables
from rayrec.embeddings.spec import Collection, collections_of
from rayrec.ops.backend import fused_kernels
from rayrec.runtime.network import build_model
from rayrec.tasks.base import Task
from rayrec.tasks.network import Network
from rayrec.training.reference import plain_optimizer


class _PlainCollection:
    """Tables of fixed size as one embedding."""

    def __init__(self, collection: Collection, device: torch.device) -> None:
        self.collection = collection
        self.embedding = nn.Embedding(int(collection.table_rows.sum()), collection.dim, sparse=True, device=device)
        nn.init.uniform_(self.embedding.weight, -0.05, 0.05)

    def vectors(self, keys: Keys) -> torch.Tensor:
        return self.embedding(torch.from_numpy(keys.as_array()).to(self.embedding.weight.device))

    def optimizer(self) -> torch.optim.Optimizer:
        config = self.collection.optimizer
        if config.name == "rowwise_adagrad":  # which torch lacks
            config = config.model_copy(update={"name": "adagrad"})
        return plain_optimizer(config, [self.embedding.weight], sparse=True)


class PlainPyTorch:
    """The training step, under bf16 autocast on a GPU that has it."""

    def __init__(self, config: Config, task: Task, device: torch.device) -> None:
        self.config = config
        self.task = task
        in_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        autocast = partial(torch.autocast, device.type, torch.bfloat16, enabled=in_bf16)
        model = build_model(task, config.seed).to(device)

        def forward(*inputs: object) -> torch.Tensor:
            with autocast():
                return model(*inputs).float()

        tables = [_PlainCollection(collection, device) for collection in collections_of(task.tables())]
        self.network = Network(model, Tables(tables), ProcessGroup(device=device), forward, autocast)
        self.optimizers = [plain_optimizer(config.optimizer, list(model.parameters()), sparse=False)]
        self.optimizers += [table.optimizer() for table in tables]
        self.schedules = [torch.optim.lr_scheduler.LambdaLR(each, config.schedule.lr_scale) for each in self.optimizers]

    def step(self, rows: Rows) -> None:
        batch = self.network.to_device(self.task.collate(rows, (self.config.seed, 0)))
        with fused_kernels(False):
            (self.task.loss(self.network, batch) / batch.num_targets).backward()
        if self.config.train.clip_norm:
            nn.utils.clip_grad_norm_(self.network.model.parameters(), self.config.train.clip_norm)
        for optimizer, schedule in zip(self.optimizers, self.schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
