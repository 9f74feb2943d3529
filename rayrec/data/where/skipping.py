"""Ruling out whole files and row groups by what is known of them: partition values, and Parquet's statistics."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rayrec.data.columns import cells
from rayrec.data.formats.base import fold
from rayrec.data.formats.parquet import ParquetReader
from rayrec.data.rows import Problem
from rayrec.data.where.evaluation import Truth, combine, evaluate_test
from rayrec.data.where.syntax import Comparison, Condition, IsNull, columns_of
from rayrec.errors import UserError

Constants = Mapping[str, pa.Scalar]
"""The columns that have one value in a whole file, by their folded names."""


class _Range(NamedTuple):
    """What a row group's statistics say of a column."""

    ends: pa.Array | None
    """Its least and its greatest value, if they are known."""
    num_nulls: int | None
    num_rows: int


def may_hold(
    condition: Condition, constants: Constants, range_of: Callable[[str], _Range | None] | None = None
) -> bool:
    """Whether any row with these constants, and with its other columns in their ranges, could be kept."""

    def possible(test: Comparison | IsNull) -> Truth:
        """Whether the test may be true for some row, and whether it may be false."""
        try:
            if fold(test.column) in constants:
                return _possible_for_constant(test, pa.repeat(constants[fold(test.column)], 1))
            known = range_of(test.column) if range_of else None
            return _possible_in_range(test, known) if known else _truth(True, True)
        except UserError:  # reading the rows says what is wrong, and where
            return _truth(True, True)

    return bool(combine(condition, possible).is_true[0])


def skipped_row_groups(
    reader: ParquetReader, condition: Condition, constants: Constants, names: Mapping[str, str]
) -> set[int]:
    """The row groups in which no row can be kept. `names` are those under which the reader gives the columns."""
    leaves = {name: reader.columns.leaf_of(names[name]) for name in columns_of(condition)}
    constants = {**constants, **{fold(name): value for name, value in reader.columns.constants.items()}}
    metadata = reader.metadata()

    def is_skipped(group: pq.RowGroupMetaData) -> bool:
        return not may_hold(condition, constants, lambda name: _range_of(metadata, group, leaves[name]))

    return {number for number in range(metadata.num_row_groups) if is_skipped(metadata.row_group(number))}


def _truth(may_be_true: bool, may_be_false: bool) -> Truth:
    return Truth(np.array([may_be_true]), np.array([may_be_false]))


def _possible_for_constant(test: Comparison | IsNull, value: pa.Array) -> Truth:
    problems: list[Problem] = []
    truth = evaluate_test(test, value, problems)
    return _truth(True, True) if problems else truth


def _range_of(metadata: pq.FileMetaData, group: pq.RowGroupMetaData, leaf: int | None) -> _Range | None:
    if leaf is None or metadata.schema.column(leaf).max_repetition_level or not group.column(leaf).is_stats_set:
        return None
    statistics = group.column(leaf).statistics
    ends = None
    # Arrow gives the ends of other types, such as 16-bit floats and INT96, as raw bytes.
    has_plain_ends = statistics.physical_type not in ("FIXED_LEN_BYTE_ARRAY", "INT96")
    if statistics.has_min_max and has_plain_ends and statistics.logical_type.type != "DECIMAL":
        try:
            ends = pa.array(
                [statistics.min, statistics.max], pa.float32() if statistics.physical_type == "FLOAT" else None
            )
        except (pa.ArrowException, OverflowError, ValueError):  # such as a text that was cut within a character
            ends = None
    return _Range(ends, statistics.null_count if statistics.has_null_count else None, group.num_rows)


def _possible_in_range(test: Comparison | IsNull, known: _Range) -> Truth:
    if known.num_nulls == known.num_rows:
        return _possible_for_constant(test, pa.nulls(1))
    if known.ends is None:
        return _truth(True, True)
    is_text = cells.is_text(known.ends)
    if isinstance(test, IsNull):
        has_other_nulls = is_text or pa.types.is_floating(known.ends.type)  # empty texts and NaN are not counted
        return _truth(has_other_nulls or known.num_nulls != 0, True)
    if known.ends[0] == known.ends[1]:
        return _possible_for_constant(test, known.ends[:1])
    if is_text:
        is_ordered = test.domain == "text"
    else:
        is_ordered = test.domain == ("time" if pa.types.is_temporal(known.ends.type) else "number")
    if not is_ordered:
        return _truth(True, True)

    def at_the_ends(operator: str, constant: object) -> Truth:
        """An end may be null, as '' is. Then nothing is known of it."""
        ordering = Comparison(test.column, operator, test.domain, (constant,))  # type: ignore[arg-type]
        is_true, is_false = evaluate_test(ordering, known.ends, [])
        return _truth(not is_false.all(), not is_true.all())

    if test.operator != "in":
        return at_the_ends(test.operator, test.constants[0])
    reaches_up = at_the_ends(">=", min(test.constants)).is_true[0]
    reaches_down = at_the_ends("<=", max(test.constants)).is_true[0]
    return _truth(reaches_up and reaches_down, True)
