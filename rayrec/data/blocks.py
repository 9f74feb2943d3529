"""Reading one group: chunks are encoded, joined into blocks, shuffled, and dealt out to the ranks."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, groupby

import numpy as np
import pyarrow as pa

from rayrec.data.config import DataConfig
from rayrec.data.formats.base import Chunk
from rayrec.data.ragged import Ragged
from rayrec.data.read_ahead import started_ahead
from rayrec.data.rows import LENGTH, BadRow, Encoder, Rows, concat_rows, count_rows, take_rows
from rayrec.data.source import MAX_OPEN_STREAMS, Split, SplitGroup
from rayrec.data.stored_rows import Encoding, Part, StoredReader
from rayrec.errors import UserError
from rayrec.kernels.jit import mix64, serial

ROW_HASH = "row_hash"
"""An array that reading adds: a hash of each encoded row. A run's digest is made of these."""
_SORTED_BATCHES = 16  # rows are sorted by length within a window of this many batches
_MOST_QUOTED_CHARACTERS = 2000  # of a bad row


@dataclass
class BlockShard:
    """One rank's rows of a block: rank r of n has rows r, r + n, ... All other fields are equal on every rank."""

    epoch: int
    group: int
    block: int
    block_rows: int
    """The number of rows over all ranks."""
    epoch_span: tuple[float, float]
    """The fractions of the epoch's bytes that are read before this block, and after it."""
    bad_rows: list[BadRow]
    rows: Rows


@dataclass
class Block:
    """A block before it is cut into shards."""

    header: BlockShard
    """What all its shards have in common. It has no rows."""
    rows: Rows
    order: np.ndarray
    """The order in which the rows are used."""

    def rows_of(self, ranks: range, num_ranks: int) -> Rows:
        """The rows of these ranks, rank after rank."""
        return take_rows(self.rows, np.concatenate([self.order[rank::num_ranks] for rank in ranks]))


@dataclass
class Encoded:
    """The good rows of a chunk, as read (`table`) and as encoded (`rows`), and its bad rows."""

    table: pa.Table
    rows: Rows
    bad_rows: list[BadRow]


def encode_chunk(chunk: Chunk, file: str, encoder: Encoder) -> Encoded:
    """Parse and encode a chunk of `file`. Only a chunk with a fault takes the slow way, which sets bad rows aside."""
    table = chunk.table()
    try:
        if table is not None:
            rows, problems = encoder.encode(table)
            if not problems:
                return Encoded(table, rows, [])
        inspected = chunk.inspect()
        rows, problems = encoder.encode(inspected.table)
    except UserError as error:
        raise UserError(f"{file}: {error}") from None
    first_problems = {problem.row: problem for problem in reversed(problems)}
    records = inspected.table.take(np.fromiter(first_problems, np.int64)).to_pylist()
    bad_rows = list(inspected.bad_rows)
    for problem, record in zip(first_problems.values(), records, strict=True):
        text = "\t".join(map(_as_text, record.values()))[:_MOST_QUOTED_CHARACTERS]
        bad_rows.append(BadRow(file, inspected.places[problem.row], problem.column, problem.reason, text))
    table = inspected.table.take(np.delete(np.arange(len(inspected.table)), list(first_problems)))
    if problems:
        rows, _ = encoder.encode(table)
    return Encoded(table, rows, sorted(bad_rows))


def read_group(group: SplitGroup, num_ranks: int, first_block: int = 0) -> Iterator[BlockShard]:
    """The shards of a group's blocks from `first_block` on: block by block, and within a block rank by rank."""
    for block in read_blocks(group, first_block):
        for rank in range(num_ranks):
            yield replace(block.header, rows=block.rows_of(range(rank, rank + 1), num_ranks))


def read_blocks(group: SplitGroup, first_block: int = 0) -> Iterator[Block]:
    """A group's blocks from `first_block` on."""
    # A quarter extra, so that a group of short splits stays one block and leaves no tiny remainder.
    block_bytes = group.config.block_bytes * (MAX_OPEN_STREAMS + 1) // MAX_OPEN_STREAMS
    for block, members in groupby(_parts_by_start(group), key=lambda member: member[0] // block_bytes):
        if block < first_block:
            continue
        rows, bad_rows = _encode_block((encode for _, encode in members), group.config.max_bad_rows)
        order = _row_order(rows, group, block)
        start, stop = np.interp([block * block_bytes, (block + 1) * block_bytes], [0, group.nbytes], group.epoch_span)
        header = BlockShard(group.epoch, group.number, block, len(order), (float(start), float(stop)), bad_rows, {})
        yield Block(header, rows, order)


def _encode_block(encoders: Iterable[Callable[[], Encoding]], max_bad_rows: int) -> Encoding:
    """The rows of a block's chunks, joined. Of its bad rows, only as many are kept as it takes to pass the limit."""
    parts: list[Rows] = []
    bad_rows: list[BadRow] = []
    for encode in encoders:
        good, bad = encode()
        parts.append(good)
        bad_rows += bad[: max_bad_rows + 1 - len(bad_rows)]
    return concat_rows(parts), bad_rows


def _row_order(rows: Rows, group: SplitGroup, block: int) -> np.ndarray:
    """The order in which a block's rows are used."""
    order = np.arange(count_rows(rows))
    if group.seed is None:
        return order
    random = np.random.default_rng([group.seed, group.epoch, group.number, block + 1])
    random.shuffle(order)
    if LENGTH in rows and group.batch_size:
        return _grouped_by_length(order, rows[LENGTH], group.batch_size, random)
    return order


def _grouped_by_length(order: np.ndarray, lengths: np.ndarray, size: int, random: np.random.Generator) -> np.ndarray:
    """`order` rearranged into runs of `size` rows of about one length. The runs come in random order."""
    whole = order[: len(order) // size * size]
    windows = np.arange(len(whole)) // (_SORTED_BATCHES * size)
    runs = whole[np.lexsort((lengths[whole], windows))].reshape(-1, size)
    return np.concatenate([random.permutation(runs).ravel(), order[len(whole) :]])


def fill_cache(group: SplitGroup) -> Iterator[None]:
    """Encode a group's chunks only to have them cached. It is a generator, as all work for `RunWork` is."""
    for _, encode in _parts_by_start(group):
        encode()
    yield


def _parts_by_start(group: SplitGroup) -> Iterator[tuple[int, Callable[[], Encoding]]]:
    """For each chunk, the group's bytes before it and a call that encodes it.

    When shuffling, long splits advance side by side, each in proportion to its size, so that every block mixes them.
    """
    streams = [_selected_parts(split, group) for split in group.splits]
    if any(split.is_remote for split in group.splits):
        streams = started_ahead(streams)
    # The heap's entries are (the fraction of the split that is read, its index, its bytes read, its parts).
    queue = [(0.0, index, 0, parts) for index, parts in enumerate(streams)]
    start = 0
    while queue:
        _, index, bytes_read, parts = heapq.heappop(queue)
        if part := next(parts, None):
            nbytes, encode = part
            yield start, encode
            start += nbytes
            bytes_read += nbytes
            size = group.splits[index].size
            is_read_in_one_go = group.seed is None or size <= group.config.block_bytes // MAX_OPEN_STREAMS
            heapq.heappush(queue, (0.0 if is_read_in_one_go else bytes_read / size, index, bytes_read, parts))


def _selected_parts(split: Split, group: SplitGroup) -> Iterator[Part]:
    """A split's parts, with only the rows that the group's selection keeps."""

    def select(number: int, encode: Callable[[], Encoding]) -> Encoding:
        rows, bad_rows = encode()
        return group.selection.apply(rows, (split.input, split.number, number), group.epoch), bad_rows

    # Unlike a generator expression, map does not hold on to the last chunk.
    return map(lambda part, number: (part[0], partial(select, number, part[1])), _parts(split, group), count())


def chunk_size(chunk: Chunk, config: DataConfig) -> int:
    """How many bytes of a block the chunk fills."""
    return chunk.true_bytes() if config.order == "even" else chunk.nbytes


def _parts(split: Split, group: SplitGroup) -> Iterator[Part]:
    """A split's parts: from a shuffled copy, from the cache, or else from its file."""
    if isinstance(split.reader, StoredReader):
        return split.reader.parts(split.number)

    def encode(chunk: Chunk) -> Encoding:
        encoded = encode_chunk(chunk, split.reader.name, group.encoder)
        return encoded.rows | {ROW_HASH: row_hashes(encoded.rows)}, encoded.bad_rows

    def as_part(chunk: Chunk) -> Part:
        return chunk_size(chunk, group.config), partial(encode, chunk)

    def from_file() -> Iterator[Part]:
        return map(as_part, split.reader.chunks(split.number))

    return split.cached.parts(split.number, split.size, from_file) if split.cached else from_file()


def _as_text(cell: object) -> str:
    if isinstance(cell, bytes):
        return cell.decode(errors="replace")
    return "" if cell is None else str(cell)


def row_hashes(rows: Rows) -> np.ndarray:
    """A 64-bit hash of all the arrays of each row."""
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
    """Mix words[offsets[i] : offsets[i + 1]] into hashes[i], for every row i."""
    longest = 0
    for row in range(len(hashes)):
        longest = max(longest, offsets[row + 1] - offsets[row])
    factors = np.empty(longest, np.uint64)
    for column in range(longest):
        factors[column] = mix64(np.uint64(column + 1)) | np.uint64(1)
    for row in range(len(hashes)):
        value = hashes[row]
        row_words = words[offsets[row] : offsets[row + 1]]
        for column in range(len(row_words)):
            value += np.uint64(row_words[column]) * factors[column]
        hashes[row] = mix64(value)
