"""Reading a log of interactions into memory, where each takes a few bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from rayrec.data.blocks import row_hashes
from rayrec.data.columns import cells, lists
from rayrec.data.columns.time_numbers import NumberReading
from rayrec.data.ids.config import Spelling
from rayrec.data.joins.encoder import JoiningEncoder
from rayrec.data.passes import EncodedChunk, map_chunks
from rayrec.data.preparation import RunWork
from rayrec.data.rejects import Rejects
from rayrec.data.rows import TIME, Columns, Problem, Rows, concat_rows, count_rows, take_rows
from rayrec.data.source import Source
from rayrec.errors import UserError
from rayrec.tasks.catalogue.vocabulary import item_text, own_spellings
from rayrec.tasks.evaluation import missing_group
from rayrec.tasks.features.columns import add_column
from rayrec.tasks.features.encoder import ClickEncoder, encode_times
from rayrec.tasks.features.fields import keys_of
from rayrec.tasks.retrieval.config import RetrievalFeatures
from rayrec.tasks.retrieval.towers import Tower, first_places, part_of, under

USER_KEY = "user_key"


def single_ids(table: pa.Table, name: str, problems: list[Problem]) -> pa.Array:
    """A column with one id in each cell. Formats of records give it as a list of one."""
    column = cells.plain(table[name])
    if lists.is_list(column):
        column, list_problems = lists.single(column, name)
        problems += list_problems
    return column


def id_keys(table: pa.Table, name: str, spelling: Spelling, problems: list[Problem]) -> np.ndarray:
    """The 64-bit key of the id in each cell of a column."""
    return keys_of(single_ids(table, name, problems), name, 0, spelling, problems)


@dataclass(frozen=True)
class TowerEncoders(JoiningEncoder):
    """The base of encoders that read ids and the features of some towers."""

    features: RetrievalFeatures
    towers: Mapping[Tower, ClickEncoder]
    """Those that have features."""

    def with_tower_columns(self, columns: Columns) -> Columns:
        columns = dict(columns)
        for encoder in self.towers.values():
            for name, kind in encoder.columns.items():
                add_column(columns, name, kind)
        return columns

    def tower_arrays(self, table: pa.Table, problems: list[Problem]) -> Rows:
        """Each tower's arrays, under its name."""
        arrays: Rows = {}
        for tower, encoder in self.towers.items():
            rows, tower_problems = encoder.encode(table)
            arrays |= under(tower, rows)
            problems += tower_problems
        return arrays

    def matches(self, table: pa.Table) -> Mapping[str, np.ndarray]:
        return {name: found for encoder in self.towers.values() for name, found in encoder.matches(table).items()}

    def loaded(self) -> Self:
        return replace(self, towers={tower: encoder.loaded() for tower, encoder in self.towers.items()})

    def with_shown_columns(self, table: pa.Table) -> pa.Table:
        return table


@dataclass(frozen=True)
class InteractionEncoder(TowerEncoders):
    """Encodes a row of a log as USER_KEY, the towers' arrays and, if asked for, TIME. The item's id is only checked."""

    with_time: bool = False
    time_reading: NumberReading | None = None
    """How the numbers in the column of times are read, in all chunks alike."""

    @property
    def columns(self) -> Columns:
        features = self.features
        columns: Columns = {features.user: "id", features.item: "id"}
        if self.with_time and features.time:
            columns[features.time] = "id"
        return self.with_tower_columns(columns)

    def encode(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        features = self.features
        problems: list[Problem] = []
        keys = {name: id_keys(table, name, features.spelling, problems) for name in (features.user, features.item)}
        for name, column_keys in keys.items():
            missing = np.flatnonzero(column_keys == missing_group()).tolist()
            problems += [Problem(row, name, "the id is missing") for row in missing]
        rows = {USER_KEY: keys[features.user]} | self.tower_arrays(table, problems)
        if self.with_time and features.time:
            rows[TIME] = encode_times(table[features.time], features.time, problems, self.time_reading)
        return rows, problems


class Log(NamedTuple):
    """Interactions in the order of their files. Each names a query and an item."""

    queries: Rows
    """The distinct pairs of a user and that user's features, as they first appear: USER_KEY and `user/...`."""
    item_ids: pa.Array
    """The distinct items, as they first appear."""
    item_features: Rows
    """The distinct sets of features that items have."""
    query_numbers: np.ndarray
    item_numbers: np.ndarray
    feature_numbers: np.ndarray | None
    """None if items have no features."""
    times: np.ndarray | None
    has_text_ids: bool
    """Whether the input declared its items to be strings."""
    spellings: dict[str, str]
    """See `own_spellings`."""
    shown: pa.Table
    """For each query, the further columns that were asked for, from its first row and as text."""


def read_log(source: Source, rejects: Rejects, run: RunWork, shown: Sequence[str] = ()) -> Log:
    """Read a source whose encoder is an InteractionEncoder."""
    parts = [part for part in map_chunks(_ChunkReader(shown), [source], rejects, run) if len(part.query_numbers)]
    if not parts:
        raise UserError(f"{source.name} holds no usable rows.")
    query_starts = np.cumsum([0, *(count_rows(part.queries) for part in parts)], dtype=np.int32)
    item_starts = np.cumsum([0, *(len(part.item_ids) for part in parts)], dtype=np.int32)
    feature_numbers = None
    if parts[0].item_features:
        starts = np.cumsum([0, *(count_rows(part.item_features) for part in parts)], dtype=np.int32)
        feature_numbers = np.concatenate([at + part.feature_numbers for at, part in zip(starts, parts, strict=False)])
    joined = Log(
        concat_rows([part.queries for part in parts]),
        pa.chunked_array([part.item_ids for part in parts]),
        concat_rows([part.item_features for part in parts]),
        np.concatenate([start + part.query_numbers for start, part in zip(query_starts, parts, strict=False)]),
        np.concatenate([start + part.item_numbers for start, part in zip(item_starts, parts, strict=False)]),
        feature_numbers,
        None if parts[0].times is None else np.concatenate([part.times for part in parts]),
        any(part.has_text_ids for part in parts),
        {item: spelling for part in reversed(parts) for item, spelling in part.spellings.items()},
        pa.concat_tables(part.shown for part in parts),
    )
    return _without_repeats(joined)


@dataclass(frozen=True)
class _ChunkReader:
    """Makes a Log of one chunk."""

    shown: Sequence[str]

    def __call__(self, chunk: EncodedChunk) -> Log:
        encoder = chunk.group.encoder
        assert isinstance(encoder, InteractionEncoder)
        features, table, rows = encoder.features, chunk.table, chunk.rows
        stored = single_ids(table, features.item, [])
        items = item_text(stored, features.item, features.spelling)
        places = np.arange(len(table), dtype=np.int32)
        log = Log(
            {USER_KEY: rows[USER_KEY]} | under("user", part_of("user", rows)),
            pa.chunked_array([items]),
            part_of("item", rows),
            places,
            places,
            places if part_of("item", rows) else None,
            rows.get(TIME),
            "string" in str(stored.type),
            own_spellings(stored, items),
            pa.table({name: item_text(table[name], name) for name in self.shown}),
        )
        return _without_repeats(log)


def _without_repeats(log: Log) -> Log:
    """The log with each query, each item and each set of item features listed once."""
    first_queries, query_numbers = first_places(row_hashes(log.queries))
    coded = log.item_ids.dictionary_encode().combine_chunks()
    item_numbers = coded.indices.to_numpy()
    if log.feature_numbers is not None:
        firsts, numbers = first_places(row_hashes(log.item_features))
        log = log._replace(
            item_features=take_rows(log.item_features, firsts), feature_numbers=numbers[log.feature_numbers]
        )
    return log._replace(
        queries=take_rows(log.queries, first_queries),
        item_ids=coded.dictionary,
        query_numbers=query_numbers[log.query_numbers],
        item_numbers=item_numbers[log.item_numbers],
        shown=log.shown.take(first_queries) if log.shown.num_columns else log.shown,
    )
