"""JSON Lines. Values stay text, as in a CSV file, so no id is rounded and a column may mix numbers with strings.

Members of objects get dotted names, and all the values in a list are joined, however they are nested.
Arrow's parser is several times slower, and turns large integers into floats.
"""

import json
from typing import Any

import numpy as np
from numba import int64

from rayrec.data.formats.lines import KeyedLinesReader
from rayrec.data.formats.spans import BYTES, CELL, FAULT, NOTHING, PADDING, ZERO, Spans, add
from rayrec.kernels.jit import inlined, serial
from rayrec.kernels.words import read8, read32, read64

_MAX_DEPTH = 32
_ROOM = 12  # times the size of the text: for dotted names and unescaped strings, and untouched without them
_MARGIN = len(PADDING)
_QUOTE, _BACKSLASH, _COLON, _COMMA, _SPACE, _TAB, _DOT = b'"\\:, \t.'
_OPEN, _CLOSE, _OPEN_LIST, _CLOSE_LIST, _E, _U = b"{}[]eu"
_MINUS, _PLUS, _DIGIT_ZERO, _CAPITAL_E = b"-+0E"
_NULL, _TRUE, _FALS, _NAN, _INFINITY = (
    int.from_bytes(word, "little") for word in (b"null", b"true", b"fals", b"NaN", b"Infinity")
)
_IS_DIGIT = np.isin(np.arange(256), list(b"0123456789"))
_IN_STRING = ~np.isin(np.arange(256), [*range(_SPACE), _QUOTE, _BACKSLASH])
_ESCAPED = np.array([dict(zip(b'"\\/bfnrt', b'"\\/\b\f\n\r\t', strict=True)).get(byte, -1) for byte in range(256)])
_HEXADECIMAL = np.array([b"0123456789abcdef".find(bytes([byte]).lower()) for byte in range(256)])


class JsonLinesReader(KeyedLinesReader):
    def spans(self, text: bytes, starts: np.ndarray, stops: np.ndarray) -> Spans:
        return Spans.scan(_scan, text, starts, stops, [0] * (1 + 3 * _MAX_DEPTH), _ROOM * len(text))

    def fault(self, line: bytes) -> str:
        try:
            json.loads(line.decode(errors="replace"))
        except json.JSONDecodeError as error:
            return f"expected one JSON object a line, but at character {error.pos + 1}: {error.msg.removesuffix(' at')}"
        except (ValueError, RecursionError):
            pass
        limits = f"at most {_MAX_DEPTH} levels deep, and {_ROOM} times as long once its names are dotted"
        return f"expected one JSON object a line, {limits}"


@serial
def _scan(
    data: np.ndarray, starts: np.ndarray, stops: np.ndarray, state: np.ndarray, spans: np.ndarray, faults: np.ndarray
) -> int:
    """`state` is where the free room starts, then for each open bracket its key and the byte that closes it."""
    count, state[0] = ZERO, stops[-1] + _MARGIN if len(stops) else 0
    for row in range(len(starts)):
        free = state[0]
        found = _object(data, starts[row], stops[row], state, spans, count, row)
        count, faults[row], state[0] = max(count, found), found < 0, free if found < 0 else state[0]
    return count


@inlined
def _object(data: np.ndarray, at: int, end: int, state: np.ndarray, spans: np.ndarray, count: int, row: int) -> Any:
    """A line is followed by a line end or by padding, and no step passes either."""
    at = _skip(data, at)
    if read8(data, at) != _OPEN:
        return FAULT
    top = lists = key = key_stop = ZERO
    while True:  # a value is next
        byte = int64(read8(data, at))
        has_items = byte in (_OPEN, _OPEN_LIST)
        if has_items:
            if top == 3 * _MAX_DEPTH:
                return FAULT
            top, lists, at = top + 3, lists + (byte == _OPEN_LIST), _skip(data, at + 1)
            state[top - 2], state[top - 1], state[top] = key, key_stop, byte + 2
            has_items = read8(data, at) != state[top]
            if byte == _OPEN_LIST and not has_items:
                count = add(spans, count, row, key, key_stop, NOTHING, at, at)
        else:
            start, stop, at = _string(data, at, state) if byte == _QUOTE else _word(data, at)
            if at < 0:
                return FAULT
            count = add(spans, count, row, key, key_stop, BYTES if lists else CELL if start else NOTHING, start, stop)
        if not has_items:
            while top and read8(data, at) == state[top]:
                top, lists, at = top - 3, lists - (state[top] == _CLOSE_LIST), _skip(data, at + 1)
            if not top or read8(data, at) != _COMMA:
                return count if not top and at == end else FAULT
            at = _skip(data, at + 1)
        key, key_stop = state[top - 2], state[top - 1]
        if state[top] == _CLOSE:
            start, stop, at = _string(data, at, state) if read8(data, at) == _QUOTE else (ZERO, ZERO, FAULT)
            if at < 0 or read8(data, at) != _COLON:
                return FAULT
            key, key_stop = (start, stop) if top == 3 else _dotted(data, key, key_stop, start, stop, state)
            if key < 0:
                return FAULT
            at = _skip(data, at + 1)


@inlined
def _skip(data: np.ndarray, at: int) -> Any:
    while read8(data, at) == _SPACE or read8(data, at) == _TAB:
        at += 1
    return at


@inlined
def _word(data: np.ndarray, at: int) -> tuple[Any, Any, Any]:
    """Where the value's text starts and stops, and where the next token is, or FAULT. A null starts at ZERO."""
    stop = _number_stop(data, at)
    if stop == at:
        word = read32(data, at)
        if word == _NULL or word & 0xFFFFFF == _NAN:
            return ZERO, ZERO, _skip(data, at + 3 + (word == _NULL))
        stop += 4 if word == _TRUE else 5 if word == _FALS and read8(data, at + 4) == _E else 0
    return at, stop, _skip(data, stop) if stop > at else FAULT


@inlined
def _number_stop(data: np.ndarray, at: int) -> Any:
    """Where the number at `at` stops, or `at` if there is none. Infinity is one, as Python writes it."""
    first = at + (read8(data, at) == _MINUS)
    stop = _digits_stop(data, first)
    if stop == first:
        return first + 8 if int64(read64(data, first)) == _INFINITY else at
    if (read8(data, first) == _DIGIT_ZERO) & (stop > first + 1):
        return at
    if read8(data, stop) == _COMMA:  # the commonest case
        return stop
    if read8(data, stop) == _DOT:
        first = stop + 1
        stop = _digits_stop(data, first)
    if stop > first and (read8(data, stop) == _E or read8(data, stop) == _CAPITAL_E):
        sign = read8(data, stop + 1)
        first = stop + 1 + (sign == _MINUS) + (sign == _PLUS)
        stop = _digits_stop(data, first)
    return stop if stop > first else at


@inlined
def _digits_stop(data: np.ndarray, at: int) -> Any:
    while _IS_DIGIT[read8(data, at)]:
        at += 1
    return at


@inlined
def _string(data: np.ndarray, at: int, state: np.ndarray) -> tuple[Any, Any, Any]:
    """As `_word`. One with escapes is written out in the free room."""
    stop = at = at + 1
    while _IN_STRING[read8(data, stop)]:
        stop += 1
    if read8(data, stop) == _QUOTE:
        return at, stop, _skip(data, stop + 1)
    start = to = state[0]
    while read8(data, at) != _QUOTE:
        code, size = int64(read8(data, at)), 1
        if code == _BACKSLASH and read8(data, at + 1) == _U:
            code, at = _code_point(data, at)
            size += (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
        elif code == _BACKSLASH:
            code, at = _ESCAPED[read8(data, at + 1)], at + 2
        else:
            code, at = code if code >= _SPACE else FAULT, at + 1
        if code < 0 or to + _MARGIN >= len(data):
            return ZERO, ZERO, FAULT
        data[to] = code >> 6 * (size - 1) | (0xF00 >> size) * (size > 1)  # UTF-8
        for place in range(1, size):
            data[to + place] = 0x80 | code >> 6 * (size - 1 - place) & 63
        to += size
    state[0] = to
    return start, to, _skip(data, at + 1)


@inlined
def _code_point(data: np.ndarray, at: int) -> tuple[Any, Any]:
    """Of the escape, or pair of escapes, at `at`; negative if it is broken. And where it stops."""
    high = low = ZERO
    for place in range(at + 2, at + 6):
        high, low = high << 4 | _HEXADECIMAL[read8(data, place)], low << 4 | _HEXADECIMAL[read8(data, place + 6)]
    if high >> 10 == 0x36 and low >> 10 == 0x37 and read8(data, at + 6) == _BACKSLASH and read8(data, at + 7) == _U:
        return 0x10000 + ((high & 0x3FF) << 10 | low & 0x3FF), at + 12
    return high, at + 6


@inlined
def _dotted(data: np.ndarray, key: int, key_stop: int, name: int, name_stop: int, state: np.ndarray) -> tuple[Any, Any]:
    start = state[0]
    dot = start + key_stop - key
    if dot + 1 + name_stop - name + _MARGIN >= len(data):
        return FAULT, FAULT
    for place in range(key_stop - key):
        data[start + place] = read8(data, key + place)
    for place in range(name_stop - name):
        data[dot + 1 + place] = read8(data, name + place)
    data[dot], state[0] = _DOT, dot + 1 + name_stop - name
    return start, state[0]
