"""Dealing the blocks of a stream out to the ranks, at a cost to the coordinator that does not grow with the ranks.

Every Ray task, stored object and call costs the coordinator about a millisecond, whatever its size. So a reading task
packs a round of blocks into one parcel for each node, and the more ranks there are, the more blocks a round has. A node
fetches only the rows of its own ranks, and each of them slices its shards out of the parcel without a copy.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple, Protocol

from rayrec.cluster.reader_sizing import PoolSize
from rayrec.data.blocks import Block, BlockShard
from rayrec.data.preparation import Work
from rayrec.data.rows import Rows, concat_rows, slice_rows
from rayrec.data.source import SplitGroup
from rayrec.errors import UserError, with_outage_named

_FEW_RANKS = 2  # these cannot outrun the coordinator, and start soonest with one block at a time
_RANKS_PER_ROUND = 4  # of those in one call
_MOST_ROUNDS_PER_CALL = 8
_FILL_SECONDS = 1.0  # how long a call that has one round waits for more

Placement = tuple[int, ...]
"""How many ranks each node has, in the order of the ranks."""
ReadBlocks = Callable[[SplitGroup, int], Iterator[Block]]
"""Gives the blocks of a group, from the one with a number on."""


def placement_of(node_of_each_rank: Sequence[object]) -> Placement:
    return tuple(len(list(ranks)) for _, ranks in groupby(node_of_each_rank))


@dataclass
class Parcel:
    """The shards of a round of blocks, for the ranks of one node."""

    ranks: range
    num_ranks: int
    blocks: list[BlockShard]
    """All of each block's shards but their rows."""
    rows: Rows
    """Block after block, and within a block rank after rank."""

    def shards(self, rank: int) -> Iterator[BlockShard]:
        start = 0
        for block in self.blocks:
            first = start + self._rows_of_ranks_before(rank, block)
            stop = start + self._rows_of_ranks_before(rank + 1, block)
            yield replace(block, rows=slice_rows(self.rows, first, stop))
            start += self._rows_of_ranks_before(self.ranks.stop, block)

    def _rows_of_ranks_before(self, rank: int, block: BlockShard) -> int:
        each, left_over = divmod(block.block_rows, self.num_ranks)
        return each * (rank - self.ranks.start) + min(rank, left_over) - min(self.ranks.start, left_over)


class Rounds(NamedTuple):
    """How many blocks are dealt together."""

    blocks: int
    """In a round."""
    per_call: int
    """The most rounds that a rank gets in one call."""

    @classmethod
    def of(cls, num_ranks: int, size: PoolSize, block_bytes: int, input_bytes: int) -> "Rounds":
        """A block for each rank, if the input has a round for every reader and the store can hold half of those."""
        if num_ranks <= _FEW_RANKS:
            return cls(1, 1)
        fitting = min(2 * size.store_bytes, input_bytes) / (size.readers * block_bytes)
        per_call = min(num_ranks // _RANKS_PER_ROUND, _MOST_ROUNDS_PER_CALL, size.readers)
        return cls(max(1, min(num_ranks, int(fitting))), max(1, per_call))


def reading_work(
    groups: Sequence[tuple[SplitGroup, int]], placement: Placement, round_blocks: int, read: ReadBlocks
) -> list[Work]:
    """The reading tasks for these groups, each of which comes with its first block. A task reads a round or more."""
    tasks: list[tuple[int, list[SplitGroup]]] = []
    room = 0  # for more blocks in the last task
    for group, first_block in groups:
        if room <= 0:
            tasks.append((first_block, []))
            room = round_blocks
        tasks[-1][1].append(group)
        room -= max(1, group.nbytes // group.config.block_bytes)
    return [partial(read_parcels, read, placement, round_blocks, first, *joined) for first, joined in tasks]


def read_parcels(
    read: ReadBlocks, placement: Placement, round_blocks: int, first_block: int, *groups: SplitGroup
) -> Iterator[Parcel | Exception]:
    """The work of a reading task: for each round of the groups' blocks, a parcel for each node.

    A fault of the input takes the place of a round. Raised, it would end a run that was never to read that far.
    """
    packer = _Packer(placement)
    try:
        for group in groups:
            for block in read(group, first_block):
                packer.add(block)
                if packer.num_blocks == round_blocks:
                    yield from packer.parcels()
            first_block = 0
    except (UserError, OSError) as error:
        yield from packer.parcels()
        yield from [with_outage_named(error)] * len(placement)
    else:
        yield from packer.parcels()


class _Packer:
    """Collects the blocks of a round, cut by node."""

    def __init__(self, placement: Placement) -> None:
        self._num_ranks = sum(placement)
        self._blocks: list[BlockShard] = []
        borders = pairwise(accumulate(placement, initial=0))
        self._parts: dict[range, list[Rows]] = {range(start, stop): [] for start, stop in borders}

    @property
    def num_blocks(self) -> int:
        return len(self._blocks)

    def add(self, block: Block) -> None:
        self._blocks.append(block.header)
        for ranks, parts in self._parts.items():
            parts.append(block.rows_of(ranks, self._num_ranks))

    def parcels(self) -> Iterator[Parcel]:
        """A parcel for each node, unless there are no blocks. The next round starts empty."""
        blocks, self._blocks = self._blocks, []
        if not blocks:
            return
        for ranks, parts in self._parts.items():
            rows = parts[0] if len(parts) == 1 else concat_rows(parts)
            parts.clear()
            yield Parcel(ranks, self._num_ranks, blocks, rows)


class Results(Protocol):
    """References to the results of reading tasks, in order."""

    def __next__(self) -> Any: ...

    def wait_until_ready(self, count: int, seconds: float) -> bool:
        """Whether so many can be had without waiting for a task, now or within these seconds."""

    def close(self) -> None: ...


class Dealer:
    """One pass over a source, dealt out to the ranks. Only references go through here, never the rows."""

    def __init__(self, parcels: Results, placement: Placement, rounds_per_call: int) -> None:
        """`parcels` are the results of `reading_work`."""
        self.placement = placement
        self._parcels = parcels
        self._node_of_rank = [node for node, count in enumerate(placement) for _ in range(count)]
        self._queues: list[deque[Any]] = [deque() for _ in self._node_of_rank]
        self._most_rounds = rounds_per_call
        self._dealt = threading.Condition()
        self._is_dealing = False
        self._is_over = False
        self._error: Exception | None = None
        self.open_ranks = set(range(len(self._queues)))

    def next(self, rank: int) -> list[Any]:
        """References to the rank's next parcels, or none at the end."""
        self.wait_for_parcel(rank)
        queue = self._queues[rank]
        with self._dealt:
            references = [queue.popleft() for _ in range(min(len(queue), self._most_rounds))]
        if not references and self._error:  # every rank must meet it, and none mistake it for the end of the data
            raise self._error
        return references

    def wait_for_parcel(self, rank: int) -> None:
        """Return once the rank has a parcel or will get no more. The first rank to lack one deals for all."""
        with self._dealt:
            self._dealt.wait_for(lambda: self._queues[rank] or not self._is_dealing)
            if self._queues[rank] or self._is_over:
                return
            self._is_dealing = True
        rounds = self._take_rounds()
        with self._dealt:
            for queue, node in zip(self._queues, self._node_of_rank, strict=True):
                queue.extend(parcels[node] for parcels in rounds)
            self._is_dealing = False
            self._dealt.notify_all()

    def close(self) -> None:
        self._parcels.close()

    def _take_rounds(self) -> list[list[Any]]:
        """The next round, and those after it that are ready soon."""
        rounds: list[list[Any]] = []
        try:
            rounds.append([next(self._parcels) for _ in self.placement])
            deadline = time.monotonic() + _FILL_SECONDS
            while len(rounds) < self._most_rounds:
                if not self._parcels.wait_until_ready(len(self.placement), deadline - time.monotonic()):
                    break
                rounds.append([next(self._parcels) for _ in self.placement])
        except StopIteration:
            self._is_over = True
        except Exception as error:
            self._error = error
            self._is_over = True
        return rounds
