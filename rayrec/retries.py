"""Waiting out the passing faults of an object store: throttling, server errors, resets and timeouts.

Arrow's S3 client repeats a request for about six seconds. This goes on from there, for minutes.
"""

import random
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

from rayrec.errors import Interrupted, StorageOutage, chain_of

T = TypeVar("T")

PATIENCE_SECONDS = 300.0
STOPPING_PATIENCE_SECONDS = 600.0
"""How long an outage may last once the run has been asked to stop. It is longer, as no restart will follow."""
FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 8.0
_POLL_SECONDS = 0.2
_NOTICE = "Waiting for storage"

# Arrow gives every fault as a plain OSError, so only the message tells them apart.
_STORE_IS_BUSY = re.compile(
    r"AWS Error (SLOW_DOWN|THROTTLING|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT)"
    r"|\(HTTP status (408|429|500|503)\)"
    r"|google::cloud::Status\((RESOURCE_EXHAUSTED|INTERNAL)"
    r"|Azure Error: \[(ServerBusy|InternalError|OperationTimedOut)\]"
)
_STORE_IS_OUT_OF_REACH = re.compile(
    r"AWS Error NETWORK_CONNECTION|\(HTTP status 50[24]\)|google::cloud::Status\((UNAVAILABLE|DEADLINE_EXCEEDED)"
)


@dataclass
class _Outage:
    """A store's faults from the first until a request succeeds while none is waiting."""

    began: float
    num_waiting: int = 0


_is_patient = ContextVar("is_patient", default=True)
_reached_stores: set[str] = set()
_outages: dict[str, _Outage] = {}  # by store
_lock = threading.Lock()
_stop_requests: list[Callable[[], bool]] = []
_told_at: float | None = None
_heard_at: float | None = None  # of an outage, in this process or another


def retrying(store: str, request: Callable[[], T]) -> T:
    """The result of `request`, which is repeated with growing pauses for as long as `store` has a passing fault.

    Raises StorageOutage when the patience is spent. Any other error, such as a refusal, is raised at once.
    """
    began = time.monotonic()
    pause = FIRST_PAUSE_SECONDS
    with ExitStack() as waiting:
        outage = None
        while True:
            try:
                result = request()
                break
            except OSError as error:
                if not (_is_patient.get() and is_passing(error, store)):
                    raise
                outage = outage or waiting.enter_context(_waiting_for(store, error))
                if not _sleep(outage, random.uniform(pause / 2, pause), deadline=began + PATIENCE_SECONDS):
                    seconds = time.monotonic() - began
                    raise StorageOutage(f"{store} was still failing after {seconds:.0f} s: {error}") from None
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
    mark_reached(store)
    with _lock:
        if store in _outages and not _outages[store].num_waiting:  # a store may serve reads while it fails writes
            del _outages[store]
    return result


def is_passing(error: BaseException, store: str) -> bool:
    """Whether the same request may soon succeed. A store that was never reached is taken to have a wrong address."""
    if _STORE_IS_BUSY.search(str(error)):
        return True
    is_out_of_reach = isinstance(error, ConnectionError | TimeoutError) or _STORE_IS_OUT_OF_REACH.search(str(error))
    return bool(is_out_of_reach) and store in _reached_stores


def mark_reached(store: str) -> None:
    """Note that `store` has answered this process, or another of the run."""
    _reached_stores.add(store)


@contextmanager
def without_waiting() -> Iterator[None]:
    """Let this thread's requests fail with their own OSError, for work that the run can do without."""
    token = _is_patient.set(False)
    try:
        yield
    finally:
        _is_patient.reset(token)


@contextmanager
def stopping_on(stop_requested: Callable[[], bool]) -> Iterator[None]:
    """Once `stop_requested` is true, all threads wait with a stop's patience. An outage then ends the block as one."""
    _stop_requests.append(stop_requested)
    try:
        yield
    except StorageOutage as outage:
        if stop_requested():
            raise Interrupted(f"Stopped without saving: {outage}") from None
        raise
    finally:
        _stop_requests.remove(stop_requested)


def relay(line: str) -> None:
    """Tell the user of an outage if this line of another process's output does."""
    if (start := line.find(_NOTICE)) >= 0:
        _tell(line[start:].rstrip())


def may_be_waiting() -> bool:
    """Whether an outage was told of so recently that some process of a stopping run may still be waiting it out."""
    return _heard_at is not None and time.monotonic() - _heard_at < STOPPING_PATIENCE_SECONDS


def _tell(text: str) -> None:
    """Print a notice, unless the wait that the last one spoke of may still be going on."""
    global _heard_at, _told_at
    _heard_at = time.monotonic()
    if _told_at is None or time.monotonic() - _told_at > PATIENCE_SECONDS:
        _told_at = time.monotonic()
        print(text, file=sys.stderr, flush=True)


@contextmanager
def _waiting_for(store: str, error: OSError) -> Iterator[_Outage]:
    """Join the requests that wait for `store`. The first of an outage tells the user."""
    with _lock:
        if store not in _outages:
            _outages[store] = _Outage(time.monotonic())
            _tell(f"{_NOTICE} for up to {PATIENCE_SECONDS / 60:.0f} minutes. {store} is failing: {error}")
        outage = _outages[store]
        outage.num_waiting += 1
    try:
        yield outage
    finally:
        with _lock:
            outage.num_waiting -= 1


def _sleep(outage: _Outage, seconds: float, deadline: float) -> bool:
    """Pause before the next attempt. False, without delay, if there should be none.

    A stop goes by the outage instead of the request's `deadline`, so that the waits of its requests do not add up.
    """
    end = time.monotonic() + seconds
    while not _is_unwinding():
        now = time.monotonic()
        is_stopping = any(stop_requested() for stop_requested in _stop_requests)
        if now >= (outage.began + STOPPING_PATIENCE_SECONDS if is_stopping else deadline):
            return False
        if now >= end:
            return True
        time.sleep(min(_POLL_SECONDS, end - now))
    return False


def _is_unwinding() -> bool:
    """Whether the main thread is cleaning up after a signal. It may be waiting for this thread to end."""
    handled = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error = handled[1] if isinstance(handled, tuple) else handled  # a tuple before Python 3.12
    return any(isinstance(cause, KeyboardInterrupt | Interrupted) for cause in chain_of(error))
