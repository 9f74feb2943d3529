"""The features of a click model: a label, dense values and one id for each sparse field."""

from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from pydantic import BeforeValidator, Field, model_validator

from rayrec.data.features import cells
from rayrec.data.features.hashing import hash_cells, key_cells
from rayrec.data.formats.base import fold
from rayrec.data.rows import Columns, Problem, Rows
from rayrec.settings import ColumnNames, Settings, as_list, expand_ranges

_PerColumn = BeforeValidator(as_list)


def _check_per_column(name: str, values: list, columns: list[str]) -> None:
    if len(values) not in (1, len(columns)):
        raise ValueError(f"{name} has {len(values)} values for {len(columns)} columns; give one, or one for each")


class DenseFeatures(Settings):
    columns: ColumnNames = expand_ranges("I1..I13")
    """Numeric columns. `I1..I13` stands for thirteen names."""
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

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """[columns, rows] with NaN for missing values -> float32 [rows, width]."""
        missing = np.isnan(values)
        if self.scale == "minmax":
            low, high = np.array(self.min)[:, None], np.array(self.max)[:, None]
            values = (values - low) / (high - low)
        result = values.astype(np.float32)
        result.view(np.int32)[...] *= ~missing  # unlike a masked write, this does not branch on every cell
        if self.scale == "log":
            result = np.copysign(np.log1p(np.abs(result)), result)
        return np.ascontiguousarray((np.concatenate([result, missing]) if self.flag_missing else result).T)


class SparseFeatures(Settings):
    columns: Annotated[ColumnNames, Field(min_length=1)] = expand_ranges("C1..C26")
    """Id columns, of any type. An empty cell is an id like any other."""
    ids: Literal["hashed", "paddlerec", "dynamic"] = "hashed"
    """`hashed` into `rows` rows; hashed as PaddleRec's reader does; or `dynamic`, a row of its own for every id."""
    rows: Annotated[list[Annotated[int, Field(gt=0, lt=2**31)]], _PerColumn] = [100_003]
    """Rows of each field's table: one value, or one for each column."""
    shared: bool = False
    """Hash all fields into one table."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_per_column("rows", self.rows, self.columns)
        if self.shared and len(self.rows) > 1:
            raise ValueError("a shared table takes one value for rows")
        return self

    @property
    def table_rows(self) -> list[int] | None:
        """The size of each table; None if they grow as ids appear."""
        if self.ids == "dynamic":
            return None
        return self.rows if self.shared or len(self.rows) > 1 else self.rows * len(self.columns)


class ClickFeatures(Settings):
    label: str = "label"
    """The column that says whether there was a click: 0 or 1, false or true."""
    dense: DenseFeatures = DenseFeatures()
    sparse: SparseFeatures = SparseFeatures()

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [self.label, *self.dense.columns, *self.sparse.columns]
        if len(set(names)) < len(names):
            raise ValueError(f"column {next(name for name in names if names.count(name) > 1)} is named twice")
        return self


@dataclass(frozen=True)
class ClickEncoder:
    """Gives `label` [rows] (if labelled), `dense` [rows, width] and `ids` [rows, fields]."""

    features: ClickFeatures
    labelled: bool = True

    @property
    def columns(self) -> Columns:
        columns: Columns = {self.features.label: "label"} if self.labelled else {}
        columns.update(dict.fromkeys(self.features.dense.columns, "number"))
        columns.update(dict.fromkeys(self.features.sparse.columns, "id"))
        return columns

    def encode(self, table: pa.Table) -> tuple[Rows, list[Problem]]:
        rows: Rows = {}
        problems: list[Problem] = []
        if self.labelled:
            rows["label"], problems = cells.labels(table[self.features.label], self.features.label)
        values = np.empty((len(self.features.dense.columns), len(table)))
        for index, name in enumerate(self.features.dense.columns):
            values[index], found = cells.numbers(table[name], name)
            problems += found
        with np.errstate(over="ignore"):
            rows["dense"] = self.features.dense.scaled(values)
        rows["ids"] = self._ids(table)
        return rows, problems

    def _ids(self, table: pa.Table) -> np.ndarray:
        sparse = self.features.sparse
        sizes = sparse.table_rows
        ids = np.empty((len(sparse.columns), len(table)), np.int32 if sizes else np.int64)
        for field, name in enumerate(sparse.columns if len(table) else ()):
            text = cells.id_text(table[name], name)
            seed = xxhash.xxh64_intdigest(fold(name).encode())
            if sparse.ids == "paddlerec":
                column_number = 1 + len(self.features.dense.columns) + field
                text, seed = pc.binary_join_element_wise(b"%d" % column_number, text, b""), 0
            if sizes:
                hash_cells(text, seed % 2**32, sizes[field % len(sizes)], ids[field])
            else:
                key_cells(text, seed, ids[field])
        return np.ascontiguousarray(ids.T)
