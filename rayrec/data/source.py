"""A set of inputs, and the order in which an epoch reads them.

An epoch is a list of groups, a group is a few splits, and a group's chunks are joined into blocks (`blocks.py`).
All of this depends on the data, the config and the seed alone, never on the number of workers.
"""

import copy
import os
import posixpath
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from rayrec.data.cache import CachedInput
from rayrec.data.config import SYNTHETIC, DataConfig
from rayrec.data.files import InputFile, find_files
from rayrec.data.formats.base import Reader
from rayrec.data.formats.registry import open_reader
from rayrec.data.formats.synthetic import SyntheticReader
from rayrec.data.rows import Columns, Encoder
from rayrec.data.selection import Selection
from rayrec.errors import UserError

MAX_OPEN_STREAMS = 4  # of splits too long for one block: each holds a decompressor or a page of every column
_HASHED_INPUT_BYTES = 2**28


class OpenedInput(NamedTuple):
    reader: Reader
    files: list[InputFile]  # that it reads


class Split(NamedTuple):
    reader: Reader
    input: int  # its place in the source
    number: int
    size: int
    cached: CachedInput | None


@dataclass(frozen=True)
class SplitGroup:
    """The work of one reading task."""

    epoch: int
    number: int
    splits: list[Split]
    share: tuple[float, float]  # the part of the epoch that it spans
    encoder: Encoder
    config: DataConfig
    seed: int | None  # None keeps file order
    batch_size: int
    selection: Selection

    def is_to_be_cached(self) -> bool:
        return any(s.cached and s.cached.allowance and not s.cached.entry(s.number).exists() for s in self.splits)


def file_identity(file: InputFile) -> Hashable:
    """A value that is equal for all the names of one file, such as its symbolic and hard links."""
    location = file.location
    if not location.is_local:
        return location.root, posixpath.normpath(location.path)
    status = os.stat(location.path)
    # Some mounted stores give every file the inode 0.
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(location.path)


def _each_once(found: list[InputFile | OpenedInput]) -> list[InputFile | OpenedInput]:
    """The inputs without those whose files an earlier one reads."""
    first: dict[Hashable, InputFile | OpenedInput] = {}
    for place, each in enumerate(found):
        files = each.files if isinstance(each, OpenedInput) else [each]
        first.setdefault(tuple(map(file_identity, files)) if files else place, each)
    return list(first.values())


def _stratified_permutation(count: int, num_groups: int, random: np.random.Generator) -> np.ndarray:
    """A random order of `count` splits in which each of `num_groups` runs draws evenly from the whole input.

    The splits are taken in strata of `num_groups` neighbours, and each stratum is spread over the whole order.
    """
    strata = np.arange(count) // num_groups
    shuffled = np.lexsort((random.random(count), strata))
    turns = (np.arange(count) % num_groups + random.random(count)) / np.bincount(strata)[strata]
    return shuffled[np.argsort(turns, kind="stable")]


class Source:
    def __init__(
        self,
        inputs: Sequence[str | OpenedInput],
        encoder: Encoder,
        config: DataConfig,
        seed: int | None = None,
        columns: Columns | None = None,
    ) -> None:
        """List and examine `inputs`. With a seed, every epoch has a fresh order."""
        self.name = ", ".join(each if isinstance(each, str) else each.reader.name for each in inputs)
        self.encoder, self.config, self.seed = encoder, config, seed
        self.batch_size = 0  # for grouping rows by LENGTH
        self.selection = Selection()
        wanted = columns or encoder.columns
        found: list[InputFile | OpenedInput] = []
        for each in inputs:
            if isinstance(each, OpenedInput):
                found.append(each)
            elif each.startswith(SYNTHETIC):
                found.append(OpenedInput(SyntheticReader(each, wanted, config), []))
            else:
                found += find_files(each)
        if config.overlap == "exclude":
            found = _each_once(found)

        def examine(each: InputFile | OpenedInput) -> OpenedInput:
            return each if isinstance(each, OpenedInput) else OpenedInput(open_reader(each, wanted, config), [each])

        remote = any(isinstance(each, InputFile) and not each.location.is_local for each in found)
        with ThreadPoolExecutor(16 if remote else 1) as pool:
            self._hold(list(pool.map(examine, found)))
        if not self.nbytes:
            raise UserError(f"{self.name} holds no rows.")

    def _hold(self, opened: list[OpenedInput]) -> None:
        self.opened = opened
        self.readers = [each.reader for each in self.opened]
        self.files = [file for each in self.opened for file in each.files]
        sizes = [np.array(reader.split_sizes(), np.int64) for reader in self.readers]
        self._sizes = np.concatenate([np.zeros(0, np.int64), *sizes])
        self._first_splits = np.cumsum([0, *map(len, sizes)])
        self.cached: dict[str, CachedInput] = {}  # by the name of the reader
        self.nbytes = int(self._sizes.sum())

    def reading(self, opened: list[OpenedInput]) -> Self:
        """A source like this one that reads other inputs. It may be empty."""
        other = copy.copy(self)
        for computed in ("fingerprints", "_is_small"):
            vars(other).pop(computed, None)
        other._hold(opened)
        return other

    def with_sizes(self, measured: Sequence[tuple[int, int, int]]) -> Self:
        """A source like this one that knows the true size of some splits, each given as (input, split, bytes)."""
        other = copy.copy(self)
        other._sizes, other.cached = self._sizes.copy(), {}
        for owner, number, size in measured:
            other._sizes[self._first_splits[owner] + number] = size
        other.nbytes = int(other._sizes.sum())
        return other

    def input_bytes(self, place: int) -> int:
        return int(self._sizes[self._first_splits[place] : self._first_splits[place + 1]].sum())

    def in_file_order(self) -> Self:
        other = copy.copy(self)
        other.seed = None
        return other

    def groups(self, epoch: int) -> list[SplitGroup]:
        order = np.flatnonzero(self._sizes)
        # A long split is streamed, so it fills only a part of a group.
        most_weight = self.config.block_bytes // MAX_OPEN_STREAMS
        count = -(-int(np.minimum(self._sizes, most_weight).sum()) // self.config.block_bytes)
        if self.seed is not None:
            random = np.random.default_rng([self.seed, epoch])
            if self.config.order == "even":
                order = order[_stratified_permutation(len(order), count, random)]
            else:
                order = random.permutation(order)
        sizes = self._sizes[order]
        owners = np.searchsorted(self._first_splits, order, side="right") - 1
        splits = [
            Split(self.readers[owner], owner, number, size, self.cached.get(self.readers[owner].name))
            for owner, number, size in zip(
                owners.tolist(), (order - self._first_splits[owners]).tolist(), sizes.tolist(), strict=True
            )
        ]
        # Groups come out about equal, so no epoch ends on a small, badly mixed remainder.
        weights = np.cumsum(np.minimum(sizes, most_weight))
        cuts = np.unique([0, *np.searchsorted(weights, np.arange(1, count + 1) * weights[-1] // count) + 1]).tolist()
        shares = (np.cumsum([0, *sizes]) / self.nbytes)[cuts].tolist()
        return [
            SplitGroup(epoch, at, splits[cuts[at] : cuts[at + 1]], (shares[at], shares[at + 1]), *self._how_to_read)
            for at in range(len(cuts) - 1)
        ]

    @property
    def _how_to_read(self) -> tuple[Encoder, DataConfig, int | None, int, Selection]:
        return self.encoder, self.config, self.seed, self.batch_size, self.selection

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """For each file, a text that changes when the file does. Large inputs are judged by size and time."""
        return {
            str(file): f"{file.size}:{file.content_hash() if self._is_small else file.modified_ns}"
            for file in self.files
        }

    def strict_fingerprint(self, file: InputFile) -> str:
        """Also changes with a large file's metadata: no reason to refuse a run, but reason enough to read again."""
        return f"{self.fingerprints[str(file)]}:{0 if self._is_small else file.changed_ns}"

    @cached_property
    def _is_small(self) -> bool:
        return sum(file.size for file in self.files) <= _HASHED_INPUT_BYTES
