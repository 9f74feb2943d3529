"""Rewriting any session input as Parquet parts with a session in each row, none of them larger than memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rayrec.data.blocks import Encoded
from rayrec.data.formats.session_lines import LAST_ONLY
from rayrec.data.ids.hashing import hash_cells
from rayrec.data.ids.padding import padding_id
from rayrec.data.passes import GroupResults, chunks_of, map_groups
from rayrec.data.preparation import RunWork
from rayrec.data.rejects import Rejects
from rayrec.data.rows import TIME, concat_rows
from rayrec.data.source import Source, SplitGroup
from rayrec.errors import UserError
from rayrec.storage import Location
from rayrec.tasks.catalogue.vocabulary import item_text, own_spellings, session_items
from rayrec.tasks.session.features.config import SessionFeatures
from rayrec.tasks.session.features.details import TIMES, as_stored, detail_columns, read_details
from rayrec.tasks.session.features.layouts import EventRows, SessionRows

SESSION = "session"
"""The column with a session's id, as the user's log spells it."""
WHEN = "when"
"""The column with the time of a session's latest click or, without times, with its place in the input."""
_KEY = "key"  # a session's id in its canonical spelling; SESSION has the user's own
BUCKET_BYTES = 2**28  # of input; one task groups this much
_ROW_GROUP_ROWS = 4096  # the unit of shuffling


@dataclass(frozen=True)
class Parts:
    """Parquet files with a session in each row.

    They have the items, any `detail_columns`, LAST_ONLY, WHEN and, for a log, SESSION.
    """

    files: list[Location]
    is_log: bool
    """Whether the rows of the input were clicks."""
    has_times: bool
    has_text_ids: bool
    """Whether the input declared its ids to be strings."""
    spellings: dict[str, str]
    """See `own_spellings`."""


def read_part(file: Location) -> pa.Table:
    with file.open() as opened:
        return pq.read_table(opened, use_threads=False)


def write_part(file: Location, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, row_group_size=_ROW_GROUP_ROWS)
    file.write(sink.getvalue())


def as_lists(row_numbers: np.ndarray, items: pa.Array, num_rows: int) -> pa.Array:
    """A list column of `items`, given the row of each. The items must be in the order of their rows."""
    offsets = np.concatenate([[0], np.cumsum(np.bincount(row_numbers, minlength=num_rows))])
    return pa.ListArray.from_arrays(offsets.astype(np.int32), items)


class _Written(NamedTuple):
    """What became of one block of input."""

    files: list[Location]
    has_text_ids: bool
    spellings: dict[str, str]


def write_sessions(source: Source, items: str, folder: Location, rejects: Rejects, run: RunWork) -> Parts:
    """Write the sessions of `source` into `folder`, with their items in the column `items`.

    The clicks of a log are first spread over buckets by session, and each bucket is then grouped by itself.
    """
    num_buckets = source.nbytes // BUCKET_BYTES + 1
    files: list[Location] = []
    spellings: dict[str, str] = {}
    has_text_ids = False
    for written in map_groups(partial(_write_blocks, items, num_buckets, folder), [source], rejects, run):
        files += written.files
        has_text_ids |= written.has_text_ids
        for item, spelling in written.spellings.items():
            spellings.setdefault(item, spelling)
    if not files:
        raise UserError(f"{source.name} holds no usable rows.")
    if not isinstance(source.encoder, EventRows):
        return Parts(files, is_log=False, has_times=False, has_text_ids=has_text_ids, spellings=spellings)
    buckets = sorted({file.parent for file in files})
    files = list(run([partial(_group_clicks, bucket, items, source.encoder.features) for bucket in buckets]))
    has_times = source.encoder.time is not None
    return Parts(files, is_log=True, has_times=has_times, has_text_ids=has_text_ids, spellings=spellings)


def _write_blocks(items: str, num_buckets: int, folder: Location, group: SplitGroup) -> GroupResults[_Written]:
    """Write each block of a group: sessions as one part, and clicks as one file in each of their buckets."""
    encoder = group.encoder
    assert isinstance(encoder, EventRows | SessionRows)
    first_place = group.number << 32  # places rise through the whole input, without knowing the earlier groups' rows
    for number, block in enumerate(_encoded_blocks(group)):
        table = block.table
        name = f"{group.number:06}-{number:06}.parquet"
        places = first_place + np.arange(len(table))
        first_place += len(table)
        if isinstance(encoder, EventRows):
            stored = table[encoder.item]
            text = item_text(stored, encoder.item, encoder.features.spelling)
            buckets = _clicks_by_bucket(block, encoder, text, places, num_buckets)
            tables = {folder / f"{bucket:05}/{name}": clicks for bucket, clicks in buckets.items()}
        else:
            last_only = table[LAST_ONLY] if LAST_ONLY in table.column_names else np.zeros(len(table), bool)
            row_numbers, text, stored, is_real = session_items(table[items], items, encoder.features)
            columns = {items: as_lists(row_numbers, text, len(table))}
            for detail, values in read_details(table, is_real, encoder.features, []).items():
                columns[detail] = as_lists(row_numbers, as_stored(detail, values, encoder.features), len(table))
            tables = {folder / name: pa.table(columns | {LAST_ONLY: last_only, WHEN: places.astype(np.float64)})}
        for file, part in tables.items():
            write_part(file, part)
        yield _Written(list(tables), "string" in str(stored.type), own_spellings(stored, text)), block.bad_rows


def _clicks_by_bucket(
    block: Encoded, log: EventRows, items: pa.Array, places: np.ndarray, num_buckets: int
) -> dict[int, pa.Table]:
    """A block's clicks without padding, split by a hash of their session."""
    sessions = item_text(block.table[log.session], log.session, log.features.spelling)
    as_written = item_text(block.table[log.session], log.session, "verbatim")
    buckets = np.empty(len(places), np.int32)
    hash_cells(sessions, 0, num_buckets, buckets)
    timing = block.rows if log.time else block.rows | {TIME: places.astype(np.float64)}
    clicks = pa.table({_KEY: sessions, SESSION: as_written, "item": items, "place": places} | timing)
    is_real = pc.not_equal(items, padding_id(log.features.padding) or "").to_numpy(zero_copy_only=False)
    return {bucket: clicks.filter(is_real & (buckets == bucket)) for bucket in np.unique(buckets[is_real]).tolist()}


def _encoded_blocks(group: SplitGroup) -> Iterator[Encoded]:
    """The group's chunks, joined up to a block so that there are few files. Only chunks of one schema are joined."""
    waiting: list[Encoded] = []
    nbytes = 0
    for pending in chunks_of(group):
        encoded = pending.encode()
        if waiting and (nbytes > group.config.block_bytes or encoded.table.schema != waiting[0].table.schema):
            yield _joined(waiting)
            waiting = []
            nbytes = 0
        waiting.append(Encoded(encoded.table, encoded.rows, encoded.bad_rows))  # lets go of the chunk's raw bytes
        nbytes += pending.chunk.nbytes
    if waiting:
        yield _joined(waiting)


def _joined(chunks: list[Encoded]) -> Encoded:
    return Encoded(
        pa.concat_tables(chunk.table for chunk in chunks),
        concat_rows([chunk.rows for chunk in chunks]),
        [row for chunk in chunks for row in chunk.bad_rows],
    )


def _group_clicks(bucket: Location, items: str, features: SessionFeatures) -> Iterator[Location]:
    """Join a bucket's clicks into sessions, each in the order of its clicks, and yield the part that holds them."""
    clicks = pa.concat_tables(map(read_part, bucket.children())).combine_chunks()
    coded = pc.dictionary_encode(clicks[_KEY].chunk(0))  # numbered in order of first appearance
    sessions = coded.indices.to_numpy()
    num_sessions = len(coded.dictionary)
    order = np.lexsort((clicks["place"].to_numpy(), clicks["order"].to_numpy(), sessions))
    latest = np.full(num_sessions, -np.inf)
    np.maximum.at(latest, sessions, clicks[TIME].to_numpy())
    _, first_clicks = np.unique(sessions, return_index=True)
    columns = {
        items: as_lists(sessions, clicks["item"].chunk(0).take(order), num_sessions),
        SESSION: clicks[SESSION].take(first_clicks),
        LAST_ONLY: np.zeros(num_sessions, bool),
        WHEN: latest,
    }
    for name in detail_columns(features):
        values = clicks[TIME if name == TIMES else name].to_numpy()[order]
        columns[name] = as_lists(sessions, as_stored(name, values, features), num_sessions)
    file = bucket.parent / f"{bucket.name}.parquet"
    write_part(file, pa.table(columns))
    yield file
