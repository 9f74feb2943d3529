"""Encoding the features of a side table once for each of its rows, so that an impression only copies them.

That serves dense values, ids, bags and histories. Crosses are then made of the copied ids. Transforms, weights, groups
and times get the side table's cells, and are worked out for each impression.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pyarrow as pa

from rayrec.data.joins.index import UNMATCHED
from rayrec.data.joins.joins import Joins
from rayrec.data.joins.table import SideTable
from rayrec.data.rows import Columns, Problem, Rows, concat_rows
from rayrec.tasks.features.columns import ColumnMap, Named
from rayrec.tasks.features.fields import keys_of

if TYPE_CHECKING:
    from rayrec.tasks.features.encoder import ClickEncoder

_ROWS_AT_ONCE = 2**15


class FeatureSubset(NamedTuple):
    """Some of a model's features, by their places among the dense columns, the single ids and the lists."""

    dense: tuple[int, ...]
    singles: tuple[int, ...]
    lists: tuple[int, ...]

    def without(self, *others: FeatureSubset) -> FeatureSubset:
        by_kind = zip(self, *others, strict=True)
        return FeatureSubset(*(tuple(sorted({*ours}.difference(*theirs))) for ours, *theirs in by_kind))


@dataclass(frozen=True)
class SideFeatures:
    """Some features that were encoded apart from the others: those of a side table, or some of a caller's rows.

    Row 0 of a side table's has those of an unmatched row, so a match is a row of it.
    """

    subset: FeatureSubset
    dense_places: np.ndarray
    """The places of `dense` among the model's dense inputs."""
    single_places: np.ndarray
    dense: np.ndarray
    ids: np.ndarray
    lists: Rows

    @classmethod
    def of(
        cls, encoder: ClickEncoder, subset: FeatureSubset, named: Named, num_rows: int, problems: list[Problem]
    ) -> SideFeatures:
        """Encode a subset without crosses, given its columns. Bad cells are added to `problems`."""
        ids = np.empty((len(subset.singles), num_rows), encoder.id_type)
        for place, out in zip(subset.singles, ids, strict=True):
            field = encoder.fields.singles[place]
            problems += field.id_mapper.write_ids(named[field.column], field.column, out)
        dense = encoder.dense_inputs(subset.dense, named, num_rows, problems)
        lists = encoder.list_arrays(subset.lists, named, problems)
        single_places = np.array(subset.singles, np.intp)
        return cls(subset, encoder.dense_places(subset.dense), single_places, dense, ids.T.copy(), lists)


def encode_side_table(encoder: ClickEncoder, table: SideTable) -> SideFeatures:
    """The features that depend on `table` alone. A bad cell in any of its used columns is refused."""
    joins = encoder.joins
    assert joins
    columns = _columns_from(table, encoder, joins)
    fields = encoder.fields
    subset = FeatureSubset(
        tuple(at for at, name in enumerate(encoder.features.dense.columns) if name in columns),
        tuple(at for at, field in enumerate(fields.singles) if not field.config.cross and field.column in columns),
        tuple(
            at
            for at, field in enumerate(fields.lists)
            if field.column in columns and (field.config.weights or field.column) in columns
        ),
    )
    _check_other_columns(encoder, table, columns, subset)
    # The encoders of training and validation get the same arrays, which are then sent to a worker once.
    key = (table.name, subset, encoder.exact_dense)
    if key not in joins.encoded:
        joins.encoded[key] = _encoded(encoder, table, subset)
    return joins.encoded[key]


def _columns_from(table: SideTable, encoder: ClickEncoder, joins: Joins) -> Columns:
    """The wanted columns that are cells of `table` as they stand, or places of its vectors."""
    features = encoder.features
    made_otherwise = {*features.constants, *encoder.rename, *(name for t in encoder.transforms for name in t.writes)}
    columns: Columns = {}
    for name, kind in encoder.wanted().items():
        vector = name.rpartition("[")[0]
        stored_name = vector if vector in features.vectors else name
        if made_otherwise.isdisjoint((name, vector)) and joins.origin_of(stored_name).table == table.name:
            columns[name] = kind
    return columns


def _encoded(encoder: ClickEncoder, table: SideTable, subset: FeatureSubset) -> SideFeatures:
    parts = [
        SideFeatures.of(encoder, subset, *each) for each in _slices(encoder, table, encoder.feature_columns(subset))
    ]
    rows = concat_rows([{"dense": part.dense, "ids": part.ids} | part.lists for part in parts])
    return replace(parts[0], dense=rows.pop("dense"), ids=rows.pop("ids"), lists=rows)


def _check_other_columns(encoder: ClickEncoder, table: SideTable, columns: Columns, subset: FeatureSubset) -> None:
    """Refuse bad cells among those that are encoded for each impression, while their place in the table is known."""
    fields = encoder.fields
    metadata = {key: name for key, name in encoder.metadata_columns.items() if name in columns}
    single_names = {field.name for field in fields.singles}
    crossed = {
        name: field.id_mapper.spelling
        for field in fields.singles
        for name in field.config.cross
        if name in columns and name not in single_names
    }
    lists = [field for at, field in enumerate(fields.lists) if at not in subset.lists and field.column in columns]
    names = [*metadata.values(), *crossed, *(field.column for field in lists)]
    if not names:
        return
    for named, _, problems in _slices(encoder, table, {name: columns[name] for name in names}):
        for key, name in metadata.items():
            encoder.encode_metadata(key, named[name], name, problems)
        for name, spelling in crossed.items():
            keys_of(named[name], name, 0, spelling, problems)
        for field in lists:
            encoder.id_lists(field, named, problems)


def _slices(encoder: ClickEncoder, table: SideTable, wanted: Columns) -> Iterator[tuple[Named, int, list[Problem]]]:
    """The wanted columns of an unmatched row, and then those of the table's rows, some at a time.

    Each comes with its number of rows, and a list to which the caller adds bad cells. Those of the table are refused.
    """
    if not wanted:  # the table gives no feature by itself
        yield {}, 0, []
        return
    assert encoder.joins
    column_map = ColumnMap(wanted, encoder.features, {}, [])
    names = {name: encoder.joins.origin_of(name).column for name in column_map.stored}
    unmatched = {name: table.take(column, np.array([UNMATCHED])) for name, column in names.items()}
    yield column_map.apply(pa.table(unmatched))[0], 1, []
    for start in range(0, len(table), _ROWS_AT_ONCE):
        rows = table.rows.slice(start, _ROWS_AT_ONCE)
        named, problems = column_map.apply(pa.table({name: rows[column] for name, column in names.items()}))
        yield named, len(rows), problems
        table.refuse([Problem(start + row, names.get(name, name), reason) for row, name, reason in problems])
