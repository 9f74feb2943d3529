"""A table of impressions into the arrays of a click model."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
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
from rayrec.data.rows import Columns, Kind, Problem, Purpose, Rows
from rayrec.errors import UserError, did_you_mean
from rayrec.tasks.click.features.columns import ColumnMap, Named, add_column
from rayrec.tasks.click.features.config import ClickFeatures, Label
from rayrec.tasks.click.features.fields import Field, Fields, keys_of

_COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le, "==": operator.eq}


@dataclass(frozen=True)
class ClickEncoder:
    """Gives `dense` [rows, width], `ids` [rows, single fields], and for each list Ragged `ids/NAME` and `weights/NAME`.

    But for prediction also `label`, and `label/NAME` for each further one. Where they are set, `weight`,
    `group` (evaluation) and `time`.
    """

    features: ClickFeatures
    purpose: Purpose = "train"
    fitted_state: FittedState = field(default_factory=dict)
    rename: Mapping[str, str] = field(default_factory=dict)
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
        """What a file without a header is taken to hold, whatever it is read for."""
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
        features = self.features
        rows: Rows = {}
        for number, label in enumerate(self._labels):
            rows[f"label/{label.name}" if number else "label"] = encode_label(named[label.column], label, problems)
        values = np.empty((len(features.dense.columns), len(table)))
        for index, name in enumerate(features.dense.columns):
            values[index], found = cells.numbers(named[name], name)
            problems += found
        with np.errstate(over="ignore"):
            rows["dense"] = features.dense.scaled(values, self.exact_dense)
        rows["ids"] = self._single_ids(named, len(table), problems)
        for each in self.fields.lists:
            rows[f"ids/{each.name}"], rows[f"weights/{each.name}"] = self._list_ids(each, named, problems)
        roles = {role: self._encode_role(role, named[name], name, problems) for role, name in self._roles.items()}
        rows |= {role: values for role, values in roles.items() if role in ("time", *_OWN_ROLES[self.purpose])}
        return rows, [each._replace(column=self.column_map.stored_name(each.column)) for each in problems]

    def _encode_role(self, role: str, column: pa.ChunkedArray, name: str, problems: list[Problem]) -> np.ndarray:
        if role == "group":
            return keys_of(column, name, 0, self.features.spelling, problems)
        return _weight(column, name, problems) if role == "weight" else _time(column, name, problems)

    def feature_columns(self) -> Columns:
        """What the model's inputs are made of, by the features' own names."""
        columns: Columns = dict.fromkeys(self.features.dense.columns, "number")
        by_name = {each.name for each in self.fields.singles}
        for each in sorted(self.fields.all, key=lambda each: each.place):
            for part in each.config.cross:
                if part not in by_name:
                    add_column(columns, part, "id")
            if each.config.holds != "one":
                add_column(columns, each.column, "ids")
            elif not each.config.cross:
                add_column(columns, each.column, "number" if each.id_mapper.reads_numbers else "id")
            if each.config.weights:
                add_column(columns, each.config.weights, "numbers")
        return columns

    @cached_property
    def _labels(self) -> list[Label]:
        return [] if self.purpose == "predict" else self.features.labels

    @cached_property
    def _roles(self) -> dict[str, str]:
        roles = _OWN_ROLES[self.purpose] if self.split_by is None else ("weight", "group", self.split_by)
        return {role: name for role in _ROLE_KINDS if role in roles and (name := getattr(self.features, role))}

    def _wanted(self) -> Columns:
        columns: Columns = {label.column: "label" for label in self._labels}
        for name, kind in self.feature_columns().items():
            add_column(columns, name, kind)
        for role, name in self._roles.items():
            add_column(columns, name, _ROLE_KINDS[role])
        return columns

    def _single_ids(self, named: Named, num_rows: int, problems: list[Problem]) -> np.ndarray:
        singles = self.fields.singles
        ids = np.empty((len(singles), num_rows), np.int64 if self.fields.is_dynamic else np.int32)
        by_name = {each.name: own for each, own in zip(singles, ids, strict=True)}
        for each in sorted(singles, key=lambda each: bool(each.config.cross)) if num_rows else ():
            if parts := each.config.cross:
                spelling = each.id_mapper.spelling
                keys = [
                    by_name[name] if name in by_name else keys_of(named[name], name, 0, spelling, problems)
                    for name in parts
                ]
                combine_keys(np.array(keys, np.int64), each.id_mapper.seed, each.id_mapper.num_rows, by_name[each.name])
            else:
                problems += each.id_mapper.write_ids(named[each.column], each.column, by_name[each.name])
        for each in singles if self.fields.is_dynamic else ():
            self._into_the_dynamic_table(each, by_name[each.name])
        return np.ascontiguousarray(ids.T)

    def id_lists(self, each: Field, named: Named, problems: list[Problem] | None = None) -> IdLists:
        """The cells of a bag or history."""
        column, separator = named[each.column], each.config.separator
        padding = self.features.padding if each.config.padding is None else each.config.padding
        read = read_id_lists(column, each.column, separator, each.id_mapper.spelling, padding, problems)
        if separator is None:
            check_separator_is_known(column, each.column, read)
        return read

    def listed_values(self, each: Field, named: Named) -> pa.Array:
        """All the ids in the cells of a bag or history, of rows that were encoded before."""
        read = self._as_checked.id_lists(each, named)
        return read.stored.filter(read.is_real)

    @cached_property
    def _as_checked(self) -> "ClickEncoder":
        """For a part of rows that have passed already: it might look padded where the whole did not."""
        if self.features.padding != AUTO:
            return self
        return replace(self, features=self.features.model_copy(update={"padding": None}))

    def _list_ids(self, each: Field, named: Named, problems: list[Problem]) -> tuple[Ragged, Ragged]:
        """The ids of a bag or history, and the weight of each in the pooled vector."""
        read = self.id_lists(each, named, problems)
        ids = np.empty(len(read.text), np.int64 if self.fields.is_dynamic else np.int32)
        if each.id_mapper.reads_numbers:
            numbers = read.stored if read.is_real.all() else pc.if_else(read.is_real, read.stored, None)
            problems += for_rows(each.id_mapper.write_ids(numbers, each.column, ids), read)
        else:
            each.id_mapper.write_text_ids(read.text, ids)
        if self.fields.is_dynamic:
            self._into_the_dynamic_table(each, ids)
        kept = read.is_real
        if each.max_length:
            counted = kept
            if each.id_mapper.spelling == "verbatim":  # models of format 1 count an empty value among the last ones
                counted = kept | (pc.binary_length(read.text).to_numpy() == 0)
            kept = kept & (_counted_after(counted, read.lengths) < each.max_length)
        rows = read.row_numbers()[kept]
        lengths, weights = (
            np.bincount(rows, minlength=len(read.lengths)),
            _list_weights(each, named, read, problems)[kept],
        )
        if each.config.pooling == "mean":
            weights = weights / lengths[rows].astype(np.float32)
        return Ragged.of_lengths(lengths, ids[kept]), Ragged.of_lengths(lengths, weights)

    def _into_the_dynamic_table(self, each: Field, ids: np.ndarray) -> None:
        if each.id_mapper.config.ids != "dynamic":
            ids += (1 + self.fields.table_numbers[each.table]) << 32


def _counted_after(counted: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For each value of some lists, how many `counted` ones follow it in its list."""
    before = np.concatenate([[0], np.cumsum(counted)])
    return np.repeat(before[np.cumsum(lengths)], lengths) - before[1:]


def _list_weights(each: Field, named: Named, read: IdLists, problems: list[Problem]) -> np.ndarray:
    """A weight for each value of a bag or history: from its column of weights, or else 1."""
    ones = np.ones(len(read.text), np.float32)
    if not (name := each.config.weights):
        return ones
    counts, numbers = split_cells(named[name], name, each.config.separator, each.id_mapper.spelling)
    given, wrong = Ragged.of_lengths(counts, cells.numbers(numbers, name)[0]), counts != read.lengths
    unusable = ~(np.abs(given.values) < np.finfo(np.float32).max)
    if not wrong.any():
        unusable &= read.is_real
    wrong[given.row_numbers()[unusable]] = True
    problems += cells.problems(cells.plain(named[name]), wrong, name, f"is not one number for each id of {each.column}")
    return ones if wrong.any() else given.values.astype(np.float32)


def encode_label(column: pa.ChunkedArray, label: Label, problems: list[Problem]) -> np.ndarray:
    if label.comparison is None:
        values, found = cells.labels(column, label.column)
    else:
        numbers = cells.numbers(column, label.column)[0]
        found = cells.problems(cells.plain(column), ~np.isfinite(numbers), label.column, "is not a number")
        # In float32, or 0.1 from a Parquet file and from text would fall on different sides.
        values = _COMPARISONS[label.comparison](numbers.astype(np.float32), np.float32(label.threshold))
    problems += found
    return values.astype(np.float32, copy=False)


def _weight(column: pa.ChunkedArray, name: str, problems: list[Problem]) -> np.ndarray:
    weights, found = cells.numbers(column, name)
    problems += found + cells.problems(cells.plain(column), ~(weights >= 0), name, "is not a weight of 0 or more")
    return weights.astype(np.float32)


def _time(column: pa.ChunkedArray, name: str, problems: list[Problem]) -> np.ndarray:
    seconds = times.seconds(cells.plain(column))
    problems += cells.problems(cells.plain(column), ~np.isfinite(seconds), name, times.NO_TIME)
    return seconds


_OWN_ROLES: dict[Purpose, tuple[str, ...]] = {"train": ("weight",), "evaluate": ("weight", "group"), "predict": ()}
_ROLE_KINDS: dict[str, Kind] = {"weight": "number", "group": "id", "time": "id"}
