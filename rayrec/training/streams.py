"""A rank's batches for training and for validation."""

import math
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from itertools import count

from rayrec.data.batches import Batch, Cutter, Pieces, Position
from rayrec.data.blocks import Piece
from rayrec.data.feed import Feed, LocalFeed, prefetch
from rayrec.data.mixing import mixed_batch
from rayrec.embeddings.group import Group
from rayrec.errors import UserError
from rayrec.training.plan import Plan

Batches = Generator[Batch, None, None]
_KEPT_INPUT_BYTES = 2**27  # a source up to this size is read once and validated on from memory
_READ_HERE_BYTES = 2**23  # a mixed-in source this small starts again too often to ask the cluster each time


class Streams:
    def __init__(self, plan: Plan, feed: Feed, group: Group) -> None:
        self._plan, self._feed, self._group = plan, feed, group
        self._kept: dict[str, list[Piece]] = {}

    def training(
        self, start: Position, endless: bool = False, step: int = 0, others: Mapping[str, Position] = {}
    ) -> Batches:
        """From `start` to the end of the main source's last epoch. Reading runs ahead, across epochs too."""
        plan, cutters, ratios = self._plan, {}, self._plan.ratios
        epochs = math.inf if endless else plan.config.train.last_epoch
        with ExitStack() as stack:
            for name in ratios:
                first, last = (start, epochs) if name == plan.main else (others.get(name, Position()), math.inf)
                ahead = stack.enter_context(closing(prefetch(self._epochs(name, first, last))))
                cutters[name] = self._cutter(name, partial(_one_epoch, ahead), first)
            for number in count(step):
                if cutters[plan.main].position.epoch >= epochs:
                    return
                yield mixed_batch(cutters, ratios, plan.main, number, plan.config.train.batch_size)

    def scoring(self, name: str) -> Batches:
        def pieces(start: Position) -> Pieces:
            if self._plan.sources[name].nbytes > _KEPT_INPUT_BYTES:
                return prefetch(self._pieces(name, start, self._feed))
            if name not in self._kept:
                self._kept[name] = list(self._pieces(name, start, self._feed))
            return (piece for piece in self._kept[name])

        with closing(self._cutter(name, pieces, Position())) as cutter:
            while not cutter.position.epoch:
                yield cutter.take(self._plan.config.eval.batch_size)

    def _epochs(self, name: str, position: Position, epochs: float) -> Generator[Piece | str, None, None]:
        here = name != self._plan.main and self._plan.sources[name].nbytes <= _READ_HERE_BYTES
        feed = LocalFeed(self._plan.sources, self._group.rank, self._group.size) if here else self._feed
        while position.epoch < epochs:
            yield from self._pieces(name, position, feed)
            yield "end of epoch"
            position = Position(position.epoch + 1)

    def _pieces(self, name: str, start: Position, feed: Feed) -> Pieces:
        source, piece, has_rows = self._plan.sources[name], None, start[1:] != Position()[1:]
        with closing(feed.pieces(name, start)) as pieces:
            for piece in pieces:
                has_rows |= piece.block_rows > 0
                yield piece
        if piece is None:
            raise UserError(f"{source.name} holds no rows.")
        if source.selection.holdout and source.selection.sample == 1 and not has_rows:
            side = "validate" if source.selection.held_out else "train"
            raise UserError(f"data.valid={source.selection.holdout} leaves no row of {source.name} to {side} on.")

    def _cutter(self, name: str, epoch: Callable[[Position], Pieces], start: Position) -> Cutter:
        return Cutter(self._plan.sources[name].name, epoch, start, self._group.rank, self._group.size)


def _one_epoch(pieces: Generator[Piece | str, None, None], start: Position) -> Pieces:
    while isinstance(piece := next(pieces), Piece):
        yield piece
