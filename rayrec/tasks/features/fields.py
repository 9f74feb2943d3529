"""The id features of a click model, each with its table."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from rayrec.data.columns import cells
from rayrec.data.formats.base import fold
from rayrec.data.ids.config import Spelling
from rayrec.data.ids.hashing import hash_cells, key_cells
from rayrec.data.ids.integers import integer_text, is_printable
from rayrec.data.ids.spelling import id_text
from rayrec.data.ids.vocabulary import IdVocabulary
from rayrec.data.preparation import FittedState
from rayrec.data.rows import Problem
from rayrec.errors import did_you_mean
from rayrec.tasks.features.config import DEFAULT_ROWS, ClickFeatures, FieldConfig

UNKNOWN_ROW = 0
FIXED_TABLE_BITS = 32
"""Beside dynamic fields, the rows of the fixed table number t have the keys from (1 + t) << FIXED_TABLE_BITS on."""
_DEFAULT_HISTORY = 100


def keys_of(
    column: pa.Array, name: str, seed: int, spelling: Spelling = "canonical", problems: list[Problem] | None = None
) -> np.ndarray:
    """A 64-bit key for each cell, the same however its value is stored. See `id_text` for `problems`."""
    keys = np.empty(len(column), np.int64)
    key_cells(id_text(column, name, spelling, problems), seed, keys)
    return keys


@dataclass(frozen=True, eq=False)
class IdMapper:
    """Maps the cells of a field, and of the fields that name it as their `table`, to rows of that table."""

    owner: str
    """The name of the field whose config this follows."""
    config: FieldConfig
    seed: int
    spelling: Spelling
    fitted_state: np.ndarray | None = None
    """A vocabulary's keys from row 1 on, or the bounds of quantiles."""
    prefix: bytes = b""
    """Text that goes before each id when it is hashed, as in PaddleRec."""

    @property
    def needs_fitting(self) -> bool:
        """Whether it needs state that is fitted on the training data."""
        return self.config.ids == "vocabulary" or self.config.quantiles is not None

    @property
    def reads_numbers(self) -> bool:
        return self.config.ids in ("buckets", "integer")

    @property
    def num_rows(self) -> int:
        if self.config.ids == "vocabulary":
            return 1 + (0 if self.fitted_state is None else len(self.fitted_state))
        if self.config.ids == "buckets":
            return 1 + (self.config.quantiles or len(self.config.bounds) + 1)
        return self.config.rows or DEFAULT_ROWS

    def keys(self, column: pa.Array, name: str) -> np.ndarray:
        """The 64-bit key of each cell, as a vocabulary holds it."""
        return keys_of(column, name, self.seed, self.spelling)

    def write_ids(self, column: pa.Array, name: str, out: np.ndarray) -> list[Problem]:
        """Write the table row of each cell into `out`, and return the cells that have none."""
        if self.config.ids == "buckets":
            return self._write_buckets(column, name, out)
        if self.config.ids == "integer":
            return self._write_integers(column, name, out)
        problems: list[Problem] = []
        column = cells.plain(column)
        text = integer_text(column) if is_printable(column) else id_text(column, name, self.spelling, problems)
        self.write_text_ids(text, out)
        return problems

    def _write_buckets(self, column: pa.Array, name: str, out: np.ndarray) -> list[Problem]:
        values, problems = cells.numbers(column, name)
        bounds = self.config.bounds if self.fitted_state is None else self.fitted_state
        buckets = np.searchsorted(_rounded(bounds), _rounded(values), "right")
        out[:] = np.where(np.isnan(values), UNKNOWN_ROW, 1 + buckets)
        return problems

    def _write_integers(self, column: pa.Array, name: str, out: np.ndarray) -> list[Problem]:
        values, _ = cells.numbers(column, name)
        values = np.where(np.isnan(values) | (values == -1), UNKNOWN_ROW, values)
        wrong = (values < 0) | (values >= self.num_rows) | (values != np.floor(values))
        out[:] = np.where(wrong, UNKNOWN_ROW, values)
        complaint = f"is not a whole number below the {self.num_rows:,} rows of its table"
        return cells.problems(cells.plain(column), wrong, name, complaint)

    def write_text_ids(self, text: pa.Array, out: np.ndarray) -> None:
        """As `write_ids`, for the result of `id_text`."""
        if self.config.ids == "vocabulary":
            keys = np.empty(len(text), np.int64)
            key_cells(text, self.seed, keys)
            self.vocabulary.find(keys, out)
        elif self.config.ids == "dynamic":
            key_cells(text, self.seed, out)
        else:
            text = pc.binary_join_element_wise(self.prefix, text, b"") if self.prefix else text
            hash_cells(text, self.seed % 2**32, self.num_rows, out, trim=self.spelling == "verbatim")

    @cached_property
    def vocabulary(self) -> IdVocabulary:
        """The keys that have a row, which is their number. It is empty until it is fitted."""
        return IdVocabulary(np.zeros(0, np.int64) if self.fitted_state is None else self.fitted_state)


@dataclass(frozen=True, eq=False)
class Field:
    """One id feature: the column that it reads, how its cells become rows, and the table that has those rows."""

    name: str
    column: str
    config: FieldConfig
    id_mapper: IdMapper
    table: str  # the name of the first field that uses it
    place: int = 0  # of its entry in the config

    @property
    def max_length(self) -> int | None:
        """How many of the last ids of a list are kept, or None for all."""
        return self.config.max_length or (_DEFAULT_HISTORY if self.config.holds == "history" else None)


class Fields:
    """All the id features of a click model.

    Wherever fields lie side by side, `singles` come before `lists`, whatever their order in the config.
    """

    def __init__(self, features: ClickFeatures, fitted_state: FittedState) -> None:
        """Raise ValueError if the fields do not fit together."""
        by_name: dict[str, Field] = {}
        for field in [*_sparse_fields(features), *_named_fields(features, fitted_state)]:
            if by_name.setdefault(field.name, field) is not field:
                raise ValueError(f"features.fields: there are two fields named {field.name}")
        fields = [_with_its_table(field, by_name) for field in by_name.values()]
        self.singles = [field for field in fields if field.config.holds == "one"]
        self.lists = [field for field in fields if field.config.holds != "one"]
        self.single_places = {field.name: place for place, field in enumerate(self.singles)}
        self.all = [*self.singles, *self.lists]
        sizes = {field.table: field.id_mapper.num_rows for field in self.all}
        self.table_numbers = {name: number for number, name in enumerate(sizes)}
        self.is_dynamic = any(field.id_mapper.config.ids == "dynamic" for field in self.all)
        one_for_all = len(sizes) == 1 and not self.is_dynamic
        self.is_regular = not self.lists and (len(sizes) == len(self.all) or one_for_all)
        """Whether `ids` [rows, fields] can be looked up as it is."""


def _rounded(values: Any) -> np.ndarray:
    """The values with their fractions rounded to float32.

    Otherwise 0.7 from text and from TFRecord would fall on different sides of a bound of 0.7.
    """
    values = np.asarray(values, np.float64)
    return np.where(np.abs(values) < 2**24, values.clip(-(2**24), 2**24).astype(np.float32), values)


def _seed(name: str) -> int:
    """The hash seed of a field, so that equal ids in different fields get unrelated rows."""
    return xxhash.xxh64_intdigest(fold(name).encode())


def _sparse_fields(features: ClickFeatures) -> Iterator[Field]:
    """The fields of `features.sparse`, the short way to list columns of single ids."""
    sparse = features.sparse
    shares_one_table = sparse.shared and sparse.ids != "dynamic"
    for index, name in enumerate(sparse.columns):
        rows = sparse.rows[index % len(sparse.rows)]
        if sparse.ids == "paddlerec":
            config = FieldConfig.model_construct(ids="hashed", rows=rows)
            column_number = 1 + len(features.dense.columns) + index
            id_mapper = IdMapper(name, config, 0, "verbatim", prefix=b"%d" % column_number)
        else:
            config = FieldConfig.model_construct(ids=sparse.ids, rows=rows)
            id_mapper = IdMapper(name, config, _seed(name), features.spelling)
        yield Field(name, name, config, id_mapper, table=sparse.columns[0] if shares_one_table else name)


def _named_fields(features: ClickFeatures, fitted_state: FittedState) -> Iterator[Field]:
    """The fields of `features.fields`. An entry that lists several columns makes a field of each."""
    places = {entry: place for place, entry in enumerate(features.fields, 1)}
    listed = [column for config in features.fields.values() if len(config.columns) > 1 for column in config.columns]
    uses = Counter([*features.sparse.columns, *features.fields, *listed])
    for entry, config in sorted(features.fields.items()):
        spelling = config.spelling or features.spelling
        for column in config.columns or [entry]:
            if len(config.columns) < 2:
                name = entry
            elif uses[column] == 1:
                name = column
            else:
                name = f"{entry}/{column}"
            id_mapper = IdMapper(name, config, _seed(name), spelling, fitted_state.get(name))
            yield Field(name, column, config, id_mapper, table=name, place=places[entry])


def _with_its_table(field: Field, by_name: dict[str, Field]) -> Field:
    """The field with the mapper and the table of the one that its `table` names. Also checks what it crosses."""
    for part in filter(None, map(by_name.get, field.config.cross)):
        if part.config.cross or part.config.holds != "one":
            raise ValueError(f"features.fields.{field.name}.cross: {part.name} is itself a cross or a list")
    if (wanted := field.config.table) is None:
        return field
    owners = [name for name, other in by_name.items() if not (other.config.table or other.config.cross)]
    if wanted not in owners:
        hint = did_you_mean(wanted, owners)
        raise ValueError(f"features.fields.{field.name}.table: {wanted} is no field with a table of its own.{hint}")
    return replace(field, id_mapper=by_name[wanted].id_mapper, table=by_name[wanted].table)
