"""A shuffled copy of a source's encoded rows, made with about one block in memory for each task.

Rows are dealt at random onto piles. A pile that is larger than a block is dealt again, and each of the others is
shuffled and written out in chunks. The copy depends neither on the run's seed nor on who does the work.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from rayrec.data.blocks import read_group
from rayrec.data.config import DataConfig
from rayrec.data.passes import GroupResults, map_groups
from rayrec.data.preparation import RunWork
from rayrec.data.rejects import Rejects
from rayrec.data.rows import BadRow, Rows, concat_rows, count_rows, rows_bytes, take_rows
from rayrec.data.selection import Selection
from rayrec.data.source import OpenedInput, Source, SplitGroup
from rayrec.data.stored_rows import Extent, StoredReader, read_extent, write_part
from rayrec.errors import UserError
from rayrec.storage import Location

MOST_PILES = 256  # that a block is dealt onto, so that its records stay large enough to read well
_MOST_ROUNDS = 4  # enough for petabytes; only a single row that is larger than a block gets this far
_LARGEST_PILE = 1.5  # in blocks

_Pile = list[Extent]
"""A random part of all rows, as records in several scratch files."""
_Dealt = dict[int, Extent]
"""The records of one file, by the pile that each belongs to."""


def write_shuffled(
    source: Source, encoded_bytes: float, config: DataConfig, folder: Location, rejects: Rejects, run: RunWork
) -> list[Extent]:
    """Write the rows on the source's side of its hold-out into `folder`. `encoded_bytes` may be an estimate."""
    scratch = folder / ".piles"
    block_bytes = config.block_bytes
    num_piles = _num_piles(encoded_bytes, block_bytes)
    unsampled = source.replace(seed=None, selection=Selection(source.selection.holdout))
    piles = _piles_of(map_groups(partial(_deal_input, num_piles, scratch), [unsampled], rejects, run))
    for round_number in range(1, _MOST_ROUNDS):
        large = [pile for pile in piles if _size(pile) > _LARGEST_PILE * block_bytes]
        if not large:
            break
        piles = [pile for pile in piles if _size(pile) <= _LARGEST_PILE * block_bytes]
        work = [
            partial(_deal_again, pile, (round_number, index), block_bytes, scratch) for index, pile in enumerate(large)
        ]
        piles += run(work)
    work = [partial(_finish, pile, index, config.chunk_bytes, scratch, folder) for index, pile in enumerate(piles)]
    extents = [extent for written in run(work) for extent in written]
    scratch.delete()
    return extents


def read_shuffled(
    source: Source, config: DataConfig, folder: Location, extents: Sequence[Extent], bad_rows: Sequence[BadRow]
) -> Source:
    """`source`, read from its copy. Each epoch still draws its own sample and order, and meets the bad rows once."""
    readers = [StoredReader(folder, extent, bad_rows if index == 0 else ()) for index, extent in enumerate(extents)]
    copy = source.with_inputs([OpenedInput(reader, []) for reader in readers])
    return copy.replace(config=config, selection=replace(source.selection, holdout=None))


def _deal_input(num_piles: int, scratch: Location, group: SplitGroup) -> GroupResults[_Dealt]:
    """Read a group of the source, and deal each of its blocks onto the piles."""
    for block in read_group(group, num_ranks=1):
        yield _deal(block.rows, num_piles, (0, group.number, block.block), scratch), block.bad_rows


def _deal_again(pile: _Pile, name: tuple[int, int], block_bytes: int, scratch: Location) -> Iterator[_Pile]:
    """Deal a pile that is too large onto smaller ones, a block at a time."""
    num_piles = _num_piles(_size(pile), block_bytes)
    blocks: dict[int, _Pile] = {}
    for extent, end in zip(pile, np.cumsum([extent.nbytes for extent in pile]).tolist(), strict=True):
        blocks.setdefault(end // block_bytes, []).append(extent)
    yield from _piles_of(
        _deal(_load(extents, scratch), num_piles, (*name, index), scratch) for index, extents in blocks.items()
    )


def _finish(pile: _Pile, number: int, chunk_bytes: int, scratch: Location, folder: Location) -> Iterator[list[Extent]]:
    """Shuffle a pile, and write it into the copy as records of about a chunk each."""
    num_chunks = math.ceil(_size(pile) / chunk_bytes)
    yield list(_deal(_load(pile, scratch), num_chunks, (_MOST_ROUNDS, number, 0), folder).values())


def _deal(rows: Rows, count: int, name: tuple[int, int, int], folder: Location) -> _Dealt:
    """Write the rows as one file of `count` random records of equal size. `name` names the file and seeds the draw."""
    random = np.random.default_rng(name)
    row_numbers = np.array_split(random.permutation(count_rows(rows)), count)
    target = folder / f"{'-'.join(map(str, name))}.rows"
    dealt: _Dealt = {}
    try:
        with target.create() as file:
            for pile, chosen in zip(random.permutation(count).tolist(), row_numbers, strict=True):
                if len(chosen):
                    taken = take_rows(rows, chosen)
                    dealt[pile] = Extent(target.name, file.tell(), rows_bytes(taken))
                    write_part(file, dealt[pile].nbytes, taken, [])
    except OSError as error:
        raise UserError(
            f"Cannot write {target}: {error}. The training rows are in some order, so they need a shuffled copy. "
            "Make room for twice their size, or choose another run.dir."
        ) from None
    return dealt


def _piles_of(files: Iterable[_Dealt]) -> list[_Pile]:
    """Gather the records of several files by their pile."""
    piles: dict[int, _Pile] = {}
    for dealt in files:
        for number, extent in dealt.items():
            piles.setdefault(number, []).append(extent)
    return list(piles.values())


def _load(pile: _Pile, scratch: Location) -> Rows:
    return concat_rows([read_extent(scratch, extent) for extent in pile])


def _num_piles(nbytes: float, block_bytes: int) -> int:
    return min(MOST_PILES, max(1, math.ceil(nbytes / block_bytes)))


def _size(pile: _Pile) -> int:
    return sum(extent.nbytes for extent in pile)
