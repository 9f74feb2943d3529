"""Building a task's network: its dense model and its tables."""

from dataclasses import replace
from typing import Any

import torch

from rayrec.config.schema import Config
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.sharded import ShardedTables
from rayrec.runtime.out_of_memory import BUILDING, explaining_lack_of_memory
from rayrec.runtime.precision import in_precision
from rayrec.tasks.base import Task
from rayrec.tasks.network import Network, TablesT


def build_model(task: Task, seed: int) -> torch.nn.Module:
    """The dense model, with initial weights that depend on the seed alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return task.build_model()


def build_network(config: Config, task: Task, group: ProcessGroup, trainable: bool = True) -> Network[ShardedTables]:
    """A network with sharded tables, whose rows are zero until they are initialized or loaded."""
    tables = ShardedTables(task.tables(), config.embeddings, group, config.seed, trainable)
    return build_network_with_tables(tables, config, task, group, compiled=config.train.compile and trainable)


def build_network_with_tables(
    tables: TablesT, config: Config, task: Task, group: ProcessGroup, compiled: bool = False
) -> Network[TablesT]:
    """A network of these tables and a new dense model, in the config's precision."""
    with explaining_lack_of_memory(BUILDING):
        model = build_model(task, config.seed).to(group.device)
    # On a GPU the compiled model must draw the plain one's dropout masks, or the proof could not compare the two.
    options: dict[str, Any] | None = {"fallback_random": True} if group.device.type == "cuda" else None
    forward = torch.compile(model, options=options) if compiled else model
    calls = in_precision(model, forward, config.train, task, group.device)
    return Network(model, tables, group, calls.forward, calls.autocast)


def uncompiled(network: Network[TablesT], config: Config, task: Task) -> Network[TablesT]:
    """The same network, whose model is called without `torch.compile`."""
    calls = in_precision(network.model, network.model, config.train, task, network.group.device)
    return replace(network, forward=calls.forward)
