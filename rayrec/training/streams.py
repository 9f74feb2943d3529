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


class _EndOfEpoch:
    """The mark between two epochs in a stream of shards."""


_Epochs = Generator[BlockShard | _EndOfEpoch, None, None]


class Streams:
    """Makes one rank's streams of batches from the sources of a plan."""

    def __init__(self, plan: Plan, loader: Loader, group: ProcessGroup) -> None:
        self._plan = plan
        self._loader = loader
        self._group = group
        self._in_memory: dict[str, list[BlockShard]] = {}

    def training(
        self, start: Position, endless: bool = False, step: int = 0, others: Mapping[str, Position] = {}
    ) -> Batches:
        """The training batches from `step` on, to the end of the main source's last epoch.

        The main source begins at `start`, and the `others` of a mix at their own positions. Reading runs ahead, also
        across epochs.
        """
        main = self._plan.main
        ratios = self._plan.ratios
        num_epochs = math.inf if endless else self._plan.config.train.last_epoch
        batchers = {}
        with ExitStack() as stack:
            for name in ratios:
                position = start if name == main else others.get(name, Position())
                shards = self._epochs(name, position, num_epochs if name == main else math.inf)
                ahead = stack.enter_context(closing(prefetch(shards)))
                batchers[name] = self._batcher(name, partial(_one_epoch, ahead), position)
            for number in count(step):
                if batchers[main].position.epoch >= num_epochs:
                    return
                yield mixed_batch(batchers, ratios, main, number, self._plan.config.train.batch_size)

    def scoring(self, name: str) -> Batches:
        """The batches of one pass over a validation or test source."""

        def shards(start: Position) -> BlockShards:
            if self._plan.sources[name].nbytes > _KEPT_INPUT_BYTES:
                return prefetch(self._shards(name, start, self._loader))
            if name not in self._in_memory:
                self._in_memory[name] = list(self._shards(name, start, self._loader))
            return (shard for shard in self._in_memory[name])

        with closing(self._batcher(name, shards, Position())) as batcher:
            while batcher.position.epoch == 0:
                yield batcher.take(self._plan.config.eval.batch_size)

    def _epochs(self, name: str, position: Position, num_epochs: float) -> _Epochs:
        """The shards of a training source from `position` on, with a mark after each epoch."""
        loader = self._loader
        if name != self._plan.main and self._plan.sources[name].nbytes <= _READ_HERE_BYTES:
            loader = LocalLoader(self._plan.sources, self._group.rank, self._group.size)
        while position.epoch < num_epochs:
            yield from self._shards(name, position, loader)
            yield _EndOfEpoch()
            position = Position(position.epoch + 1)

    def _shards(self, name: str, start: Position, loader: Loader) -> BlockShards:
        """The shards from `start` to the end of its epoch. Raises UserError if the epoch turns out to be empty."""
        source = self._plan.sources[name]
        has_blocks = False
        has_rows = start != Position(start.epoch)  # an epoch that is resumed has had some
        with closing(loader.shards(name, start)) as shards:
            for shard in shards:
                has_blocks = True
                has_rows |= shard.block_rows > 0
                yield shard
        if not has_blocks:
            raise UserError(f"{source.name} holds no rows.")
        if source.selection.holdout and source.selection.sample == 1 and not has_rows:
            side = "validate" if source.selection.held_out else "train"
            raise UserError(f"data.valid={source.selection.holdout} leaves no row of {source.name} to {side} on.")

    def _batcher(self, name: str, read_epoch: Callable[[Position], BlockShards], start: Position) -> Batcher:
        return Batcher(self._plan.sources[name].name, read_epoch, start, self._group.rank, self._group.size)


def _one_epoch(shards: _Epochs, start: Position) -> BlockShards:
    """The shards up to the next end of an epoch. They stand at `start` already, as they are read in order."""
    while isinstance(shard := next(shards), BlockShard):
        yield shard
