"""Making a background thread take short turns, so that requests hardly wait for it.

Python lets a thread keep the interpreter's lock for 5 ms, and a request gives that lock up at every read, write and
tensor operation. Beside a thread that is loading a model, one request could wait those 5 ms dozens of times.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_TURN_SECONDS = 0.0002
_REST_SECONDS = 0.001
_PATIENCE_SECONDS = 3.0


@contextmanager
def taking_short_turns() -> Iterator[None]:
    """Make the calling thread rest after each short turn of the block's work.

    After a few seconds it goes on without rests, so that a large model still arrives soon. What takes that long is
    copying and checking files, which leaves the interpreter's lock free.
    """
    turn_ends = time.perf_counter() + _TURN_SECONDS
    patience_ends = turn_ends + _PATIENCE_SECONDS
    before = sys.getprofile()

    # A profile function is called at every call and return in this thread, so the work need not know of the turns.
    def rest_if_due(frame: Any, event: str, argument: Any) -> None:
        nonlocal turn_ends
        now = time.perf_counter()
        if now < turn_ends:
            return
        if now > patience_ends:
            sys.setprofile(before)
        time.sleep(_REST_SECONDS)
        turn_ends = time.perf_counter() + _TURN_SECONDS

    sys.setprofile(rest_if_due)
    try:
        yield
    finally:
        sys.setprofile(before)
