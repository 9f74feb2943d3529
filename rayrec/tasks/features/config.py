"""The `features` section of a click model."""

import re
from itertools import cycle
from typing import Annotated, Any, Literal, Self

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
from rayrec.key_policy import FREE_ON_RESUME, FREE_ON_WARM_START, FREE_WHEN_SCORING
from rayrec.settings import VECTOR_RANGE, ColumnNames, Settings, as_list, expand_ranges
from rayrec.tasks.features.labels import Label, ObjectiveName

DEFAULT_ROWS = 100_003
_TableRows = Annotated[int, Field(gt=0, lt=2**31)]
_LabelWeight = Annotated[float, Field(ge=0, le=1e6)]
_PerColumn = BeforeValidator(as_list)


def _check_per_column(name: str, values: list, columns: list[str], what: str = "columns") -> None:
    if len(values) not in (1, len(columns)):
        raise ValueError(f"{name} has {len(values)} values for {len(columns)} {what}; give one, or one for each")


class DenseFeatures(Settings):
    """The `features.dense` section: numeric columns and their scaling."""

    columns: Annotated[ColumnNames, FREE_ON_WARM_START] = expand_ranges("I1..I13")
    """The numeric columns. `I1..I13` stands for thirteen names, and `v[0..12]` for thirteen elements of the vector
    `v`."""
    scale: Literal["log", "minmax", "none"] = "log"
    """How values are scaled. `log` is sign(x) ln(1 + abs(x)), and `minmax` is (x - min) / (max - min), unclipped. A
    missing value gives 0."""
    min: Annotated[list[float], _PerColumn, FREE_ON_WARM_START] = [0]
    """The value that `minmax` maps to 0. Give one, or one for each column."""
    max: Annotated[list[float], _PerColumn, FREE_ON_WARM_START] = [1]
    """The value that `minmax` maps to 1. Give one, or one for each column."""
    flag_missing: Annotated[bool, FREE_ON_WARM_START] = False
    """Whether each column gets a second input that is 1 where the value is missing."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_per_column("min", self.min, self.columns)
        _check_per_column("max", self.max, self.columns)
        if np.any(np.array(self.max) <= np.array(self.min)):
            raise ValueError("each max must be above its min")
        return self

    @property
    def width(self) -> int:
        """The number of dense inputs to the model."""
        return len(self.columns) * (2 if self.flag_missing else 1)

    @property
    def input_names(self) -> list[str]:
        """A name for each dense input to the model: the columns, and then any flags as `COLUMN/missing`."""
        flags = [f"{name}/missing" for name in self.columns] if self.flag_missing else []
        return [*self.columns, *flags]

    def scaled(self, values: np.ndarray, exact: bool = False) -> np.ndarray:
        """Scale values [columns, rows], NaN where missing, to inputs [rows, width]: float64 if `exact`, else
        float32.
        """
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
    """The `features.sparse` section: columns that hold one id each and are all treated alike."""

    columns: Annotated[ColumnNames, FREE_ON_WARM_START] = expand_ranges("C1..C26")
    """The id columns, of any type. An empty cell is an id like any other."""
    ids: Literal["hashed", "paddlerec", "dynamic", "integer"] = "hashed"
    """How an id finds its row. `hashed` hashes it into `rows` rows, and `paddlerec` does so as PaddleRec's reader
    does. `dynamic` gives every id a row. With `integer` the id is the row's number."""
    rows: Annotated[list[_TableRows], _PerColumn, FREE_ON_WARM_START] = [DEFAULT_ROWS]
    """The size of each column's table. Give one value, or one for each column."""
    shared: bool = False
    """Whether all these columns share one table."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_per_column("rows", self.rows, self.columns)
        if self.shared and len(self.rows) > 1:
            raise ValueError("a shared table takes one value for rows")
        return self


class FieldConfig(Settings):
    """An entry of `features.fields`: one id feature with settings of its own."""

    columns: ColumnNames = []
    """The columns to read. By default it is the column of the field's name. Several give a field each, named
    `COLUMN`, or `NAME/COLUMN` where that would be ambiguous."""
    ids: Literal["hashed", "vocabulary", "integer", "buckets", "dynamic"] = "hashed"
    """How a cell becomes a row of the field's table."""
    rows: _TableRows | None = None
    """The table's size. By default it is 100,003 if `hashed`, and a `vocabulary` has no limit. `integer` needs it."""
    min_count: PositiveInt = 1
    """Ids that are rarer than this stay out of a `vocabulary`, and share row 0 with unknown ones."""
    bounds: Annotated[list[float], Field(max_length=10_000)] = []
    """The bounds between `buckets`, ascending. A bound belongs to the bucket above it."""
    quantiles: Annotated[int, Field(ge=2, le=10_000)] | None = None
    """In place of `bounds`, this many buckets are made, with equal shares of the training rows."""
    cross: ColumnNames = []
    """Columns, or other fields, whose combination is hashed."""
    table: str | None = None
    """Another field, whose table and ids this one uses."""
    holds: Literal["one", "bag", "history"] = "one"
    """What a cell holds: one id, a bag of them, or a history with the oldest first."""
    separator: Annotated[str, Field(min_length=1)] | None = None
    """The text between the ids of a bag or history that is stored as text."""
    weights: str | None = None
    """A column with a number for each id of the bag or history."""
    pooling: Literal["mean", "sum"] = "mean"
    """How the weighted rows of a bag or history become one vector."""
    max_length: Annotated[PositiveInt, Field(le=10_000)] | None = None
    """Only this many of the last ids are kept. By default a history keeps 100, and a bag keeps all."""
    padding: Padding = None
    """The id that fills up this field's lists, in place of `features.padding`."""
    spelling: Spelling | None = None
    """The spelling of this field's ids, in place of `features.spelling`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_buckets()
        self._check_table()
        if self.holds == "one" and (self.separator or self.weights or self.max_length):
            raise ValueError("separator, weights and max_length need holds: bag or history")
        if self.holds == "one" and self.padding is not None:
            raise ValueError("padding needs holds: bag or history")
        return self

    def _check_buckets(self) -> None:
        if self.ids == "buckets" and bool(self.bounds) == bool(self.quantiles):
            raise ValueError("ids: buckets needs either bounds or quantiles")
        if self.ids != "buckets" and (self.bounds or self.quantiles):
            raise ValueError("bounds and quantiles need ids: buckets")
        if (np.diff(self.bounds) <= 0).any():
            raise ValueError("bounds must ascend")

    def _check_table(self) -> None:
        if self.ids == "integer" and not self.rows:
            raise ValueError("ids: integer needs rows")
        if self.rows and self.ids in ("buckets", "dynamic"):
            raise ValueError(f"ids: {self.ids} takes no rows")
        if self.min_count > 1 and self.ids != "vocabulary":
            raise ValueError("min_count needs ids: vocabulary")
        is_plain = self.ids == "hashed" and self.holds == "one" and not self.columns and not self.table
        if self.cross and (len(self.cross) < 2 or not is_plain):
            raise ValueError("a cross takes two parts or more, hashed, and no columns, table or list")
        if self.table and (self.ids != "hashed" or self.rows):
            raise ValueError("ids and rows belong to the field that table names")
        if self.table and self.spelling:
            raise ValueError("spelling belongs to the field that table names")

    @model_serializer(mode="wrap")
    def _in_brief(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Leave out the keys that are not set, of which most fields have many."""
        return {key: value for key, value in dump(self).items() if value not in (None, [])}


class ClickFeatures(IdSettings):
    """The columns that a click model reads, and how they become its inputs."""

    label: Annotated[str | Annotated[list[str], Field(min_length=1)], FREE_ON_WARM_START] = "label"
    """The column to predict, or a test on one as in `rating>=4` or `event==cart`. A binary column holds 0/1, -1/1,
    false/true, f/t, no/yes or n/y. `mmoe` takes a list of several."""
    objective: Annotated[ObjectiveName | list[ObjectiveName], FREE_ON_WARM_START] = "binary"
    """Whether a label is true or false (`binary`) or a number of any scale (`regression`). Give one, or one for each
    label."""
    loss: Annotated[list[str | None], _PerColumn, FREE_ON_WARM_START] = [None]
    """The name of [your own loss](plugins.md#a-loss), in place of the objective's. Give one, or one for each label,
    where null keeps the objective's."""
    label_weights: Annotated[list[_LabelWeight], _PerColumn, FREE_ON_WARM_START] = []
    """The factor on each label's loss. By default it is 1, but regressions beside a binary label share 0.25."""
    metrics: Annotated[list[str], _PerColumn, FREE_ON_RESUME, FREE_ON_WARM_START, FREE_WHEN_SCORING] = []
    """The names of [your own metrics](plugins.md#a-metric), which are measured beside rayrec's. `eval.metric` may name
    one."""
    dense: DenseFeatures = DenseFeatures()
    sparse: SparseFeatures = SparseFeatures()
    fields: Annotated[dict[Annotated[str, Field(pattern=r"^[^.]+$")], FieldConfig], FREE_ON_WARM_START] = {}
    """Further id features, by name. With these, `dense` and `sparse` have no columns but those that you name."""
    weight: Annotated[str | None, FREE_ON_WARM_START] = None
    """A column of weights, which multiply each row's loss and its share of every metric."""
    group: Annotated[str | None, FREE_ON_WARM_START, FREE_WHEN_SCORING] = None
    """A column, such as the user, within which `gauc` is measured."""
    time: Annotated[str | None, FREE_ON_WARM_START] = None
    """The column of dates or Unix times by which `data.valid=last:` and `after:` hold out the latest rows."""
    constants: Annotated[Constants, FREE_ON_WARM_START, FREE_WHEN_SCORING] = {}
    """Columns that are not read but have this value in every row."""
    vectors: Annotated[ColumnNames, FREE_ON_WARM_START] = []
    """The columns that hold vectors, so that `NAME[3]` means one element. A column that is used with a range, as in
    `NAME[0..3]`, need not be listed."""
    transforms: Annotated[list[str], _PerColumn, FREE_ON_WARM_START] = []
    """The names of [your own transforms](plugins.md#a-transform), which compute columns from others."""

    @model_validator(mode="before")
    @classmethod
    def _with_vectors(cls, given: Any) -> Any:
        return with_ranged_vectors(given)

    @model_validator(mode="before")
    @classmethod
    def _without_default_columns(cls, given: Any) -> Any:
        """Drop Criteo's default columns from a config that has `fields`."""
        if not isinstance(given, dict) or not isinstance(given.get("fields"), dict) or not given["fields"]:
            return given
        sections = {name: given.get(name, {}) for name in ("dense", "sparse")}
        return given | {name: {"columns": []} | keys for name, keys in sections.items() if isinstance(keys, dict)}

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        names = as_list(self.label)
        _check_per_column("objective", as_list(self.objective), names, "labels")
        _check_per_column("loss", self.loss, names, "labels")
        if self.label_weights and len(self.label_weights) != len(names):
            raise ValueError(f"label_weights has {len(self.label_weights)} values for {len(names)} labels")
        if self.label_weights and not any(self.label_weights):
            raise ValueError("label_weights are all 0, so there is nothing to learn")
        for label in self.labels:
            if label.comparison and label.objective == "regression":
                raise ValueError(f"{label.name} is true or false, so its objective must be binary, not regression")
        return self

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
        return list(map(Label.of, as_list(self.label), cycle(as_list(self.objective))))


def with_ranged_vectors(given: Any) -> Any:
    """Add the column of each range such as `v[0..3]` to `vectors`. Otherwise `v[3]` is a name like any other."""
    if not isinstance(given, dict):
        return given
    ranged = [match[1][:-1] for text in _texts_in(given) if (match := re.fullmatch(VECTOR_RANGE, text))]
    return given | {"vectors": list(dict.fromkeys([*expand_ranges(given.get("vectors")), *ranged]))}


def _texts_in(value: Any) -> list[str]:
    """All the strings in nested settings."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [text for member in value for text in _texts_in(member)]
    return [value] if isinstance(value, str) else []
