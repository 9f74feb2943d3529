"""A set of inputs, and the order in which an epoch reads them.

An input is a file with its reader. The reader cuts it into splits, which can be read independently, and a split into
chunks, which are encoded one at a time. An epoch is a list of groups of a few splits each, and a group's chunks are
joined into blocks, the unit of shuffling (`blocks.py`). All of this depends on the data, the config and the seed
alone, never on the number of workers.
"""

import copy
import os
import posixpath
from collections.abc import Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from textwrap import shorten
from typing import NamedTuple, Self, TypedDict, Unpack

import numpy as np

from rayrec.data.cache import CachedInput
from rayrec.data.config import SYNTHETIC, DataConfig, Role
from rayrec.data.digest import digest
from rayrec.data.files import InputFile, find_files
from rayrec.data.formats.base import Reader
from rayrec.data.formats.registry import open_reader, without_skipped_partitions
from rayrec.data.formats.synthetic import SyntheticReader
from rayrec.data.frames.layout import frame_name, shown_name
from rayrec.data.rows import CacheableEncoder, Columns, Encoder
from rayrec.data.selection import Selection
from rayrec.data.where.reader import FilteredReader
from rayrec.data.where.syntax import parse
from rayrec.errors import UserError
from rayrec.storage import is_uri

MAX_OPEN_STREAMS = 4
"""How many long splits a group reads side by side. Each holds a decompressor, or a page of every column."""
_HASHED_INPUT_BYTES = 2**28  # a source up to this size is identified by its content, a larger one by sizes and times
_REMOTE_THREADS = 16


class OpenedInput(NamedTuple):
    """A reader, and the files that it reads: none for generated rows, and several for parallel text."""

    reader: Reader
    files: list[InputFile]

    @property
    def unique_name(self) -> str:
        """The reader's name or, since all parts of a stored frame share theirs, the path of the part."""
        if self.files and frame_name(self.files[0].location):
            return str(self.files[0].location)
        return self.reader.name


class SplitSize(NamedTuple):
    """The measured size of a split whose reader could only estimate it."""

    input: int
    number: int
    nbytes: int


class Split(NamedTuple):
    """A part of an input that can be read by itself."""

    reader: Reader
    input: int  # the input's index in the source
    number: int  # the split's index in that input
    size: int  # in bytes
    cached: CachedInput | None

    @property
    def is_remote(self) -> bool:
        """Whether its rows may come from an object store."""
        return is_uri(self.reader.name) or (self.cached is not None and not self.cached.folder.is_local)


@dataclass(frozen=True)
class SplitGroup:
    """The work of one reading task: some splits, and everything that is needed to turn them into rows."""

    epoch: int
    number: int
    splits: list[Split]
    epoch_span: tuple[float, float]
    """The fractions of the epoch's bytes that are read before this group, and after it."""
    encoder: Encoder
    config: DataConfig
    seed: int | None
    batch_size: int
    selection: Selection

    @property
    def nbytes(self) -> int:
        return sum(split.size for split in self.splits)

    def is_to_be_cached(self) -> bool:
        """Whether reading this group would add an entry to the cache."""
        return any(
            split.cached and split.cached.allowance and not split.cached.entry(split.number).exists()
            for split in self.splits
        )


class _Changes(TypedDict, total=False):
    """What `Source.replace` can change."""

    encoder: Encoder
    config: DataConfig
    seed: int | None
    role: Role
    mix_name: str
    selection: Selection
    batch_size: int
    cached: Mapping[str, CachedInput]


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Source:
    """Opened inputs that are read together, with the encoder and the settings that turn them into rows.

    A source is immutable: `replace`, `with_inputs` and `with_sizes` return a changed copy.
    """

    name: str
    """The inputs as the user named them, with any filter, for messages."""
    opened: Sequence[OpenedInput]
    encoder: Encoder
    config: DataConfig
    seed: int | None
    """Gives every epoch a fresh order. None reads in file order."""
    _split_sizes: np.ndarray
    """The bytes of each split, input after input."""
    _first_splits: np.ndarray
    """Input i has the splits from _first_splits[i] up to _first_splits[i + 1]."""
    cached: Mapping[str, CachedInput]
    """The cache's entries, by `OpenedInput.unique_name`."""
    role: Role = "test"
    """What a run uses the rows for. Files that a trained model scores count as test rows."""
    mix_name: str = ""
    """Its name in `data.sources`, or empty outside a mix."""
    selection: Selection = Selection()  # noqa: RUF009 (it is immutable)
    batch_size: int = 0
    """If set, and the encoder gives a LENGTH, shuffled rows come in runs of this many of about one length."""

    def __init__(
        self,
        inputs: Sequence[str | OpenedInput],
        encoder: Encoder,
        config: DataConfig,
        seed: int | None = None,
        columns: Columns | None = None,
    ) -> None:
        """List the files of `inputs` and open a reader on each, for `columns` or else for those of the encoder."""
        name = ", ".join(dict.fromkeys(shown_name(one) if isinstance(one, str) else one.reader.name for one in inputs))
        if config.where:
            name += f" (where {shorten(config.where, 200)})"
        opened = _open_inputs(inputs, columns or encoder.columns, config)
        vars(self).update(name=name, encoder=encoder, config=config, seed=seed, **_fields_for(opened))
        if not self.nbytes:
            raise UserError(f"{name} holds no rows.")

    def replace(self, **changes: Unpack[_Changes]) -> Self:
        """A copy that reads the same inputs in another way."""
        return self._copy_with(changes)

    def with_inputs(self, opened: Sequence[OpenedInput]) -> Self:
        """A copy that reads other inputs in the same way. It may be empty."""
        other = self._copy_with(_fields_for(opened))
        vars(other).pop("fingerprints", None)
        vars(other).pop("_is_hashed", None)
        return other

    def with_sizes(self, measured: Sequence[SplitSize]) -> Self:
        """A copy that knows the true size of some splits."""
        sizes = self._split_sizes.copy()
        for split in measured:
            sizes[self._first_splits[split.input] + split.number] = split.nbytes
        return self._copy_with({"_split_sizes": sizes})

    def _copy_with(self, changes: Mapping[str, object]) -> Self:
        # dataclasses.replace would call the constructor, and so list, open and hash the files again.
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    @property
    def key(self) -> str:
        """Its name among the sources of a run: the role, or ROLE/NAME in a mix."""
        return f"{self.role}/{self.mix_name}" if self.mix_name else self.role

    @property
    def readers(self) -> list[Reader]:
        return [opened.reader for opened in self.opened]

    @property
    def files(self) -> list[InputFile]:
        return [file for opened in self.opened for file in opened.files]

    @property
    def nbytes(self) -> int:
        return int(self._split_sizes.sum())

    def input_bytes(self, index: int) -> int:
        return int(self._split_sizes[self._first_splits[index] : self._first_splits[index + 1]].sum())

    def groups(self, epoch: int) -> list[SplitGroup]:
        """The reading tasks of an epoch, in order. Each reads about one block's worth of splits."""
        # A long split is streamed, so it fills only a part of a group.
        weights = np.minimum(self._split_sizes, self.config.block_bytes // MAX_OPEN_STREAMS)
        num_groups = -(-int(weights.sum()) // self.config.block_bytes)
        order = self._split_order(epoch, num_groups)
        splits = self._splits(order)
        # Groups come out about equal, so no epoch ends on a small, badly mixed remainder.
        weight_so_far = np.cumsum(weights[order])
        targets = np.arange(1, num_groups + 1) * weight_so_far[-1] // num_groups
        borders = np.unique([0, *np.searchsorted(weight_so_far, targets) + 1]).tolist()
        progress = (np.cumsum([0, *self._split_sizes[order]]) / self.nbytes).tolist()
        return [
            SplitGroup(
                epoch=epoch,
                number=number,
                splits=splits[start:stop],
                epoch_span=(progress[start], progress[stop]),
                encoder=self.encoder,
                config=self.config,
                seed=self.seed,
                batch_size=self.batch_size,
                selection=self.selection,
            )
            for number, (start, stop) in enumerate(pairwise(borders))
        ]

    def _split_order(self, epoch: int, num_groups: int) -> np.ndarray:
        """The indices of the splits that are not empty, in the order of `epoch`."""
        order = np.flatnonzero(self._split_sizes)
        if self.seed is None:
            return order
        random = np.random.default_rng([self.seed, epoch])
        if self.config.order == "even":
            return order[_stratified_permutation(len(order), num_groups, random)]
        return random.permutation(order)

    def _splits(self, indices: np.ndarray) -> list[Split]:
        inputs = np.searchsorted(self._first_splits, indices, side="right") - 1
        numbers = indices - self._first_splits[inputs]
        return [
            Split(self.opened[index].reader, index, number, size, self.cached.get(self.opened[index].unique_name))
            for index, number, size in zip(
                inputs.tolist(), numbers.tolist(), self._split_sizes[indices].tolist(), strict=True
            )
        ]

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """For each file, a text that changes when the file does. Runs store these, and refuse to resume on others."""
        fingerprints = {}
        for file in self.files:
            fingerprint = f"{file.size}:{file.content_hash() if self._is_hashed else file.modified_ns}"
            if file.table:
                fingerprint += f":{file.table.fingerprint()}"
            fingerprints[str(file.location)] = fingerprint
        return fingerprints

    @property
    def is_cacheable(self) -> bool:
        """Whether the encoder has a key, so that `cache_keys` changes whenever the encoded rows would."""
        return isinstance(self.encoder, CacheableEncoder)

    def cache_keys(self, settings: Mapping[str, object]) -> list[str]:
        """For each input, a hash of its files, of the encoder's key and of the `settings` that shape its rows."""
        encoder_key = self.encoder.cache_key() if isinstance(self.encoder, CacheableEncoder) else None
        encoding = digest(encoder_key, settings)
        return [digest(one.unique_name, list(map(self._version, one.files)), encoding) for one in self.opened]

    def _version(self, file: InputFile) -> tuple[str, int]:
        """The fingerprint, and a large file's time of change: no reason to refuse a run, but enough to read again."""
        return self.fingerprints[str(file.location)], 0 if self._is_hashed else file.changed_ns

    @cached_property
    def _is_hashed(self) -> bool:
        return sum(file.size for file in self.files) <= _HASHED_INPUT_BYTES


def file_identity(file: InputFile) -> Hashable:
    """A value that is equal for all the names of one file, such as its symbolic and hard links."""
    location = file.location
    if not location.is_local:
        return location.root, posixpath.normpath(location.path)
    status = os.stat(location.path)
    # Some mounted stores give every file the inode 0.
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(location.path)


def _open_inputs(inputs: Sequence[str | OpenedInput], columns: Columns, config: DataConfig) -> list[OpenedInput]:
    entries: list[InputFile | OpenedInput] = []
    for given in inputs:
        if isinstance(given, OpenedInput):
            entries.append(given)
        elif given.startswith(SYNTHETIC):
            entries.append(OpenedInput(SyntheticReader(given, columns, config), []))
        else:
            entries += without_skipped_partitions(find_files(given), config)
    if config.overlap == "exclude":
        entries = _without_repeats(entries)

    def open_entry(entry: InputFile | OpenedInput) -> OpenedInput:
        if isinstance(entry, OpenedInput):
            return entry._replace(reader=_filtered(entry.reader, columns, config))
        return OpenedInput(open_reader(entry, columns, config), [entry])

    is_remote = any(isinstance(entry, InputFile) and not entry.location.is_local for entry in entries)
    with ThreadPoolExecutor(_REMOTE_THREADS if is_remote else 1) as pool:
        return list(pool.map(open_entry, entries))


def _filtered(reader: Reader, columns: Columns, config: DataConfig) -> Reader:
    """Apply `data.where` to a reader that was opened without it, and so has only the wanted columns."""
    if not config.where or isinstance(reader, FilteredReader):
        return reader
    filtered = FilteredReader(reader, parse(config.where), columns)
    if filtered.only_for_filter:
        raise UserError(
            f"data.where needs the column {min(filtered.only_for_filter)}, but {reader.name} gives only those that "
            "the model reads."
        )
    return filtered


def _without_repeats(entries: list[InputFile | OpenedInput]) -> list[InputFile | OpenedInput]:
    """The inputs without those whose files an earlier one reads."""
    first_entries: dict[Hashable, InputFile | OpenedInput] = {}
    for index, entry in enumerate(entries):
        files = entry.files if isinstance(entry, OpenedInput) else [entry]
        first_entries.setdefault(tuple(map(file_identity, files)) if files else index, entry)
    return list(first_entries.values())


def _fields_for(opened: Sequence[OpenedInput]) -> dict[str, object]:
    """The fields of a Source that follow from its inputs."""
    sizes = [np.array(reader.split_sizes(), np.int64) for reader, _ in opened]
    return {
        "opened": tuple(opened),
        "cached": {},
        "_split_sizes": np.concatenate([np.zeros(0, np.int64), *sizes]),
        "_first_splits": np.cumsum([0, *map(len, sizes)]),
    }


def _stratified_permutation(count: int, num_groups: int, random: np.random.Generator) -> np.ndarray:
    """A random order of `count` splits in which each of `num_groups` runs draws evenly from the whole input.

    The splits are taken in strata of `num_groups` neighbours, and each stratum is spread over the whole order.
    """
    strata = np.arange(count) // num_groups
    shuffled = np.lexsort((random.random(count), strata))
    positions = (np.arange(count) % num_groups + random.random(count)) / np.bincount(strata)[strata]
    return shuffled[np.argsort(positions, kind="stable")]
