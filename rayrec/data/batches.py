"""Cutting the stream of blocks into global batches, of which each rank sees its own rows."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import NamedTuple

from rayrec.data.blocks import BlockShard
from rayrec.data.rows import BadRow, Rows, concat_rows, slice_rows
from rayrec.errors import UserError

_MOST_EMPTY_EPOCHS = 10  # a sample of a tiny source can be empty by chance


class Position(NamedTuple):
    """The next row to read. It means the same on any number of workers."""

    epoch: int = 0
    group: int = 0
    block: int = 0
    row: int = 0


@dataclass
class Batch:
    rows: Rows  # this rank's; there may be none
    size: int  # over all ranks
    bad_rows: list[BadRow]  # of the blocks that this batch is the first to use
    after: Position
    epochs_done: float  # an estimate, but a whole number exactly at the end of an epoch
    ends_epoch: bool = False
    others_after: dict[str, Position] = field(default_factory=dict)  # of mixed sources besides the main one


BlockShards = Generator[BlockShard, None, None]


class Batcher:
    """Takes any number of rows at a time from a source, epoch after epoch."""

    def __init__(
        self, name: str, epoch: Callable[[Position], BlockShards], start: Position, rank: int, size: int
    ) -> None:
        """`epoch` gives the pieces from the block at a position to the end of that epoch."""
        self._name, self._epoch, self._rank, self._num_ranks = name, epoch, rank, size
        self.position = start
        self._shards: BlockShards | None = None

    def take(self, count: int) -> Batch:
        """`count` rows over all ranks, or as many as the epoch has left."""
        if self._shards is None:
            self._shards, self._row = self._epoch(self.position), self.position.row
            self._shard = next(self._shards)
        parts, bad_rows, size = [], [], 0
        while True:
            shard, row = self._shard, self._row
            self._row = min(row + count - size, shard.block_rows)
            if row == 0 and (self._row or not shard.block_rows):
                bad_rows += shard.bad_rows
            parts.append(slice_rows(shard.rows, self._mine_before(row), self._mine_before(self._row)))
            size += self._row - row
            if self._row < shard.block_rows:
                start, stop = shard.share
                done = shard.epoch + min(start + (stop - start) * self._row / shard.block_rows, 0.999)
                self.position = Position(shard.epoch, shard.group, shard.block, self._row)
                return Batch(concat_rows(parts), size, bad_rows, self.position, done)
            if (following := next(self._shards, None)) is None:
                self._shards, self.position = None, Position(shard.epoch + 1)
                return Batch(concat_rows(parts), size, bad_rows, self.position, shard.epoch + 1, ends_epoch=True)
            self._shard, self._row = following, 0

    def take_on(self, count: int) -> list[Batch]:
        """`count` rows, from as many epochs as that takes."""
        parts = [self.take(count)]
        while missing := count - sum(part.size for part in parts):
            if len(parts) > _MOST_EMPTY_EPOCHS and not any(part.size for part in parts[-_MOST_EMPTY_EPOCHS:]):
                raise UserError(f"{self._name} has no rows to give.")
            parts.append(self.take(missing))
        return parts

    def close(self) -> None:
        if self._shards is not None:
            self._shards.close()

    def _mine_before(self, row: int) -> int:
        return (row - self._rank + self._num_ranks - 1) // self._num_ranks
