"""Cutting the stream of blocks into global batches, of which each rank sees its own rows."""

from collections.abc import Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from rayrec.data.blocks import Piece
from rayrec.data.rows import BadRow, Rows, concat_rows, slice_rows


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


def cut_batches(
    pieces: Generator[Piece, None, None], batch_size: int, rank: int, num_ranks: int, skip_rows: int = 0
) -> Generator[Batch, None, None]:
    """One epoch's batches. All but the last have `batch_size` rows; the last has none only if the epoch has none."""

    def mine_before(row: int) -> int:
        return (row - rank + num_ranks - 1) // num_ranks

    parts: list[Rows] = []
    bad_rows: list[BadRow] = []
    size, piece = 0, None
    with closing(pieces):
        for piece in pieces:
            for row in _batch_starts(piece, skip_rows, size, batch_size):
                if size == batch_size:  # held back until now, when it is known not to be the last
                    start, stop = piece.share
                    done = piece.epoch + min(start + (stop - start) * row / piece.block_rows, 0.999)
                    after = Position(piece.epoch, piece.group, piece.block, row)
                    yield Batch(concat_rows(parts), size, bad_rows, after, done)
                    parts, bad_rows, size = [], [], 0
                if row == 0:
                    bad_rows += piece.bad_rows
                end = min(row + batch_size - size, piece.block_rows)
                parts.append(slice_rows(piece.rows, mine_before(row), mine_before(end)))
                size += end - row
            if not piece.block_rows:
                bad_rows += piece.bad_rows
            skip_rows = 0
    if piece is not None:
        rows = concat_rows(parts or [piece.rows])
        yield Batch(rows, size, bad_rows, Position(piece.epoch + 1), piece.epoch + 1, ends_epoch=True)


def _batch_starts(piece: Piece, first_row: int, rows_held: int, batch_size: int) -> Iterator[int]:
    """The rows of the block at which a batch starts or goes on."""
    if first_row < piece.block_rows:
        yield first_row
        yield from range(first_row + batch_size - rows_held % batch_size, piece.block_rows, batch_size)
