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
    sizes: list[SplitSize]
    """The true sizes of the splits whose readers could only estimate them."""
    needs_shuffling: bool


class _Reading(NamedTuple):
    split: _SplitId
    size: int
    samples: list[ChunkSample]


def needs_survey(source: Source) -> bool:
    """False if the sizes are known, and the rows are either read in file order or all shuffled in one block."""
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
    sizes = {each.split: each.size for each in readings if splits[each.split].reader.codec}

    others = [each for each in readings if each.split not in sizes]
    stated = sum(splits[each.split].size for each in others)
    if sum(each.size for each in others) > (1 + _SIZE_TOLERANCE) * stated + source.config.chunk_bytes:
        # The format gave nominal sizes to rows that are far larger, so none of its sizes can be trusted.
        sizes |= {each.split: each.size for each in _read(groups, lambda split: not split.reader.codec, {}, run)}

    true_sizes = [sizes.get(name, split.size) for name, split in splits.items()]
    samples = [sample for each in readings for sample in each.samples]
    needs_shuffling = sum(true_sizes) > source.config.block_bytes and _order_matters(samples, true_sizes)
    return Survey([SplitSize(*name, size) for name, size in sizes.items()], needs_shuffling)


def _order_matters(samples: list[ChunkSample], sizes: list[int]) -> bool:
    if len(samples) < 2:
        return False
    spread = label_spread(samples)
    if sum(sizes) <= CHEAP_COPY_BYTES:
        return spread > _LABEL_SPREAD or features_are_clustered(samples)
    has_few_splits = max(sizes) * _FEW_SPLITS > sum(sizes)
    return spread > _LABEL_SPREAD_OF_LARGE_INPUT or (has_few_splits and features_are_clustered(samples))


def _choose_chunks(source: Source, splits: list[Split]) -> dict[_SplitId, int]:
    """The splits to sample, each with the stride at which its chunks are encoded."""
    config, ends = source.config, np.cumsum([split.size for split in splits])
    # A long split must be read whole to reach its end, so fewer of them are looked at.
    are_long = source.nbytes / len(splits) > config.block_bytes // MAX_OPEN_STREAMS
    thinning = _LEAST_CHUNKS_OF_A_SPLIT if are_long else 1
    count = _SAMPLED_CHUNKS // thinning
    # The points are jittered, or files of equal size would all be met at the same place.
    points = (np.arange(count) + np.random.default_rng(0).random(count)) * ends[-1] / count
    chosen = {0, len(splits) - 1, *np.searchsorted(ends, points).tolist()}
    # Rare clicks may lie at the end of each file, or in small files of their own.
    last_of_files = list({split.input: at for at, split in enumerate(splits)}.values())
    last_of_files.sort(key=lambda at: source.input_bytes(splits[at].input))
    by_size = np.linspace(0, len(last_of_files) - 1, _SAMPLED_FILES // thinning).astype(int)
    chosen.update(last_of_files[at] for at in by_size)
    chunks_of_each = max(_LEAST_CHUNKS_OF_A_SPLIT, _SAMPLED_CHUNKS // len(chosen))
    return {_id_of(splits[at]): max(1, splits[at].size // config.chunk_bytes // chunks_of_each) for at in chosen}


def _read(
    groups: list[SplitGroup], is_wanted: Callable[[Split], bool], strides: dict[_SplitId, int], run: RunWork
) -> list[_Reading]:
    tasks = []
    for group in groups:
        wanted = list(filter(is_wanted, group.splits))
        if sum(split.size for split in wanted) > 2 * group.config.block_bytes:
            # Each long split gets a task of its own, so that a few large files are unpacked side by side.
            tasks += [replace(group, splits=[split]) for split in wanted]
        elif wanted:
            tasks.append(replace(group, splits=wanted))
    is_small = sum(split.size for task in tasks for split in task.splits) <= _READ_HERE_BYTES
    return list((run_here if is_small else run)([partial(_read_splits, task, strides) for task in tasks]))


def _read_splits(group: SplitGroup, strides: dict[_SplitId, int]) -> Iterator[_Reading]:
    for split in group.splits:
        stride, size = strides.get(_id_of(split)), 0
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
    rows = encode_chunk(chunk, split.reader.name, group.encoder).rows
    if not count_rows(rows):
        return []
    observed = {name: array for name, array in rows.items() if name != TIME}
    if TIME in rows and split.size > group.config.block_bytes:
        # Held-out rows that lie together in a long split would count as progress, though nothing is trained on.
        observed["is_trained_on"] = group.selection.on_its_side(rows, (*_id_of(split), number)).astype(np.float32)
    return [ChunkSample.of(observed)]


def _id_of(split: Split) -> _SplitId:
    return split.input, split.number
