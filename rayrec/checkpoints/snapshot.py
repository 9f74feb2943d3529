"""The stored form of checkpoints and models: safetensors files and a manifest that is written last.

A model is a checkpoint without the files that only further training needs.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import safetensors.numpy
import torch
import xxhash

from rayrec.checkpoints.stored_format import FORMAT_VERSION, migrated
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

MANIFEST = "manifest.json"
_VERSION = re.compile(r"version-(?P<generation>\d+)-\d+")
_DENSE, _LEARNED = "dense", "learned"


class Damaged(UserError):
    """A stored file is missing, or is not what was written."""


class Trainable(Protocol):
    """What a checkpoint is taken of."""

    config: Config
    task: Task
    network: Network[ShardedTables]
    dense: DenseParameters


@dataclass(frozen=True)
class Snapshot:
    folder: Location
    manifest: dict[str, Any]

    @classmethod
    def open(cls, folder: Location) -> "Snapshot":
        try:
            manifest = (folder / MANIFEST).read_json()
            intact = manifest.pop("checksum", None) == _manifest_checksum(manifest)
            manifest = migrated(manifest, folder)
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            intact = False
        if not intact:
            raise Damaged(f"{folder / MANIFEST} is missing or damaged.")
        return cls(folder, manifest)

    @classmethod
    def write(cls, folder: Location, train_step: Trainable, state: Mapping[str, Any]) -> None:
        """Every rank calls this and writes its own rows. The snapshot exists once rank 0 has written the manifest."""
        config, network, group, files = train_step.config, train_step.network, train_step.network.group, {}

        def write_file(name: str, holder: str, role: str, arrays: Arrays) -> None:
            if arrays:
                content = safetensors.numpy.save(arrays)
                name = f"{name}.{role}.safetensors"
                (folder / name).write(content)
                files[name] = {"of": holder, "role": role, "rank": group.rank, "checksum": _checksum(content)}

        if group.rank == 0:
            folder.delete()
            write_file(_DENSE, _DENSE, "weights", _as_arrays(network.model.state_dict()))
            write_file(_DENSE, _DENSE, "state", _as_arrays(train_step.dense.state()))
            write_file(_LEARNED, _LEARNED, "weights", train_step.task.fitted_state)
        group.all_gather(None)
        for name, tables in network.tables.collections.items():
            for number, (weights, optimizer_state) in enumerate(tables.parts()):
                write_file(f"{name}-{group.rank:03}-{number:05}", name, "weights", weights)
                write_file(f"{name}-{group.rank:03}-{number:05}", name, "state", optimizer_state)
        all_files = {name: entry for written in group.all_gather(files) for name, entry in written.items()}
        if group.rank == 0:
            manifest = {"format": FORMAT_VERSION, "ranks": group.size, "config": config.as_dict(), "state": state}
            _commit(folder, manifest | {"code": code_digests(config), "files": all_files})
        group.all_gather(None)

    @property
    def config(self) -> Config:
        return validate(self.manifest["config"])

    @property
    def state(self) -> dict[str, Any]:
        return self.manifest["state"]

    @property
    def is_model(self) -> bool:
        return "position" not in self.state

    @property
    def run_root(self) -> Location:
        """The run folder, if this is still where its run put it."""
        is_nested = not self.is_model or _VERSION.fullmatch(self.folder.name)
        return self.folder.parent.parent if is_nested else self.folder.parent

    def fitted_state(self) -> Arrays:
        return next(self._parts(_LEARNED, ("weights",)), {})

    def with_config(self, config: Config) -> "Snapshot":
        """For this process alone: nothing is written."""
        return replace(self, manifest=self.manifest | {"config": config.as_dict()})

    def build_task(self) -> Task:
        return self.config.build_task(self.fitted_state())

    def manifest_file(self) -> InputFile:
        return InputFile.of(self.folder / MANIFEST, (self.folder / MANIFEST).info())

    def weight_bytes(self) -> int:
        return sum((self.folder / name).info().size or 0 for name in self._weight_files())

    def replace_state(self, state: Mapping[str, Any]) -> None:
        _commit(self.folder, self.manifest | {"state": state})

    def load(
        self, network: Network[ShardedTables], dense: DenseParameters | None = None, may_grow: bool = False
    ) -> None:
        """The weights, and with `dense` the optimizers' state too. Every rank calls this, and all raise or none.

        With `may_grow`, the network's vocabularies may have further entries, whose rows are left as they are.
        """
        damage = []
        roles = ("weights", "state") if dense else ("weights",)
        own_rank = network.group.rank if self.manifest["ranks"] == network.group.size and not may_grow else None
        stored = {each.name: each for each in collections_of(self.build_task().tables())} if may_grow else {}
        for name, rows in network.tables.collections.items():
            try:
                rows.load(self._parts(name, roles, own_rank), stored.get(name))
            except Damaged as error:
                damage.append(str(error))
        try:
            self.load_dense(network.model, may_grow)
            if dense:
                for state in self._parts(_DENSE, ("state",)):
                    _fill(dense.state(), state, may_grow)
        except Damaged as error:
            damage.append(str(error))
        for found in network.group.all_gather(damage):
            if found:
                raise Damaged(found[0])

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
        generations = [int(found["generation"]) for each in before if (found := _VERSION.fullmatch(each.name))]
        version = target / f"version-{term or f'{max(generations, default=0) + 1:010}-0000'}"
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
        state = {"step": self.state["step"]}
        if self.state.get("evaluated_step") == self.state["step"]:
            state |= {key: self.state[key] for key in ("evaluated_step", "metrics", "curves")}
        for name in self._weight_files():
            (self.folder / name).copy(target / name)
        _commit(target, self.manifest | {"files": self._weight_files(), "state": state})

    def _weight_files(self) -> dict[str, Any]:
        return {name: entry for name, entry in self.manifest["files"].items() if entry["role"] == "weights"}

    def _parts(self, holder: str, roles: tuple[str, ...], rank: int | None = None) -> Iterator[Arrays]:
        for role in roles:
            for name, entry in self.manifest["files"].items():
                if (entry["of"], entry["role"]) == (holder, role) and rank in (None, entry["rank"]):
                    yield safetensors.numpy.load(self.read_file(name))

    def read_file(self, name: str) -> bytes:
        try:
            content = (self.folder / name).read()
        except FileNotFoundError:
            raise Damaged(f"{self.folder / name} is missing.") from None
        if _checksum(content) != self.manifest["files"][name]["checksum"]:
            raise Damaged(f"{self.folder / name} is damaged.")
        return content


def committed_model(folder: Location) -> Location | None:
    """Where the manifest of the model in `folder` is: in its newest finished version, or in `folder` itself."""
    versions = [child for child in folder.children() if _VERSION.fullmatch(child.name)]
    return next((place for place in [*reversed(versions), folder] if (place / MANIFEST).exists()), None)


def _commit(folder: Location, manifest: dict[str, Any]) -> None:
    quotes_input = bool(manifest["state"].get("bad_rows"))
    (folder / MANIFEST).write_json(manifest | {"checksum": _manifest_checksum(manifest)}, private=quotes_input)


def _checksum(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)


def _manifest_checksum(manifest: dict[str, Any]) -> str:
    return _checksum(json.dumps(manifest, sort_keys=True).encode())


def _as_arrays(tensors: Mapping[str, torch.Tensor]) -> Arrays:
    return {name: np.array(tensor.cpu().numpy(), order="C") for name, tensor in tensors.items()}


def _fill(tensors: Mapping[str, torch.Tensor], stored: Arrays, may_grow: bool) -> None:
    for name in tensors.keys() | stored.keys():
        tensor, array = tensors.get(name), stored.get(name)
        if tensor is not None and array is not None and may_grow and array.ndim:
            tensor = tensor[: len(array)]
        if tensor is None or array is None or tensor.shape != array.shape:
            raise UserError(f"The stored weights do not fit the model's code: they differ in {name}.")
        tensor.copy_(torch.from_numpy(array))
