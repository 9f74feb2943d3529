"""Lists that were stored as text: joined by a separator, or printed by Python, NumPy, JSON, Spark or PostgreSQL."""

import ast
import json
import re
import warnings
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rayrec.data.columns import cells
from rayrec.data.ids.splitting import split_at
from rayrec.data.ragged import Ragged
from rayrec.data.rows import Problem

_USUAL_SEPARATORS = r"[,;|^\x02]"  # the last is Hive's
_QUOTED = rb"""b?(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_BARE = rb"""[^\s,'"()\[\]{}]++"""
# A value may be wrapped in the name of its type, as in np.int64(7) or Decimal('7.5').
_VALUE = re.compile(rb"(?:np\.\w+|Decimal|UUID|Timestamp)\((%b|%b)[^()]*\)|(%b|%b)" % (_QUOTED, _BARE, _QUOTED, _BARE))
_ONLY_VALUES = re.compile(rb"[\s\[\]]*+(?:(?>%b)(?:[\s,\[\]]++|$))*+" % _VALUE.pattern)
_ONLY_NUMBERS = re.compile(rb"(?:[-+.\s\d]|(?<=[\d.])e|nan|None|True|False)*+")
_ELLIPSIS = r"^\s*\[.*\s\.\.\.\s"


def split_text(text: pa.Array, separator: str | None) -> tuple[np.ndarray, pa.Array]:
    """How many values each binary cell lists, and all of them. Without a separator, any of the usual ones cuts."""
    text = _trimmed(text)
    offsets, data = cells.text_buffers(text)
    filled = np.flatnonzero(np.diff(offsets))
    bracketed = filled[np.isin(data[offsets[filled]], list(b"[({"))]
    printed = {
        row: values
        for row, cell in zip(bracketed.tolist(), text.take(bracketed).to_pylist(), strict=True)
        if (values := _printed_values(cell, separator)) is not None
    }
    is_joined = np.diff(offsets) > 0
    is_joined[list(printed)] = False
    lists = _split_joined(text if is_joined.all() else pc.if_else(is_joined, text, None), separator)
    if printed:
        sources = np.arange(len(text))
        sources[list(printed)] = len(text) + np.arange(len(printed))
        lists = pa.concat_arrays([lists, pa.array(printed.values(), lists.type)]).take(sources)
    return pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64), lists.flatten()


def is_printed(cell: bytes) -> bool:
    """Whether the cell shows by its brackets that it is a list."""
    return _printed_values(cell.strip(), None) is not None


def abridged_rows(text: pa.Array, lengths: np.ndarray, name: str) -> list[Problem]:
    """The problems of cells that NumPy printed with `...`, as it does for over 1,000 values when pandas writes CSV."""
    rows = np.flatnonzero(lengths <= 7)
    wrong = np.zeros(len(text), bool)
    wrong[rows] = pc.match_substring_regex(text.take(rows), _ELLIPSIS).to_numpy(zero_copy_only=False)
    return cells.problems(text, wrong, name, "is an array whose middle was left out when it was saved; use Parquet")


def _trimmed(text: pa.Array) -> pa.Array:
    """The cells without white space around them. Most columns have none, and are not copied."""
    offsets, data = cells.text_buffers(text)
    filled = np.flatnonzero(np.diff(offsets))
    if np.minimum(data[offsets[filled]], data[offsets[filled + 1] - 1]).min(initial=255) > ord(" "):
        return text
    return pc.ascii_trim_whitespace(text.view(pa.string())).view(pa.binary())


def _split_joined(text: pa.Array, separator: str | None) -> pa.Array:
    """Cut each cell at its separators into a list, and take the quotes off the values."""
    if separator is None:
        # White space cuts only where nothing else does, since an id may be several words.
        spaced = pc.replace_substring_regex(text, r"\s+", ",")
        text = pc.if_else(pc.match_substring_regex(text, _USUAL_SEPARATORS), text, spaced)
        lists = pc.split_pattern_regex(text, _USUAL_SEPARATORS)
    elif separator == " ":
        lists = pc.ascii_split_whitespace(text.view(pa.string())).view(pa.list_(pa.binary()))
    else:
        lists = split_at(text, separator)
    values = lists.flatten()
    offsets, data = cells.text_buffers(values)
    content = data[offsets[0] : offsets[-1]].tobytes()
    if b"'" not in content and b'"' not in content:
        return lists
    unquoted = pc.replace_substring_regex(values, r"""^\s*(?:'(.*)'|"(.*)")\s*$""", r"\1\2")
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    return pa.ListArray.from_arrays(Ragged.of_lengths(lengths, lengths).offsets.astype(np.int32), unquoted)


def _printed_values(cell: bytes, separator: str | None) -> list[bytes] | None:
    """The values between the cell's brackets; None if they are rather a part of an id, as in `(not set)`."""
    brackets, inner = cell[:1] + cell[-1:], cell[1:-1]
    if brackets not in (b"[]", b"()", b"{}"):
        return None
    has_literals = b"'" in inner or b'"' in inner or b"np." in inner
    if has_literals and _ONLY_VALUES.fullmatch(inner):
        return [_unquoted(wrapped or value) for wrapped, value in _VALUE.findall(inner)]
    if inner.lstrip().startswith(b"["):  # lists of lists are joined
        inner = inner.translate(None, b"[]")
    if _ONLY_NUMBERS.fullmatch(inner):
        return inner.split()
    if brackets == b"[]" and separator and separator != " " and separator.encode() in inner:
        return inner.split(separator.encode())
    if b"," in inner:
        return inner.removesuffix(b",").split(b",")
    if brackets == b"[]":
        return inner.split() if separator == " " else [inner]
    return None


def _unquoted(value: bytes) -> bytes:
    """The text that a quoted JSON or Python string stands for. Any other value is left as it is."""
    if not value.endswith((b"'", b'"')) or value.startswith(b"b"):  # the canonical spelling reads a bytes literal
        return value
    if b"\\" in value:
        with suppress(ValueError):
            return json.loads(value).encode()
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(value.decode()).encode()
    return value[1:-1]
