"""Recognising libsvm, libffm, id:slot and Vowpal Wabbit lines, whose `feature:value` tokens would pass for ids."""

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


def sparse_format(lines: Sequence[bytes], source: str) -> str | None:
    """The value of `data.format` for a file whose first lines are such tokens. Those that are unclear are refused."""
    rows = [line.strip() for line in lines if not line.startswith(b"#")]
    rows = [row for row in rows if not re.fullmatch(_LABEL, row)]  # a row may have no feature

    def holds_for_most(pattern: re.Pattern[bytes]) -> bool:
        return bool(pattern.fullmatch(rows[0])) and 2 * sum(bool(pattern.fullmatch(row)) for row in rows) > len(rows)

    if not rows or all(map(_TIMES_OF_DAY.fullmatch, rows)):
        return None
    if holds_for_most(_ID_SLOT):
        return _order_of_slots(rows, source)
    if holds_for_most(_LIBSVM):
        return "libsvm"
    if holds_for_most(_LIBFFM):
        return "libffm"
    # With whole numbers only, `user:12` is a common way to write an id.
    if holds_for_most(_NAMED_LIBSVM) and any(re.search(rb":[-+]?\d*\.\d", row) for row in rows):
        raise UserError(
            f"{source} is in the libsvm format but with names for indices, so some of its numbers may be ids. Set "
            "data.format=libsvm if each is the value of a feature, or data.format=text if each cell is an id."
        )
    is_vowpal = [bool(_VOWPAL_START.match(row) and _VOWPAL_SIGN.search(row)) for row in rows]
    if _VOWPAL_START.match(rows[0]) and b" " in rows[0] and 2 * sum(is_vowpal) > len(rows):
        raise UserError(
            f"{source} is in the Vowpal Wabbit format, which rayrec cannot read: its numbers would be taken for ids. "
            "Convert it to CSV, Parquet or JSON Lines with a column for each feature, or set data.format=text if each "
            "of its cells is an id."
        )
    return None


def _order_of_slots(rows: list[bytes], source: str) -> str:
    """The format of `number:number` tokens. Slots recur in every row, so they are the side with far fewer values."""
    pairs = [token.partition(b":") for row in rows for token in row.split()]
    num_before = len({pair[0] for pair in pairs})
    num_after = len({pair[2] for pair in pairs})
    if num_before >= 2 * num_after:
        return "id_slot"
    if num_after >= 2 * num_before:
        return "slot"
    raise UserError(
        f"{source} is in the PaddleRec id:slot format or in its slot:id format, and its first lines do not show which. "
        "Set data.format=id_slot for the first, or data.format=slot for the second."
    )
