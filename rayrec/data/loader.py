"""Loaders, which give a rank its shards of each block, and fetching those ahead of the step."""

from collections.abc import Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import Protocol, TypeVar

from rayrec.data.batches import BlockShards, Position
from rayrec.data.blocks import read_group
from rayrec.data.source import Source, SplitGroup

T = TypeVar("T")


class Loader(Protocol):
    """Where a rank gets its rows: from this process, or from readers on the cluster."""

    def shards(self, name: str, start: Position) -> BlockShards:
        """This rank's shards of the source `name`, from the block at `start` to the end of that epoch."""


def remaining_groups(source: Source, start: Position) -> list[tuple[SplitGroup, int]]:
    """The groups of an epoch from `start` on, each with the number of its first block to read."""
    groups = source.groups(start.epoch)[start.group :]
    return [(group, start.block if group.number == start.group else 0) for group in groups]


class LocalLoader:
    """A loader that reads in this process. With several ranks, each reads everything and keeps its own shards."""

    def __init__(self, sources: Mapping[str, Source], rank: int = 0, num_ranks: int = 1) -> None:
        self.sources = sources
        self.rank = rank
        self.num_ranks = num_ranks

    def shards(self, name: str, start: Position) -> BlockShards:
        for group, first_block in remaining_groups(self.sources[name], start):
            yield from islice(read_group(group, self.num_ranks, first_block), self.rank, None, self.num_ranks)


def prefetch(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """Make each item in a background thread while the one before is in use."""
    with closing(items), ThreadPoolExecutor(1, "rayrec-prefetch") as pool:
        next_item = pool.submit(next, items, None)
        while (item := next_item.result()) is not None:
            next_item = pool.submit(next, items, None)
            yield item
