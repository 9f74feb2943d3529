"""A bounded sample from all over an input, however large it is and however many files it has."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pyarrow as pa

from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile
from rayrec.data.formats.base import Chunk, Reader
from rayrec.data.selection import Place
from rayrec.errors import UserError
from rayrec.inspection.wording import counted

SAMPLE_BYTES = 2**24
_PLACES = 32
_MOST_FILES = 128
_SLACK = 4  # an input that seems to fit is read whole, unless unpacking makes it this much larger than a sample

T = TypeVar("T")
Take = Callable[[Reader, Place, Chunk], pa.Table]


def choose_files(files: Sequence[InputFile]) -> list[InputFile]:
    """Evenly spaced in the order of their names, with the largest. Of small files, more are taken."""
    files = [file for file in files if file.size]
    if len(files) <= _PLACES:
        return files
    sizes = np.array([file.size for file in files])
    count = int(np.clip(SAMPLE_BYTES / sizes.mean(), _PLACES, _MOST_FILES))
    return [files[at] for at in np.union1d(np.linspace(0, len(files) - 1, count).round().astype(int), sizes.argmax())]


def for_each(files: Sequence[InputFile], examine: Callable[[InputFile], T]) -> list[T]:
    with ThreadPoolExecutor(1 if all(file.location.is_local for file in files) else 16) as pool:
        return list(pool.map(examine, files))


def with_small_chunks(data: DataConfig, files: Sequence[InputFile]) -> DataConfig:
    """So that the sample comes from many places. An input that fits keeps its chunks, and so its held-out rows."""
    if sum(file.size for file in files) <= SAMPLE_BYTES:
        return data
    return data.model_copy(update={"block_mb": data.block_mb * min(1, SAMPLE_BYTES / _PLACES / data.chunk_bytes)})


@dataclass
class Extent:
    """How much of an input a sample is."""

    files: int
    sampled_files: int
    rows: int = 0
    places: int = 0
    all_rows: float = 0
    all_bytes: float = 0
    """As blocks count them: unpacked, or nominal for Parquet."""
    is_whole: bool = True
    only_starts: bool = True

    @property
    def growth(self) -> float:
        return self.all_rows / self.rows if self.rows else 1

    def __str__(self) -> str:
        if self.is_whole:
            return f"all {counted(self.rows, 'row')} of {counted(self.files, 'file')}"
        places = f"{self.places} places in " * (self.places > self.sampled_files)
        where = "the start of " if self.only_starts else places
        files = f"{self.sampled_files} of " * (self.sampled_files < self.files) + counted(self.files, "file")
        return f"{self.rows:,} of about {float(f'{self.all_rows:.2g}'):,.0f} rows, from {where}{files}"


def draw(
    readers: Sequence[Reader],
    chosen: Sequence[InputFile],
    files: Sequence[InputFile],
    take: Take,
    complain: Callable[[str], None] | None = None,
) -> Extent:
    """Hands `take` the chunks of the sample, and learns their rows from it. `chosen` are those of `files` in use.

    With `complain`, a split that cannot be read is passed over.
    """
    files = [file for file in files if file.size]
    sizes_by_reader = [reader.split_sizes() for reader in readers]
    splits = [(at, split) for at, own in enumerate(sizes_by_reader) for split, size in enumerate(own) if size]
    sizes = np.array([sizes_by_reader[at][split] for at, split in splits], np.int64)
    fits, picks = sizes.sum() <= 2 * SAMPLE_BYTES, np.arange(len(splits))
    random = np.random.default_rng(0)
    if not fits:  # even steps would meet each of a row of daily files at the same hour
        marks = (np.arange(_PLACES) + random.random(_PLACES)) * sizes.sum() / _PLACES
        picks = np.unique(sizes.cumsum().searchsorted(marks))
    allowances = SAMPLE_BYTES * (_SLACK if fits else 1) * (sizes / max(1, sizes[picks].sum()))
    extent = Extent(max(len(files), len(readers)), 0, is_whole=len(picks) == len(splits) and len(chosen) == len(files))
    spent, covered, sampled = 0, 0, set[int]()
    for pick in random.permutation(picks).tolist():  # so that stopping early favours no part
        if spent > SAMPLE_BYTES * _SLACK:
            extent.is_whole = False
            break
        at, split = splits[pick]
        try:
            rows, nbytes, cost, ended = _read_split(readers[at], (at, split), allowances[pick], take)
        except UserError as error:
            if not complain:
                raise
            complain(str(error))
            extent.is_whole = False
            continue
        extent.rows, extent.places, extent.is_whole = extent.rows + rows, extent.places + 1, extent.is_whole and ended
        extent.all_rows += rows if ended else rows * max(1, sizes[pick] / nbytes)
        extent.only_starts &= split == 0 and not ended
        spent, covered, sampled = spent + cost, covered + sizes[pick], sampled | {at}
    more_files = sum(file.size for file in files) / sum(file.size for file in chosen) if chosen else 1
    extent.all_bytes, extent.sampled_files = float(sizes.sum() * more_files), len(sampled)
    extent.all_rows = extent.rows if extent.is_whole else extent.all_rows * extent.all_bytes / max(1, covered)
    extent.is_whole &= len(readers) >= len(chosen)
    return extent


def _read_split(reader: Reader, split: tuple[int, int], allowance: float, take: Take) -> tuple[int, int, int, bool]:
    """The rows read, their bytes in the input and at most in memory, and whether that was all."""
    rows = nbytes = cost = 0
    for number, chunk in enumerate(reader.chunks(split[1])):
        if cost >= allowance:
            return rows, nbytes, cost, False
        table = take(reader, (*split, number), chunk)
        rows, nbytes, cost = rows + len(table), nbytes + chunk.nbytes, cost + max(chunk.nbytes, table.nbytes // 4)
    return rows, nbytes, cost, True
