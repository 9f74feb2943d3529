"""Any session input into Parquet parts of one shape, a session a row, with no part larger than memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rayrec.data.blocks import Encoded, encode_chunk
from rayrec.data.formats.session_lines import LAST_ONLY
from rayrec.data.ids.hashing import hash_cells
from rayrec.data.ids.padding import padding_id
from rayrec.data.preparation import RunWork
from rayrec.data.rejects import Rejects
from rayrec.data.rows import BadRow
from rayrec.data.source import Source, SplitGroup
from rayrec.errors import UserError
from rayrec.storage import Location
from rayrec.tasks.session.features.layouts import EventRows, SessionRows
from rayrec.tasks.session.features.vocabulary import item_text, own_spellings, session_items

SESSION, WHEN = "session", "when"
_KEY = "key"  # a session's id in its canonical spelling; SESSION has the user's own
BUCKET_BYTES = 2**28  # of input; one task groups this much
_ROW_GROUP_ROWS = 4096  # the unit of shuffling


@dataclass(frozen=True)
class Parts:
    """Their columns: `items`, SESSION, LAST_ONLY and WHEN, a session's latest time or else its place in the input."""

    files: list[Location]
    is_log: bool  # its rows were clicks
    has_times: bool
    has_text_ids: bool  # the input declared its ids to be strings
    spellings: dict[str, str]  # see `own_spellings`


def read_part(file: Location) -> pa.Table:
    with file.open() as opened:
        return pq.read_table(opened, use_threads=False)


def write_part(file: Location, table: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, row_group_size=_ROW_GROUP_ROWS)
    file.write(sink.getvalue())


def as_lists(rows_of: np.ndarray, items: pa.Array, num_rows: int) -> pa.Array:
    offsets = np.concatenate([[0], np.cumsum(np.bincount(rows_of, minlength=num_rows))])
    return pa.ListArray.from_arrays(offsets.astype(np.int32), items)


class _Written(NamedTuple):
    """What became of one block of input."""

    files: list[Location]
    has_text_ids: bool
    spellings: dict[str, str]
    bad_rows: list[BadRow]


def write_sessions(source: Source, items: str, folder: Location, rejects: Rejects, run: RunWork) -> Parts:
    """Clicks are spread over buckets by session, and each bucket is then grouped by itself."""
    is_log, num_buckets = isinstance(source.encoder, EventRows), source.nbytes // BUCKET_BYTES + 1
    has_times = isinstance(source.encoder, EventRows) and source.encoder.time is not None
    work = [partial(_read_group, group, items, num_buckets, folder) for group in source.groups(0)]
    files: list[Location] = []
    spellings: dict[str, str] = {}
    has_text_ids = False
    for written in run(work):
        rejects.add(written.bad_rows)
        files += written.files
        has_text_ids |= written.has_text_ids
        for item, spelling in written.spellings.items():
            spellings.setdefault(item, spelling)
    if not files:
        raise UserError(f"{source.name} holds no usable rows.")
    if is_log:
        buckets = sorted({file.parent for file in files})
        files = list(run([partial(_group_clicks, bucket, items) for bucket in buckets]))
    return Parts(files, is_log, has_times, has_text_ids, spellings)


def _read_group(group: SplitGroup, items: str, num_buckets: int, folder: Location) -> Iterator[_Written]:
    encoder, place = group.encoder, group.number << 32
    assert isinstance(encoder, EventRows | SessionRows)
    features = encoder.features
    for number, encoded in enumerate(_encoded_blocks(group)):
        table, name = encoded.table, f"{group.number:06}-{number:06}.parquet"
        places = place + np.arange(len(table))
        place += len(places)
        if isinstance(encoder, EventRows):
            stored = table[encoder.item]
            text = item_text(stored, encoder.item, features.spelling)
            sessions = item_text(table[encoder.session], encoder.session, features.spelling)
            own_sessions = item_text(table[encoder.session], encoder.session, "verbatim")
            buckets = np.empty(len(places), np.int32)
            hash_cells(sessions, 0, num_buckets, buckets)
            timing = encoded.rows if encoder.time else encoded.rows | {"time": places.astype(np.float64)}
            clicks = pa.table({_KEY: sessions, SESSION: own_sessions, "item": text, "place": places} | timing)
            is_real = pc.not_equal(text, padding_id(features.padding) or "").to_numpy(zero_copy_only=False)
            tables = {
                folder / f"{bucket:05}/{name}": clicks.filter(is_real & (buckets == bucket))
                for bucket in np.unique(buckets[is_real])
            }
        else:
            marks = table[LAST_ONLY] if LAST_ONLY in table.column_names else np.zeros(len(places), bool)
            rows_of, text, stored = session_items(table[items], items, features)
            lists = as_lists(rows_of, text, len(places))
            tables = {folder / name: pa.table({items: lists, LAST_ONLY: marks, WHEN: places.astype(np.float64)})}
        for file, part in tables.items():
            write_part(file, part)
        bad_rows = encoded.bad_rows[: group.config.max_bad_rows + 1]
        yield _Written(list(tables), "string" in str(stored.type), own_spellings(stored, text), bad_rows)


def _encoded_blocks(group: SplitGroup) -> Iterator[Encoded]:
    """Chunks joined up to a block, so that there are few files. Only chunks of one schema can be joined."""
    held: list[Encoded] = []
    nbytes = 0

    def joined() -> Encoded:
        rows = {name: np.concatenate([each.rows[name] for each in held]) for name in held[0].rows}
        return Encoded(pa.concat_tables(each.table for each in held), rows, [r for each in held for r in each.bad_rows])

    for split in group.splits:
        for chunk in split.reader.chunks(split.number):
            encoded = encode_chunk(chunk, split.reader.name, group.encoder)
            if held and (nbytes > group.config.block_bytes or encoded.table.schema != held[0].table.schema):
                yield joined()
                held, nbytes = [], 0
            held.append(encoded)
            nbytes += chunk.nbytes
    if held:
        yield joined()


def _group_clicks(bucket: Location, items: str) -> Iterator[Location]:
    clicks = pa.concat_tables(map(read_part, bucket.children())).combine_chunks()
    coded = pc.dictionary_encode(clicks[_KEY].chunk(0))  # numbered in order of first appearance
    sessions, count = coded.indices.to_numpy(), len(coded.dictionary)
    order = np.lexsort((clicks["place"].to_numpy(), clicks["order"].to_numpy(), sessions))
    latest = np.full(count, -np.inf)
    np.maximum.at(latest, sessions, clicks["time"].to_numpy())
    lists = as_lists(sessions, clicks["item"].chunk(0).take(order), count)
    file = bucket.parent / f"{bucket.name}.parquet"
    own_ids = clicks[SESSION].take(np.unique(sessions, return_index=True)[1])
    write_part(file, pa.table({items: lists, SESSION: own_ids, LAST_ONLY: np.zeros(count, bool), WHEN: latest}))
    yield file
