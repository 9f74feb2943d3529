"""Encoding a table of impressions as the arrays of a click model."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec import plugins
from rayrec.data.columns import cells, times
from rayrec.data.columns.time_numbers import NumberReading
from rayrec.data.digest import digest
from rayrec.data.ids.config import AUTO
from rayrec.data.ids.hashing import combine_keys
from rayrec.data.ids.id_lists import IdLists, check_separator_is_known, for_rows, read_id_lists, split_cells
from rayrec.data.joins.encoder import JoiningEncoder
from rayrec.data.joins.index import gather_into
from rayrec.data.joins.joins import Joins
from rayrec.data.preparation import FittedState
from rayrec.data.ragged import Ragged
from rayrec.data.raw_rows import RawRows
from rayrec.data.rows import LABEL, TIME, WEIGHT, Columns, Kind, Problem, Purpose, Rows, take_rows
from rayrec.errors import UserError, did_you_mean
from rayrec.tasks.features.columns import ColumnMap, Named, add_column
from rayrec.tasks.features.config import ClickFeatures, DenseFeatures
from rayrec.tasks.features.fields import FIXED_TABLE_BITS, Field, Fields, keys_of
from rayrec.tasks.features.joined_columns import JoinedColumnMap, Matches
from rayrec.tasks.features.labels import Label, encode_label
from rayrec.tasks.features.raw_encoding import RawEncoding
from rayrec.tasks.features.side_features import FeatureSubset, SideFeatures, encode_side_table

# The columns that say something about a row but are no input of the model, by their keys in `features`.
_METADATA_KINDS: dict[str, Kind] = {WEIGHT: "number", "group": "id", TIME: "id"}
_METADATA_BY_PURPOSE: dict[Purpose, tuple[str, ...]] = {
    "train": (WEIGHT,),
    "evaluate": (WEIGHT, "group"),
    "predict": (),
}


class OwnFeatures(NamedTuple):
    """The features that are made of a table's own columns, and the map of those columns if any is needed."""

    subset: FeatureSubset
    column_map: ColumnMap | JoinedColumnMap | None


@dataclass(frozen=True)
class ClickEncoder(JoiningEncoder):
    """Encodes impressions as the arrays of a click model.

    - `dense` [rows, dense columns] and `ids` [rows, fields that hold one id];
    - for each bag or history, the Ragged `ids/NAME` and `weights/NAME`;
    - except for prediction, `label`, and `label/NAME` for each further label;
    - where the features name them: `weight`, `group` for evaluation, and `time` for a hold-out by time.
    """

    features: ClickFeatures
    purpose: Purpose = "train"
    fitted_state: FittedState = dataclasses.field(default_factory=dict)
    rename: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """From the features' names to those of one source of a mix."""
    split_by: Literal["random", "time"] | None = None
    """Set for both sides of a hold-out. They then read the same columns, so that they reject the same rows."""
    time_reading: NumberReading | None = None
    """How numbers in the column of times are read. It is set once the source is open."""
    exact_dense: bool = False
    """Gives `dense` as float64, for printing."""
    joins: Joins | None = None
    shown: tuple[str, ...] = ()
    """Columns of side tables that `with_shown_columns` adds to a table, as `predict --keep` asks."""

    def cache_key(self) -> str:
        return digest(replace(self, joins=None), self.joins and self.joins.cache_key())

    @cached_property
    def fields(self) -> Fields:
        return Fields(self.features, self.fitted_state)

    @property
    def id_type(self) -> type[np.integer]:
        return np.int64 if self.fields.is_dynamic else np.int32

    @property
    def columns(self) -> Columns:
        return dict(self.column_map.stored)

    @property
    def usual_columns(self) -> list[str]:
        """The columns that a file without a header is taken to hold, whatever it is read for."""
        return list(replace(self, purpose="train", split_by="time").columns)

    @property
    def transforms(self) -> list[plugins.Transform]:
        known = plugins.registry.transforms
        if unknown := next((name for name in self.features.transforms if name not in known), None):
            raise UserError(f"features.transforms: {unknown} is unknown.{did_you_mean(unknown, known) or plugins.HINT}")
        return [known[name] for name in self.features.transforms]

    @cached_property
    def column_map(self) -> ColumnMap | JoinedColumnMap:
        return self.map_of(self.wanted())

    def map_of(self, wanted: Columns) -> ColumnMap | JoinedColumnMap:
        """The map from the columns of a file to the `wanted` ones."""
        column_map = ColumnMap(wanted, self.features, self.rename, self.transforms)
        if self.joins is None:
            return column_map
        return JoinedColumnMap(column_map, self.joins, self.features.constants, self.rename)

    def encode(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        return self.encode_own(self.own_features, table, len(table), [], [])

    def encode_raw(self, raw: RawRows) -> tuple[Rows, list[Problem]]:
        if self.purpose != "predict" or self.features.constants or not raw.num_rows:
            return self.encode(raw.table(self.columns))
        return self._raw_encoding(raw)

    @cached_property
    def _raw_encoding(self) -> RawEncoding:
        return RawEncoding(self)

    def encode_own(
        self, own: OwnFeatures, table: pa.Table, num_rows: int, parts: Sequence[SideFeatures], problems: list[Problem]
    ) -> tuple[Rows, list[Problem]]:
        """`encode`, where only the `own` features are made of the table, and the others are in side tables or `parts`.

        The dense values and single ids of a part have either `num_rows` rows, or one for all.
        """
        matches = self.matches(table, problems) if self.side_features else {}
        named: Named = {}
        if isinstance(own.column_map, JoinedColumnMap):
            named, map_problems = own.column_map.apply(table, matches)
            problems += map_problems
        elif own.column_map:
            named, map_problems = own.column_map.apply(table)
            problems += map_problems
        rows: Rows = {}
        for number, label in enumerate(self._labels):
            key = LABEL if number == 0 else f"{LABEL}/{label.name}"
            rows[key] = encode_label(named[label.column], label, problems)
        rows["dense"] = self._all_dense_inputs(own.subset.dense, named, num_rows, matches, parts, problems)
        rows["ids"] = self._single_ids(own.subset.singles, named, num_rows, matches, parts, problems)
        lists = self.list_arrays(own.subset.lists, named, problems)
        for part in parts:
            lists |= part.lists
        for name, side in self.side_features.items():
            lists |= take_rows(side.lists, matches[name])
        for field in self.fields.lists:  # in this order, since the hash of a row depends on it
            rows |= {key: lists[key] for key in (f"ids/{field.name}", f"weights/{field.name}")}
        for key, name in self.metadata_columns.items():
            values = self.encode_metadata(key, named[name], name, problems)
            if key == TIME or key in _METADATA_BY_PURPOSE[self.purpose]:  # any other is read only to be checked
                rows[key] = values
        return rows, [problem._replace(column=self.column_map.stored_name(problem.column)) for problem in problems]

    def matches(self, table: pa.Table, problems: list[Problem] | None = None) -> Matches:
        """For each side table that is used, the row of it that each row of `table` names."""
        if not isinstance(self.column_map, JoinedColumnMap):
            return {}
        return self.column_map.matches(table, [] if problems is None else problems)

    def loaded(self) -> Self:
        for name in self.side_features:
            assert self.joins
            _ = self.joins.tables[name].index
        return self

    def with_shown_columns(self, table: pa.Table) -> pa.Table:
        for name in self.shown:
            assert self.joins
            side, column = self.joins.origin_of(name)
            table = table.append_column(name, self.joins.tables[side].take(column, self.matches(table)[side]))
        return table

    @cached_property
    def side_features(self) -> dict[str, SideFeatures]:
        """By side table, the features that are encoded once for each of its rows."""
        if self.joins is None or not isinstance(self.column_map, JoinedColumnMap):
            return {}
        return {name: encode_side_table(self, self.joins.tables[name]) for name in self.column_map.keys}

    @cached_property
    def own_features(self) -> OwnFeatures:
        """The features that are encoded for each impression."""
        if self.joins is None:
            return OwnFeatures(self._all_features, self.column_map)
        return self.with_column_map(self._all_features.without(*(side.subset for side in self.side_features.values())))

    def with_column_map(self, subset: FeatureSubset) -> OwnFeatures:
        """Some features, with the map of the columns that they and the side tables need."""
        wanted: Columns = {}
        for name in self.side_features:
            assert self.joins
            wanted[self.joins.descriptions[name].key] = "id"
        wanted |= self.wanted(subset)
        return OwnFeatures(subset, self.map_of(wanted) if wanted else None)

    @property
    def _all_features(self) -> FeatureSubset:
        counts = len(self.features.dense.columns), len(self.fields.singles), len(self.fields.lists)
        return FeatureSubset(*(tuple(range(count)) for count in counts))

    def dense_inputs(self, places: Sequence[int], named: Named, num_rows: int, problems: list[Problem]) -> np.ndarray:
        """The inputs that the dense columns at `places` give, as [rows, inputs]."""
        dense = self.dense_section(places)
        values = np.empty((len(dense.columns), num_rows))
        for index, name in enumerate(dense.columns):
            values[index], column_problems = cells.numbers(named[name], name)
            problems += column_problems
        with np.errstate(over="ignore"):
            return dense.scaled(values, self.exact_dense)

    def dense_section(self, places: Sequence[int]) -> DenseFeatures:
        """`features.dense` with only the columns at the ascending `places`."""
        dense = self.features.dense
        return _some_dense_columns(dense, places) if len(places) < len(dense.columns) else dense

    def dense_places(self, places: Sequence[int]) -> np.ndarray:
        """Where the result of `dense_inputs` lies among all the dense inputs."""
        dense = self.features.dense
        flags = [len(dense.columns) + at for at in places] if dense.flag_missing else []
        return np.array([*places, *flags], np.intp)

    def _all_dense_inputs(
        self,
        own_places: Sequence[int],
        named: Named,
        num_rows: int,
        matches: Matches,
        parts: Sequence[SideFeatures],
        problems: list[Problem],
    ) -> np.ndarray:
        dense = self.features.dense
        if len(own_places) == len(dense.columns):
            return self.dense_inputs(own_places, named, num_rows, problems)
        inputs = np.empty((num_rows, dense.width), np.float64 if self.exact_dense else np.float32)
        if own_places:
            inputs[:, self.dense_places(own_places)] = self.dense_inputs(own_places, named, num_rows, problems)
        for part in parts:
            if part.subset.dense:
                inputs[:, part.dense_places] = part.dense
        for name, side in self.side_features.items():
            gather_into(inputs, side.dense_places, side.dense, matches[name])
        return inputs

    def encode_metadata(self, key: str, column: pa.ChunkedArray, name: str, problems: list[Problem]) -> np.ndarray:
        if key == WEIGHT:
            return _weight(column, name, problems)
        if key == TIME:
            return encode_times(column, name, problems, self.time_reading)
        return keys_of(column, name, 0, self.features.spelling, problems)

    def feature_columns(self, subset: FeatureSubset | None = None) -> Columns:
        """The columns that the model's inputs, or some of them, are made of, by the names that the features use."""
        dense, singles, lists = subset or self._all_features
        columns: Columns = {self.features.dense.columns[at]: "number" for at in dense}
        field_names = {field.name for field in self.fields.singles}
        fields = [*(self.fields.singles[at] for at in singles), *(self.fields.lists[at] for at in lists)]
        for field in sorted(fields, key=lambda field: field.place):
            for part in field.config.cross:
                if part not in field_names:
                    add_column(columns, part, "id")
            if field.config.holds != "one":
                add_column(columns, field.column, "ids")
            elif not field.config.cross:
                add_column(columns, field.column, "number" if field.id_mapper.reads_numbers else "id")
            if field.config.weights:
                add_column(columns, field.config.weights, "numbers")
        return columns

    @cached_property
    def _labels(self) -> list[Label]:
        return [] if self.purpose == "predict" else self.features.labels

    @cached_property
    def metadata_columns(self) -> dict[str, str]:
        """The columns of weights, groups and times that are read, by the key of each."""
        keys = _METADATA_BY_PURPOSE[self.purpose] if self.split_by is None else (WEIGHT, "group", self.split_by)
        return {key: name for key in _METADATA_KINDS if key in keys and (name := getattr(self.features, key))}

    def wanted(self, subset: FeatureSubset | None = None) -> Columns:
        """Every column that is needed for the features or a subset, in the order of a file without a header."""
        columns: Columns = {label.column: "label" for label in self._labels}
        for name, kind in self.feature_columns(subset).items():
            add_column(columns, name, kind)
        for key, name in self.metadata_columns.items():
            add_column(columns, name, _METADATA_KINDS[key])
        return columns

    def _single_ids(
        self,
        own_places: Sequence[int],
        named: Named,
        num_rows: int,
        matches: Matches,
        parts: Sequence[SideFeatures],
        problems: list[Problem],
    ) -> np.ndarray:
        """The table rows of the fields that hold one id, as [rows, fields]."""
        singles = self.fields.singles
        ids = np.empty((len(singles), num_rows), self.id_type)
        if num_rows == 0:
            return np.ascontiguousarray(ids.T)
        for place in own_places:
            field = singles[place]
            if not field.config.cross:
                problems += field.id_mapper.write_ids(named[field.column], field.column, ids[place])
        for part in parts:
            if part.subset.singles:
                ids[part.single_places] = part.ids.T
        for name, side in self.side_features.items():
            gather_into(ids.T, side.single_places, side.ids, matches[name])
        places = self.fields.single_places
        for place in own_places:  # crosses come second, as they are made of other fields' ids
            if cross := singles[place].config.cross:
                mapper = singles[place].id_mapper
                keys = [
                    ids[places[name]] if name in places else keys_of(named[name], name, 0, mapper.spelling, problems)
                    for name in cross
                ]
                combine_keys(np.array(keys, np.int64), mapper.seed, mapper.num_rows, ids[place])
        if self.fields.is_dynamic:
            for field, field_ids in zip(singles, ids, strict=True):
                self._into_the_dynamic_table(field, field_ids)
        return np.ascontiguousarray(ids.T)

    def list_arrays(self, places: Sequence[int], named: Named, problems: list[Problem]) -> Rows:
        """The ids and weights of the bags and histories at `places`."""
        arrays: Rows = {}
        for field in (self.fields.lists[at] for at in places):
            arrays[f"ids/{field.name}"], arrays[f"weights/{field.name}"] = self._list_ids(field, named, problems)
        return arrays

    def id_lists(self, field: Field, named: Named, problems: list[Problem] | None = None) -> IdLists:
        """Split the cells of a bag or history into their ids."""
        column = named[field.column]
        separator = field.config.separator
        padding = self.features.padding if field.config.padding is None else field.config.padding
        lists = read_id_lists(column, field.column, separator, field.id_mapper.spelling, padding, problems)
        if separator is None:
            check_separator_is_known(column, field.column, lists)
        return lists

    def listed_values(self, field: Field, named: Named) -> pa.Array:
        """All the ids in the cells of a bag or history, of rows that were encoded before."""
        lists = self._as_checked.id_lists(field, named)
        return lists.stored.filter(lists.is_real)

    @cached_property
    def _as_checked(self) -> "ClickEncoder":
        """This encoder without the check for padding, for a part of rows that have passed it as a whole."""
        if self.features.padding != AUTO:
            return self
        return replace(self, features=self.features.model_copy(update={"padding": None}))

    def _list_ids(self, field: Field, named: Named, problems: list[Problem]) -> tuple[Ragged, Ragged]:
        """The ids of a bag or history, and the weight of each in the pooled vector."""
        lists = self.id_lists(field, named, problems)
        ids = np.empty(len(lists.text), self.id_type)
        if field.id_mapper.reads_numbers:
            numbers = lists.stored if lists.is_real.all() else pc.if_else(lists.is_real, lists.stored, None)
            problems += for_rows(field.id_mapper.write_ids(numbers, field.column, ids), lists)
        else:
            field.id_mapper.write_text_ids(lists.text, ids)
        if self.fields.is_dynamic:
            self._into_the_dynamic_table(field, ids)
        kept = lists.is_real
        if field.max_length and lists.lengths.max(initial=0) > field.max_length:
            counted = kept
            if field.id_mapper.spelling == "verbatim":  # models of format 1 count an empty value among the last ones
                counted = kept | (pc.binary_length(lists.text).to_numpy() == 0)
            kept = kept & (_counted_after(counted, lists.lengths) < field.max_length)
        lengths = lists.lengths
        weights = _list_weights(field, named, lists, problems)
        if not kept.all():
            places = np.flatnonzero(kept)
            lengths = np.diff(places.searchsorted(np.cumsum(lengths)), prepend=0)
            ids, weights = ids[places], weights[places]
        if field.config.pooling == "mean":
            weights /= np.repeat(lengths.astype(np.float32), lengths)
        return Ragged.of_lengths(lengths, ids), Ragged.of_lengths(lengths, weights)

    def _into_the_dynamic_table(self, field: Field, ids: np.ndarray) -> None:
        """Move the ids of a field of fixed size to a range of their own among the dynamic table's keys."""
        if field.id_mapper.config.ids != "dynamic":
            ids += (1 + self.fields.table_numbers[field.table]) << FIXED_TABLE_BITS


def _some_dense_columns(dense: DenseFeatures, places: Sequence[int]) -> DenseFeatures:
    """The section with only the columns at `places`. A `min` or `max` of one value is that of every column."""
    lists: dict[str, Sequence[object]] = {"columns": dense.columns, "min": dense.min, "max": dense.max}
    return dense.model_copy(update={key: [values[at % len(values)] for at in places] for key, values in lists.items()})


def _counted_after(counted: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For each value of some lists, how many `counted` ones follow it in its list."""
    before = np.concatenate([[0], np.cumsum(counted)])
    return np.repeat(before[np.cumsum(lengths)], lengths) - before[1:]


def _list_weights(field: Field, named: Named, lists: IdLists, problems: list[Problem]) -> np.ndarray:
    """A weight for each value of a bag or history: from its column of weights, or else 1."""
    ones = np.ones(len(lists.text), np.float32)
    if not (name := field.config.weights):
        return ones
    counts, numbers = split_cells(named[name], name, field.config.separator, field.id_mapper.spelling)
    given = Ragged.of_lengths(counts, cells.numbers(numbers, name)[0])
    wrong = counts != lists.lengths
    unusable = ~(np.abs(given.values) < np.finfo(np.float32).max)
    if not wrong.any():
        unusable &= lists.is_real
    wrong[given.row_numbers()[unusable]] = True
    problems += cells.problems(
        cells.plain(named[name]), wrong, name, f"is not one number for each id of {field.column}"
    )
    return ones if wrong.any() else given.values.astype(np.float32)


def _weight(column: pa.ChunkedArray, name: str, problems: list[Problem]) -> np.ndarray:
    weights, number_problems = cells.numbers(column, name)
    problems += number_problems + cells.problems(
        cells.plain(column), ~(weights >= 0), name, "is not a weight of 0 or more"
    )
    return weights.astype(np.float32)


def encode_times(
    column: pa.ChunkedArray, name: str, problems: list[Problem], reading: NumberReading | None = None
) -> np.ndarray:
    """Each cell's time in seconds. Cells that hold none are added to `problems`."""
    seconds = times.seconds(column, reading=reading)
    problems += cells.problems(cells.plain(column), ~np.isfinite(seconds), name, times.NO_TIME)
    return seconds
