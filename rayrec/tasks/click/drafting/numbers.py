"""Telling amounts from codes, and recognising numbers that were formatted for people to read."""

import re
from typing import NamedTuple

import numpy as np

from rayrec.tasks.click.drafting.columns import MOSTLY, Column
from rayrec.tasks.click.drafting.names import Hint

_FEW_CODES = 7
_LARGEST_FIRST_INDEX = 3  # NVTabular keeps 0, 1 and 2 for padding, missing and unknown ids
_EXAMINED_CELLS = 2000

_CURRENCY = (
    r"(?:[A-Z]{0,2}[$¢£¤¥\u20a0-\u20c0฿元円원]|USD|EUR|GBP|JPY|CNY|RMB|INR|CHF|CAD|AUD|BRL|RUB|SEK|NOK|DKK|PLN|MXN|KRW|"
    r"kr\.?|zł|Kč|Ft|lei|Rs\.?|Rp|\u0440\u0443\u0431\.?)"
)
_DIGITS = r"(?:\d{1,3}(?:[.,'\u2019\s]\d{2,3}){1,6}|\d+)(?:[.,](?:\d+|-))?"
# The first way of formatting that some cell has is reported.
_FORMATS = {
    "a currency": re.compile(rf"[-+(]?(?:{_CURRENCY}\s?-?{_DIGITS}|{_DIGITS}\s?{_CURRENCY})\)?"),
    "a percent sign": re.compile(rf"[-+]?{_DIGITS}\s?%"),
    "commas between thousands": re.compile(r"-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"),
    "a decimal comma": re.compile(r"-?(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+"),
    "marks between thousands": re.compile(r"-?[1-9]\d{0,2}(['\u2019\s]\d{3})+([.,]\d+)?"),
}


class Guess(NamedTuple):
    """Whether numbers measure something, as opposed to being codes."""

    is_amount: bool
    reason: str
    may_be_index: bool = False
    """Whether they are, or could as well be, codes that were given out by frequency: 0 to the commonest, and so on."""


def guess_numbers(values: np.ndarray, hint: Hint) -> Guess:
    """Judge numbers by their distribution, unless they are whole and the name of their column gives a `hint`."""
    if (values != np.floor(values)).any():
        return Guess(True, "numbers with fractions")
    if hint:
        return Guess(hint == "amount", f"whole numbers, named like {'an amount' if hint == 'amount' else 'a code'}")
    distinct, counts = np.unique(values, return_counts=True)
    starts_as_index = bool(0 <= distinct[0] <= _LARGEST_FIRST_INDEX)
    if len(distinct) <= _FEW_CODES:
        return Guess(False, "a few whole numbers")
    if np.median(np.abs(distinct)) > 1e8:
        return Guess(False, "long whole numbers")
    if starts_as_index and (sign := _sign_of_an_index(distinct, counts)):
        return Guess(False, f"whole numbers {sign}, as the indices of a vocabulary do", may_be_index=True)
    may_be_index = starts_as_index and not _grows_commoner(distinct, counts)
    middle, high = np.quantile(distinct - distinct[0], [0.5, 0.95])
    if len(distinct) >= 100 and middle < high / 5:
        return Guess(True, "whole numbers with a long tail, as counts have", may_be_index)
    if _frequencies_jump(distinct[:-1], counts[:-1]):  # the largest may be a cap, at which counts pile up
        return Guess(False, "whole numbers whose frequencies jump, as those of codes do")
    is_sparse = len(distinct) < np.ptp(distinct) / 100  # then one popular id would pass for a peak
    tenths = np.histogram(distinct if is_sparse else values, min(10, len(distinct)))[0]
    if tenths.max() < 1.8 * tenths.mean() + 3 * np.sqrt(tenths.mean()):
        return Guess(False, "whole numbers spread over their range, as ids are")
    return Guess(True, "whole numbers that thin out smoothly, as counts do", may_be_index)


def _sign_of_an_index(distinct: np.ndarray, counts: np.ndarray) -> str | None:
    """What shows that the numbers are places in a vocabulary, though they thin out as counts do. None if nothing."""
    span = np.ptp(distinct) + 1
    num_gaps = span - len(distinct)
    # Where counts are so rare that many occur once, as many do not occur at all.
    if (counts == 1).sum() >= 12 + 10 * num_gaps:
        return "that skip no value, however rare"
    # Chance would put some of two neighbours that are about equally common out of order.
    drops = counts[:-1] - counts[1:]
    if num_gaps == 0 and (drops >= 0).all() and (drops < np.sqrt(counts[1:]) / 2).sum() >= 10:
        return "that stand in the exact order of their frequencies"
    # The largest counts are outliers, whereas the rare ids of a vocabulary fill its range evenly up to the end.
    upper, lower = (((distinct > span * start) & (distinct <= span * (start + 0.25))).sum() for start in (0.75, 0.5))
    is_rare_at_the_end = np.median(counts[distinct > span * 0.75]) <= 2
    has_head = counts[:10].sum() > 0.05 * counts.sum()
    if span >= 1000 and has_head and is_rare_at_the_end and upper >= max(12, 0.55 * lower):
        return "whose rare values fill the range up to a sharp end"
    return None


def _grows_commoner(distinct: np.ndarray, counts: np.ndarray) -> bool:
    """Whether some small number is clearly commoner than the one before it. The first may stand for a missing id."""
    frequencies = np.zeros(32)
    is_small = distinct - distinct[0] < len(frequencies)
    frequencies[(distinct[is_small] - distinct[0]).astype(int)] = counts[is_small]
    before, after = frequencies[1:-1], frequencies[2:]
    return bool((after - before > 4 * np.sqrt(before + after)).any())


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


def rate_zigzags(values: np.ndarray, targets: np.ndarray) -> bool:
    """Whether the mean of a label goes up and down between neighbouring numbers, as it does between codes.

    With an amount it changes smoothly, with a turn or two at most.
    """
    known = np.isfinite(values) & np.isfinite(targets)
    distinct, codes, counts = np.unique(values[known], return_inverse=True, return_counts=True)
    if len(distinct) < 2 or not (variance := targets[known].var()):
        return False
    means = np.bincount(codes, targets[known]) / counts
    changes = np.diff(means) / np.sqrt(variance * (1 / counts[1:] + 1 / counts[:-1]))  # in standard errors
    is_clear = (np.abs(changes) > 3.5) & (np.diff(distinct) == 1) & (np.minimum(counts[1:], counts[:-1]) >= 20)
    return bool(np.count_nonzero(np.diff(np.sign(changes[is_clear]))) >= 3)


def formatting_of(column: Column, decimal_commas: bool) -> str | None:
    """What keeps a column of numbers such as `$12.50` from being read, or None if it is no such column.

    `decimal_commas` says that its file may write 1.5 as 1,5.
    """
    if column.numeric_fraction == 1:
        return None
    is_odd = column.filled & ~np.isfinite(column.numbers)
    rows = np.flatnonzero(is_odd)
    texts = [_decoded(cell) for cell in column.values.take(rows[:: len(rows) // _EXAMINED_CELLS + 1]).to_pylist()]
    found = [next((name for name, pattern in _FORMATS.items() if pattern.fullmatch(text[:64])), None) for text in texts]
    formatted = [text for text, name in zip(texts, found, strict=True) if name]
    if not formatted or (1 - len(formatted) / len(texts)) * len(rows) > (1 - MOSTLY) * column.filled.sum():
        return None
    name = next(name for name in _FORMATS if name in found)
    could_be_lists = all(re.fullmatch(r"\d+([, ]\d+)+", text) for text in formatted)
    if could_be_lists and not _are_no_lists(formatted, decimal_commas and name == "a decimal comma"):
        return None
    return name


def _are_no_lists(texts: list[str], decimal_commas: bool) -> bool:
    """Whether cells such as `12,50` and `1 200` are numbers, although they might list ids."""
    if decimal_commas:
        return all(text.count(",") == 1 for text in texts)
    groups = [re.split("[, ]", text) for text in texts]
    if len({len(group) for parts in groups for group in parts[1:]}) > 1:
        return False
    # Ids of one length would have it in the first place too, and none would start with 0.
    has_zeros = any(group.startswith("0") for parts in groups for group in parts[1:] if len(group) > 1)
    has_short_start = any(len(parts[0]) < len(parts[1]) for parts in groups)
    is_padded = any(len(parts[0]) > 1 and parts[0].startswith("0") for parts in groups)
    return not is_padded and (has_zeros or (has_short_start and len(groups[0][1]) == 3))


def _decoded(cell: bytes) -> str:
    """A cell as text. Spreadsheets write currency signs and no-break spaces in Windows' encoding."""
    try:
        return cell.decode()
    except UnicodeDecodeError:
        return cell.decode("cp1252", errors="replace")
