"""The stored form of checkpoints and models: safetensors files and a manifest that is written last.

A model is a checkpoint without the files that only further training needs.
"""

import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, cast

import safetensors.numpy
import torch

from rayrec.checkpoints.dense_tables import rows_among_dense, without_tables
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
from rayrec.checkpoints.parallel import map_in_threads, threads_for
from rayrec.checkpoints.resharding import exchange_rows, reading_order, with_present_keys
from rayrec.checkpoints.writing import DENSE, FITTED_STATE, FileEntries, Trainable, files_of, manifest_of, write_files
from rayrec.config.loading import validate
from rayrec.config.schema import Config
from rayrec.data.files import InputFile
from rayrec.distributed.agreement import on_every_rank, on_rank_zero
from rayrec.distributed.process_group import ProcessGroup
from rayrec.embeddings.sharded import ShardedTables
from rayrec.embeddings.shards import Arrays
from rayrec.optim.dense import DenseParameters
from rayrec.storage import Location
from rayrec.tasks.base import Task
from rayrec.tasks.network import Network
from rayrec.tasks.warm_start import CarryOver, fill_exactly

_VERSION = re.compile(r"version-(?P<generation>\d+)-\d+")
PROFILE = "profile.json"
_COPYING_THREADS = 16  # the store does the copying, so they hold no data


@dataclass(frozen=True)
class Snapshot:
    """A stored checkpoint or model, of which the manifest has been read."""

    folder: Location
    manifest: Manifest
    replaced_state: Arrays = field(default_factory=dict, compare=False, repr=False)
    """Arrays that this process uses in place of those in the stored fitted state, such as a fresh side table."""

    @classmethod
    def open(cls, folder: Location) -> "Snapshot":
        """Read the manifest in `folder`. Raises Damaged. The other files are checked when they are read."""
        return cls(folder, read_manifest(folder))

    @classmethod
    def write(cls, folder: Location, train_step: Trainable, state: Mapping[str, Any]) -> None:
        """Write a checkpoint. Every rank calls this and writes its own rows, and then rank 0 writes the manifest."""
        group = train_step.network.group
        on_rank_zero(group, folder.delete)  # no rank writes until the folder is cleared
        written = on_every_rank(group, lambda: write_files(folder, files_of(train_step, copy=False), group.rank))
        on_rank_zero(group, lambda: write_manifest(folder, manifest_of(train_step.config, state, written)))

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
        return self._only_file(FITTED_STATE, "weights") | self.replaced_state

    def read_profile(self) -> bytes | None:
        """The stored profile of a model's features and scores. A checkpoint has none. Raises Damaged."""
        return self.read_file(PROFILE) if PROFILE in self.manifest["files"] else None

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
        self, network: Network[ShardedTables], dense: DenseParameters | None = None, carry_over: CarryOver | None = None
    ) -> None:
        """Fill `network` with the weights and, with `dense`, restore the optimizers' state too.

        Every rank calls this, and all raise Damaged or none does. With `carry_over` the network may differ from the
        stored one, as in a warm start.
        """
        damage = []
        roles: tuple[Role, ...] = ("weights", "state") if dense else ("weights",)
        fill = carry_over.fill if carry_over else fill_exactly
        were_dense = [name for name in network.tables.collections if carry_over and name not in carry_over.earlier]
        for name, tables in network.tables.collections.items():
            try:
                if name in were_dense:
                    tables.load(part for role in roles for part in rows_among_dense(name, self._only_file(DENSE, role)))
                    continue
                with closing(self._rows(name, roles, network.group, carry_over)) as for_this_rank:
                    tables.load(for_this_rank)
            except Damaged as error:
                damage.append(str(error))
        try:
            if weights := self._only_file(DENSE, "weights"):
                fill(network.model.state_dict(), without_tables(were_dense, weights))
            if dense and (state := self._only_file(DENSE, "state")):
                fill(dense.state(), without_tables(were_dense, state))
        except Damaged as error:
            damage.append(str(error))
        for messages in network.group.all_gather(damage):
            if messages:
                raise Damaged(messages[0])

    def load_dense(self, model: torch.nn.Module) -> None:
        """Fill the dense model with the stored weights."""
        if weights := self._only_file(DENSE, "weights"):
            fill_exactly(model.state_dict(), weights)

    def weight_files_of(self, collection: str) -> list[str]:
        """The names of the files that hold the rows of a collection of tables."""
        return [name for name, entry in self._weight_files().items() if entry["of"] == collection]

    def check_weights(self, rank: int, num_ranks: int) -> None:
        """Read a share of the weight files, to know that they are whole."""
        names = list(self._weight_files())[rank::num_ranks]
        for _ in map_in_threads(self.read_file, names, threads_for(self.folder)):
            pass

    def has_all_files(self) -> bool:
        return {file.name for file in self.folder.children()} >= self.manifest["files"].keys()

    def copy_weights(self, target: Location, group: ProcessGroup | None = None, profile: bytes | None = None) -> None:
        """Make `target` a model of these weights. At every moment, it opens as the model it was or as the new one.

        The new one is first written whole to a folder of its own within `target`. On an object store it stays there.
        With a `group`, all its ranks call this and each copies a share of the files. The model gets rank 0's
        `profile`, or else any that this one has.
        """
        group = group or ProcessGroup()
        profile = on_rank_zero(group, lambda: profile or self.read_profile())
        before = on_rank_zero(group, lambda: list(target.children()))
        term = target.fence.term if target.fence else ""
        if not before and not term:
            return self._write_model(target, group, profile)
        version = target / f"version-{term or _next_version(before)}"

        def delete_earlier_model() -> None:
            version.sync()
            (target / MANIFEST).delete()
            for old in before:
                is_file_of_model = old.name == PROFILE or old.name.endswith(".weights.safetensors")
                if old != version and (_VERSION.fullmatch(old.name) or is_file_of_model):
                    old.delete_at_once()

        def delete_version() -> None:
            target.sync()
            version.delete()

        self._write_model(version, group, profile)
        on_rank_zero(group, delete_earlier_model)
        if not term:
            self._write_model(target, group, profile)
            on_rank_zero(group, delete_version)

    def _write_model(self, target: Location, group: ProcessGroup, profile: bytes | None) -> None:
        """Put the weight files and the profile in `target`, and then a manifest with just the state that they need."""
        state = StoredState(step=self.state["step"])
        if self.state.get("evaluated_step") == self.state["step"]:
            state["evaluated_step"] = self.state["step"]
            state["metrics"] = self.state["metrics"]
            state["curves"] = self.state["curves"]
        files = self._weight_files()
        own_share = list(files)[group.rank :: group.size]
        threads = threads_for(target) if target.is_local else _COPYING_THREADS

        def copy(name: str) -> None:
            (self.folder / name).copy(target / name)

        def commit() -> None:
            if profile:
                (target / PROFILE).write(profile)
                files[PROFILE] = FileEntry(of="profile", role="profile", rank=0, checksum=checksum(profile))
            write_manifest(target, self.manifest | {"files": files, "state": state})

        on_every_rank(group, lambda: list(map_in_threads(copy, own_share, threads)))
        on_rank_zero(group, commit)

    def _weight_files(self) -> dict[str, FileEntry]:
        return {name: entry for name, entry in self.manifest["files"].items() if entry["role"] == "weights"}

    def _files_of(self, holder: str, role: Role) -> FileEntries:
        files = self.manifest["files"]
        return {name: entry for name, entry in files.items() if (entry["of"], entry["role"]) == (holder, role)}

    def _only_file(self, holder: str, role: Role) -> Arrays:
        """The arrays of a holder that is not stored in parts. Without any arrays it has no file."""
        name = next(iter(self._files_of(holder, role)), None)
        return safetensors.numpy.load(self.read_file(name)) if name else {}

    def _rows(
        self, collection: str, roles: Sequence[Role], group: ProcessGroup, carry_over: CarryOver | None
    ) -> Generator[Arrays, None, None]:
        """This rank's rows of a collection, in parts. Each file is read by one rank, so this may be a collective."""
        is_same_division = self.manifest["ranks"] == group.size and carry_over is None
        for role in roles:
            files = self._files_of(collection, role)
            if is_same_division:
                yield from self._read_parts([name for name, entry in files.items() if entry["rank"] == group.rank])
                continue
            with closing(self._read_parts(reading_order(files)[group.rank :: group.size])) as stored_parts:
                parts: Iterator[Arrays] = stored_parts
                if carry_over is not None:
                    parts = (with_present_keys(part, collection, carry_over) for part in stored_parts)
                yield from exchange_rows(parts, len(files), group)

    def _read_parts(self, names: Sequence[str]) -> Generator[Arrays, None, None]:
        """The arrays of each of these files. From an object store, threads read the next few meanwhile."""
        if self.folder.is_local:  # the system reads ahead by itself, and threads would only take memory
            yield from (safetensors.numpy.load(self.read_file(name)) for name in names)
            return
        with closing(map_in_threads(self.read_file, names, threads_for(self.folder))) as contents:
            yield from map(safetensors.numpy.load, contents)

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
