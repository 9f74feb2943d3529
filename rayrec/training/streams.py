"""A rank's batches for training and for validation."""

import math
from collections.abc import Generator
from contextlib import closing

from rayrec.data.batches import Batch, Position, cut_batches
from rayrec.data.blocks import Piece
from rayrec.data.feed import Feed, Pieces, prefetch
from rayrec.embeddings.group import Group
from rayrec.errors import UserError
from rayrec.training.plan import Plan

Batches = Generator[Batch, None, None]
_KEPT_INPUT_BYTES = 2**27  # a source up to this size is read once and validated on from memory


class Streams:
    def __init__(self, plan: Plan, feed: Feed, group: Group) -> None:
        self._plan, self._feed, self._group = plan, feed, group
        self._kept: dict[str, list[Piece]] = {}

    def training(self, start: Position, endless: bool = False) -> Batches:
        """From `start` to the end of the last epoch. Reading runs ahead, across epochs too."""

        def one_epoch() -> Pieces:
            while isinstance(piece := next(pieces), Piece):
                yield piece

        epochs = math.inf if endless else self._plan.config.train.last_epoch
        with closing(prefetch(self._training_pieces(start, epochs))) as pieces:
            while start.epoch < epochs:
                yield from self._cut(one_epoch(), self._plan.config.train.batch_size, start.row)
                start = Position(start.epoch + 1)

    def scoring(self, name: str) -> Batches:
        config = self._plan.config.eval
        if self._plan.sources[name].nbytes > _KEPT_INPUT_BYTES:
            return self._cut(prefetch(self._pieces(name, Position())), config.batch_size)
        if name not in self._kept:
            self._kept[name] = list(self._pieces(name, Position()))
        return self._cut((piece for piece in self._kept[name]), config.batch_size)

    def _training_pieces(self, position: Position, epochs: float) -> Generator[Piece | str, None, None]:
        while position.epoch < epochs:
            yield from self._pieces("train", position)
            yield "end of epoch"
            position = Position(position.epoch + 1)

    def _pieces(self, name: str, start: Position) -> Pieces:
        piece = None
        with closing(self._feed.pieces(name, start)) as pieces:
            for piece in pieces:
                yield piece
        if piece is None:
            raise UserError(f"{self._plan.sources[name].name} holds no rows.")

    def _cut(self, pieces: Pieces, batch_size: int, skip_rows: int = 0) -> Batches:
        return cut_batches(pieces, batch_size, self._group.rank, self._group.size, skip_rows)
