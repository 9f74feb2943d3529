"""JSON Lines. Values stay text, as in a CSV file, so no id is rounded and a column may mix numbers with strings.

Flat objects without escapes are scanned by a kernel. Any other line goes through `json`.
"""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from rayrec.data.formats.lines import KeyedLinesReader
from rayrec.data.formats.spans import BYTES, CELL, FAULT, NOTHING, PADDING, ROW, ZERO, Spans, add
from rayrec.kernels.jit import inlined, serial
from rayrec.kernels.words import read8, read32

_QUOTE, _BACKSLASH, _COLON, _COMMA, _SPACE, _TAB = b'"\\:, \t'
_OPEN, _CLOSE, _OPEN_LIST, _CLOSE_LIST, _E = b"{}[]e"
_NULL, _TRUE, _FALS, _NAN = (int.from_bytes(word, "little") for word in (b"null", b"true", b"fals", b"NaN"))
_IN_NUMBER = np.isin(np.arange(256), list(b"0123456789+-.eE"))
_IN_STRING = ~np.isin(np.arange(256), [*range(_SPACE), _QUOTE, _BACKSLASH])
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=lambda word: None if word == "NaN" else word)


class JsonLinesReader(KeyedLinesReader):
    def spans(self, text: bytes, starts: np.ndarray, stops: np.ndarray) -> Spans:
        simple = Spans.scan(_scan, text, starts, stops)
        if not simple.faults.any():
            return simple
        more, spans = bytearray(text), []
        for row in np.flatnonzero(simple.faults).tolist():
            try:
                cells = list(_cells(_parse(text[starts[row] : stops[row]]), ""))
            except (ValueError, RecursionError):
                continue
            simple.faults[row] = False
            for key, encoding, values in cells:
                key_at = len(more)
                more += key
                for value in values:
                    spans.append((row, key_at, key_at + len(key), encoding, len(more), len(more) + len(value)))
                    more += value
                more += b" "  # so that no two keys start at one place
        joined = np.concatenate([simple.spans, np.array(spans, np.int32).reshape(-1, 6)])
        data = np.frombuffer(bytes(more + PADDING), np.uint8)
        return Spans(data, joined[np.argsort(joined[:, ROW], kind="stable")], simple.faults)

    def fault(self, line: bytes) -> str:
        try:
            list(_cells(_parse(line), ""))
        except json.JSONDecodeError as error:
            return f"expected one JSON object a line, but at character {error.pos + 1}: {error.msg.removesuffix(' at')}"
        except UnicodeError:
            return "it is not UTF-8"
        except (ValueError, RecursionError):
            pass
        return "expected one JSON object a line"


def _parse(line: bytes) -> dict[str, Any]:
    if not isinstance(value := _DECODER.decode(line.decode()), dict):
        raise ValueError
    return value


def _cells(value: Any, name: str) -> Iterator[tuple[bytes, Any, list[bytes]]]:
    """Members of objects get dotted names. Lists within lists are joined, and so are like members of their objects."""
    if isinstance(value, dict):
        for key, member in value.items():
            yield from _cells(member, f"{name}.{key}" if name else key)
    elif not isinstance(value, list):
        yield name.encode(), NOTHING if value is None else CELL, [_text(value)]
    elif any(isinstance(item, dict | list) for item in value):
        yield from ((key, BYTES, values) for item in value for key, _, values in _cells(item, name) if item != [])
    else:
        yield name.encode(), BYTES if value else NOTHING, list(map(_text, value)) or [b""]


def _text(value: str | bool | None) -> bytes:
    return value.encode() if isinstance(value, str) else b"" if value is None else b"true" if value else b"false"


@serial
def _scan(
    data: np.ndarray, starts: np.ndarray, stops: np.ndarray, settings: np.ndarray, spans: np.ndarray, faults: np.ndarray
) -> int:
    count = ZERO
    for row in range(len(starts)):
        found = _object(data, starts[row], stops[row], spans, count, row)
        count, faults[row] = max(count, found), found < 0
    return count


# A line is followed by a line end or by padding, and no step below passes either.
@inlined
def _skip(data: np.ndarray, at: int) -> Any:
    while read8(data, at) == _SPACE or read8(data, at) == _TAB:
        at += 1
    return at


@inlined
def _scalar(data: np.ndarray, at: int) -> tuple[Any, Any, Any]:
    """Where the value's text starts and stops, and where the next token is, or FAULT. A null starts at ZERO."""
    stop = at
    if read8(data, at) == _QUOTE:
        stop += 1
        while _IN_STRING[read8(data, stop)]:
            stop += 1
        return at + 1, stop, _skip(data, stop + 1) if read8(data, stop) == _QUOTE else FAULT
    while _IN_NUMBER[read8(data, stop)]:
        stop += 1
    if stop == at:
        word = read32(data, at)
        if word == _NULL or word & 0xFFFFFF == _NAN:
            return ZERO, ZERO, _skip(data, at + 3 + (word == _NULL))
        stop += 4 if word == _TRUE else 5 if word == _FALS and read8(data, at + 4) == _E else 0
    return at, stop, _skip(data, stop) if stop > at else FAULT


@inlined
def _object(data: np.ndarray, at: int, end: int, spans: np.ndarray, count: int, row: int) -> Any:
    at, expected = _skip(data, at), _OPEN
    while read8(data, at) == expected:
        at, expected = _skip(data, at + 1), _COMMA
        if read8(data, at) != _QUOTE:
            return FAULT
        key, key_stop, at = _scalar(data, at)
        if at < 0 or read8(data, at) != _COLON:
            return FAULT
        at = _skip(data, at + 1)
        in_list = read8(data, at) == _OPEN_LIST
        at = _skip(data, at + 1) if in_list else at
        if in_list and read8(data, at) == _CLOSE_LIST:
            count, at = add(spans, count, row, key, key_stop, NOTHING, at, at), _skip(data, at + 1)
            continue
        while True:
            start, stop, at = _scalar(data, at)
            if at < 0 or (in_list and read8(data, at) != _COMMA and read8(data, at) != _CLOSE_LIST):
                return FAULT
            count = add(spans, count, row, key, key_stop, BYTES if in_list else CELL if start else NOTHING, start, stop)
            more = in_list and read8(data, at) == _COMMA
            at = _skip(data, at + 1) if in_list else at
            if not more:
                break
    return count if expected == _COMMA and read8(data, at) == _CLOSE and _skip(data, at + 1) == end else FAULT
