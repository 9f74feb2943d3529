"""A stored model's network for scoring. Large tables stay in their files."""

from typing import Any

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.stored import StoredTables
from rayrec.errors import UserError
from rayrec.inference.table_files import open_part
from rayrec.models.session import SessionModel
from rayrec.runtime.network import build_network
from rayrec.tasks.base import Network, Task

MAPPED_FROM_BYTES = 2**26


def open_network(snapshot: Snapshot, task: Task, group: ProcessGroup, mmap: bool | None) -> Network:
    config, is_local = snapshot.config, snapshot.folder.is_local
    if mmap and not is_local:
        raise UserError(f"{snapshot.folder} cannot be mapped. Copy it to a local disk first.")
    on_gpu = group.device.type != "cpu" and config.embeddings.placement == "device" and not mmap
    network = build_network(config, task, group, trainable=False, tables=None if on_gpu else {})
    snapshot.load(network)
    if mmap is None:
        mmap = is_local and snapshot.weight_bytes() >= MAPPED_FROM_BYTES
    for name, table_rows in task.table_rows().items() if not on_gpu else ():
        files = [file for file, of in snapshot.manifest["files"].items() if (of["of"], of["role"]) == (name, "weights")]
        parts = [open_part(snapshot, file, mmap, config.embeddings.dim) for file in files]
        tables: Any = StoredTables(parts, snapshot.manifest["ranks"], table_rows, config.embeddings.dim, group)
        network.tables[name] = tables
    network.model.eval()
    if isinstance(network.model, SessionModel):
        network.model.freeze()
    return network
