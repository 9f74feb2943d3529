"""Reading one group: chunks are encoded, joined into blocks, shuffled, and dealt out to the ranks."""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, groupby

import numpy as np
import pyarrow as pa

from rayrec.data.config import DataConfig
from rayrec.data.formats.base import Chunk
from rayrec.data.ragged import Ragged
from rayrec.data.rows import LENGTH, BadRow, Encoder, Rows, concat_rows, count_rows, take_rows
from rayrec.data.source import MAX_OPEN_STREAMS, Split, SplitGroup
from rayrec.data.stored_rows import Encoding, Part, StoredReader
from rayrec.errors import UserError
from rayrec.kernels.jit import mix64, serial

ROW_HASH = "row_hash"
_SORTED_BATCHES = 16


@dataclass
class BlockShard:
    """One rank's rows of a block: rank r of n has rows r, r + n, ... The rest is the same for every rank."""

    epoch: int
    group: int
    block: int
    block_rows: int
    share: tuple[float, float]
    bad_rows: list[BadRow]
    rows: Rows


@dataclass
class Encoded:
    table: pa.Table
    rows: Rows
    bad_rows: list[BadRow]


def encode_chunk(chunk: Chunk, file: str, encoder: Encoder) -> Encoded:
    """The chunk's good rows, as read and as encoded, and its bad ones."""
    table = chunk.table()
    try:
        if table is not None:
            rows, problems = encoder.encode(table)
            if not problems:
                return Encoded(table, rows, [])
        found = chunk.inspect()
        rows, problems = encoder.encode(found.table)
    except UserError as error:
        raise UserError(f"{file}: {error}") from None
    first_problems = {problem.row: problem for problem in reversed(problems)}
    cells = found.table.take(np.fromiter(first_problems, np.int64)).to_pylist()
    bad_rows = found.bad_rows + [
        BadRow(file, found.places[row], column, reason, "\t".join(map(_as_text, values.values()))[:2000])
        for (row, column, reason), values in zip(first_problems.values(), cells, strict=True)
    ]
    good = np.delete(np.arange(len(found.table)), list(first_problems))
    table = found.table.take(good)
    return Encoded(table, encoder.encode(table)[0] if problems else rows, sorted(bad_rows))


def read_group(group: SplitGroup, num_ranks: int, first_block: int = 0) -> Iterator[BlockShard]:
    """Each block's pieces, rank by rank."""
    # A group of short splits overshoots a block by at most one split, and must not be cut.
    block_bytes = group.config.block_bytes * (MAX_OPEN_STREAMS + 1) // MAX_OPEN_STREAMS
    group_bytes = group.nbytes
    for block, members in groupby(_parts_by_start(group), key=lambda member: member[0] // block_bytes):
        if block < first_block:
            continue
        parts: list[Rows] = []
        bad_rows: list[BadRow] = []
        for _, encode in members:
            good, bad = encode()
            parts.append(good)
            bad_rows += bad[: group.config.max_bad_rows + 1 - len(bad_rows)]
        rows = concat_rows(parts)
        parts.clear()
        order = np.arange(count_rows(rows))
        if group.seed is not None:
            random = np.random.default_rng([group.seed, group.epoch, group.number, block + 1])
            random.shuffle(order)
            if LENGTH in rows and group.batch_size:
                order = _grouped_by_length(order, rows[LENGTH], group.batch_size, random)
        start, stop = np.interp([block * block_bytes, (block + 1) * block_bytes], [0, group_bytes], group.epoch_span)
        for rank in range(num_ranks):
            mine = take_rows(rows, order[rank::num_ranks])
            yield BlockShard(group.epoch, group.number, block, len(order), (float(start), float(stop)), bad_rows, mine)


def _grouped_by_length(order: np.ndarray, lengths: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
    """Runs of `size` rows of about one length, in random order. Each is drawn from a window of a few batches."""
    whole = order[: len(order) // size * size]
    windows = np.arange(len(whole)) // (_SORTED_BATCHES * size)
    runs = whole[np.lexsort((lengths[whole], windows))].reshape(-1, size)
    return np.concatenate([random.permutation(runs).ravel(), order[len(whole) :]])


def fill_cache(group: SplitGroup) -> Iterator[None]:
    for _, encode in _parts_by_start(group):
        encode()
    yield


def _parts_by_start(group: SplitGroup) -> Iterator[tuple[int, Callable[[], Encoding]]]:
    """Chunks with the bytes read before each. When shuffling, long splits advance side by side, in proportion."""
    # Each entry is (the share of the split that is read, its place, its bytes read, its parts).
    turns = [(0.0, at, 0, _selected_parts(split, group)) for at, split in enumerate(group.splits)]
    start = 0
    while turns:
        _, at, done, parts = heapq.heappop(turns)
        if part := next(parts, None):
            nbytes, encode = part
            yield start, encode
            start, done = start + nbytes, done + nbytes
            size = group.splits[at].size
            in_turn = group.seed is None or size <= group.config.block_bytes // MAX_OPEN_STREAMS
            heapq.heappush(turns, (0.0 if in_turn else done / size, at, done, parts))


def _selected_parts(split: Split, group: SplitGroup) -> Iterator[Part]:
    def select(number: int, encode: Callable[[], Encoding]) -> Encoding:
        rows, bad_rows = encode()
        return group.selection.apply(rows, (split.input, split.number, number), group.epoch), bad_rows

    # Unlike a generator expression, map does not hold on to the last chunk.
    return map(lambda part, number: (part[0], partial(select, number, part[1])), _parts(split, group), count())


def chunk_size(chunk: Chunk, config: DataConfig) -> int:
    """How much of a block the chunk fills."""
    return chunk.true_bytes() if config.order == "even" else chunk.nbytes


def _parts(split: Split, group: SplitGroup) -> Iterator[Part]:
    if isinstance(split.reader, StoredReader):
        return split.reader.parts(split.number)

    def encode(chunk: Chunk) -> Encoding:
        encoded = encode_chunk(chunk, split.reader.name, group.encoder)
        return encoded.rows | {ROW_HASH: _row_hashes(encoded.rows)}, encoded.bad_rows

    def as_part(chunk: Chunk) -> Part:
        return chunk_size(chunk, group.config), partial(encode, chunk)

    def from_file() -> Iterator[Part]:
        return map(as_part, split.reader.chunks(split.number))

    return split.cached.parts(split.number, split.size, from_file) if split.cached else from_file()


def _as_text(cell: object) -> str:
    return cell.decode(errors="replace") if isinstance(cell, bytes) else "" if cell is None else str(cell)


def _row_hashes(rows: Rows) -> np.ndarray:
    hashes = np.zeros(count_rows(rows), np.uint64)
    for array in rows.values():
        if isinstance(array, Ragged):
            words = array.values.reshape(-1).view(np.uint32)
            _absorb(hashes, words, array.offsets * (len(words) // max(1, len(array.values))))
        elif array.size:
            words = array.reshape(-1).view(np.uint32)
            _absorb(hashes, words, np.arange(len(hashes) + 1) * (len(words) // len(hashes)))
    return hashes


@serial
def _absorb(hashes: np.ndarray, words: np.ndarray, offsets: np.ndarray) -> None:
    longest = 0
    for row in range(len(hashes)):
        longest = max(longest, offsets[row + 1] - offsets[row])
    factors = np.empty(longest, np.uint64)
    for column in range(longest):
        factors[column] = mix64(np.uint64(column + 1)) | np.uint64(1)
    for row in range(len(hashes)):
        value, own = hashes[row], words[offsets[row] : offsets[row + 1]]
        for column in range(len(own)):
            value += np.uint64(own[column]) * factors[column]
        hashes[row] = mix64(value)
