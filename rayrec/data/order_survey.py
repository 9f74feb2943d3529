"""A look at training input before it is read: the true sizes of its splits, and whether its rows are in some order."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from rayrec import plugins
from rayrec.data.blocks import chunk_size, encode_chunk
from rayrec.data.formats.base import Chunk
from rayrec.data.order_statistics import ChunkSample, features_are_clustered, label_spread
from rayrec.data.preparation import RunWork, run_here
from rayrec.data.rows import TIME, count_rows
from rayrec.data.source import MAX_OPEN_STREAMS, Source, Split, SplitGroup, SplitSize

_SAMPLED_CHUNKS = 32
_SAMPLED_FILES = 16
_LEAST_CHUNKS_OF_A_SPLIT = 4
_READ_HERE_BYTES = 2**28  # less than this is read sooner than tasks are started for it
_SIZE_TOLERANCE = 0.25

# Up to this size a copy is cheap, and any sign of order is worth one. A larger input is copied only where streaming
# would fail: logs in order of time drift too, but a block that draws evenly from all of them makes up for that.
CHEAP_COPY_BYTES = 2**32
_LABEL_SPREAD = 0.25
_LABEL_SPREAD_OF_LARGE_INPUT = 0.75  # input that is sorted by label has 1 or more
_FEW_SPLITS = 64

_SplitId = tuple[int, int]
"""An input's place in the source, and the split's number in that input."""


@dataclass(frozen=True)
class Survey:
    """What a look at a source has shown."""

    sizes: list[SplitSize]
    """The true sizes of the splits whose readers could only estimate them."""
    needs_shuffling: bool


class _Reading(NamedTuple):
    """The true size of a split, and samples of some of its chunks."""

    split: _SplitId
    size: int
    samples: list[ChunkSample]


def needs_survey(source: Source) -> bool:
    """Whether a source's sizes are uncertain, or it is shuffled in several blocks so that its order could matter."""
    if any(reader.codec for reader in source.readers):
        return True
    has_nominal_sizes = source.config.format in plugins.registry.readers
    return source.seed is not None and (has_nominal_sizes or source.nbytes > source.config.block_bytes)


def survey(source: Source, run: RunWork) -> Survey:
    """Unpack every compressed split, and encode a sample of chunks. The result does not depend on the run's seed."""
    groups = source.replace(seed=None).groups(0)
    splits = {_id_of(split): split for group in groups for split in group.splits}
    strides = _choose_chunks(source, list(splits.values())) if source.seed is not None else {}
    readings = _read(groups, lambda split: bool(split.reader.codec) or _id_of(split) in strides, strides, run)
    sizes = {reading.split: reading.size for reading in readings if splits[reading.split].reader.codec}

    others = [reading for reading in readings if reading.split not in sizes]
    stated = sum(splits[reading.split].size for reading in others)
    if sum(reading.size for reading in others) > (1 + _SIZE_TOLERANCE) * stated + source.config.chunk_bytes:
        # The format gave nominal sizes to rows that are far larger, so none of its sizes can be trusted.
        sizes |= {
            reading.split: reading.size for reading in _read(groups, lambda split: not split.reader.codec, {}, run)
        }

    true_sizes = [sizes.get(split_id, split.size) for split_id, split in splits.items()]
    samples = [sample for reading in readings for sample in reading.samples]
    needs_shuffling = sum(true_sizes) > source.config.block_bytes and _order_matters(samples, true_sizes)
    return Survey([SplitSize(*split_id, size) for split_id, size in sizes.items()], needs_shuffling)


def _order_matters(samples: list[ChunkSample], sizes: list[int]) -> bool:
    """Whether the samples differ enough to be worth a shuffled copy of splits of these sizes."""
    if len(samples) < 2:
        return False
    spread = label_spread(samples)
    if sum(sizes) <= CHEAP_COPY_BYTES:
        return spread > _LABEL_SPREAD or features_are_clustered(samples)
    has_few_splits = max(sizes) * _FEW_SPLITS > sum(sizes)
    return spread > _LABEL_SPREAD_OF_LARGE_INPUT or (has_few_splits and features_are_clustered(samples))


def _choose_chunks(source: Source, splits: list[Split]) -> dict[_SplitId, int]:
    """The splits to sample, each with the stride at which its chunks are encoded."""
    config = source.config
    ends = np.cumsum([split.size for split in splits])
    # A long split must be read whole to reach its end, so fewer of them are looked at.
    are_long = source.nbytes / len(splits) > config.block_bytes // MAX_OPEN_STREAMS
    thinning = _LEAST_CHUNKS_OF_A_SPLIT if are_long else 1
    count = _SAMPLED_CHUNKS // thinning
    # The points are jittered, or files of equal size would all be met at the same place.
    points = (np.arange(count) + np.random.default_rng(0).random(count)) * ends[-1] / count
    chosen = {0, len(splits) - 1, *np.searchsorted(ends, points).tolist()}
    # Rare clicks may lie at the end of each file, or in small files of their own.
    last_of_files = list({split.input: index for index, split in enumerate(splits)}.values())
    last_of_files.sort(key=lambda index: source.input_bytes(splits[index].input))
    by_size = np.linspace(0, len(last_of_files) - 1, _SAMPLED_FILES // thinning).astype(int)
    chosen.update(last_of_files[index] for index in by_size)
    chunks_per_split = max(_LEAST_CHUNKS_OF_A_SPLIT, _SAMPLED_CHUNKS // len(chosen))
    return {
        _id_of(splits[index]): max(1, splits[index].size // config.chunk_bytes // chunks_per_split) for index in chosen
    }


def _read(
    groups: list[SplitGroup], is_wanted: Callable[[Split], bool], strides: dict[_SplitId, int], run: RunWork
) -> list[_Reading]:
    """Read through the wanted splits, and sample those that have a stride."""
    tasks = []
    for group in groups:
        wanted = list(filter(is_wanted, group.splits))
        if sum(split.size for split in wanted) > 2 * group.config.block_bytes:
            # Each long split gets a task of its own, so that a few large files are unpacked side by side.
            tasks += [replace(group, splits=[split]) for split in wanted]
        elif wanted:
            tasks.append(replace(group, splits=wanted))
    if sum(task.nbytes for task in tasks) <= _READ_HERE_BYTES:
        run = run_here
    return list(run([partial(_read_splits, task, strides) for task in tasks]))


def _read_splits(group: SplitGroup, strides: dict[_SplitId, int]) -> Iterator[_Reading]:
    for split in group.splits:
        stride = strides.get(_id_of(split))
        size = 0
        samples: list[ChunkSample] = []
        passed_over = None
        for number, chunk in enumerate(split.reader.chunks(split.number)):
            size += chunk_size(chunk, group.config)
            if stride and number % stride == 0:
                samples += _sample(chunk, number, split, group)
                passed_over = None
            elif stride:
                passed_over = chunk, number
        if passed_over:  # the last chunk is where sorting leaves the rare clicks
            samples += _sample(*passed_over, split, group)
        yield _Reading(_id_of(split), size, samples)


def _sample(chunk: Chunk, number: int, split: Split, group: SplitGroup) -> list[ChunkSample]:
    """The sample of one chunk, or none if it has no good rows."""
    rows = encode_chunk(chunk, split.reader.name, group.encoder).rows
    if not count_rows(rows):
        return []
    observed = {name: array for name, array in rows.items() if name != TIME}
    if TIME in rows and split.size > group.config.block_bytes:
        # Held-out rows that lie together in a long split would count as progress, though nothing is trained on.
        observed["is_trained_on"] = group.selection.is_on_side(rows, (*_id_of(split), number)).astype(np.float32)
    return [ChunkSample.of(observed)]


def _id_of(split: Split) -> _SplitId:
    return split.input, split.number
