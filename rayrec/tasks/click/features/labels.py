"""What a click model predicts, and how the cells of such a column become numbers."""

import operator
import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rayrec.data.columns import cells
from rayrec.data.rows import Problem

_COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le, "==": operator.eq}


class Label(NamedTuple):
    """An entry of `features.label`: a column such as `click`, or a threshold on one such as `rating>=4`."""

    name: str
    column: str
    comparison: str | None
    threshold: float

    @classmethod
    def of(cls, name: str) -> "Label":
        match = re.fullmatch(r"(.+?)\s*([<>]=?|==)\s*(-?\d+\.?\d*)", name)
        return cls(name, match[1], match[2], float(match[3])) if match else cls(name, name, None, 0)


def encode_label(column: pa.ChunkedArray, label: Label, problems: list[Problem]) -> np.ndarray:
    """A label for each row, as float32: the cell's own value, or whether it passes the label's threshold."""
    if label.comparison is None:
        values, label_problems = cells.labels(column, label.column)
    else:
        numbers = cells.numbers(column, label.column)[0]
        label_problems = cells.problems(cells.plain(column), ~np.isfinite(numbers), label.column, "is not a number")
        # In float32, or 0.1 from a Parquet file and from text would fall on different sides.
        values = _COMPARISONS[label.comparison](numbers.astype(np.float32), np.float32(label.threshold))
    problems += label_problems
    return values.astype(np.float32, copy=False)
