"""Bounded samples of encoded rows. They are made of runs of neighbouring rows, so that clumps can still be seen."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rayrec.data.passes import EncodedChunk, PendingChunk, chunks_of
from rayrec.data.rows import Rows, concat_rows, count_rows, rows_bytes, take_rows
from rayrec.data.selection import Place
from rayrec.data.source import Source
from rayrec.data.stored_rows import StoredReader, read_extent
from rayrec.profiles.building import Sample
from rayrec.tasks.base import Task

SAMPLE_ROWS = 2**15
_MOST_SAMPLE_BYTES = 2**26  # rows of long lists give a sample of fewer
_SCORED_ROWS, _SEARCHED_ROWS = 2048, 512  # a row costs far more if all items are searched for it
_RUN_ROWS = 64
_FEWEST_CHUNKS, _MOST_CHUNKS = 16, 64
_CHUNKS_IN_ANY_ORDER = 4
_SHARE_OF_CHUNKS = 0.01
_MOST_SKIPPED_BYTES = 2**28  # to reach the chosen chunks of inputs that can only be read from their start


def thinned(rows: Rows, most: int) -> Rows:
    """At most `most` of the rows, from all over."""
    if not rows or count_rows(rows) <= most:
        return rows
    return take_rows(rows, np.arange(most) * count_rows(rows) // most)


def rows_to_score(rows: Rows, task: Task) -> Rows:
    """As many of a sample's rows as are worth scoring, from all over."""
    return thinned(rows, _SEARCHED_ROWS if task.recommends else _SCORED_ROWS)


class Drawn(NamedTuple):
    """The rows of a chunk that may enter a sample."""

    rows: Rows
    lots: np.ndarray
    """A random number for each row, which the rows of a run share. A sample has the rows with the lowest."""
    num_read: int


def draw(rows: Rows, place: Sequence[int], chance: float = 1) -> Drawn:
    """Draw lots for the rows of the chunk at `place`, and keep those under `chance`, or else the lowest."""
    num_rows = count_rows(rows)
    lots = np.random.default_rng([*place, 3]).random(-(-num_rows // _RUN_ROWS)).repeat(_RUN_ROWS)[:num_rows]
    kept = np.flatnonzero(lots <= max(chance, lots.min(initial=1)))
    return Drawn(take_rows(rows, kept), lots[kept], num_rows)


class Sampler:
    """Keeps about `size` of the rows that it is given, each with the same chance, in their order."""

    def __init__(self, size: int = SAMPLE_ROWS) -> None:
        self._size = size
        self._parts: list[Drawn] = []
        self._num_rows = self._nbytes = self._num_read = 0
        self._highest_lot = 1.0

    @classmethod
    def of_chunk(cls, encoded: EncodedChunk, source_bytes: int, size: int) -> "Sampler":
        """For a pass over a source: little more of a chunk than a sample of `size` needs, to `merge` elsewhere."""
        expected_rows = count_rows(encoded.rows) * source_bytes / max(1, encoded.chunk.nbytes)
        sampler = cls(size)
        # The size of a compressed input is a guess, hence the room to spare.
        sampler.add(draw(encoded.rows, encoded.place, 8 * size / max(1, expected_rows)))
        return sampler

    def merge(self, other: "Sampler") -> None:
        """Take in a sampler of the same size that was given the next rows."""
        self._num_read += other._num_read
        for part in other._parts:
            self.add(part)

    def add(self, drawn: Drawn) -> None:
        self._num_read += drawn.num_read
        kept = np.flatnonzero(drawn.lots <= self._highest_lot)
        if len(kept):
            self._hold(drawn.rows, drawn.lots, kept)
        if self._num_rows > 2 * self._size or self._nbytes > 2 * _MOST_SAMPLE_BYTES:
            self._prune()

    def sample(self) -> Sample | None:
        """None if there were no rows."""
        if not self._parts:
            return None
        self._prune()
        return Sample(self._parts[0].rows, self._num_read)

    def _hold(self, rows: Rows, lots: np.ndarray, kept: np.ndarray) -> None:
        part = Drawn(take_rows(rows, kept), lots[kept], 0)
        self._parts.append(part)
        self._num_rows += len(kept)
        self._nbytes += rows_bytes(part.rows)

    def _prune(self) -> None:
        rows = concat_rows([part.rows for part in self._parts])
        lots = np.concatenate([part.lots for part in self._parts])
        size = max(1, min(self._size, _MOST_SAMPLE_BYTES * len(lots) // max(1, self._nbytes)))
        if size < len(lots):
            self._highest_lot = np.partition(lots, size - 1)[size - 1]
        self._parts, self._num_rows, self._nbytes = [], 0, 0
        self._hold(rows, lots, np.flatnonzero(lots <= self._highest_lot))


def sample_of_source(source: Source, size: int = SAMPLE_ROWS) -> Sample | None:
    """A sample of a source's side of its hold-out, from a bounded number of evenly spread chunks. Bad rows are skipped.

    It depends on the data and the config alone.
    """
    sampler = Sampler(size)
    bytes_read = 0
    for rows, place, nbytes in _encoded_parts(source, size):
        bytes_read += nbytes
        if source.selection.holdout:
            rows = take_rows(rows, np.flatnonzero(source.selection.is_on_side(rows, place)))
        sampler.add(draw(rows, place))
    sample = sampler.sample()
    if sample is None:
        return None
    return sample._replace(num_read=round(sample.num_read * max(1, source.nbytes / max(1, bytes_read))))


def _encoded_parts(source: Source, size: int) -> Iterator[tuple[Rows, Place, int]]:
    """The rows, the place and the bytes of each part that is read. A shuffled copy is a fair sample from its start."""
    num_rows = 0
    for number, reader in enumerate(source.readers[:_MOST_CHUNKS]):
        if not isinstance(reader, StoredReader):
            yield from ((one.encode().rows, one.place, one.chunk.nbytes) for one in _spread_chunks(source))
            return
        rows = read_extent(reader.folder, reader.extent)
        yield rows, (number, 0, 0), reader.extent.nbytes
        if (num_rows := num_rows + count_rows(rows)) >= size:
            return


def _spread_chunks(source: Source) -> Iterator[PendingChunk]:
    """All chunks of a small source. Of a larger one, those at evenly spread marks among its bytes."""
    groups = source.replace(seed=None).groups(0)
    splits = [split for group in groups for split in group.splits]
    chunk_bytes = source.config.chunk_bytes
    num_marks = int(np.clip(_SHARE_OF_CHUNKS * source.nbytes / chunk_bytes, _fewest_chunks(source), _MOST_CHUNKS))
    spacing = source.nbytes / num_marks
    takes_all = spacing <= chunk_bytes and len(splits) <= _MOST_CHUNKS
    # The last mark is in the last chunk, where a log in order of time has its held-out rows.
    marks = (np.arange(num_marks) + 1) * spacing - min(spacing, chunk_bytes) / 2
    ends = np.cumsum([split.size for split in splits])
    owners = ends.searchsorted(marks, "right")
    for index in range(len(splits)) if takes_all else np.unique(owners).tolist():
        split = splits[index]
        offsets = marks[owners == index] - (ends[index] - split.size)
        reach = _MOST_SKIPPED_BYTES * max(1, len(offsets)) / num_marks
        with closing(chunks_of(replace(groups[0], splits=[split]))) as chunks:  # type: ignore[type-var]
            if split.reader.codec:
                yield from _evenly_thinned(chunks, max(1, len(offsets)) if not takes_all else _FEWEST_CHUNKS, reach)
            else:
                yield from chunks if takes_all else _at_offsets(chunks, offsets * min(1, reach / split.size))


def _fewest_chunks(source: Source) -> int:
    """A few do for held-out rows, which only widen the baseline, and for rows that a survey found in random order."""
    was_surveyed = (
        source.seed is not None and source.config.order == "even" and source.nbytes > source.config.block_bytes
    )
    return _CHUNKS_IN_ANY_ORDER if was_surveyed or source.role != "train" else _FEWEST_CHUNKS


def _at_offsets(chunks: Iterator[PendingChunk], offsets: np.ndarray) -> Iterator[PendingChunk]:
    """The chunks that hold these ascending offsets. The last chunk stands in for any beyond it."""
    position, skipped = 0, None
    for pending in chunks:
        position += pending.chunk.nbytes
        skipped = pending
        if position > offsets[0]:
            yield pending
            offsets, skipped = offsets[offsets >= position], None
            if not len(offsets):
                return
    if skipped:
        yield skipped


def _evenly_thinned(chunks: Iterator[PendingChunk], wanted: int, reach: float) -> list[PendingChunk]:
    """About `wanted` evenly spread chunks among the first `reach` bytes of a stream whose length is not known."""
    kept: list[PendingChunk] = []
    position, stride = 0, 1
    for number, pending in enumerate(chunks):
        if number % stride == 0:
            kept.append(pending)
        if len(kept) > 2 * wanted:
            kept, stride = kept[::2], 2 * stride
        position += pending.chunk.nbytes
        if position > reach:
            break
    return kept if len(kept) <= wanted else [kept[(2 * at + 1) * len(kept) // (2 * wanted)] for at in range(wanted)]
