"""What each column is for, judged by its values first and by its name where they leave doubt."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import cells
from rayrec.inspection.wording import counted, percent
from rayrec.tasks.click.drafting.columns import MOSTLY, Column
from rayrec.tasks.click.drafting.moments import Moments, moments_of, numbered_days, reads_two_ways
from rayrec.tasks.click.drafting.names import hint_of, is_a_history, is_a_time, is_a_user
from rayrec.tasks.click.drafting.numbers import formatting_of, guess_numbers

MAX_VECTOR = 2048
_ROW_NAMES = r"(unnamed|index|index level|level|idx|row|(row|line) (id|no|num|number))"
_EVENT_NAMES = r"(id|uuid|guid|(impression|imp|request|req|event|log|record|sample) ?id)"
_SEVERAL_NUMBERS = r"^\[?\s*(-?[\d.]+([eE][-+]?\d+)?[\s,;|^]+)+-?[\d.]+([eE][-+]?\d+)?\s*]?$"
_PLAIN_SEPARATORS = "\x02^|"  # which are seldom part of an id; the first is Hive's

Kind = Literal["number", "vector", "id", "id_vector", "bag", "history", "time", "none"]
"""An `id_vector` is a list of fixed length with a field for each position. A column of kind `none` is left out."""


@dataclass
class Role:
    """What a column is used for in the drafted config."""

    column: Column  # a list that is stored as text is already split
    kind: Kind
    reason: str  # for the comment in the config
    separator: str | None = None  # of a list that is stored as text
    moments: Moments | None = None  # of a time
    may_be_index: bool = False  # of whole numbers: see `Guess`
    table: "Role | None" = None  # of a list: the field whose table it shares
    weights: "Role | None" = None  # of a list: the column that weighs its items
    is_summed: bool = False  # of a list: whether its vectors are summed, and not averaged
    warning: str | None = None

    @property
    def width(self) -> int:
        """The most values that a cell holds."""
        return 1 if self.column.lengths is None else int(self.column.lengths.max())


def role_of(column: Column, decimal_commas: bool = False, all_names: Collection[str] = ()) -> Role:
    """Guess the role of a column by itself.

    `decimal_commas` says that its file may write 1.5 as 1,5, and `all_names` are those of the file's columns.
    """
    if not column.filled.any():
        return Role(column, "none", "empty in every sampled row")
    if column.lengths is not None:
        return _list_role(column, None)
    if len(column.distinct) == 1:
        return Role(column, "none", f"{column.text(0)[:30]!r} in every sampled row")
    if column.fraction_matching(r"^(?i:true|false)$") == 1:
        # As ids, pandas' True in a file and in a frame would differ.
        truth = pc.if_else(column.filled, pc.match_substring(column.values, "t", ignore_case=True), None)
        as_digits = replace(column, values=cells.id_text(truth.cast(pa.int8()), column.name))
        return Role(as_digits, "number", "true or false")
    if is_a_time(column.name) and reads_two_ways(column):
        ambiguity = "YYMMDDHH times of 2020, some of which also read as YYYYMMDD"
        return Role(column, "none", ambiguity, warning="write the year in full to cut by it")
    if moments := moments_of(column) or numbered_days(column, all_names):
        return Role(column, "time", f"a time, read as {moments.reading}", moments=moments, warning=moments.doubt)
    if reason := _row_id_reason(column):
        return Role(column, "none", reason)
    if formatting := formatting_of(column, decimal_commas):
        example = column.text(int(np.argmax(column.filled & ~np.isfinite(column.numbers))))
        reason = f"numbers with {formatting}, such as {example[:30]!r}"
        return Role(column, "none", reason, warning="save it as plain numbers, such as 1234.5, to use it")
    if _holds_numbers(column):
        return _number_role(column)
    if column.fraction_matching(r"^\d\d?[-/]\d\d?[-/](\d{4}|\d\d)\b") > 0.5:
        reason = "dates that do not show which number is the month"
        return Role(column, "none", reason, warning="write them as in 2016-05-09 to cut by time")
    return _text_role(column)


def _row_id_reason(column: Column) -> str | None:
    """Why the column merely identifies its row, or None if it does not."""
    name, rows = " ".join(column.words), len(column.values)
    counts_up = rows >= 20 and (np.diff(column.numbers) == 1).mean() > 0.9
    if re.fullmatch(_ROW_NAMES, name) and (counts_up or column.num_distinct == rows or name.startswith("unnamed")):
        return "the index that pandas writes"
    if counts_up and column.num_distinct > rows / 20 and not is_a_user(column.name):
        return "it numbers the rows"
    if column.num_distinct == rows >= 20 and re.fullmatch(_EVENT_NAMES, name):
        return "a row id: no value comes twice"
    return None


def _holds_numbers(column: Column) -> bool:
    """Whether the values are numbers, and not padded codes or hex ids such as 00123456 and 12e45678."""
    if column.numeric_fraction < MOSTLY or column.fraction_matching(r"^-?0\d+$") > 0:
        return False
    return pa.types.is_floating(column.stored) or not column.fraction_matching(
        r"^[\da-fA-F]{6,}$"
    ) > column.fraction_matching(r"^\d{6,}$")


def _has_rounded_ids(column: Column) -> bool:
    """Whether whole numbers are stored in a floating-point type that is too narrow for them."""
    if not pa.types.is_floating(column.stored):
        return False
    significant_bits = 24 if column.stored.bit_width < 64 else 53
    return bool(np.abs(column.known_numbers).max() > 2**significant_bits)


def _number_role(column: Column) -> Role:
    values = column.known_numbers
    is_amount, reason, may_be_index = guess_numbers(values, hint_of(column.name))
    if not is_amount:
        if _has_rounded_ids(column):
            return Role(column, "none", f"ids that {column.stored} has rounded", warning="store them as integers")
        return replace(_id_role(column, reason), may_be_index=may_be_index)
    role = Role(column, "number", f"{reason}; {values.min():.7g} to {values.max():.7g}", may_be_index=may_be_index)
    if column.numeric_fraction < 1:
        example = column.text(int(np.argmax(column.filled & ~np.isfinite(column.numbers))))
        role.warning = f"{percent(1 - column.numeric_fraction)} of its cells, such as {example[:30]!r}, make bad rows"
    return role


def _id_role(column: Column, reason: str) -> Role:
    if column.num_distinct == column.filled.sum() >= 1000 and not is_a_user(column.name):
        return Role(column, "none", "no value comes twice, so nothing can be learned from it")
    return Role(column, "id", reason)


def _text_role(column: Column) -> Role:
    """The role of text that is neither numbers nor times: free text, a list, or an id."""
    rows = int(column.filled.sum())
    if column.fraction_matching(r"[\x00\x01\x03-\x08\x0e-\x1f]") > 0.5:
        return Role(column, "none", "bytes that are no text")
    if column.fraction_matching(_SEVERAL_NUMBERS) == 1:
        role = _list_role(column.split(None), None)
        if role.kind == "vector":
            return role
    marks = [mark for mark in f"{_PLAIN_SEPARATORS};, " if _cells_with(column, mark) >= max(2, rows / 50)]
    has_several_words = column.fraction_matching(r"^(\S*[^\s\d]{2}[^\s\d]*\s+){3}") > 0.5
    is_prose = has_several_words and column.fraction_matching(r"^\[|[|^\x02]") < 0.5 and column.num_distinct > rows / 2
    for mark in marks:
        if mark == " " and (is_prose or _cells_with(column, ",") >= rows / 5):  # words would keep their commas
            break
        items = column.split(mark)
        if is_prose and (items.num_distinct > len(items.values) / 2 or items.fraction_matching(r"(\S+\s+){4}") > 0.1):
            continue
        if mark in _PLAIN_SEPARATORS or _are_ids(items, column, mark):
            return _list_role(items, mark)
    if is_prose:
        return Role(column, "none", "free text")
    return _id_role(column, "hex ids" if column.fraction_matching(r"^[\da-fA-F]{6,}$") > MOSTLY else "text")


def _cells_with(column: Column, mark: str) -> int:
    """The number of cells in which the mark stands between two values."""
    return int(column.matches(rf"[^\s\[]\s*\x{ord(mark):02x}\s*[^\s\]]").sum())


def _are_ids(items: Column, whole: Column, mark: str) -> bool:
    """Whether cutting the `whole` cells at the mark gave ids. It may also be part of one, as in `Paris, Texas`."""
    if whole.fraction_matching(r"^\[") > MOSTLY:
        return True
    if mark != " " and _change_places(items):
        return True
    if items.fraction_matching(r"\s") > 1 - MOSTLY:
        return False
    return items.fraction_matching(r"\d") > MOSTLY or items.num_distinct < whole.num_distinct / 2


def _change_places(items: Column) -> bool:
    """Whether most values that follow another also start some cell, as a genre does and a city's state does not."""
    is_first = np.append(True, np.diff(items.rows) > 0)
    return bool(np.isin(items.codes[~is_first], items.codes[is_first]).mean() > 0.4)


def _list_role(items: Column, separator: str | None) -> Role:
    """The role of a column of lists: a vector of numbers or of ids, a bag, or a history."""
    assert items.lengths is not None
    lengths = items.lengths[items.lengths > 0]
    width = int(lengths.max())
    has_one_length = lengths.min() == width
    is_history = is_a_history(items.name)
    if items.numeric_fraction == 1 and _holds_numbers(items):
        fractions = pa.types.is_floating(items.stored) or (items.known_numbers % 1 != 0).any()
        if has_one_length and (fractions or (not is_history and not separator and _are_amounts(items, width))):
            if width > MAX_VECTOR:
                return Role(items, "none", f"a vector of {width:,} numbers, which is too long to draft")
            return Role(items, "vector", f"a vector of {width} numbers")
        if (items.known_numbers % 1 != 0).any():
            return Role(items, "none", "lists of numbers that vary in length", separator)
    if items.num_distinct == 1:
        return Role(items, "none", "one value in every sampled row")
    if has_one_length and width <= 100 and not separator and not is_history and _positions_differ(items, width):
        return Role(items, "id_vector", f"{width} ids, each place with its own values")
    return Role(items, "history" if is_history else "bag", f"up to {counted(width, 'id')} in a cell", separator)


def _are_amounts(items: Column, width: int) -> bool:
    """Whether most positions of lists of one length hold amounts."""
    positions = [numbers[np.isfinite(numbers)] for numbers in items.numbers.reshape(-1, width).T[:100]]
    guesses = [guess_numbers(numbers, hint_of(items.name)) for numbers in positions if len(numbers)]
    return 2 * sum(guess.is_amount for guess in guesses) > len(positions)


def _positions_differ(items: Column, width: int) -> bool:
    """Whether the positions of lists of one length have few values in common."""
    return sum(len(np.unique(codes)) for codes in items.codes.reshape(-1, width).T) < 1.5 * len(items.distinct)
