"""Open files of an object store: read in large, parallel requests, and written so that an upload can be repeated."""

import io
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

import pyarrow as pa

from rayrec.retries import retrying

REQUEST_BYTES = 2**23
"""The most that one request asks for."""
READ_AHEAD_BYTES = 2**25
"""The most that is fetched ahead of a reader that goes straight through a file."""
PLANNED_BYTES = 96 * 2**20
"""About the most that is held of the ranges that a reader has announced."""
_MIN_REQUEST_BYTES = 2**16
_MAX_GAP_BYTES = 2**19  # unwanted bytes between two ranges that cost less than another request
_PARALLEL_REQUESTS = 16
_SPOOL_BYTES = 2**26


class RemoteFile(pa.PythonFile):
    """An object that is open for reading. Each request is retried, so a stream outlasts an outage."""

    @classmethod
    def of(cls, store: str, connect: Callable[[], pa.NativeFile]) -> "RemoteFile":
        """Open with `connect`, which raises if the object is not the one meant. It is called again after a fault."""
        reader = _Reader(store, connect)
        file = cls(reader, mode="r")
        file._reader = reader
        return file

    def will_read(self, ranges: Sequence[range]) -> None:
        """Start to fetch ranges of bytes that will be read side by side, each from its start to its end."""
        self._reader.plan(ranges)


@dataclass
class _Piece:
    """The bytes of one request."""

    span: range
    request: "Future[bytes] | None"
    content: bytes | None = None


@dataclass
class _Lane:
    """A range of a file that is fetched in order, and its pieces that have been requested and not yet dropped."""

    span: range
    requested_to: int
    ahead_bytes: int
    pieces: deque[_Piece]
    keeps_pieces: bool = False

    @classmethod
    def over(cls, span: range, ahead_bytes: int = 0, keeps_pieces: bool = False) -> "_Lane":
        return cls(span, span.start, ahead_bytes, deque(), keeps_pieces)

    def serves(self, wanted: range) -> bool:
        first = self.pieces[0].span.start if self.pieces else self.requested_to
        return first <= wanted.start <= self.requested_to and wanted.stop <= self.span.stop


class _Reader:
    """The Python file behind a RemoteFile.

    Background threads make one attempt each. Only the reading thread waits out a fault, so none outlives the file.
    """

    def __init__(self, store: str, connect: Callable[[], pa.NativeFile]) -> None:
        self._store = store
        self._connect = connect
        self._source = retrying(store, connect)
        self._size = self._source.size()
        self._position = 0
        self._planned: list[_Lane] = []
        self._unplanned = _Lane.over(range(self._size))
        self._pool = ThreadPoolExecutor(_PARALLEL_REQUESTS, "rayrec-fetch")
        self.closed = False

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        return self._position

    def close(self) -> None:
        self.closed = True
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._planned.clear()
        self._unplanned.pieces.clear()

    def plan(self, ranges: Sequence[range]) -> None:
        """Fetch the ranges whole if they fit in memory, and otherwise give each its share to read ahead in."""
        ranges = [range(span.start, min(span.stop, self._size)) for span in ranges if span.start >= 0]
        total = sum(map(len, ranges))
        if total <= PLANNED_BYTES:
            joined = _joined(ranges, spare_bytes=PLANNED_BYTES - total)
            self._planned = [_Lane.over(span, len(span), keeps_pieces=True) for span in joined]
        else:
            self._planned = [_Lane.over(span, len(span) * PLANNED_BYTES // (2 * total)) for span in ranges]
        for lane in self._planned:
            self._request(lane, lane.span.start + lane.ahead_bytes)

    def read(self, count: int = -1) -> bytes:
        wanted = range(self._position, self._size if count < 0 else min(self._position + count, self._size))
        if not wanted:
            return b""
        content = io.BytesIO()
        for part in self._parts(self._lane_for(wanted), wanted):
            content.write(part)
        self._position = wanted.stop
        return content.getvalue()

    def _lane_for(self, wanted: range) -> _Lane:
        for lane in self._planned:
            if lane.serves(wanted):
                return lane
        if not self._unplanned.serves(wanted):
            self._unplanned = _Lane.over(range(wanted.start, self._size))
        # The further a reader has come, the likelier it is to go on. A single read fetches only what it asks for.
        self._unplanned.ahead_bytes = min(4 * (wanted.start - self._unplanned.span.start), READ_AHEAD_BYTES)
        return self._unplanned

    def _parts(self, lane: _Lane, wanted: range) -> Iterator[memoryview]:
        """The wanted bytes, piece by piece."""
        # Topping up only when half is used keeps the requests large.
        if lane.requested_to < wanted.stop + lane.ahead_bytes // 2:
            self._request(lane, wanted.stop + lane.ahead_bytes)
        position = wanted.start
        while position < wanted.stop:
            while not lane.keeps_pieces and lane.pieces[0].span.stop <= position:
                lane.pieces.popleft()
            piece = next(piece for piece in lane.pieces if position in piece.span)
            yield memoryview(self._content(piece))[position - piece.span.start : wanted.stop - piece.span.start]
            position = piece.span.stop

    def _request(self, lane: _Lane, stop: int) -> None:
        """Have the lane fetched up to `stop`."""
        stop = min(max(stop, lane.requested_to + _MIN_REQUEST_BYTES), lane.span.stop)
        for start in range(lane.requested_to, stop, REQUEST_BYTES):
            span = range(start, min(start + REQUEST_BYTES, stop))
            lane.pieces.append(_Piece(span, self._pool.submit(self._fetch, span)))
            lane.requested_to = span.stop

    def _content(self, piece: _Piece) -> bytes:
        if piece.request:
            with suppress(OSError):
                piece.content = piece.request.result()
            piece.request = None
        if piece.content is None:
            piece.content = retrying(self._store, lambda: self._fetch_afresh(piece.span))
        return piece.content

    def _fetch_afresh(self, span: range) -> bytes:
        # The object may have been replaced meanwhile. Opening also names a refusal, which a short GET reports as an
        # internal failure.
        self._source = self._connect()
        return self._fetch(span)

    def _fetch(self, span: range) -> bytes:
        content = self._source.read_at(len(span), span.start)
        if len(content) != len(span):
            raise ConnectionError(f"the store sent {len(content)} of {len(span)} bytes")
        return content


def _joined(ranges: Sequence[range], spare_bytes: int) -> list[range]:
    """The ranges in order, with near neighbours joined for as long as the gaps add up to `spare_bytes` at most."""
    joined: list[range] = []
    for span in sorted(ranges, key=lambda span: span.start):
        if joined and (gap := span.start - joined[-1].stop) <= min(_MAX_GAP_BYTES, spare_bytes):
            spare_bytes -= max(gap, 0)
            joined[-1] = range(joined[-1].start, max(span.stop, joined[-1].stop))
        else:
            joined.append(span)
    return joined


class Spool:
    """The content of an object that is being written, kept in memory or a temporary file until it is sent."""

    def __init__(self, upload: Callable[[IO[bytes]], None]) -> None:
        self._upload = upload
        self._content = tempfile.SpooledTemporaryFile(_SPOOL_BYTES)  # noqa: SIM115 (`close` and `discard` close it)

    @property
    def closed(self) -> bool:
        return self._content.closed

    def write(self, content: bytes) -> int:
        return self._content.write(content)

    def flush(self) -> None:
        self._content.flush()

    def close(self) -> None:
        """Upload the content."""
        if not self.closed:
            with self._content:
                self._upload(self._content)

    def discard(self) -> None:
        self._content.close()
