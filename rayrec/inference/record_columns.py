"""Finding all the columns of records, as in JSON Lines. They have no schema, so any row may bring a new key."""

import copy
from collections.abc import Iterator
from itertools import chain

import pyarrow as pa

from rayrec.data.formats.base import Reader
from rayrec.data.formats.keyed import KeyedColumns
from rayrec.data.formats.spans import Spans
from rayrec.data.passes import GroupResults
from rayrec.data.source import Source, SplitGroup
from rayrec.errors import UserError


def file_reader(reader: Reader) -> Reader:
    """The reader of the file itself, without those that wrap it to add partitions or the like."""
    while isinstance(inner := getattr(reader, "reader", None), Reader):
        reader = inner
    return reader


def reads_records(reader: Reader) -> bool:
    return isinstance(getattr(file_reader(reader), "keys", None), KeyedColumns)


def record_fields(group: SplitGroup) -> GroupResults[list[pa.Field]]:
    """A task that gives each key of a group's records, once for each type that it has in some chunk."""
    yield list(dict.fromkeys(chain.from_iterable(_schemas_of_chunks(group)))), []


def first_record_keys(source: Source) -> list[str]:
    """The keys in the first chunk of a source's records."""
    schemas = chain.from_iterable(map(_schemas_of_chunks, source.groups(0)))
    return next((schema.names for schema in schemas), [])


def _schemas_of_chunks(group: SplitGroup) -> Iterator[pa.Schema]:
    for split in group.splits:
        if not reads_records(split.reader):
            continue
        reader = copy.copy(file_reader(split.reader))
        reader.keys = _AllKeys()  # type: ignore[attr-defined]
        try:
            for chunk in reader.chunks(split.number):
                table = chunk.table()
                yield (chunk.inspect().table if table is None else table).schema
        except UserError as error:
            raise UserError(f"{reader.name}: {error}") from None


class _AllKeys:
    """Takes the place of a reader's `KeyedColumns`, and gives whichever columns a chunk has."""

    def table(self, spans: Spans) -> pa.Table:
        keys = spans.number_keys()
        return pa.table(spans.columns(keys, {key: key for key in keys}, dict.fromkeys(keys, "extra")))
