"""Telling a table without a recognised header from a file that holds a session on each line."""

import re
from collections import Counter
from itertools import pairwise

_BETWEEN_ITEMS = re.compile(r"[\s,;|]+")
_TIME = re.compile(r"1\d{9}(\d{3}){0,3}(\.\d+)?|[89]\d{8}|\d{4}[-/]\d\d[-/]\d\d.*|\d\d?:\d\d(:.*)?")
_ENOUGH_LINES = 20
_WIDEST_LOG = 8  # longer lines of one length are usually windows cut from sessions


def sign_of_a_table(lines: list[str]) -> str | None:
    """Why a file's first lines do not seem to be sessions, or None if they do."""
    rows = [_BETWEEN_ITEMS.split(line.strip()) for line in lines]
    if len(rows) < 2:
        return None
    if not re.search(r"\d", lines[0]) and all(re.search(r"\d", line) for line in lines[1:30]):
        return "its first line seems to be a header"
    are_examples = all(line.count("\t") == 1 for line in lines) and any("," in line for line in lines)
    if are_examples:
        return None
    cells, count = Counter(len(re.split(r"[\t,;|]", line)) for line in lines).most_common(1)[0]
    if cells > 2 and count >= max(_ENOUGH_LINES, 0.8 * len(lines)):
        return f"nearly all its lines have {cells} cells"
    width, count = Counter(map(len, rows)).most_common(1)[0]
    columns = list(zip(*(row for row in rows if len(row) == width), strict=True))
    if width > 1 and count >= 0.9 * len(rows) and (sign := _sign_of_columns(columns)):
        return sign
    return "each of its lines seems to start with a user or a session" if _starts_with_ids(rows) else None


def _sign_of_columns(columns: list[tuple[str, ...]]) -> str | None:
    """Why lines that have one width, given column by column, seem to be a table. None if they do not."""
    are_times = [all(map(_TIME.fullmatch, column)) for column in columns]
    if any(are_times) and not all(are_times):
        return f"cell {are_times.index(True) + 1} of each line seems to be a time"
    if len(columns) > _WIDEST_LOG:
        return None
    firsts = columns[0]
    if len(firsts) >= _ENOUGH_LINES and (len(columns) == 2 or _differ_in_kind(columns)):
        return f"nearly all its lines have {len(columns)} cells"
    repeats = sum(first == second for first, second in pairwise(firsts))
    if len(firsts) > 3 and 2 * repeats >= len(firsts) and len(set(firsts)) > 1 and set(firsts).isdisjoint(columns[1]):
        return "the first cell of each line seems to be a user or a session"
    return None


def _differ_in_kind(columns: list[tuple[str, ...]]) -> bool:
    """Whether the columns have values of their own, as users, items and ratings do. A session's places share theirs."""
    values = [set(column) for column in columns]
    if max(map(len, values)) > 2 * min(map(len, values)):
        return True
    return 2 * len(values[0]) < len(columns[0]) and values[0].isdisjoint(values[1])


def _starts_with_ids(rows: list[list[str]]) -> bool:
    """Whether lines read `user item item ...`: the first cells count the lines, or never recur while the others do."""
    firsts, others = [row[0] for row in rows], [cell for row in rows for cell in row[1:]]
    if len(rows) < _ENOUGH_LINES or len(set(firsts)) < len(firsts) or not others:
        return False
    are_numbers = all(first.isdecimal() and len(first) < 20 for first in firsts)
    are_windows = len(set(map(len, rows))) == 1  # over items that were numbered in order
    if are_numbers and not are_windows and all(int(second) == int(first) + 1 for first, second in pairwise(firsts)):
        return True
    return set(firsts).isdisjoint(others) and 2 * len(set(others)) < len(others)
