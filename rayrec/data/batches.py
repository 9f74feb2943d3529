"""Cutting the stream of blocks into global batches, of which each rank sees its own rows."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import NamedTuple

from rayrec.data.blocks import BlockShard
from rayrec.data.rows import BadRow, Rows, concat_rows, slice_rows
from rayrec.errors import UserError

_MOST_EMPTY_EPOCHS = 10  # a sample of a tiny source can be empty by chance


class Position(NamedTuple):
    """The next row of a source to read. It means the same on any number of workers."""

    epoch: int = 0
    group: int = 0
    block: int = 0
    row: int = 0


@dataclass
class Batch:
    """One rank's part of a global batch, and where reading stands after it."""

    rows: Rows
    """This rank's rows. There may be none."""
    size: int
    """The number of rows over all ranks."""
    bad_rows: list[BadRow]
    """The bad rows of the blocks that this batch is the first to use."""
    after: Position
    epochs_done: float
    """An estimate, which is a whole number exactly at the end of an epoch."""
    ends_epoch: bool = False
    others_after: dict[str, Position] = field(default_factory=dict)
    """In a mix, the positions of the sources besides the main one."""


BlockShards = Generator[BlockShard, None, None]


class Batcher:
    """Takes any number of rows at a time from a source, epoch after epoch."""

    def __init__(
        self, name: str, read_epoch: Callable[[Position], BlockShards], start: Position, rank: int, num_ranks: int
    ) -> None:
        """`read_epoch` gives this rank's shards, from the block at a position to the end of that epoch."""
        self._name = name
        self._read_epoch = read_epoch
        self._rank = rank
        self._num_ranks = num_ranks
        self.position = start
        self._shards: BlockShards | None = None  # None between epochs

    def take(self, count: int) -> Batch:
        """The next `count` rows over all ranks, or as many as the epoch has left."""
        if self._shards is None:
            self._shards = self._read_epoch(self.position)
            self._shard = next(self._shards)
        parts: list[Rows] = []
        bad_rows: list[BadRow] = []
        size = 0
        start = self.position.row
        while True:
            shard = self._shard
            stop = min(start + count - size, shard.block_rows)
            if start == 0 and (stop > 0 or shard.block_rows == 0):
                bad_rows += shard.bad_rows
            parts.append(slice_rows(shard.rows, self._local_rows_before(start), self._local_rows_before(stop)))
            size += stop - start
            if stop < shard.block_rows:
                self.position = Position(shard.epoch, shard.group, shard.block, stop)
                return Batch(concat_rows(parts), size, bad_rows, self.position, _epochs_done(shard, stop))
            next_shard = next(self._shards, None)
            if next_shard is None:
                self._shards = None
                self.position = Position(shard.epoch + 1)
                return Batch(concat_rows(parts), size, bad_rows, self.position, shard.epoch + 1, ends_epoch=True)
            self._shard = next_shard
            start = 0

    def take_across_epochs(self, count: int) -> list[Batch]:
        """Exactly `count` rows, as one batch for each epoch that they come from."""
        parts = [self.take(count)]
        while missing := count - sum(part.size for part in parts):
            if len(parts) > _MOST_EMPTY_EPOCHS and not any(part.size for part in parts[-_MOST_EMPTY_EPOCHS:]):
                raise UserError(f"{self._name} has no rows to give.")
            parts.append(self.take(missing))
        return parts

    def close(self) -> None:
        if self._shards is not None:
            self._shards.close()

    def _local_rows_before(self, row: int) -> int:
        """How many of a block's first `row` rows belong to this rank."""
        return (row - self._rank + self._num_ranks - 1) // self._num_ranks


def _epochs_done(shard: BlockShard, row: int) -> float:
    """The progress at a row inside a block. It stays below the next whole number, which means the epoch's end."""
    start, stop = shard.epoch_span
    return shard.epoch + min(start + (stop - start) * row / shard.block_rows, 0.999)
