"""Building a task's network: its dense model and its tables."""

from typing import Any

import torch

from rayrec.config.schema import Config
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.sharded import ShardedTables
from rayrec.runtime.out_of_memory import BUILDING, explaining_lack_of_memory
from rayrec.runtime.precision import apply_precision
from rayrec.tasks.base import Network, Task
from rayrec.tasks.click.batch import has_leaders
from rayrec.tasks.click.task import ClickTask


def build_model(config: Config, task: Task) -> torch.nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        return task.build_model()


def build_network(
    config: Config, task: Task, group: ProcessGroup, trainable: bool = True, tables: dict[str, Any] | None = None
) -> Network:
    """The dense model has its first weights. The tables wait for `initialize` or `load`."""
    with explaining_lack_of_memory(BUILDING):
        model = build_model(config, task).to(group.device)
    if tables is None:
        leaders = isinstance(task, ClickTask) and has_leaders(task.fields)
        tables = {
            name: ShardedTables(rows, config.embeddings, group, config.seed, trainable, leaders)
            for name, rows in task.table_rows().items()
        }
    network = Network(model, tables, group)
    if config.train.compile and trainable:
        network.forward = torch.compile(model)
    apply_precision(network, config, task)
    return network
