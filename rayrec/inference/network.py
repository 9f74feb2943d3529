"""A stored model's network for scoring. Large tables stay in their files."""

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.lookup import Tables
from rayrec.embeddings.spec import collections_of
from rayrec.embeddings.stored import StoredCollection
from rayrec.errors import UserError
from rayrec.inference.table_files import open_part
from rayrec.runtime.network import build_network, build_network_with_tables
from rayrec.tasks.base import Task
from rayrec.tasks.network import Network

MAPPED_FROM_BYTES = 2**26


def open_network(snapshot: Snapshot, task: Task, group: ProcessGroup, mmap: bool | None) -> Network:
    """The snapshot's weights, ready to score. `mmap` says whether the tables are mapped; by default large ones are."""
    config = snapshot.config
    if mmap and not snapshot.folder.is_local:
        raise UserError(f"{snapshot.folder} cannot be mapped. Copy it to a local disk first.")
    network: Network
    if group.device.type != "cpu" and config.embeddings.placement == "device" and not mmap:
        network = build_network(config, task, group, trainable=False)
        snapshot.load(network)
    else:
        network = build_network_with_tables(_stored_tables(snapshot, task, group, mmap), config, task, group)
        snapshot.load_dense(network.model)
    network.model.eval()
    task.freeze(network.model)
    return network


def _stored_tables(snapshot: Snapshot, task: Task, group: ProcessGroup, mmap: bool | None) -> Tables[StoredCollection]:
    """The task's tables, read from the files that the ranks of training wrote."""
    if mmap is None:
        mmap = snapshot.folder.is_local and snapshot.weight_bytes() >= MAPPED_FROM_BYTES
    collections = []
    for collection in collections_of(task.tables()):
        parts = [open_part(snapshot, file, mmap, collection.dim) for file in snapshot.weight_files_of(collection.name)]
        collections.append(StoredCollection(collection, parts, snapshot.manifest["ranks"], group))
    return Tables(collections)
