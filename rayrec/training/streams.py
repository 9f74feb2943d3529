"""A rank's batches for training and for validation."""

import math
from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from itertools import count

from rayrec.data.batches import Batch, Batcher, BlockShards, Position
from rayrec.data.blocks import BlockShard
from rayrec.data.loader import Loader, LocalLoader, prefetch
from rayrec.data.mixing import mixed_batch
from rayrec.distributed.process_group import ProcessGroup
from rayrec.errors import UserError
from rayrec.training.plan import Plan

Batches = Generator[Batch, None, None]
_KEPT_INPUT_BYTES = 2**27  # a source up to this size is read once and validated on from memory
_READ_HERE_BYTES = 2**23  # a mixed-in source this small starts again too often to ask the cluster each time


class Streams:
    def __init__(self, plan: Plan, loader: Loader, group: ProcessGroup) -> None:
        self._plan, self._loader, self._group = plan, loader, group
        self._kept: dict[str, list[BlockShard]] = {}

    def training(
        self, start: Position, endless: bool = False, step: int = 0, others: Mapping[str, Position] = {}
    ) -> Batches:
        """From `start` to the end of the main source's last epoch. Reading runs ahead, across epochs too."""
        plan, batchers, ratios = self._plan, {}, self._plan.ratios
        epochs = math.inf if endless else plan.config.train.last_epoch
        with ExitStack() as stack:
            for name in ratios:
                first, last = (start, epochs) if name == plan.main else (others.get(name, Position()), math.inf)
                ahead = stack.enter_context(closing(prefetch(self._epochs(name, first, last))))
                batchers[name] = self._batcher(name, partial(_one_epoch, ahead), first)
            for number in count(step):
                if batchers[plan.main].position.epoch >= epochs:
                    return
                yield mixed_batch(batchers, ratios, plan.main, number, plan.config.train.batch_size)

    def scoring(self, name: str) -> Batches:
        def shards(start: Position) -> BlockShards:
            if self._plan.sources[name].nbytes > _KEPT_INPUT_BYTES:
                return prefetch(self._shards(name, start, self._loader))
            if name not in self._kept:
                self._kept[name] = list(self._shards(name, start, self._loader))
            return (shard for shard in self._kept[name])

        with closing(self._batcher(name, shards, Position())) as batcher:
            while not batcher.position.epoch:
                yield batcher.take(self._plan.config.eval.batch_size)

    def _epochs(self, name: str, position: Position, epochs: float) -> Generator[BlockShard | str, None, None]:
        here = name != self._plan.main and self._plan.sources[name].nbytes <= _READ_HERE_BYTES
        loader = LocalLoader(self._plan.sources, self._group.rank, self._group.size) if here else self._loader
        while position.epoch < epochs:
            yield from self._shards(name, position, loader)
            yield "end of epoch"
            position = Position(position.epoch + 1)

    def _shards(self, name: str, start: Position, loader: Loader) -> BlockShards:
        source, shard, has_rows = self._plan.sources[name], None, start[1:] != Position()[1:]
        with closing(loader.shards(name, start)) as shards:
            for shard in shards:
                has_rows |= shard.block_rows > 0
                yield shard
        if shard is None:
            raise UserError(f"{source.name} holds no rows.")
        if source.selection.holdout and source.selection.sample == 1 and not has_rows:
            side = "validate" if source.selection.held_out else "train"
            raise UserError(f"data.valid={source.selection.holdout} leaves no row of {source.name} to {side} on.")

    def _batcher(self, name: str, epoch: Callable[[Position], BlockShards], start: Position) -> Batcher:
        return Batcher(self._plan.sources[name].name, epoch, start, self._group.rank, self._group.size)


def _one_epoch(shards: Generator[BlockShard | str, None, None], start: Position) -> BlockShards:
    while isinstance(shard := next(shards), BlockShard):
        yield shard
