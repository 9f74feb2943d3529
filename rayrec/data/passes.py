"""One pass over sources: every chunk is read, encoded and handed to a function, and bad rows are counted.

Preparing and scoring read this way. Training, which also caches, selects and shuffles, reads through `blocks.py`.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from rayrec.data.blocks import Encoded, encode_chunk
from rayrec.data.formats.base import Chunk
from rayrec.data.joins.encoder import JoiningEncoder
from rayrec.data.preparation import RunWork
from rayrec.data.rejects import Rejects
from rayrec.data.rows import BadRow
from rayrec.data.selection import Place
from rayrec.data.source import Source, SplitGroup

T = TypeVar("T")
GroupResults = Iterator[tuple[T, list[BadRow]]]
"""What a reading task yields: results, each with the bad rows that were met on the way to it."""


@dataclass
class EncodedChunk(Encoded):
    """A chunk's good and bad rows, and where they come from."""

    chunk: Chunk
    place: Place
    group: SplitGroup

    def usable(self) -> np.ndarray:
        """For each of the chunk's rows, bad ones too, whether it is in the table."""
        if not self.bad_rows:
            return np.ones(len(self.table), bool)
        bad_places = [row.place for row in self.bad_rows]
        return ~np.isin(np.union1d(self.chunk.inspect().places, bad_places), bad_places)


class PendingChunk(NamedTuple):
    """A chunk that has yet to be encoded, which any thread may do."""

    chunk: Chunk
    file: str
    place: Place
    group: SplitGroup

    def encode(self) -> EncodedChunk:
        encoded = encode_chunk(self.chunk, self.file, self.group.encoder)
        table = encoded.table
        if isinstance(self.group.encoder, JoiningEncoder):
            table = self.group.encoder.with_shown_columns(table)
        return EncodedChunk(table, encoded.rows, encoded.bad_rows, self.chunk, self.place, self.group)


def chunks_of(group: SplitGroup) -> Iterator[PendingChunk]:
    """The chunks of a group, split after split."""
    for split in group.splits:
        for number, chunk in enumerate(split.reader.chunks(split.number)):
            yield PendingChunk(chunk, split.reader.name, (split.input, split.number, number), group)


def map_chunks(
    function: Callable[[EncodedChunk], T], sources: Iterable[Source], rejects: Rejects, run: RunWork
) -> Generator[T, None, None]:
    """What `function` makes of each chunk of the sources, in order. It is called wherever `run` does its work."""
    return map_groups(partial(_map_chunks_of, function), sources, rejects, run)


def map_groups(
    function: Callable[[SplitGroup], GroupResults[T]], sources: Iterable[Source], rejects: Rejects, run: RunWork
) -> Generator[T, None, None]:
    """As `map_chunks`, for a function that goes through `chunks_of` itself, to join them or to use threads."""
    work = [partial(_with_few_bad_rows, function, group) for source in sources for group in source.groups(0)]
    with closing(run(work)) as results:  # type: ignore[type-var]
        for result, bad_rows in results:
            rejects.add(bad_rows)
            yield result


def _map_chunks_of(function: Callable[[EncodedChunk], T], group: SplitGroup) -> GroupResults[T]:
    for pending in chunks_of(group):
        encoded = pending.encode()
        yield function(encoded), encoded.bad_rows


def _with_few_bad_rows(function: Callable[[SplitGroup], GroupResults[T]], group: SplitGroup) -> GroupResults[T]:
    """Send back at most one bad row more than the limit allows, since that one ends the pass."""
    for result, bad_rows in function(group):
        yield result, bad_rows[: group.config.max_bad_rows + 1]
