"""The lock that lets only one live run use a folder: a file lock on a disk, and a lease on an object store."""

import fcntl
import os
import shutil
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from uuid import uuid4

from rayrec.checkpoints.fences import Claim, DiskFence, FolderLost, LeaseFence, RunFence, claims_on
from rayrec.checkpoints.run_folder import RunFolder
from rayrec.errors import UserError
from rayrec.retries import without_waiting
from rayrec.storage import Location, behind

BEAT_SECONDS = 2.0
SILENT_BEATS = 8  # after which the owner counts as dead


@contextmanager
def hold(folder: Location, on_lost: Callable[[], None]) -> Iterator[RunFence]:
    """Own `folder`, with this process's writes and deletes in it behind the fence that is yielded.

    `on_lost` is called if another run takes over from an owner that seemed dead.
    """
    owner = f"process {os.getpid()} on {socket.gethostname()}"
    lock = _file_lock(folder, owner) if folder.is_local else _lease(folder, owner, on_lost)
    with lock as fence, behind(fence):
        RunFolder(folder).delete_stale_drafts()
        yield fence


def _in_use(folder: Location, owner: bytes) -> UserError:
    name = owner.decode(errors="replace").partition("\n")[0]
    return UserError(f"{folder} is in use by a live run ({name}). Stop that run, or choose another run.dir.")


@contextmanager
def _file_lock(folder: Location, owner: str) -> Iterator[RunFence]:
    """Lock a folder on a disk. The system frees the lock the moment its owner dies."""
    os.makedirs(folder.path, exist_ok=True)
    lock = folder / ".lock"
    with open(lock.path, "a+b", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(folder, lock.read()) from None
        file.truncate(0)
        file.write(owner.encode())
        fence = DiskFence.take(folder)
        try:
            yield fence
        finally:
            shutil.rmtree(fence.drafts.path, ignore_errors=True)


@contextmanager
def _lease(folder: Location, owner: str, on_lost: Callable[[], None]) -> Iterator[RunFence]:
    """Hold a folder on an object store, which has no locks: the owner keeps rewriting a file, and the newest counts."""
    fence = _take_lease(folder, owner)
    done = threading.Event()

    def beat() -> None:
        for number in count():
            if done.wait(BEAT_SECONDS):
                return
            try:
                with without_waiting():  # a growing pause could outlast the outage, and look like silence
                    fence.check()
                    fence.claim.file_in(folder).write(f"{owner}\n{number}".encode())
            except FolderLost:
                return on_lost()
            except (OSError, UserError):
                continue  # the store may answer again before anyone takes over

    heartbeat = threading.Thread(target=beat, daemon=True)
    heartbeat.start()
    try:
        yield fence
    finally:
        done.set()
        heartbeat.join()
        # The claim stays. Without it, an earlier owner that woke up would be the newest again.
        with suppress(UserError), without_waiting():  # then the next owner waits for the silence
            fence.claim._replace(event="released").file_in(folder).write(b"")


def _take_lease(folder: Location, owner: str) -> LeaseFence:
    """Become the newest owner, once the one before has released the folder or fallen silent."""
    earlier = claims_on(folder)
    _wait_for_silence(folder, earlier)
    newest = max((claim.generation for claim in earlier), default=0)
    # The clock only keeps generations rising in a copy of the folder that was made without its hidden files.
    new_claim = Claim(max(newest + 1, int(time.time())), uuid4().hex, "alive")
    new_claim.file_in(folder).write(owner.encode())
    # Of two that start together, at least one sees the other here.
    if any(claim.generation > newest and claim != new_claim for claim in claims_on(folder)):
        new_claim.file_in(folder).delete()
        raise _in_use(folder, b"one that has just started")
    for claim in earlier:
        claim.file_in(folder).delete()
    return LeaseFence(folder, new_claim)


def _wait_for_silence(folder: Location, claims: list[Claim]) -> None:
    """Return once the newest owner has released the folder or fallen silent. No two clocks are ever compared."""

    def heartbeats() -> list[bytes]:
        beats = []
        for claim in claims:
            with suppress(FileNotFoundError):
                if claim.event == "alive":
                    beats.append(claim.file_in(folder).read())
        return beats

    if not claims:
        return
    at_first = heartbeats()
    for _ in range(SILENT_BEATS):
        if claims[-1]._replace(event="released").file_in(folder).exists():
            return
        # Silence counts only while the owner could write. This waits for as long as the store fails writes.
        probe = claims[-1].file_in(folder).parent / f"probe.{uuid4().hex}"
        probe.write(b"")
        probe.delete()
        time.sleep(BEAT_SECONDS)
        if new := [beat for beat in heartbeats() if beat not in at_first]:
            raise _in_use(folder, new[-1])
