"""A stored model's network for scoring. Large tables stay in their files."""

import ctypes
import hashlib
import json
from mmap import MADV_RANDOM
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from rayrec.embeddings.group import Group
from rayrec.embeddings.shards import KEYS
from rayrec.embeddings.store import WEIGHTS
from rayrec.embeddings.stored import StoredPart, StoredTables
from rayrec.errors import UserError
from rayrec.models.session import SessionModel
from rayrec.tasks.base import Network, Task
from rayrec.training.runtime import build_network
from rayrec.training.snapshot import Damaged, Snapshot

MAPPED_FROM_BYTES = 2**26


def open_network(snapshot: Snapshot, task: Task, group: Group, mmap: bool | None) -> Network:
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
        parts = [_part(snapshot, file, mmap, config.embeddings.dim) for file in files]
        tables: Any = StoredTables(parts, snapshot.manifest["ranks"], table_rows, config.embeddings.dim, group)
        network.tables[name] = tables
    network.model.eval()
    if isinstance(network.model, SessionModel):
        network.model.freeze()
    return network


def _part(snapshot: Snapshot, name: str, mmap: bool, dim: int) -> StoredPart:
    """Views of a safetensors file, which the library itself would copy."""
    content = _mapped(snapshot, name) if mmap else snapshot.read_file(name)
    entry = snapshot.manifest["files"][name]
    try:
        start = 8 + int.from_bytes(content[:8], "little")
        header = json.loads(bytes(content[8:start]))
        (count,) = header[KEYS]["shape"]
        keys = np.frombuffer(content, np.int64, count, start + header[KEYS]["data_offsets"][0])
        weights = np.frombuffer(content, np.float32, count * dim, start + header[WEIGHTS]["data_offsets"][0])
        fits = count > 0 and header[WEIGHTS]["shape"] == [count, dim]
    except (ValueError, KeyError, TypeError):
        fits = False
    if not fits:
        raise Damaged(f"{snapshot.folder / name} does not hold rows of this model's tables.")
    return StoredPart(entry["rank"], keys, weights)


def _mapped(snapshot: Snapshot, name: str) -> pa.Buffer:
    """Arrow's mapping holds no file open, and there may be thousands. The check streams, and so leaves it untouched."""
    path = (snapshot.folder / name).path
    try:
        with pa.memory_map(path) as mapping, open(path, "rb") as file:
            content, checksum = mapping.read_buffer(), hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()
    except FileNotFoundError:
        raise Damaged(f"{path} is missing.") from None
    if checksum != snapshot.manifest["files"][name]["checksum"]:
        raise Damaged(f"{path} is damaged.")
    # A row that is not in the cache should cost one page of reading, not a run of them.
    ctypes.CDLL(None).madvise(ctypes.c_void_p(content.address), ctypes.c_size_t(content.size), MADV_RANDOM)
    return content
