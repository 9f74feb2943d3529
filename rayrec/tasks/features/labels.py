"""What a click model predicts, and how the cells of such a column become numbers."""

import operator
import re
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from rayrec.data.columns import cells
from rayrec.data.rows import LABEL, Problem

ObjectiveName = Literal["binary", "regression"]

_COMPARISONS = {
    ">": operator.gt,
    ">=": operator.ge,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
}
_NUMBER = re.compile(r"-?(\d++\.?\d*+|\.\d++)([eE][-+]?\d{1,2})?")
_COMPARISON = re.compile(r"[<>]=?|[=!]=")
_QUOTED_COLUMN = re.compile(r"`([^`]+)`\s*")


class Label(NamedTuple):
    """An entry of `features.label`: a column such as `click`, or a test on one such as `rating>=4` or `event==cart`."""

    name: str
    column: str
    comparison: str | None = None
    threshold: float = 0
    text: str | None = None
    """What `==` or `!=` compares the cells with, if that is text. Otherwise it is the `threshold`."""
    objective: ObjectiveName = "binary"

    @classmethod
    def of(cls, name: str, objective: ObjectiveName = "binary") -> "Label":
        """Parse an entry. A value in quotes is always text, and backticks enclose a column whose name holds `==`."""
        quoted = _QUOTED_COLUMN.match(name)
        if quoted and quoted.end() == len(name):
            return cls(name, quoted[1], objective=objective)
        for comparison in _COMPARISON.finditer(name, quoted.end() if quoted else 1):
            column = quoted[1] if quoted else name[: comparison.start()].rstrip()
            value = name[comparison.end() :].strip()
            if _NUMBER.fullmatch(value):
                return cls(name, column, comparison[0], float(value), objective=objective)
            if comparison[0] in ("==", "!=") and value:
                return cls(name, column, comparison[0], text=_unquoted(value).strip(), objective=objective)
        return cls(name, name, objective=objective)


def _unquoted(value: str) -> str:
    is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
    return value[1:-1] if is_quoted else value


def label_key(number: int, label: Label) -> str:
    """The name of a label's array among the encoded rows. The first label has the number 0."""
    return f"{LABEL}/{label.name}" if number else LABEL


def encode_label(column: pa.ChunkedArray, label: Label, problems: list[Problem]) -> np.ndarray:
    """A label for each row: the cell's own value, or whether it passes the label's test.

    Binary labels are float32. Those of a regression are float64, since they may differ by little and lie far from zero.
    """
    if label.objective == "regression":
        numbers, number_problems = cells.numbers(column, label.column)
        problems += number_problems + _missing(column, np.isnan(numbers), label, "is not a number")
        return numbers
    if label.comparison is None:
        values, label_problems = cells.labels(column, label.column)
    elif label.text is None:
        numbers = cells.numbers(column, label.column)[0]
        label_problems = _missing(column, ~np.isfinite(numbers), label, "is not a number")
        # In float32, or 0.1 from a Parquet file and from text would fall on different sides.
        values = _COMPARISONS[label.comparison](numbers.astype(np.float32), np.float32(label.threshold))
    else:
        values, label_problems = _test_text(column, label, label.text)
    problems += label_problems
    return values.astype(np.float32, copy=False)


def _test_text(column: pa.ChunkedArray, label: Label, wanted: str) -> tuple[np.ndarray, list[Problem]]:
    """Whether each cell passes a test on text. An empty cell has no label, unless the test is for empty cells."""
    texts, codes = cells.distinct_texts(column, label.column)
    if wanted.lower() in ("true", "false"):  # each program writes these in a letter case of its own
        texts, wanted = [text.lower() for text in texts], wanted.lower()
    is_equal = np.array([text == wanted for text in texts], bool)[codes]
    is_unknown = np.array([bool(wanted) and not text for text in texts], bool)[codes]
    problems = _missing(column, is_unknown, label, f"leaves {label.name} unknown")
    return is_equal if label.comparison == "==" else ~is_equal, problems


def _missing(column: pa.ChunkedArray, rows: np.ndarray, label: Label, complaint: str) -> list[Problem]:
    return cells.problems(cells.plain(column), rows, label.column, complaint)
