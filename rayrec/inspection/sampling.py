"""A bounded sample from all over an input, however large it is and however many files it has."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile, find_files
from rayrec.data.formats.base import Chunk, Reader
from rayrec.data.formats.registry import without_skipped_partitions
from rayrec.data.formats.sample import Sample, sample_table
from rayrec.data.selection import Place
from rayrec.errors import UserError
from rayrec.inspection.wording import counted

SAMPLE_BYTES = 2**24
_PLACES = 32  # that the sample is drawn from
_HEAD_ROWS = 200
_MOST_FILES = 128
_SLACK = 4  # an input that seems to fit is read whole, unless unpacking makes it this much larger than a sample

T = TypeVar("T")
Take = Callable[[Reader, Place, Chunk], pa.Table]
"""Receives each chunk of a sample, and returns the table that it parsed from it."""


def read_head(file: InputFile, data: DataConfig) -> Sample:
    """The first rows of a file, with all of its columns, and its format."""
    return sample_table(file, data.model_copy(update={"block_mb": 1}), _HEAD_ROWS)


@dataclass(frozen=True)
class Heads:
    """The first rows of the files that a sample of an input is drawn from."""

    files: list[InputFile]
    """All the files of the input, but for those that were found to be empty."""
    by_file: dict[InputFile, Sample]

    @classmethod
    def of(cls, data: DataConfig) -> "Heads":
        """Read those of `data.train`. Raises UserError if it has no rows."""
        files = without_skipped_partitions([file for name in data.train or [] for file in find_files(name)], data)
        chosen = choose_files(files)
        heads = dict(zip(chosen, for_each(chosen, lambda file: read_head(file, data)), strict=True))
        filled = {file: head for file, head in heads.items() if len(head.table)}
        if not filled:
            raise UserError(f"{', '.join(data.train or [])} holds no rows.")
        return cls([file for file in files if file in filled or file not in heads], filled)

    @property
    def largest(self) -> InputFile:
        return max(self.by_file, key=lambda file: file.size)

    @property
    def head(self) -> Sample:
        """The first rows of the largest file."""
        return self.by_file[self.largest]


def choose_files(files: Sequence[InputFile]) -> list[InputFile]:
    """The files to sample: the largest, and others evenly spaced in the list. Of small files, more are taken."""
    files = [file for file in files if file.size]
    if len(files) <= _PLACES:
        return files
    sizes = np.array([file.size for file in files])
    count = int(np.clip(SAMPLE_BYTES / sizes.mean(), _PLACES, _MOST_FILES))
    return [files[at] for at in np.union1d(np.linspace(0, len(files) - 1, count).round().astype(int), sizes.argmax())]


def for_each(files: Sequence[InputFile], examine: Callable[[InputFile], T]) -> list[T]:
    """Examine each file, in several threads if any of them is remote."""
    with ThreadPoolExecutor(1 if all(file.location.is_local for file in files) else 16) as pool:
        return list(pool.map(examine, files))


def with_small_chunks(data: DataConfig, files: Sequence[InputFile]) -> DataConfig:
    """The settings with chunks small enough for the sample to come from many places.

    An input that fits into the sample keeps its chunks, because they decide which rows are held out.
    """
    if sum(file.size for file in files) <= SAMPLE_BYTES:
        return data
    return data.model_copy(update={"block_mb": data.block_mb * min(1, SAMPLE_BYTES / _PLACES / data.chunk_bytes)})


@dataclass
class Extent:
    """How much of an input a sample is."""

    files: int
    sampled_files: int
    rows: int = 0  # in the sample
    places: int = 0  # splits that the sample was read from
    all_rows: float = 0  # of the input; an estimate unless `is_whole`
    all_bytes: float = 0
    """The input's size as blocks count it: unpacked, or nominal for Parquet."""
    is_whole: bool = True
    only_starts: bool = True  # whether the sample saw nothing but the starts of files

    @property
    def growth(self) -> float:
        """How many times more rows the input has than the sample."""
        return self.all_rows / self.rows if self.rows else 1

    def __str__(self) -> str:
        if self.is_whole:
            return f"all {counted(self.rows, 'row')} of {counted(self.files, 'file')}"
        files = counted(self.files, "file")
        if self.sampled_files < self.files:
            files = f"{self.sampled_files} of {files}"
        if self.only_starts:
            files = f"the start of {files}"
        elif self.places > self.sampled_files:
            files = f"{self.places} places in {files}"
        return f"{self.rows:,} of about {float(f'{self.all_rows:.2g}'):,.0f} rows, from {files}"


def draw(
    readers: Sequence[Reader],
    chosen: Sequence[InputFile],
    files: Sequence[InputFile],
    take: Take,
    complain: Callable[[str], None] | None = None,
) -> Extent:
    """Hand the chunks of a sample to `take`, and return how much of the input they are.

    `files` are all of the input's, and `chosen` those that `readers` were opened for. A split that cannot be read
    raises UserError, unless there is a `complain` to pass the message to.
    """
    files = [file for file in files if file.size]
    splits = [
        _Split(reader_number, split_number, size)
        for reader_number, reader in enumerate(readers)
        for split_number, size in enumerate(reader.split_sizes())
        if size
    ]
    sizes = np.array([split.size for split in splits], np.int64)
    picks, allowances = _pick_splits(sizes)
    extent = Extent(max(len(files), len(readers)), 0, is_whole=len(picks) == len(splits) and len(chosen) == len(files))
    total_cost = 0
    sampled_splits: list[_Split] = []
    for pick in picks:
        if total_cost > SAMPLE_BYTES * _SLACK:
            extent.is_whole = False
            break
        split = splits[pick]
        try:
            read = _read_split(readers[split.reader], split, allowances[pick], take)
        except UserError as error:
            if not complain:
                raise
            complain(str(error))
            extent.is_whole = False
            continue
        extent.rows += read.rows
        extent.all_rows += read.rows if read.is_whole else read.rows * max(1, split.size / read.input_bytes)
        extent.is_whole &= read.is_whole
        extent.only_starts &= split.number == 0 and not read.is_whole
        total_cost += read.cost
        sampled_splits.append(split)

    extent.places = len(sampled_splits)
    extent.sampled_files = len({split.reader for split in sampled_splits})
    all_over_chosen = sum(file.size for file in files) / sum(file.size for file in chosen) if chosen else 1
    extent.all_bytes = float(sizes.sum() * all_over_chosen)
    if extent.is_whole:
        extent.all_rows = extent.rows
    else:  # so far it has counted only the splits that were sampled
        extent.all_rows = extent.all_rows * extent.all_bytes / max(1, sum(split.size for split in sampled_splits))
    extent.is_whole &= len(readers) >= len(chosen)
    return extent


class _Split(NamedTuple):
    """A part of a file that can be read by itself."""

    reader: int
    number: int  # among the reader's splits
    size: int


class _SplitRead(NamedTuple):
    """How much of a split was read."""

    rows: int
    input_bytes: int
    cost: int  # the input bytes, or more where they unpack to a much larger table
    is_whole: bool


def _pick_splits(sizes: np.ndarray) -> tuple[list[int], np.ndarray]:
    """The splits to read, and for every split the bytes that may be spent on it.

    The order is random, so that stopping early favours no part of the input.
    """
    random = np.random.default_rng(0)
    if sizes.sum() <= 2 * SAMPLE_BYTES:
        picks = np.arange(len(sizes))
        budget = SAMPLE_BYTES * _SLACK
    else:
        # The steps are jittered, as even ones would meet each of a series of daily files at the same hour.
        marks = (np.arange(_PLACES) + random.random(_PLACES)) * sizes.sum() / _PLACES
        picks = np.unique(sizes.cumsum().searchsorted(marks))
        budget = SAMPLE_BYTES
    return random.permutation(picks).tolist(), budget * (sizes / max(1, sizes[picks].sum()))


def _read_split(reader: Reader, split: _Split, allowance: float, take: Take) -> _SplitRead:
    """Hand the chunks of a split to `take` until their cost reaches the `allowance`."""
    rows = input_bytes = cost = 0
    for chunk_number, chunk in enumerate(reader.chunks(split.number)):
        if cost >= allowance:
            return _SplitRead(rows, input_bytes, cost, is_whole=False)
        table = take(reader, (split.reader, split.number, chunk_number), chunk)
        rows += len(table)
        input_bytes += chunk.nbytes
        cost += max(chunk.nbytes, table.nbytes // 4)
    return _SplitRead(rows, input_bytes, cost, is_whole=True)
