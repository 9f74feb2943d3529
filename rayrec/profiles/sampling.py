"""Bounded samples of encoded rows. They are made of runs of neighbouring rows, so that clumps can still be seen."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rayrec.data.passes import EncodedChunk, PendingChunk, chunks_of
from rayrec.data.rows import Rows, concat_rows, count_rows, rows_bytes, take_rows
from rayrec.data.source import Source
from rayrec.profiles.building import Sample

SAMPLE_ROWS = 2**15
_MOST_SAMPLE_BYTES = 2**26  # rows of long lists give a sample of fewer
_RUN_ROWS = 64
_FEWEST_CHUNKS, _MOST_CHUNKS = 16, 64
_SHARE_OF_CHUNKS = 0.02
_MOST_SKIPPED_BYTES = 2**28  # to reach the chosen chunks of inputs that can only be read from their start


def evenly_spread(num_rows: int, most: int) -> np.ndarray:
    """The numbers of at most `most` rows, from all over."""
    size = min(num_rows, most)
    return np.arange(size) * num_rows // max(1, size)


class Drawn(NamedTuple):
    """The rows of a chunk that may enter a sample."""

    rows: Rows
    lots: np.ndarray
    """A random number for each row, which the rows of a run share. A sample has the rows with the lowest."""
    num_read: int


def draw(rows: Rows, place: Sequence[int], chance: float = 1) -> Drawn:
    """Draw lots for the rows of the chunk at `place`, and keep those under `chance`."""
    num_rows = count_rows(rows)
    lots = np.random.default_rng([*place, 3]).random(-(-num_rows // _RUN_ROWS)).repeat(_RUN_ROWS)[:num_rows]
    kept = np.flatnonzero(lots < chance)
    return Drawn(take_rows(rows, kept), lots[kept], num_rows)


class Sampler:
    """Keeps about `size` of the rows that it is given, each with the same chance, in their order."""

    def __init__(self, size: int = SAMPLE_ROWS) -> None:
        self._size = size
        self._parts: list[Drawn] = []
        self._num_rows = self._nbytes = self._num_read = 0
        self._highest_lot = 1.0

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


def draw_from_chunk(encoded: EncodedChunk, source_bytes: int, size: int) -> Drawn:
    """`draw` for a pass over a source, which sends on little more of each chunk than a sample of `size` needs."""
    expected_rows = count_rows(encoded.rows) * source_bytes / max(1, encoded.chunk.nbytes)
    # The size of a compressed input is a guess, hence the room to spare.
    return draw(encoded.rows, encoded.place, 8 * size / max(1, expected_rows))


def sample_of_source(source: Source, size: int = SAMPLE_ROWS) -> Sample | None:
    """A sample of a source's side of its hold-out, from a bounded number of evenly spread chunks. Bad rows are skipped.

    It depends on the data and the config alone.
    """
    sampler = Sampler(size)
    bytes_read = 0
    for pending in _spread_chunks(source):
        encoded = pending.encode()
        bytes_read += pending.chunk.nbytes
        on_side = np.flatnonzero(source.selection.is_on_side(encoded.rows, encoded.place))
        sampler.add(draw(take_rows(encoded.rows, on_side), encoded.place))
    sample = sampler.sample()
    if sample is None:
        return None
    return sample._replace(num_read=round(sample.num_read * max(1, source.nbytes / max(1, bytes_read))))


def _spread_chunks(source: Source) -> Iterator[PendingChunk]:
    """All chunks of a small source. Of a larger one, those at evenly spread marks among its bytes."""
    groups = source.replace(seed=None).groups(0)
    splits = [split for group in groups for split in group.splits]
    chunk_bytes = source.config.chunk_bytes
    num_marks = int(np.clip(_SHARE_OF_CHUNKS * source.nbytes / chunk_bytes, _FEWEST_CHUNKS, _MOST_CHUNKS))
    spacing = source.nbytes / num_marks
    takes_all = spacing <= chunk_bytes and len(splits) <= _MOST_CHUNKS
    marks = (np.arange(num_marks) + 0.5) * spacing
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
