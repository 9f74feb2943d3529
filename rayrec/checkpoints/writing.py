"""The steps of writing a checkpoint: a rank's state as files, storing those, and the manifest that lists them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol, cast

import torch

from rayrec.checkpoints.manifest import FileEntry, Manifest, Role, StoredState, checksum
from rayrec.checkpoints.parallel import map_in_threads, threads_for
from rayrec.checkpoints.stored_format import FORMAT_VERSION
from rayrec.checkpoints.tensor_bytes import to_safetensors
from rayrec.config.own_code import code_digests
from rayrec.config.schema import Config
from rayrec.embeddings.sharded import ShardedTables
from rayrec.embeddings.shards import Arrays
from rayrec.optim.dense import DenseParameters
from rayrec.storage import Location
from rayrec.tasks.base import Task
from rayrec.tasks.network import Network

DENSE = "dense"
FITTED_STATE = "learned"

FileEntries = dict[str, FileEntry]
"""The manifest's entries for some files, by their names."""


class Trainable(Protocol):
    """What a checkpoint is taken of."""

    config: Config
    task: Task
    network: Network[ShardedTables]
    dense: DenseParameters


class TensorFile(NamedTuple):
    """A file of a checkpoint that is yet to be written. See `FileEntry` for `holder` and `role`."""

    stem: str
    holder: str
    role: Role
    arrays: Arrays

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values())


def files_of(train_step: Trainable, copy: bool) -> Iterator[TensorFile]:
    """This rank's files, each read from the network when it is asked for. With `copy`, no later step changes them."""
    network = train_step.network
    rank = network.group.rank
    if rank == 0:
        yield TensorFile(DENSE, DENSE, "weights", _as_arrays(network.model.state_dict(), copy))
        yield TensorFile(DENSE, DENSE, "state", _as_arrays(train_step.dense.state(), copy))
        yield TensorFile(FITTED_STATE, FITTED_STATE, "weights", train_step.task.fitted_state)  # which never changes
    for name, tables in network.tables.collections.items():
        for number, (weights, optimizer_state) in enumerate(tables.parts()):  # which are always copies
            yield TensorFile(f"{name}-{rank:03}-{number:05}", name, "weights", weights)
            yield TensorFile(f"{name}-{rank:03}-{number:05}", name, "state", optimizer_state)


def write_files(folder: Location, files: Iterable[TensorFile], rank: int) -> FileEntries:
    """Write those of `files` that are not empty, several at a time. It is no collective, so any thread may call it."""

    def write(file: TensorFile) -> tuple[str, FileEntry]:
        name = f"{file.stem}.{file.role}.safetensors"
        content = cast(bytes, to_safetensors(file.arrays).data)  # a memoryview, as real bytes would be one more copy
        (folder / name).write(content)
        return name, FileEntry(of=file.holder, role=file.role, rank=rank, checksum=checksum(content))

    return dict(map_in_threads(write, (file for file in files if file.arrays), threads_for(folder)))


def manifest_of(config: Config, state: Mapping[str, Any], written: list[FileEntries]) -> Manifest:
    """The manifest of a checkpoint, given what each rank has `written`."""
    return Manifest(
        format=FORMAT_VERSION,
        ranks=len(written),
        config=config.as_dict(),
        state=cast(StoredState, state),
        code=code_digests(config),
        files={name: entry for entries in written for name, entry in entries.items()},
    )


def _as_arrays(tensors: Mapping[str, torch.Tensor], copy: bool) -> Arrays:
    arrays = {}
    for name, tensor in tensors.items():
        array = tensor.cpu().numpy()
        arrays[name] = array.copy() if copy and tensor.is_cpu else array
    return arrays
