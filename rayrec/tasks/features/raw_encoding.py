"""Encoding a caller's few rows quickly, to the same arrays as their table would give.

Converting and encoding a column costs about 15 microseconds however short it is, which is most of the time of a small
call. So plain columns of numbers are encoded as one long column, and so are those of ids. Features that depend only on
values which all rows share are encoded once. The rest is left to the encoder, column by column.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from rayrec.data.columns import cells
from rayrec.data.ids.hashing import hash_columns
from rayrec.data.ids.spelling import id_text
from rayrec.data.raw_rows import RawRows
from rayrec.data.rows import Problem, Rows
from rayrec.tasks.features.side_features import FeatureSubset, SideFeatures

if TYPE_CHECKING:
    from rayrec.tasks.features.encoder import ClickEncoder, OwnFeatures

_MOST_PLANS = 64
_BINARY, _FLOAT64 = pa.binary(), pa.float64()
_NO_PLACES = np.zeros(0, np.intp)
_NO_VALUES = np.zeros((1, 0), np.int32)
_NOT_OF_THE_TYPE = (pa.ArrowException, OverflowError, TypeError, ValueError)


class _Step:
    """Encodes some of the features, column by column."""

    def __init__(self, encoder: ClickEncoder, subset: FeatureSubset) -> None:
        self.encoder = encoder
        self.subset = subset
        self.column_map = encoder.map_of(encoder.feature_columns(subset))

    def encode(self, raw: RawRows, problems: list[Problem]) -> SideFeatures:
        named, map_problems = self.column_map.apply(raw.table(self.column_map.stored))
        problems += map_problems
        return SideFeatures.of(self.encoder, self.subset, named, raw.num_rows, problems)


class _PlainNumbers(_Step):
    """Encodes dense columns together, if they hold nothing but usable numbers and None."""

    def __init__(self, encoder: ClickEncoder, columns: dict[int, str]) -> None:
        """`columns` are those of the caller, by the places of their features."""
        super().__init__(encoder, FeatureSubset(tuple(columns), (), ()))
        self._columns = list(columns.values())
        self._section = encoder.dense_section(self.subset.dense)
        self._places = encoder.dense_places(self.subset.dense)

    def encode(self, raw: RawRows, problems: list[Problem]) -> SideFeatures:
        numbers = _array_of(raw.end_to_end(self._columns), _FLOAT64)
        if numbers is not None:
            values, bad_cells = cells.numbers(numbers, "")
            if not bad_cells:
                with np.errstate(over="ignore"):
                    dense = self._section.scaled(values.reshape(len(self._columns), -1), self.encoder.exact_dense)
                return SideFeatures(self.subset, self._places, _NO_PLACES, dense, _NO_VALUES, {})
        return super().encode(raw, problems)


class _PlainIds(_Step):
    """Encodes fields of one id together, if they hold nothing but usable text, integers and None."""

    def __init__(self, encoder: ClickEncoder, columns: dict[int, str]) -> None:
        """`columns` are those of the caller, by the places of their features."""
        mappers = {place: encoder.fields.singles[place].id_mapper for place in columns}
        hashed = [place for place in columns if mappers[place].config.ids == "hashed"]
        others = [place for place in columns if mappers[place].config.ids != "hashed"]
        super().__init__(encoder, FeatureSubset((), (*hashed, *others), ()))
        self._columns = [columns[place] for place in self.subset.singles]
        self._places = np.array(self.subset.singles, np.intp)
        self._seeds = np.array([mappers[place].seed % 2**32 for place in hashed], np.uint32)
        self._table_rows = np.array([mappers[place].num_rows for place in hashed], np.uint32)
        self._other_mappers = [mappers[place] for place in others]

    def encode(self, raw: RawRows, problems: list[Problem]) -> SideFeatures:
        text = _canonical_text(raw.end_to_end(self._columns))
        if text is None:
            return super().encode(raw, problems)
        ids = np.empty((len(self._columns), raw.num_rows), self.encoder.id_type)
        hash_columns(text, self._seeds, self._table_rows, ids)
        for column, mapper in enumerate(self._other_mappers, len(self._seeds)):
            mapper.write_text_ids(text.slice(column * raw.num_rows, raw.num_rows), ids[column])
        return SideFeatures(self.subset, _NO_PLACES, self._places, _NO_VALUES, ids.T, {})


class _Plan(NamedTuple):
    """How rows are encoded that share the values of certain columns."""

    for_shared_row: list[_Step]
    for_each_row: list[_Step]
    rest: OwnFeatures


class RawEncoding:
    """`ClickEncoder.encode_raw`, for an encoder of rows to predict."""

    def __init__(self, encoder: ClickEncoder) -> None:
        self._encoder = encoder
        self._plans: dict[frozenset[str] | None, _Plan] = {}

    def __call__(self, raw: RawRows) -> tuple[Rows, list[Problem]]:
        plan = self._plan(frozenset(raw.columns) if raw.shared else None)
        problems: list[Problem] = []
        parts = [step.encode(raw, problems) for step in plan.for_each_row]
        if plan.for_shared_row:
            shared_row = raw.shared_row()
            parts += [self._with_repeated_lists(step.encode(shared_row, problems), raw) for step in plan.for_shared_row]
        table = raw.table(plan.rest.column_map.stored) if plan.rest.column_map else None
        return self._encoder.encode_own(plan.rest, table, raw.num_rows, parts, problems)

    def _with_repeated_lists(self, shared: SideFeatures, raw: RawRows) -> SideFeatures:
        for place in shared.subset.lists:
            field = self._encoder.fields.lists[place]
            for key in (f"ids/{field.name}", f"weights/{field.name}"):
                shared.lists[key] = raw.repeated(shared.lists[key], self._encoder.column_map.stored_name(field.column))
        return shared

    def _plan(self, varying: frozenset[str] | None) -> _Plan:
        """The plan for rows that differ only in the `varying` columns. None stands for all."""
        if plan := self._plans.get(varying):
            return plan
        encoder = self._encoder
        own = encoder.own_features.subset
        shared = FeatureSubset((), (), ()) if varying is None else self._independent_of(varying, own)
        for_shared_row = self._plain_steps(shared)
        if any(other_shared := shared.without(*(step.subset for step in for_shared_row))):
            for_shared_row.append(_Step(encoder, other_shared))
        for_each_row = self._plain_steps(own.without(shared))
        rest = encoder.with_column_map(own.without(shared, *(step.subset for step in for_each_row)))
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        plan = self._plans[varying] = _Plan(for_shared_row, for_each_row, rest)
        return plan

    def _independent_of(self, columns: frozenset[str], among: FeatureSubset) -> FeatureSubset:
        """The features that read none of the caller's `columns`, but for crosses, which are made last."""
        encoder = self._encoder

        def is_independent(feature: FeatureSubset) -> bool:
            return columns.isdisjoint(encoder.map_of(encoder.feature_columns(feature)).stored)

        singles = [at for at in among.singles if not encoder.fields.singles[at].config.cross]
        return FeatureSubset(
            tuple(at for at in among.dense if is_independent(FeatureSubset((at,), (), ()))),
            tuple(at for at in singles if is_independent(FeatureSubset((), (at,), ()))),
            tuple(at for at in among.lists if is_independent(FeatureSubset((), (), (at,)))),
        )

    def _plain_steps(self, among: FeatureSubset) -> list[_Step]:
        """The steps for those of the features that take a column of the caller as it stands."""
        encoder = self._encoder
        plain = encoder.column_map.plain_columns()
        dense = {at: encoder.features.dense.columns[at] for at in among.dense}
        singles = {at: encoder.fields.singles[at] for at in among.singles}
        numbers = {at: plain[name] for at, name in dense.items() if name in plain}
        ids = {
            at: plain[field.column]
            for at, field in singles.items()
            if field.column in plain
            and not (field.config.cross or field.id_mapper.reads_numbers)
            and field.id_mapper.spelling == "canonical"
        }
        return [kind(encoder, columns) for kind, columns in ((_PlainNumbers, numbers), (_PlainIds, ids)) if columns]


def _array_of(values: Sequence[Any] | None, data_type: pa.DataType) -> pa.Array | None:
    """The values as one array of a type, or None if they make none."""
    if values is None:
        return None
    try:
        array = pa.array(values, data_type)
    except _NOT_OF_THE_TYPE:
        return None
    return array if isinstance(array, pa.Array) else None


def _canonical_text(values: Sequence[Any] | None) -> pa.Array | None:
    """The `id_text` of text, integers and None. It is None if there is any other value, or one that is no id."""
    text = _array_of(values, _BINARY)
    if text is None and values is not None:
        text = _array_of([str(value) if type(value) is int else value for value in values], _BINARY)
    if text is None:
        return None
    if text.null_count:  # a null takes no bytes, so that it is the empty id once it is no longer marked
        text = pa.Array.from_buffers(_BINARY, len(text), [None, *text.buffers()[1:]])
    bad_cells: list[Problem] = []
    text = id_text(text, "", "canonical", bad_cells)
    return None if bad_cells else text
