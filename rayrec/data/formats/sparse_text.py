"""Recognising libsvm, libffm and Vowpal Wabbit lines, whose `feature:value` tokens would pass for ids."""

import re
from collections.abc import Sequence

from rayrec.errors import UserError

_NUMBER = rb"[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?"
_LABEL = rb"%b(?:[,:]%b)*+" % (_NUMBER, _NUMBER)  # or several, or one with a weight


def _labelled_tokens(key: bytes) -> re.Pattern[bytes]:
    """The pattern of a line with a label and `key:number` tokens, and perhaps a query id and a comment."""
    return re.compile(rb"%b(?:\s++qid:\S++)?(?:\s++%b:%b)++\s*+(?:#.*)?" % (_LABEL, key, _NUMBER))


# PaddleRec's older order. The label is a token like the others, which would pass for a label with a weight.
_ID_SLOT = re.compile(rb"\d++:\d++(?:\s++\d++:\d++)++")
_LIBSVM = _labelled_tokens(rb"\d++")
_LIBFFM = _labelled_tokens(rb"\w++:\w++")
_NAMED_LIBSVM = _labelled_tokens(rb"[\w.-]++")
_TIMES_OF_DAY = re.compile(rb"\S++(?:\s++[0-2]\d:[0-5]\d(?::[0-5]\d)?)++")
_VOWPAL_START = re.compile(rb"(?:%b ++){0,3}+(?:'?[\w.-]++ ?)?\|" % _LABEL)
# Unlike a bar between cells: a bar that touches only its namespace, a tag, a named value, or several numbered ones.
_VOWPAL_SIGN = re.compile(
    rb" \|[^\s|]++ [^\s|]|^[^|]* '\S+\||\|.* (?:[A-Za-z_][^\s|:]*+|\d++:\S++ \d++):%b(?!\S)" % _NUMBER
)


def refuse_sparse_text(lines: Sequence[bytes], source: str) -> None:
    """Refuse a file whose first lines are in one of these formats."""
    rows = [line.strip() for line in lines if not line.startswith(b"#")]
    if name := _format_of([row for row in rows if not re.fullmatch(_LABEL, row)]):  # a row may have no feature
        raise UserError(
            f"{source} is in the {name} format, which rayrec cannot read: its numbers would be taken for ids. Convert "
            "it to CSV, Parquet or JSON Lines with a column for each feature, or set data.format=text if each of "
            "its cells is an id."
        )


def _format_of(rows: list[bytes]) -> str | None:
    def holds_for_most(pattern: re.Pattern[bytes]) -> bool:
        return bool(pattern.fullmatch(rows[0])) and 2 * sum(bool(pattern.fullmatch(row)) for row in rows) > len(rows)

    if not rows or all(map(_TIMES_OF_DAY.fullmatch, rows)):
        return None
    if all(map(_ID_SLOT.fullmatch, rows)):
        return "PaddleRec id:slot"
    if holds_for_most(_LIBSVM):
        return "libsvm"
    if holds_for_most(_LIBFFM):
        return "libffm"
    # With whole numbers only, `user:12` is a common way to write an id.
    if holds_for_most(_NAMED_LIBSVM) and any(re.search(rb":[-+]?\d*\.\d", row) for row in rows):
        return "libsvm"
    is_vowpal = [bool(_VOWPAL_START.match(row) and _VOWPAL_SIGN.search(row)) for row in rows]
    if _VOWPAL_START.match(rows[0]) and b" " in rows[0] and 2 * sum(is_vowpal) > len(rows):
        return "Vowpal Wabbit"
    return None
