"""A stored model's network for scoring. Its tables stay on the host, and large ones in their files."""

import copy
import warnings

import torch

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.config.schema import Config
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.lookup import Tables
from rayrec.embeddings.spec import collections_of
from rayrec.embeddings.stored import StoredCollection
from rayrec.errors import UserError
from rayrec.inference.table_files import open_part
from rayrec.runtime.cuda import cuda_obstacle
from rayrec.runtime.network import build_network_with_tables
from rayrec.runtime.precision import in_precision
from rayrec.tasks.base import Task
from rayrec.tasks.network import Network

MAPPED_FROM_BYTES = 2**26


def check_device(choice: str) -> None:
    """Refuse a name that is no choice of a device."""
    if choice not in ("auto", "cpu", "cuda"):
        raise UserError(f"The device is auto, cpu or cuda, not {choice}. CUDA_VISIBLE_DEVICES chooses among GPUs.")


def scoring_device(choice: str) -> torch.device:
    """The device that `auto`, `cpu` or `cuda` means for scoring in this process."""
    check_device(choice)
    if choice == "cpu":
        return torch.device("cpu")
    obstacle = cuda_obstacle()
    if obstacle is None:
        return torch.device("cuda", torch.cuda.current_device())
    if choice == "cuda":
        raise UserError(f"Scoring cannot use CUDA. {obstacle.advice} To score on the CPU, choose the device cpu.")
    if obstacle.has_card:
        warnings.warn(f"Scoring on the CPU, as the GPU cannot be used. {obstacle.advice}", stacklevel=2)
    return torch.device("cpu")


def open_network(snapshot: Snapshot, task: Task, group: ProcessGroup, mmap: bool | None) -> Network:
    """The snapshot's weights, ready to score. `mmap` says whether the tables are mapped; by default large ones are."""
    if mmap and not snapshot.folder.is_local:
        raise UserError(f"{snapshot.folder} cannot be mapped. Copy it to a local disk first.")
    tables = _stored_tables(snapshot, task, group, mmap)
    network = build_network_with_tables(tables, _in_scoring_precision(snapshot.config), task, group)
    snapshot.load_dense(network.model)
    network.model.eval()
    task.freeze(network.model)
    return network


def network_on(device: torch.device, network: Network, config: Config, task: Task) -> Network:
    """A network from `open_network` on `device`: itself if it is there, and else a copy that shares its tables."""
    if network.group.device == device:
        return network
    group = ProcessGroup(device=device)
    model = copy.deepcopy(network.model).to(device)
    tables = Tables(rows.for_group(group) for rows in network.tables.collections.values())
    calls = in_precision(model, model, _in_scoring_precision(config).train, task, device)
    return Network(model, tables, group, calls.forward, calls.autocast)


def _in_scoring_precision(config: Config) -> Config:
    """`config` with fp32 for the precision `auto`, so that a score does not depend on the device that gave it."""
    if config.train.precision != "auto":
        return config
    return config.model_copy(update={"train": config.train.model_copy(update={"precision": "fp32"})})


def _stored_tables(snapshot: Snapshot, task: Task, group: ProcessGroup, mmap: bool | None) -> Tables[StoredCollection]:
    """The task's tables, read from the files that the ranks of training wrote."""
    if mmap is None:
        mmap = snapshot.folder.is_local and snapshot.weight_bytes() >= MAPPED_FROM_BYTES
    collections = []
    for collection in collections_of(task.tables()):
        parts = [open_part(snapshot, file, mmap, collection.dim) for file in snapshot.weight_files_of(collection.name)]
        collections.append(StoredCollection(collection, parts, snapshot.manifest["ranks"], group))
    return Tables(collections)
