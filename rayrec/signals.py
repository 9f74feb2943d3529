"""Making SIGTERM and SIGHUP unwind a command as Ctrl-C does, so that its drafts and temporary folders are deleted."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from rayrec.errors import Interrupted, chain_of

_RESEND_SECONDS = 0.2


@contextmanager
def unwinding_on_signals() -> Iterator[None]:
    """Within this context SIGTERM and SIGHUP raise KeyboardInterrupt.

    No `except Exception` catches KeyboardInterrupt, and Ray's and Arrow's blocking calls let it through. A signal that
    the program ignores, as under `nohup`, or handles itself is left alone.
    """
    with ExitStack() as stack:
        if _handles_signals():
            for number, handler in ((signal.SIGTERM, _unwind), (signal.SIGHUP, _as_sigterm)):
                if signal.getsignal(number) is signal.SIG_DFL:
                    stack.callback(signal.signal, number, signal.signal(number, handler))
            stack.enter_context(_resending_dropped_interrupts())
        yield


@contextmanager
def stopping_at_once(message: str) -> Iterator[None]:
    """End with Interrupted on Ctrl-C, SIGTERM or SIGHUP. This is for work that has nothing to save."""
    try:
        with unwinding_on_signals():
            yield
    except KeyboardInterrupt:
        raise Interrupted(message) from None


@contextmanager
def keeping_sigterm_handler() -> Iterator[None]:
    """Restore SIGTERM's handler afterwards. `ray.init` installs one that exits, and `ray.shutdown` leaves none."""
    handler = signal.getsignal(signal.SIGTERM)
    if handler is None or not _handles_signals():
        yield
        return
    try:
        yield
    except SystemExit as stop:
        if stop.code != signal.SIGTERM:
            raise
        raise KeyboardInterrupt from None
    finally:
        signal.signal(signal.SIGTERM, handler)


def _handles_signals() -> bool:
    return threading.current_thread() is threading.main_thread()


def _unwind(number: int, frame: FrameType | None) -> None:
    # Supervisors often send two signals in a row, and the second must not cut the cleaning up short.
    if not any(isinstance(error, KeyboardInterrupt | Interrupted) for error in chain_of(sys.exception())):
        raise KeyboardInterrupt


def _as_sigterm(number: int, frame: FrameType | None) -> None:
    """Pass a signal on to SIGTERM's current handler, which saves first while a run trains."""
    signal.raise_signal(signal.SIGTERM)


@contextmanager
def _resending_dropped_interrupts() -> Iterator[None]:
    """Send SIGTERM again if its KeyboardInterrupt was raised in a `__del__` or a callback from C, where Python drops
    it.
    """
    before = sys.unraisablehook

    def resend(dropped: "sys.UnraisableHookArgs") -> None:
        if dropped.exc_type is not KeyboardInterrupt:
            return before(dropped)
        timer = threading.Timer(_RESEND_SECONDS, signal.pthread_kill, (threading.main_thread().ident, signal.SIGTERM))
        timer.daemon = True
        timer.start()

    sys.unraisablehook = resend
    try:
        yield
    finally:
        sys.unraisablehook = before
