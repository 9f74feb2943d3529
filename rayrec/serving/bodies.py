"""Receiving a request's body and decoding its JSON, within the limits."""

import json
import zlib
from collections.abc import Iterable
from itertools import chain
from typing import Any

import msgspec
from starlette.types import Receive

from rayrec.serving.access import Headers
from rayrec.serving.deadlines import SharedTimeout
from rayrec.serving.limits import MIB, Limits
from rayrec.serving.replies import ClientGone, Overloaded, Refusal, to_json
from rayrec.serving.requests import OverLimit, RequestError

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_MAX_DIGITS = 18
_decode = msgspec.json.Decoder().decode


class BodyReader:
    """Reads bodies, and counts the bytes that requests hold so that many large ones cannot exhaust memory."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._timeout = SharedTimeout(limits.client_seconds)
        self.held_bytes = 0

    async def read(self, headers: Headers, receive: Receive) -> bytes:
        """The whole body, decompressed. The caller must `release` it."""
        if length := parse_length(headers.get(b"content-length", b"")):
            self._check_room(length, length)
        decompressor = _decompressor_for(headers[b"content-encoding"]) if b"content-encoding" in headers else None
        pieces: list[bytes] = []
        num_sent = size = 0
        has_more = True
        try:
            with self._timeout:
                while has_more:
                    message = await receive()
                    if message["type"] != "http.request":
                        raise ClientGone
                    piece, has_more = message.get("body", b""), message.get("more_body", False)
                    num_sent += len(piece)
                    if decompressor:
                        piece = decompressor.decompress(piece, self._limits.body_bytes - size + 1)
                    self._check_room(max(size + len(piece), num_sent), len(piece))
                    pieces.append(piece)
                    size += len(piece)
                    self.held_bytes += len(piece)
            if decompressor and (not decompressor.eof or decompressor.unused_data):
                raise zlib.error
        except TimeoutError:
            reason = f"The body did not arrive within {self._limits.client_seconds:g} seconds."
            raise Refusal(408, reason, [(b"connection", b"close")]) from None
        except zlib.error:
            raise RequestError("The body is not one whole stream of the kind that Content-Encoding names.") from None
        finally:
            self.held_bytes -= size
        if not num_sent and b"upgrade" in headers:  # the parser takes what follows such headers for another protocol
            raise RequestError("The body cannot be read after the header Upgrade. Set your client to use HTTP/1.1.")
        self.held_bytes += size
        return b"".join(pieces)

    def release(self, body: bytes) -> None:
        self.held_bytes -= len(body)

    def _check_room(self, body_size: int, new_bytes: int) -> None:
        if body_size > self._limits.body_bytes:
            raise OverLimit(f"The body is over the limit of {self._limits.body_bytes / MIB:g} MiB (--max-body-mb).")
        if self.held_bytes + new_bytes > max(self._limits.held_bytes, self._limits.body_bytes):
            raise Overloaded


def parse_length(text: bytes) -> int | None:
    """The number of bytes that a header gives, or None if it is no such number."""
    return int(text) if text.isdigit() and len(text) <= _MAX_DIGITS else None


def _decompressor_for(encoding: bytes) -> "zlib._Decompress | None":
    if encoding.lower() in (b"gzip", b"x-gzip", b"deflate"):
        return zlib.decompressobj(_GZIP_OR_ZLIB)
    if encoding.lower() in (b"identity", b""):
        return None
    raise Refusal(415, "Content-Encoding should be gzip or deflate.", [(b"accept-encoding", b"gzip, deflate")])


def decode_json(text: bytes, max_depth: int) -> Any:
    """The value of JSON text, with integers of any size kept exact."""
    try:
        try:
            value = _decode(text)
        except ValueError:
            value = _decode_leniently(text)
    except RecursionError:
        raise _too_deep(max_depth) from None
    num_containers = _count_opening_brackets(text)
    if num_containers > max_depth and _is_deeper(value, max_depth, num_containers):
        raise _too_deep(max_depth, *_deep_cell(value, max_depth))
    return value


def _decode_leniently(text: bytes) -> Any:
    """Decode what Python's `json` writes beyond the standard, such as NaN for a missing value, or explain the fault."""
    try:
        value = json.loads(text)
        to_json(value)  # which refuses half of a surrogate pair
    except json.JSONDecodeError as error:
        raise RequestError(f"The body is not JSON: {error}.") from None
    except UnicodeError:
        raise RequestError("The body holds text that is not valid Unicode.") from None
    except ValueError:
        raise OverLimit("The body holds an integer of thousands of digits. Send it as text.") from None
    return value


def _count_opening_brackets(text: bytes) -> int:
    """At least the number of lists and objects in JSON text. `replace` finds rare bytes far sooner than `count`."""
    return len(text) - len(text.replace(b"[", b"").replace(b"{", b""))


def _is_deeper(value: Any, max_depth: int, num_containers: float = float("inf")) -> bool:
    """Whether lists and objects nest more than `max_depth` deep.

    The search ends when too few of the `num_containers` are left to reach that depth, so flat rows are never opened.
    """
    members: Iterable[Any] = [value]
    for depth in range(1, max_depth + 2):
        level = [member for member in members if type(member) is list or type(member) is dict]
        num_containers -= len(level)
        if not level or depth + num_containers <= max_depth:
            return False
        members = chain.from_iterable(each.values() if type(each) is dict else each for each in level)
    return True


def _deep_cell(request: Any, max_depth: int) -> tuple[int | None, str | None]:
    """The row and column that nest too deep, if the fault is in a row."""
    rows = request.get("rows") if isinstance(request, dict) else None
    for number, row in enumerate(rows if isinstance(rows, list) else []):
        for column, cell in row.items() if isinstance(row, dict) else []:
            if isinstance(cell, list | dict) and _is_deeper(cell, max_depth - 3):  # within the body, rows and the row
                return number, column
    return None, None


def _too_deep(max_depth: int, row: int | None = None, column: str | None = None) -> OverLimit:
    place = "The body" if row is None else f"Row {row} (from 0), column {column}"
    return OverLimit(f"{place}: lists and objects are nested deeper than the limit of {max_depth}.", row, column)
