"""The value of a condition for each row, by SQL's three-valued logic, and the same for text as for typed columns."""

import operator
from collections.abc import Callable, Mapping
from decimal import Decimal, InvalidOperation
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import cells, lists, times
from rayrec.data.columns.time_numbers import ANY_TIME
from rayrec.data.rows import Problem
from rayrec.data.where.syntax import NULL_WORDS, Comparison, Condition, IsNull, Junction, Not
from rayrec.errors import UserError

ORDERINGS: dict[str, Callable[[Any, Any], Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_TEXT_ORDERINGS = {"<": pc.less, "<=": pc.less_equal, ">": pc.greater, ">=": pc.greater_equal}
_EXACT_BELOW = 2**53  # from here on, float64 rounds whole numbers


class Truth(NamedTuple):
    """For each row, whether a condition is true and whether it is false. Because of a null, it may be neither."""

    is_true: np.ndarray
    is_false: np.ndarray

    def negated(self) -> "Truth":
        return Truth(self.is_false, self.is_true)

    def both(self, other: "Truth") -> "Truth":
        return Truth(self.is_true & other.is_true, self.is_false | other.is_false)

    def either(self, other: "Truth") -> "Truth":
        return Truth(self.is_true | other.is_true, self.is_false & other.is_false)


def combine(condition: Condition, truth_of_test: Callable[[Comparison | IsNull], Truth]) -> Truth:
    """The truth of a condition, from that of its tests."""
    if isinstance(condition, Not):
        return combine(condition.operand, truth_of_test).negated()
    if isinstance(condition, Junction):
        truths = (combine(operand, truth_of_test) for operand in condition.operands)
        return reduce(Truth.both if condition.operator == "and" else Truth.either, truths)
    return truth_of_test(condition)


def evaluate(
    condition: Condition, columns: Mapping[str, pa.Array | pa.ChunkedArray]
) -> tuple[np.ndarray, list[Problem]]:
    """For each row, whether it is kept; and the cells that cannot be compared, of the rows whose fate rests on them."""
    problems: list[Problem] = []

    def truth_of_test(test: Comparison | IsNull) -> Truth:
        return evaluate_test(test, cells.plain(columns[test.column]), problems)

    is_true, is_false = combine(condition, truth_of_test)
    return is_true, [problem for problem in problems if not is_true[problem.row] and not is_false[problem.row]]


def evaluate_test(test: Comparison | IsNull, column: pa.Array, problems: list[Problem]) -> Truth:
    """The truth of one test for each cell. Those that cannot be compared count as null, and are added to `problems`."""
    if lists.is_list(column):
        if isinstance(test, IsNull):  # text and most formats cannot tell an empty list from none
            is_empty = lists.lengths_of(column) == 0
            return Truth(is_empty, ~is_empty)
        column, several = lists.single(pa.chunked_array([column]), test.column)
        problems += several
    if isinstance(test, IsNull):
        is_null = _is_null(column)
        return Truth(is_null, ~is_null)
    if column.type.num_fields:
        raise UserError(f"data.where cannot compare {test.column}, which holds {column.type}. Name one of its members.")
    _check_constant_suits(test, column.type)
    if test.domain == "text":
        is_known, holds = ~_is_null(column), _compare_texts(test, column)
    else:
        values, is_unreadable = _numbers(column) if test.domain == "number" else _times(column)
        problems += cells.problems(column, is_unreadable, test.column, f"is no {test.domain}, which data.where needs")
        is_known, holds = ~np.isnan(values), _compare_numbers(test, column, values)
    return Truth(is_known & holds, is_known & ~holds)


def _check_constant_suits(test: Comparison, stored: pa.DataType) -> None:
    """Refuse a constant with which a typed column would be compared otherwise than its writer can have meant."""
    is_number = pa.types.is_integer(stored) or pa.types.is_floating(stored) or pa.types.is_decimal(stored)
    if pa.types.is_duration(stored):
        advice = "Store it as a number of seconds to compare it"
    elif pa.types.is_time(stored) and test.domain != "text":
        advice = "Write a time of day such as '14:30:00'"
    elif (pa.types.is_timestamp(stored) or pa.types.is_date(stored)) and test.domain != "time":
        advice = "Write a date such as '2026-03-09', or a time such as '2026-03-09 14:30'"
    elif is_number and test.domain == "text" and test.operator != "in":
        advice = "Write the number without quotes, since as texts '10' comes before '9'"
    else:
        return
    raise UserError(f"data.where compares {test.column}, which holds {stored}, with a {test.domain}. {advice}.")


def _as_mask(flags: pa.Array) -> np.ndarray:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)


def _is_null(column: pa.Array, words: frozenset[str] = NULL_WORDS) -> np.ndarray:
    is_null = _as_mask(pc.is_null(column, nan_is_null=True))
    if cells.is_text(column):
        return is_null | _as_mask(pc.is_in(column.cast(pa.large_binary()), pa.array(words, pa.large_binary())))
    return is_null


def _compare_texts(test: Comparison, column: pa.Array) -> np.ndarray:
    texts = cells.id_text(column, test.column)
    if test.operator == "in":
        return _as_mask(pc.is_in(texts, pa.array(test.constants, pa.binary())))
    return _as_mask(_TEXT_ORDERINGS[test.operator](texts, pa.scalar(test.constants[0], pa.binary())))


def _numbers(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The cells as float64, with NaN for those that are null or no number; and which are no number."""
    none = np.zeros(len(column), bool)
    if pa.types.is_decimal(column.type):  # Arrow's direct cast does not always give the nearest float
        column = column.cast(pa.string())
    if not cells.is_text(column):
        return column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False), none
    coded = column.cast(pa.large_binary()).dictionary_encode(null_encoding="encode")
    filled = pc.if_else(_is_null(coded.dictionary, cells.MISSING), None, coded.dictionary)
    try:
        distinct = filled.cast(pa.large_string()).cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        distinct = np.array(list(map(_parse_number, coded.dictionary.to_pylist())))
        values = distinct[coded.indices.to_numpy()]
        return values, np.isnan(values) & ~_is_null(column, cells.MISSING)
    return distinct[coded.indices.to_numpy()], none


def _parse_number(cell: bytes | None) -> float:
    text = (cell or b"").decode(errors="replace").strip().lower()
    try:
        return cells.LABEL_WORDS[text] if text in cells.LABEL_WORDS else float(text.replace("_", "?"))
    except ValueError:
        return np.nan


def _times(column: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The cells as seconds since 1970, with NaN for those that are null or no time; and which are no time."""
    is_null = _is_null(column, cells.MISSING)
    values = np.full(len(column), np.nan)
    if not is_null.all():
        values[~is_null] = times.seconds(column.filter(~is_null), reading=ANY_TIME)
    return values, np.isnan(values) & ~is_null


def _compare_numbers(test: Comparison, column: pa.Array, values: np.ndarray) -> np.ndarray:
    # The 0.1 of a float32 column is the one that its text would show.
    precision = column.type.to_pandas_dtype() if pa.types.is_floating(column.type) else np.float64
    with np.errstate(over="ignore"):
        constants = np.array(list(map(float, test.constants))).astype(precision).astype(np.float64)
    holds = np.isin(values, constants) if test.operator == "in" else ORDERINGS[test.operator](values, constants[0])
    large = constants[np.abs(constants) >= _EXACT_BELOW]
    if test.domain == "number" and len(large) and not pa.types.is_floating(column.type):
        rows = np.flatnonzero(np.isin(values, large))  # 64-bit ids that float64 cannot tell from a constant
        exact = set(test.constants)
        for row, number in zip(rows, map(_exactly, column.take(rows).to_pylist()), strict=True):
            holds[row] = number in exact if test.operator == "in" else ORDERINGS[test.operator](number, *exact)
    return holds


def _exactly(cell: Any) -> Decimal:
    try:
        return Decimal(cell.decode() if isinstance(cell, bytes) else cell)
    except InvalidOperation:
        return Decimal(float(cell))
