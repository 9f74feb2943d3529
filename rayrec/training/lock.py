"""One live run to a folder."""

import fcntl
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import count
from uuid import uuid4

from rayrec.errors import UserError
from rayrec.storage import Location

BEAT_SECONDS = 2.0
SILENT_BEATS = 8  # after which the owner counts as dead


def hold(folder: Location, on_lost: Callable[[], None]) -> AbstractContextManager[None]:
    """`on_lost` is called if another run takes over from an owner that seemed dead."""
    owner = f"process {os.getpid()} on {socket.gethostname()}"
    return _file_lock(folder / ".lock", owner) if folder.is_local else _lease(folder / ".lock", owner, on_lost)


def _in_use(lock: Location, owner: bytes) -> UserError:
    name = owner.decode(errors="replace").partition("\n")[0]
    return UserError(f"{lock.parent} is in use by a live run ({name}). Stop that run, or choose another run.dir.")


@contextmanager
def _file_lock(lock: Location, owner: str) -> Iterator[None]:
    """The system frees it the moment its owner dies."""
    os.makedirs(lock.parent.path, exist_ok=True)
    with open(lock.path, "a+b", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(lock, lock.read()) from None
        file.truncate(0)
        file.write(owner.encode())
        yield


@contextmanager
def _lease(lock: Location, owner: str, on_lost: Callable[[], None]) -> Iterator[None]:
    """Object stores have no locks, so the owner keeps rewriting a file. No two clocks are ever compared."""

    def read() -> bytes:
        with suppress(FileNotFoundError):
            return lock.read()
        return b""

    held = read()
    for _ in range(SILENT_BEATS if held else 0):
        time.sleep(BEAT_SECONDS)
        if not (now := read()):
            break
        if now != held:
            raise _in_use(lock, now)
    mine, done = f"{owner}\n{uuid4().hex}\n".encode(), threading.Event()
    lock.write(mine)
    time.sleep(BEAT_SECONDS / 2)  # of two that start together, the later write wins
    if not (now := read()).startswith(mine):
        raise _in_use(lock, now)

    def beat() -> None:
        for number in count():
            if done.wait(BEAT_SECONDS):
                return
            with suppress(OSError, UserError):
                if not read().startswith(mine):
                    return on_lost()
                lock.write(mine + b"%d" % number)

    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        yield
    finally:
        done.set()
        heart.join()
        if read().startswith(mine):
            lock.delete()
