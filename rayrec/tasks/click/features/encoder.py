"""Encoding a table of impressions as the arrays of a click model."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec import plugins
from rayrec.data.columns import cells, times
from rayrec.data.digest import digest
from rayrec.data.ids.config import AUTO
from rayrec.data.ids.hashing import combine_keys
from rayrec.data.ids.id_lists import IdLists, check_separator_is_known, for_rows, read_id_lists, split_cells
from rayrec.data.preparation import FittedState
from rayrec.data.ragged import Ragged
from rayrec.data.rows import LABEL, TIME, WEIGHT, Columns, Kind, Problem, Purpose, Rows
from rayrec.errors import UserError, did_you_mean
from rayrec.tasks.click.features.columns import ColumnMap, Named, add_column
from rayrec.tasks.click.features.config import ClickFeatures
from rayrec.tasks.click.features.fields import Field, Fields, keys_of
from rayrec.tasks.click.features.labels import Label, encode_label

# The columns that say something about a row but are no input of the model, by their keys in `features`.
_METADATA_KINDS: dict[str, Kind] = {WEIGHT: "number", "group": "id", TIME: "id"}
_METADATA_BY_PURPOSE: dict[Purpose, tuple[str, ...]] = {
    "train": (WEIGHT,),
    "evaluate": (WEIGHT, "group"),
    "predict": (),
}


@dataclass(frozen=True)
class ClickEncoder:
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
    exact_dense: bool = False
    """Gives `dense` as float64, for printing."""

    def cache_key(self) -> str:
        return digest(self)

    @cached_property
    def fields(self) -> Fields:
        return Fields(self.features, self.fitted_state)

    @property
    def columns(self) -> Columns:
        return dict(self.column_map.stored)

    @property
    def usual_columns(self) -> list[str]:
        """The columns that a file without a header is taken to hold, whatever it is read for."""
        return list(replace(self, purpose="train", split_by="time").columns)

    @cached_property
    def column_map(self) -> ColumnMap:
        known = plugins.registry.transforms
        if unknown := next((name for name in self.features.transforms if name not in known), None):
            raise UserError(f"features.transforms: {unknown} is unknown.{did_you_mean(unknown, known) or plugins.HINT}")
        transforms = [known[name] for name in self.features.transforms]
        return ColumnMap(self._wanted(), self.features, self.rename, transforms)

    def encode(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        named, problems = self.column_map.apply(table)
        rows: Rows = {}
        for number, label in enumerate(self._labels):
            key = LABEL if number == 0 else f"{LABEL}/{label.name}"
            rows[key] = encode_label(named[label.column], label, problems)
        rows["dense"] = self._dense(named, len(table), problems)
        rows["ids"] = self._single_ids(named, len(table), problems)
        for field in self.fields.lists:
            rows[f"ids/{field.name}"], rows[f"weights/{field.name}"] = self._list_ids(field, named, problems)
        for key, name in self._metadata_columns.items():
            values = self._encode_metadata(key, named[name], name, problems)
            if key == TIME or key in _METADATA_BY_PURPOSE[self.purpose]:  # any other is read only to be checked
                rows[key] = values
        return rows, [problem._replace(column=self.column_map.stored_name(problem.column)) for problem in problems]

    def _dense(self, named: Named, num_rows: int, problems: list[Problem]) -> np.ndarray:
        dense = self.features.dense
        values = np.empty((len(dense.columns), num_rows))
        for index, name in enumerate(dense.columns):
            values[index], column_problems = cells.numbers(named[name], name)
            problems += column_problems
        with np.errstate(over="ignore"):
            return dense.scaled(values, self.exact_dense)

    def _encode_metadata(self, key: str, column: pa.ChunkedArray, name: str, problems: list[Problem]) -> np.ndarray:
        if key == WEIGHT:
            return _weight(column, name, problems)
        if key == TIME:
            return _time(column, name, problems)
        return keys_of(column, name, 0, self.features.spelling, problems)

    def feature_columns(self) -> Columns:
        """The columns that the model's inputs are made of, by the names that the features use."""
        columns: Columns = dict.fromkeys(self.features.dense.columns, "number")
        field_names = {field.name for field in self.fields.singles}
        for field in sorted(self.fields.all, key=lambda field: field.place):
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
    def _metadata_columns(self) -> dict[str, str]:
        """The columns of weights, groups and times that are read, by the key of each."""
        keys = _METADATA_BY_PURPOSE[self.purpose] if self.split_by is None else (WEIGHT, "group", self.split_by)
        return {key: name for key in _METADATA_KINDS if key in keys and (name := getattr(self.features, key))}

    def _wanted(self) -> Columns:
        """Every column that is needed, in the order of a file without a header."""
        columns: Columns = {label.column: "label" for label in self._labels}
        for name, kind in self.feature_columns().items():
            add_column(columns, name, kind)
        for key, name in self._metadata_columns.items():
            add_column(columns, name, _METADATA_KINDS[key])
        return columns

    def _single_ids(self, named: Named, num_rows: int, problems: list[Problem]) -> np.ndarray:
        """The table rows of the fields that hold one id, as [rows, fields]."""
        singles = self.fields.singles
        ids = np.empty((len(singles), num_rows), np.int64 if self.fields.is_dynamic else np.int32)
        if num_rows == 0:
            return np.ascontiguousarray(ids.T)
        by_name = {field.name: field_ids for field, field_ids in zip(singles, ids, strict=True)}
        for field in singles:
            if not field.config.cross:
                problems += field.id_mapper.write_ids(named[field.column], field.column, by_name[field.name])
        for field in singles:  # crosses come second, as they are made of other fields' ids
            if field.config.cross:
                mapper = field.id_mapper
                keys = [
                    by_name[name] if name in by_name else keys_of(named[name], name, 0, mapper.spelling, problems)
                    for name in field.config.cross
                ]
                combine_keys(np.array(keys, np.int64), mapper.seed, mapper.num_rows, by_name[field.name])
        if self.fields.is_dynamic:
            for field in singles:
                self._into_the_dynamic_table(field, by_name[field.name])
        return np.ascontiguousarray(ids.T)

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
        ids = np.empty(len(lists.text), np.int64 if self.fields.is_dynamic else np.int32)
        if field.id_mapper.reads_numbers:
            numbers = lists.stored if lists.is_real.all() else pc.if_else(lists.is_real, lists.stored, None)
            problems += for_rows(field.id_mapper.write_ids(numbers, field.column, ids), lists)
        else:
            field.id_mapper.write_text_ids(lists.text, ids)
        if self.fields.is_dynamic:
            self._into_the_dynamic_table(field, ids)
        kept = lists.is_real
        if field.max_length:
            counted = kept
            if field.id_mapper.spelling == "verbatim":  # models of format 1 count an empty value among the last ones
                counted = kept | (pc.binary_length(lists.text).to_numpy() == 0)
            kept = kept & (_counted_after(counted, lists.lengths) < field.max_length)
        rows = lists.row_numbers()[kept]
        lengths = np.bincount(rows, minlength=len(lists.lengths))
        weights = _list_weights(field, named, lists, problems)[kept]
        if field.config.pooling == "mean":
            weights = weights / lengths[rows].astype(np.float32)
        return Ragged.of_lengths(lengths, ids[kept]), Ragged.of_lengths(lengths, weights)

    def _into_the_dynamic_table(self, field: Field, ids: np.ndarray) -> None:
        """Move the ids of a field of fixed size to a range of their own among the dynamic table's keys."""
        if field.id_mapper.config.ids != "dynamic":
            ids += (1 + self.fields.table_numbers[field.table]) << 32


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


def _time(column: pa.ChunkedArray, name: str, problems: list[Problem]) -> np.ndarray:
    seconds = times.seconds(cells.plain(column))
    problems += cells.problems(cells.plain(column), ~np.isfinite(seconds), name, times.NO_TIME)
    return seconds
