"""What each column is for, judged by its values first and by its name where they leave doubt."""

import re
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import cells, times
from rayrec.inspection.wording import counted, percent
from rayrec.tasks.click.drafting.columns import Column

MAX_VECTOR = 2048
_FEW_CODES = 7
_MOSTLY = 0.95
_ROW_NAMES = r"(unnamed|index|index level|level|idx|row|(row|line) (id|no|num|number))"
_EVENT_NAMES = r"(id|uuid|guid|(impression|imp|request|req|event|log|record|sample) ?id)"
_ID_WORDS = (
    r"\w*(?<!pa)(?<!val)(?<!\bb)(?<!\bgr)ids?|code|key|hash|zip|zipcode|postcode|sku|type|kind|class|cate?|category|"
    r"group|segment|level|gender|sex|brand|user|item|customer|campaign|product|shop|store|country|city|region|"
    r"pos|position|slot|hour|weekday|dow|month|occupation|status|channel|version|tags?|sparse"
)
_AMOUNT_WORDS = (
    r"counts?|cnt|n|num|total|sum|avg|mean|price|cost|amount|bid|age|year|years|days|hours|minutes|seconds|ms|"
    r"duration|length|len|size|width|height|weight|score|rate|ratio|rating|quantity|qty|income|clicks|views|dense"
)
_TIME_WORDS = r"time|timestamp|stamp|ts|date|datetime|dt|ds|day|hour|at|epoch|\w+(time|date)"
_HISTORY_WORDS = r"hist|history|seq|sequence|recent|last|past|prev|previous|clicked|viewed|watched|seen|bought"
_USER_WORDS = r"users?|userid|uid|member|visitor"
_SEVERAL_NUMBERS = r"^\[?\s*(-?[\d.]+([eE][-+]?\d+)?[\s,;|^]+)+-?[\d.]+([eE][-+]?\d+)?\s*]?$"
_YEAR_1990, _YEAR_2005, _YEAR_2100 = 6.3e8, 1.1e9, 4.1e9

_Hint = Literal["amount", "id"] | None
Kind = Literal["number", "vector", "id", "id_vector", "bag", "history", "time", "none"]
"""An `id_vector` is a list of fixed length with a field for each position. A column of kind `none` is left out."""


@dataclass
class Role:
    """What a column is used for in the drafted config."""

    column: Column  # a list that is stored as text is already split
    kind: Kind
    reason: str  # for the comment in the config
    separator: str | None = None  # of a list that is stored as text
    seconds: np.ndarray | None = None  # of a time, for each row
    table: "Role | None" = None  # of a list: the field whose table it shares
    weights: "Role | None" = None  # of a list: the column that weighs its items
    warning: str | None = None

    @property
    def width(self) -> int:
        """The most values that a cell holds."""
        return 1 if self.column.lengths is None else int(self.column.lengths.max())


def role_of(column: Column, decimal_commas: bool = False) -> Role:
    """Guess the role of a column by itself. `decimal_commas` says that its file may write 1.5 as 1,5."""
    if not column.filled.any():
        return Role(column, "none", "empty in every sampled row")
    if column.lengths is not None:
        return _list_role(column, None)
    if len(column.distinct) == 1:
        return Role(column, "none", f"{column.text(0)[:30]!r} in every sampled row")
    if (
        column.fraction_matching(r"^(?i:true|false)$") == 1
    ):  # as ids, pandas' True in a file and in a frame would differ
        truth = pc.if_else(column.filled, pc.match_substring(column.values, "t", ignore_case=True), None)
        return Role(
            replace(column, values=cells.id_text(truth.cast(pa.int8()), column.name)), "number", "true or false"
        )
    if (seconds := _seconds(column)) is not None:
        return Role(column, "time", "a time", seconds=seconds)
    if reason := _row_id_reason(column):
        return Role(column, "none", reason)
    if _holds_numbers(column):
        return _number_role(column)
    if decimal_commas and column.fraction_matching(r"^-?[\d.]+(,\d+)?$") > _MOSTLY and column.fraction_matching(","):
        return Role(column, "none", "numbers with a decimal comma", warning="save it with decimal points to use it")
    if column.fraction_matching(r"^-?[1-9]\d{0,2}(,\d{3})*(\.\d+)?$") > _MOSTLY and column.fraction_matching(
        r",0|^\d{1,2},"
    ):
        return Role(column, "none", "numbers with commas between thousands", warning="save it without them to use it")
    if column.fraction_matching(r"^\d\d?/\d\d?/\d{2,4}\b") > 0.5:
        return Role(column, "none", "dates that do not show which number is the month")
    return _text_role(column)


def is_named(column: Column, words: str) -> bool:
    """Whether a word of the column's name matches the regular expression `words`."""
    return any(re.fullmatch(words, word) for word in column.words)


def is_a_user(column: Column) -> bool:
    return re.fullmatch(f"({_USER_WORDS})( id)?", " ".join(column.words)) is not None


def _seconds(column: Column) -> np.ndarray | None:
    """Each row's time in seconds, or None if the column holds no times.

    Only their order matters, so Avazu's YYMMDDHH numbers may pass for seconds.
    """
    if pa.types.is_time(column.stored) or pa.types.is_duration(column.stored):
        return None
    named = is_named(column, _TIME_WORDS) and _hint(column) != "amount" and column.words[-1] != "id"
    if column.numeric_fraction < _MOSTLY:
        if (
            column.fraction_matching(
                r"^(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?\.\d\d?\.\d{4}|\w+ \w+,? \d{4})\b|^\d{4}-\d\d-\d\dT"
            )
            < 0.5
        ):
            return None
    elif named and column.fraction_matching(r"^[0-3]\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])$") == 1:
        stays_a_number = np.array_equal(times.seconds(column.values), column.numbers)  # those of 2020 read as YYYYMMDD
        return column.numbers if stays_a_number else None
    elif column.known_numbers.min() < 1990_01_01 or (_hint(column) and not named):
        return None
    seconds = np.full(len(column.values), np.nan)
    seconds[column.filled] = times.seconds(column.values.filter(column.filled))
    known = seconds[np.isfinite(seconds)]
    if len(known) < _MOSTLY * column.filled.sum():
        return None
    if column.numeric_fraction < _MOSTLY:
        return seconds
    is_plausible = known.min() > _YEAR_1990 if named else known.min() > _YEAR_2005 and np.ptp(known) < 1e8
    return seconds if is_plausible and known.max() < _YEAR_2100 else None


def _row_id_reason(column: Column) -> str | None:
    """Why the column merely identifies its row, or None if it does not."""
    name, rows = " ".join(column.words), len(column.values)
    counts_up = rows >= 20 and (np.diff(column.numbers) == 1).mean() > 0.9
    if re.fullmatch(_ROW_NAMES, name) and (counts_up or column.num_distinct == rows or name.startswith("unnamed")):
        return "the index that pandas writes"
    if counts_up and column.num_distinct > rows / 20 and not is_a_user(column):
        return "it numbers the rows"
    if column.num_distinct == rows >= 20 and re.fullmatch(_EVENT_NAMES, name):
        return "a row id: no value comes twice"
    return None


def _holds_numbers(column: Column) -> bool:
    """Whether the values are numbers, and not padded codes or hex ids such as 00123456 and 12e45678."""
    if column.numeric_fraction < _MOSTLY or column.fraction_matching(r"^-?0\d+$") > 0:
        return False
    return pa.types.is_floating(column.stored) or not column.fraction_matching(
        r"^[\da-fA-F]{6,}$"
    ) > column.fraction_matching(r"^\d{6,}$")


def _hint(column: Column) -> _Hint:
    """What the column's name suggests. The last telling word decides, as in `price_level` and `item_count`."""
    if column.words and column.words[0] in ("n", "num", "total"):  # as in `num_items`
        return "amount"
    for word in reversed(column.words):
        if re.fullmatch(_AMOUNT_WORDS, word):
            return "amount"
        if re.fullmatch(_ID_WORDS, word):
            return "id"
    return None


def _is_amount(values: np.ndarray, hint: _Hint) -> tuple[bool, str]:
    """Whether numbers measure something, as opposed to being codes, and the reason for that guess."""
    if (values != np.floor(values)).any():
        return True, "numbers with fractions"
    if hint:
        return hint == "amount", f"whole numbers, named like {'an amount' if hint == 'amount' else 'a code'}"
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= _FEW_CODES:
        return False, "a few whole numbers"
    if np.median(np.abs(distinct)) > 1e8:
        return False, "long whole numbers"
    middle, high = np.quantile(distinct - distinct[0], [0.5, 0.95])
    if len(distinct) >= 100 and middle < high / 5:
        return True, "whole numbers with a long tail, as counts have"
    if _frequencies_jump(distinct, counts):
        return False, "whole numbers whose frequencies jump, as those of codes do"
    is_sparse = len(distinct) < np.ptp(distinct) / 100  # then one popular id would pass for a peak
    tenths = np.histogram(distinct if is_sparse else values, min(10, len(distinct)))[0]
    if tenths.max() < 1.8 * tenths.mean() + 3 * np.sqrt(tenths.mean()):
        return False, "whole numbers spread over their range, as ids are"
    return True, "whole numbers that thin out smoothly, as counts do"


def _frequencies_jump(distinct: np.ndarray, counts: np.ndarray) -> bool:
    """Whether neighbouring whole numbers differ much in how common they are, as codes do and amounts do not.

    A single peak and chance are allowed for.
    """
    is_adjacent = np.diff(distinct) == 1
    counts_above = np.append(np.where(is_adjacent, counts[1:], 0), 0)
    counts_below = np.append(0, np.where(is_adjacent, counts[:-1], 0))
    drops = sum(
        np.maximum(0, counts - beside - 2 * np.sqrt(counts + beside)).sum() for beside in (counts_above, counts_below)
    )
    return bool(drops / 2 - counts.max() > 0.2 * (counts.sum() - counts.max()))


def _has_rounded_ids(column: Column) -> bool:
    """Whether whole numbers are stored in a floating-point type that is too narrow for them."""
    if not pa.types.is_floating(column.stored):
        return False
    significant_bits = 24 if column.stored.bit_width < 64 else 53
    return bool(np.abs(column.known_numbers).max() > 2**significant_bits)


def _number_role(column: Column) -> Role:
    values = column.known_numbers
    is_amount, reason = _is_amount(values, _hint(column))
    if not is_amount:
        if _has_rounded_ids(column):
            return Role(column, "none", f"ids that {column.stored} has rounded", warning="store them as integers")
        return _id_role(column, reason)
    role = Role(column, "number", f"{reason}; {values.min():.7g} to {values.max():.7g}")
    if column.numeric_fraction < 1:
        example = column.text(int(np.argmax(column.filled & ~np.isfinite(column.numbers))))
        role.warning = f"{percent(1 - column.numeric_fraction)} of its cells, such as {example[:30]!r}, make bad rows"
    return role


def _id_role(column: Column, reason: str) -> Role:
    if column.num_distinct == column.filled.sum() >= 1000 and not is_a_user(column):
        return Role(column, "none", "no value comes twice, so nothing can be learned from it")
    return Role(column, "id", reason)


def _text_role(column: Column) -> Role:
    """The role of text that is neither numbers nor times: free text, a list, or an id."""
    rows = int(column.filled.sum())
    if column.fraction_matching(r"[\x00-\x08\x0e-\x1f]") > 0.5:
        return Role(column, "none", "bytes that are no text")
    has_several_words = column.fraction_matching(r"^(\S*[^\s\d]{2}[^\s\d]*\s+){3}") > 0.5
    if has_several_words and column.fraction_matching(r"^\[|[|^]") < 0.5 and column.num_distinct > rows / 2:
        return Role(column, "none", "free text")
    if (
        column.fraction_matching(_SEVERAL_NUMBERS) == 1
        and (role := _list_role(column.split(None), None)).kind == "vector"
    ):
        return role
    for separator in "^|;, ":
        if column.fraction_matching(rf"[^\s\[]\s*\{separator}\s*[^\s\]]") * rows >= max(2, rows / 50):
            items = column.split(separator)
            if separator in "^|" or _are_ids(items, column):
                return _list_role(items, separator)
    return _id_role(column, "hex ids" if column.fraction_matching(r"^[\da-fA-F]{6,}$") > _MOSTLY else "text")


def _are_ids(items: Column, whole: Column) -> bool:
    """Whether splitting the `whole` cells gave ids. Commas and spaces also occur within one, as in `New York`."""
    if whole.fraction_matching(r"^\[") > _MOSTLY:
        return True
    if items.fraction_matching(r"\s") > 1 - _MOSTLY:
        return False
    return items.fraction_matching(r"\d") > _MOSTLY or items.num_distinct < whole.num_distinct / 2


def _list_role(items: Column, separator: str | None) -> Role:
    """The role of a column of lists: a vector of numbers or of ids, a bag, or a history."""
    assert items.lengths is not None
    lengths = items.lengths[items.lengths > 0]
    width = int(lengths.max())
    has_one_length = lengths.min() == width
    is_history = is_named(items, _HISTORY_WORDS)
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
    return 2 * sum(_is_amount(numbers, _hint(items))[0] for numbers in positions if len(numbers)) > len(positions)


def _positions_differ(items: Column, width: int) -> bool:
    """Whether the positions of lists of one length have few values in common."""
    return sum(len(np.unique(codes)) for codes in items.codes.reshape(-1, width).T) < 1.5 * len(items.distinct)
