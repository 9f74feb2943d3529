"""JSON Lines. Values stay text, as in a CSV file, so no id is rounded and a column may mix numbers with strings.

Members of objects get dotted names, and all the values in a list are joined, however they are nested.
Arrow's parser is several times slower, and turns large integers into floats.
"""

import json
from typing import Any

import numpy as np
from numba import int64

from rayrec.data.formats.base import MAX_DEPTH
from rayrec.data.formats.lines import KeyedLinesReader
from rayrec.data.formats.spans import BYTES, CELL, FAULT, NOTHING, PADDING, ZERO, Spans, add
from rayrec.kernels.jit import inlined, serial
from rayrec.kernels.words import read8, read32, read64

# Scratch space, in multiples of the text's size. Only dotted names and unescaped strings touch it.
_SCRATCH_FACTOR = 12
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
    """Reads one JSON object a line."""

    def spans(self, text: bytes, starts: np.ndarray, stops: np.ndarray) -> Spans:
        return Spans.scan(_scan, text, starts, stops, [0] * (1 + 3 * MAX_DEPTH), _SCRATCH_FACTOR * len(text))

    def fault(self, line: bytes) -> str:
        try:
            json.loads(line.decode(errors="replace"))
        except json.JSONDecodeError as error:
            return f"expected one JSON object a line, but at character {error.pos + 1}: {error.msg.removesuffix(' at')}"
        except (ValueError, RecursionError):
            pass
        limits = f"at most {MAX_DEPTH} levels deep, and {_SCRATCH_FACTOR} times as long once its names are dotted"
        return f"expected one JSON object a line, {limits}"


@serial
def _scan(
    data: np.ndarray, starts: np.ndarray, stops: np.ndarray, state: np.ndarray, spans: np.ndarray, faults: np.ndarray
) -> int:
    """The `Scanner` of JSON Lines.

    `state[0]` is where the free scratch space starts. The rest is a stack with three numbers for each open bracket: the
    start and stop of its key, and the byte that closes it.
    """
    count = ZERO
    state[0] = stops[-1] + _MARGIN if len(stops) else 0
    for row in range(len(starts)):
        free = state[0]
        new_count = _scan_object(data, starts[row], stops[row], state, spans, count, row)
        count = max(count, new_count)
        faults[row] = new_count < 0
        if new_count < 0:
            state[0] = free
    return count


@inlined
def _scan_object(
    data: np.ndarray, at: int, end: int, state: np.ndarray, spans: np.ndarray, count: int, row: int
) -> Any:
    """Add the spans of one line. Returns the new number of spans, or FAULT.

    `top` indexes the top of the stack in `state`. A line is followed by a line end or by padding, and no step passes
    either, so `end` need not be checked on the way.
    """
    at = _skip_spaces(data, at)
    if read8(data, at) != _OPEN:
        return FAULT
    top = open_lists = key = key_stop = ZERO
    while True:  # a value is next
        byte = int64(read8(data, at))
        has_items = byte in (_OPEN, _OPEN_LIST)
        if has_items:
            if top == 3 * MAX_DEPTH:
                return FAULT
            top += 3
            open_lists += byte == _OPEN_LIST
            at = _skip_spaces(data, at + 1)
            state[top - 2], state[top - 1] = key, key_stop
            state[top] = byte + 2  # in ASCII, } is { + 2 and ] is [ + 2
            has_items = read8(data, at) != state[top]
            if byte == _OPEN_LIST and not has_items:
                count = add(spans, count, row, key, key_stop, NOTHING, at, at)
        else:
            start, stop, at = _string(data, at, state) if byte == _QUOTE else _literal(data, at)
            if at < 0:
                return FAULT
            encoding = BYTES if open_lists else (CELL if start else NOTHING)
            count = add(spans, count, row, key, key_stop, encoding, start, stop)
        if not has_items:  # close the brackets that end here, and pass the comma
            while top and read8(data, at) == state[top]:
                open_lists -= state[top] == _CLOSE_LIST
                top -= 3
                at = _skip_spaces(data, at + 1)
            if not top or read8(data, at) != _COMMA:
                return count if not top and at == end else FAULT
            at = _skip_spaces(data, at + 1)
        key, key_stop = state[top - 2], state[top - 1]
        if state[top] == _CLOSE:  # inside an object, a name comes before the value
            start, stop, at = _string(data, at, state) if read8(data, at) == _QUOTE else (ZERO, ZERO, FAULT)
            if at < 0 or read8(data, at) != _COLON:
                return FAULT
            key, key_stop = (start, stop) if top == 3 else _dotted(data, key, key_stop, start, stop, state)
            if key < 0:
                return FAULT
            at = _skip_spaces(data, at + 1)


@inlined
def _skip_spaces(data: np.ndarray, at: int) -> Any:
    while read8(data, at) == _SPACE or read8(data, at) == _TAB:
        at += 1
    return at


@inlined
def _literal(data: np.ndarray, at: int) -> tuple[Any, Any, Any]:
    """Read a number, true, false, null or NaN.

    Returns where its text starts and stops, and where the next token is, or FAULT. A null or NaN starts at ZERO.
    """
    stop = _number_stop(data, at)
    if stop == at:
        word = read32(data, at)
        if word == _NULL or word & 0xFFFFFF == _NAN:
            return ZERO, ZERO, _skip_spaces(data, at + 3 + (word == _NULL))
        if word == _TRUE:
            stop += 4
        elif word == _FALS and read8(data, at + 4) == _E:
            stop += 5
    return at, stop, _skip_spaces(data, stop) if stop > at else FAULT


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
    """Read a string, and return as `_literal` does. One with escapes is unescaped into the scratch space."""
    stop = at = at + 1
    while _IN_STRING[read8(data, stop)]:
        stop += 1
    if read8(data, stop) == _QUOTE:
        return at, stop, _skip_spaces(data, stop + 1)
    start = to = state[0]
    while read8(data, at) != _QUOTE:
        code = int64(read8(data, at))
        size = 1
        if code == _BACKSLASH and read8(data, at + 1) == _U:
            code, at = _code_point(data, at)
            size += (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
        elif code == _BACKSLASH:
            code = _ESCAPED[read8(data, at + 1)]
            at += 2
        else:
            code = code if code >= _SPACE else FAULT
            at += 1
        if code < 0 or to + _MARGIN >= len(data):
            return ZERO, ZERO, FAULT
        data[to] = code >> 6 * (size - 1) | (0xF00 >> size) * (size > 1)  # UTF-8
        for place in range(1, size):
            data[to + place] = 0x80 | code >> 6 * (size - 1 - place) & 63
        to += size
    state[0] = to
    return start, to, _skip_spaces(data, at + 1)


@inlined
def _code_point(data: np.ndarray, at: int) -> tuple[Any, Any]:
    """The code point of the Unicode escape or surrogate pair at `at`, negative if it is broken, and its end."""
    high = low = ZERO
    for place in range(at + 2, at + 6):
        high, low = high << 4 | _HEXADECIMAL[read8(data, place)], low << 4 | _HEXADECIMAL[read8(data, place + 6)]
    if high >> 10 == 0x36 and low >> 10 == 0x37 and read8(data, at + 6) == _BACKSLASH and read8(data, at + 7) == _U:
        return 0x10000 + ((high & 0x3FF) << 10 | low & 0x3FF), at + 12
    return high, at + 6


@inlined
def _dotted(data: np.ndarray, key: int, key_stop: int, name: int, name_stop: int, state: np.ndarray) -> tuple[Any, Any]:
    """Write `key.name` to the scratch space, and return its start and stop, or FAULT if there is no room."""
    start = state[0]
    dot = start + key_stop - key
    if dot + 1 + name_stop - name + _MARGIN >= len(data):
        return FAULT, FAULT
    for place in range(key_stop - key):
        data[start + place] = read8(data, key + place)
    for place in range(name_stop - name):
        data[dot + 1 + place] = read8(data, name + place)
    data[dot] = _DOT
    state[0] = dot + 1 + name_stop - name
    return start, state[0]
