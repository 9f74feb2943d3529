"""The `features` section of a click model."""

import re
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    PositiveInt,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from rayrec.data.config import Constants
from rayrec.data.ids.config import IdSettings, Padding, Spelling
from rayrec.settings import PLACES, ColumnNames, Settings, as_list, expand_ranges

DEFAULT_ROWS = 100_003
_TableRows = Annotated[int, Field(gt=0, lt=2**31)]
_PerColumn = BeforeValidator(as_list)


def _check_per_column(name: str, values: list, columns: list[str]) -> None:
    if len(values) not in (1, len(columns)):
        raise ValueError(f"{name} has {len(values)} values for {len(columns)} columns; give one, or one for each")


class DenseFeatures(Settings):
    columns: ColumnNames = expand_ranges("I1..I13")
    """Numeric columns. `I1..I13` stands for thirteen names, and `v[0..12]` for thirteen places of the vector `v`."""
    scale: Literal["log", "minmax", "none"] = "log"
    """`log` is sign(x) ln(1 + abs(x)); `minmax` is (x - min) / (max - min), unclipped. A missing value gives 0."""
    min: Annotated[list[float], _PerColumn] = [0]
    """For `minmax`: one value, or one for each column."""
    max: Annotated[list[float], _PerColumn] = [1]
    """As `min`."""
    flag_missing: bool = False
    """Add an input for each column that is 1 where the value is missing."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_per_column("min", self.min, self.columns)
        _check_per_column("max", self.max, self.columns)
        if np.any(np.array(self.max) <= np.array(self.min)):
            raise ValueError("each max must be above its min")
        return self

    @property
    def width(self) -> int:
        return len(self.columns) * (2 if self.flag_missing else 1)

    def scaled(self, values: np.ndarray, exact: bool = False) -> np.ndarray:
        """[columns, rows] with NaN for missing values -> [rows, width], as float64 if `exact` or else float32."""
        missing = np.isnan(values)
        if self.scale == "minmax":
            low, high = np.array(self.min)[:, None], np.array(self.max)[:, None]
            values = (values - low) / (high - low)
        result = values.astype(np.float64 if exact else np.float32)
        result.view(f"i{result.itemsize}")[...] *= ~missing  # unlike a masked write, this does not branch on every cell
        if self.scale == "log":
            result = np.copysign(np.log1p(np.abs(result)), result)
        return np.ascontiguousarray((np.concatenate([result, missing]) if self.flag_missing else result).T)


class SparseFeatures(Settings):
    columns: ColumnNames = expand_ranges("C1..C26")
    """Id columns, of any type. An empty cell is an id like any other."""
    ids: Literal["hashed", "paddlerec", "dynamic", "integer"] = "hashed"
    """`hashed` into `rows` rows, or as PaddleRec's reader does; `dynamic` gives every id a row; an `integer` is one."""
    rows: Annotated[list[_TableRows], _PerColumn] = [DEFAULT_ROWS]
    """Rows of each field's table: one value, or one for each column."""
    shared: bool = False
    """One table for all these fields."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_per_column("rows", self.rows, self.columns)
        if self.shared and len(self.rows) > 1:
            raise ValueError("a shared table takes one value for rows")
        return self


class FieldConfig(Settings):
    columns: ColumnNames = []
    """By default the column of the field's name. Several give a field each, named `COLUMN`, or
    `NAME/COLUMN` where that would be ambiguous."""
    ids: Literal["hashed", "vocabulary", "integer", "buckets", "dynamic"] = "hashed"
    """How a cell becomes a row of the field's table."""
    rows: _TableRows | None = None
    """The table's size: by default 100,003 if `hashed`, and no limit for a `vocabulary`. `integer` needs it."""
    min_count: PositiveInt = 1
    """Rarer ids stay out of a `vocabulary`, and share row 0 with unknown ones."""
    bounds: Annotated[list[float], Field(max_length=10_000)] = []
    """Of `buckets`, ascending. A bound belongs to the bucket above it."""
    quantiles: Annotated[int, Field(ge=2, le=10_000)] | None = None
    """In place of `bounds`: this many buckets, with equal shares of the training rows."""
    cross: ColumnNames = []
    """Columns, or other fields, whose combination is hashed."""
    table: str | None = None
    """Another field, whose table and ids this one uses."""
    holds: Literal["one", "bag", "history"] = "one"
    """What a cell holds: one id, a bag of them, or a history with the oldest first."""
    separator: Annotated[str, Field(min_length=1)] | None = None
    """Between the ids of a bag or history that is stored as text."""
    weights: str | None = None
    """A column with a number for each id of the bag or history."""
    pooling: Literal["mean", "sum"] = "mean"
    """How the weighted rows of a bag or history become one vector."""
    max_length: Annotated[PositiveInt, Field(le=10_000)] | None = None
    """Keep only the last so many ids: by default 100 of a history, and all of a bag."""
    padding: Padding = None
    """The id that fills up this field's lists, in place of `features.padding`."""
    spelling: Spelling | None = None
    """For this field's ids, in place of `features.spelling`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        has_buckets, is_list = self.ids == "buckets", self.holds != "one"
        faults = {
            "ids: buckets needs either bounds or quantiles": has_buckets and bool(self.bounds) == bool(self.quantiles),
            "bounds and quantiles need ids: buckets": not has_buckets and (self.bounds or self.quantiles),
            "bounds must ascend": (np.diff(self.bounds) <= 0).any(),
            "ids: integer needs rows": self.ids == "integer" and not self.rows,
            f"ids: {self.ids} takes no rows": self.rows and self.ids in ("buckets", "dynamic"),
            "min_count needs ids: vocabulary": self.min_count > 1 and self.ids != "vocabulary",
            "a cross takes two parts or more, hashed, and no columns, table or list": self.cross
            and (len(self.cross) < 2 or self.ids != "hashed" or self.columns or self.table or is_list),
            "ids and rows belong to the field that table names": self.table and (self.ids != "hashed" or self.rows),
            "spelling belongs to the field that table names": self.table and self.spelling,
            "separator, weights and max_length need holds: bag or history": not is_list
            and (self.separator or self.weights or self.max_length),
            "padding needs holds: bag or history": not is_list and self.padding is not None,
        }
        if fault := next((text for text, found in faults.items() if found), None):
            raise ValueError(fault)
        return self

    @model_serializer(mode="wrap")
    def _in_brief(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if value not in (None, [])}


class Label(NamedTuple):
    """`click`, or `rating>=4`."""

    name: str
    column: str
    comparison: str | None
    threshold: float

    @classmethod
    def of(cls, name: str) -> "Label":
        found = re.fullmatch(r"(.+?)\s*([<>]=?|==)\s*(-?\d+\.?\d*)", name)
        return cls(name, found[1], found[2], float(found[3])) if found else cls(name, name, None, 0)


class ClickFeatures(IdSettings):
    label: str | Annotated[list[str], Field(min_length=1)] = "label"
    """A column of 0/1, -1/1 or false/true, or a threshold as in `rating>=4`. Several for `mmoe`."""
    dense: DenseFeatures = DenseFeatures()
    sparse: SparseFeatures = SparseFeatures()
    fields: dict[Annotated[str, Field(pattern=r"^[^.]+$")], FieldConfig] = {}
    """Further id features, by name. With these, `dense` and `sparse` have no columns but those that you name."""
    weight: str | None = None
    """A column that multiplies each row's loss in training."""
    group: str | None = None
    """A column, such as the user, within which `gauc` is measured."""
    time: str | None = None
    """The column of dates or Unix times for `data.valid=after:TIME`."""
    constants: Constants = {}
    """Columns that are not read but have this value in every row."""
    vectors: ColumnNames = []
    """Columns of which `NAME[3]` is one place. A range, as in `NAME[0..3]`, adds its column by itself."""
    transforms: Annotated[list[str], _PerColumn] = []
    """Functions of yours, from `code`, that make columns from others."""

    @model_validator(mode="before")
    @classmethod
    def _with_vectors(cls, given: Any) -> Any:
        """Otherwise `v[3]` is a name like any other."""
        if not isinstance(given, dict):
            return given
        ranged = [found[1][:-1] for text in _texts_in(given) if (found := re.fullmatch(PLACES, text))]
        return given | {"vectors": list(dict.fromkeys([*expand_ranges(given.get("vectors")), *ranged]))}

    @model_validator(mode="before")
    @classmethod
    def _without_default_columns(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(given.get("fields"), dict) or not given["fields"]:
            return given
        sections = {name: given.get(name, {}) for name in ("dense", "sparse")}
        return given | {name: {"columns": []} | each for name, each in sections.items() if isinstance(each, dict)}

    @model_validator(mode="after")
    def _check(self) -> Self:
        labels = list(dict.fromkeys(label.column for label in self.labels))
        names = [*labels, *self.dense.columns, *self.sparse.columns]
        if len(set(names)) < len(names):
            raise ValueError(f"column {next(name for name in names if names.count(name) > 1)} is named twice")
        if not self.sparse.columns and not self.fields:
            raise ValueError("a click model needs an id feature, in sparse.columns or in fields")
        return self

    @property
    def labels(self) -> list[Label]:
        return [Label.of(name) for name in as_list(self.label)]


def _texts_in(value: Any) -> list[str]:
    if isinstance(value, dict | list | tuple):
        return [text for each in (value.values() if isinstance(value, dict) else value) for text in _texts_in(each)]
    return [value] if isinstance(value, str) else []
