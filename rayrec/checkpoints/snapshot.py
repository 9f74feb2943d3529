"""The stored form of checkpoints and models: safetensors files and a manifest that is written last.

A model is a checkpoint without the files that only further training needs.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol, cast

import numpy as np
import safetensors.numpy
import torch

from rayrec.checkpoints.manifest import (
    MANIFEST,
    Damaged,
    FileEntry,
    Manifest,
    Role,
    StoredState,
    checksum,
    read_manifest,
    write_manifest,
)
from rayrec.checkpoints.stored_format import FORMAT_VERSION
from rayrec.config.loading import validate
from rayrec.config.own_code import code_digests
from rayrec.config.schema import Config
from rayrec.data.files import InputFile
from rayrec.embeddings.sharded import ShardedTables
from rayrec.embeddings.shards import Arrays
from rayrec.embeddings.spec import collections_of
from rayrec.errors import UserError
from rayrec.optim.dense import DenseParameters
from rayrec.storage import Location
from rayrec.tasks.base import Task
from rayrec.tasks.network import Network

_VERSION = re.compile(r"version-(?P<generation>\d+)-\d+")
_DENSE = "dense"
_FITTED_STATE = "learned"


class Trainable(Protocol):
    """What a checkpoint is taken of."""

    config: Config
    task: Task
    network: Network[ShardedTables]
    dense: DenseParameters


@dataclass(frozen=True)
class Snapshot:
    """A stored checkpoint or model, of which the manifest has been read."""

    folder: Location
    manifest: Manifest

    @classmethod
    def open(cls, folder: Location) -> "Snapshot":
        """Read the manifest in `folder`. Raises Damaged. The other files are checked when they are read."""
        return cls(folder, read_manifest(folder))

    @classmethod
    def write(cls, folder: Location, train_step: Trainable, state: Mapping[str, Any]) -> None:
        """Write a checkpoint. Every rank calls this and writes its own rows, and then rank 0 writes the manifest."""
        network = train_step.network
        group = network.group
        files: dict[str, FileEntry] = {}

        def write_file(name: str, holder: str, role: Role, arrays: Arrays) -> None:
            if arrays:
                content = safetensors.numpy.save(arrays)
                name = f"{name}.{role}.safetensors"
                (folder / name).write(content)
                files[name] = {"of": holder, "role": role, "rank": group.rank, "checksum": checksum(content)}

        if group.rank == 0:
            folder.delete()
            write_file(_DENSE, _DENSE, "weights", _as_arrays(network.model.state_dict()))
            write_file(_DENSE, _DENSE, "state", _as_arrays(train_step.dense.state()))
            write_file(_FITTED_STATE, _FITTED_STATE, "weights", train_step.task.fitted_state)
        group.all_gather(None)  # no rank writes until the folder is cleared
        for name, tables in network.tables.collections.items():
            for number, (weights, optimizer_state) in enumerate(tables.parts()):
                write_file(f"{name}-{group.rank:03}-{number:05}", name, "weights", weights)
                write_file(f"{name}-{group.rank:03}-{number:05}", name, "state", optimizer_state)
        all_files = {name: entry for written in group.all_gather(files) for name, entry in written.items()}
        if group.rank == 0:
            manifest = Manifest(
                format=FORMAT_VERSION,
                ranks=group.size,
                config=train_step.config.as_dict(),
                state=cast(StoredState, state),
                code=code_digests(train_step.config),
                files=all_files,
            )
            write_manifest(folder, manifest)
        group.all_gather(None)

    @property
    def config(self) -> Config:
        return validate(self.manifest["config"])

    @property
    def state(self) -> StoredState:
        return self.manifest["state"]

    @property
    def is_model(self) -> bool:
        """Whether this holds only weights, so that training cannot resume from it."""
        return "position" not in self.state

    @property
    def run_root(self) -> Location:
        """The run folder, if this is still where its run put it."""
        is_nested = not self.is_model or _VERSION.fullmatch(self.folder.name)
        return self.folder.parent.parent if is_nested else self.folder.parent

    def fitted_state(self) -> Arrays:
        """What the task fitted on its training data, such as vocabularies."""
        return next(self._parts(_FITTED_STATE, ("weights",)), {})

    def with_config(self, config: Config) -> "Snapshot":
        """The same weights under another config, for this process alone. Nothing is written."""
        return replace(self, manifest=self.manifest | {"config": config.as_dict()})

    def build_task(self) -> Task:
        return self.config.build_task(self.fitted_state())

    def manifest_file(self) -> InputFile:
        """The manifest as an input file, to check that every node can see it."""
        return InputFile.of(self.folder / MANIFEST, (self.folder / MANIFEST).info())

    def weight_bytes(self) -> int:
        return sum((self.folder / name).info().size or 0 for name in self._weight_files())

    def replace_state(self, state: Mapping[str, Any]) -> None:
        """Rewrite the manifest with another run state, and keep the tensors."""
        write_manifest(self.folder, self.manifest | {"state": cast(StoredState, state)})

    def load(
        self, network: Network[ShardedTables], dense: DenseParameters | None = None, may_grow: bool = False
    ) -> None:
        """Fill `network` with the weights and, with `dense`, restore the optimizers' state too.

        Every rank calls this, and all raise Damaged or none does. With `may_grow`, the network's vocabularies may have
        further entries, whose rows are left as they are.
        """
        damage = []
        roles: tuple[Role, ...] = ("weights", "state") if dense else ("weights",)
        # If the rows are divided as they were when they were written, a rank needs only its own files.
        is_same_division = self.manifest["ranks"] == network.group.size and not may_grow
        only_rank = network.group.rank if is_same_division else None
        before_growth = {}
        if may_grow:
            before_growth = {spec.name: spec for spec in collections_of(self.build_task().tables())}
        for name, tables in network.tables.collections.items():
            try:
                tables.load(self._parts(name, roles, only_rank), before_growth.get(name))
            except Damaged as error:
                damage.append(str(error))
        try:
            self.load_dense(network.model, may_grow)
            if dense:
                for state in self._parts(_DENSE, ("state",)):
                    _fill(dense.state(), state, may_grow)
        except Damaged as error:
            damage.append(str(error))
        for messages in network.group.all_gather(damage):
            if messages:
                raise Damaged(messages[0])

    def load_dense(self, model: torch.nn.Module, may_grow: bool = False) -> None:
        """Fill the dense model with the stored weights."""
        for weights in self._parts(_DENSE, ("weights",)):
            _fill(model.state_dict(), weights, may_grow)

    def weight_files_of(self, collection: str) -> list[str]:
        """The names of the files that hold the rows of a collection of tables."""
        return [name for name, entry in self._weight_files().items() if entry["of"] == collection]

    def check_weights(self, rank: int, num_ranks: int) -> None:
        """Read a share of the weight files, to know that they are whole."""
        for name in list(self._weight_files())[rank::num_ranks]:
            self.read_file(name)

    def has_all_files(self) -> bool:
        return {file.name for file in self.folder.children()} >= self.manifest["files"].keys()

    def copy_weights(self, target: Location) -> None:
        """Make `target` a model of these weights. At every moment, it opens as the model it was or as the new one.

        The new one is first written whole to a folder of its own within `target`. On an object store it stays there.
        """
        before = list(target.children())
        term = target.fence.term if target.fence else ""
        if not before and not term:
            return self._write_model(target)
        version = target / f"version-{term or _next_version(before)}"
        self._write_model(version)
        version.sync()
        (target / MANIFEST).delete()
        for old in before:
            if old != version and (_VERSION.fullmatch(old.name) or old.name.endswith(".weights.safetensors")):
                old.delete_at_once()
        if not term:
            self._write_model(target)
            target.sync()
            version.delete()

    def _write_model(self, target: Location) -> None:
        """Copy the weight files to `target`, and then write a manifest with just the state that describes them."""
        state = StoredState(step=self.state["step"])
        if self.state.get("evaluated_step") == self.state["step"]:
            state["evaluated_step"] = self.state["step"]
            state["metrics"] = self.state["metrics"]
            state["curves"] = self.state["curves"]
        for name in self._weight_files():
            (self.folder / name).copy(target / name)
        write_manifest(target, self.manifest | {"files": self._weight_files(), "state": state})

    def _weight_files(self) -> dict[str, FileEntry]:
        return {name: entry for name, entry in self.manifest["files"].items() if entry["role"] == "weights"}

    def _parts(self, holder: str, roles: tuple[Role, ...], rank: int | None = None) -> Iterator[Arrays]:
        """The arrays of each file of `holder` in these roles, from all ranks or from one."""
        for role in roles:
            for name, entry in self.manifest["files"].items():
                if (entry["of"], entry["role"]) == (holder, role) and rank in (None, entry["rank"]):
                    yield safetensors.numpy.load(self.read_file(name))

    def read_file(self, name: str) -> bytes:
        """The content of one of the manifest's files. Raises Damaged if its checksum differs."""
        try:
            content = (self.folder / name).read()
        except FileNotFoundError:
            raise Damaged(f"{self.folder / name} is missing.") from None
        if checksum(content) != self.manifest["files"][name]["checksum"]:
            raise Damaged(f"{self.folder / name} is damaged.")
        return content


def committed_model(folder: Location) -> Location | None:
    """Where the manifest of the model in `folder` is: in its newest finished version, or in `folder` itself."""
    versions = [child for child in folder.children() if _VERSION.fullmatch(child.name)]
    return next((place for place in [*reversed(versions), folder] if (place / MANIFEST).exists()), None)


def _next_version(children: list[Location]) -> str:
    """The name of a version that sorts after all those among `children`."""
    generations = [int(match["generation"]) for child in children if (match := _VERSION.fullmatch(child.name))]
    return f"{max(generations, default=0) + 1:010}-0000"


def _as_arrays(tensors: Mapping[str, torch.Tensor]) -> Arrays:
    return {name: np.array(tensor.cpu().numpy(), order="C") for name, tensor in tensors.items()}


def _fill(tensors: Mapping[str, torch.Tensor], stored: Arrays, may_grow: bool) -> None:
    """Copy stored arrays into the tensors of the same names. With `may_grow`, a tensor may have further rows."""
    for name in tensors.keys() | stored.keys():
        tensor = tensors.get(name)
        array = stored.get(name)
        if tensor is not None and array is not None and may_grow and array.ndim:
            tensor = tensor[: len(array)]
        if tensor is None or array is None or tensor.shape != array.shape:
            raise UserError(f"The stored weights do not fit the model's code: they differ in {name}.")
        tensor.copy_(torch.from_numpy(array))
