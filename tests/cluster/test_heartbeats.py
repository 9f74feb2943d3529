"""Telling a frozen worker from a busy one, and bounding a stop. No Ray is started here."""

import subprocess
import sys
from concurrent.futures import Future
from types import SimpleNamespace

import psutil
import pytest

from rayrec.cluster import heartbeats
from rayrec.cluster.heartbeats import Heartbeat, Watchdog, WorkerProcess, kill_if_frozen
from rayrec.cluster.stop_deadline import STOP_SECONDS, StopDeadline
from rayrec.storage import Location
from tests.helpers import wait_for

FIRST, SECOND = (Heartbeat(f"Worker {rank}", WorkerProcess("node", "host", rank, 0)) for rank in (0, 1))


@pytest.mark.parametrize("work", ["pass", "time.sleep(0.05)"])
def test_only_a_frozen_process_is_killed(monkeypatch, work):
    monkeypatch.setattr(heartbeats, "_EXAMINE_SECONDS", 0.5)
    script = f"import time\nprint(flush=True)\nwhile True: {work}"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            process = psutil.Process(child.pid)
            worker = WorkerProcess("node", "host", child.pid, process.create_time())
            assert kill_if_frozen(worker, False) == "running"
            process.suspend()
            wait_for(lambda: process.status() == psutil.STATUS_STOPPED)
            assert kill_if_frozen(WorkerProcess("node", "host", child.pid, worker.created - 60), False) == "gone"
            assert (kill_if_frozen(worker, False), child.wait(30)) == ("killed", -9)
            assert kill_if_frozen(worker, False) == "gone"
        finally:
            child.kill()


def watch(seconds, frozen):
    """The first worker beats, and the second falls silent. Returns the notes by the second at which each came."""
    clock, notes = SimpleNamespace(now=0), {}

    def examine(process, even_if_running):
        assert process == SECOND.process
        finding = Future()
        finding.set_result("killed" if frozen or even_if_running else "running")
        return finding

    watchdog = Watchdog(lambda text: notes.setdefault(clock.now, text), examine, lambda: clock.now)
    watchdog.record([SECOND])
    for clock.now in range(seconds):
        watchdog.record([FIRST])
        watchdog.check()
    return notes


def test_a_frozen_worker_is_named_within_half_a_minute():
    ((second, note),) = watch(1000, frozen=True).items()
    assert second < 30
    assert note.startswith("Worker 1 (process 1 on host) has been silent for 22 s and is frozen.")


def test_a_silent_worker_that_runs_gets_ten_minutes():
    (mentioned, first), (killed, second) = watch(1000, frozen=False).items()
    assert ("still runs" in first, "killed" in second) == (True, True)
    assert 90 < mentioned < 600 < killed < 660


def test_a_stop_waits_only_while_a_checkpoint_grows(tmp_path):
    clock, folder = SimpleNamespace(now=0), Location.of(tmp_path)
    deadline = StopDeadline(folder, lambda: clock.now)
    assert not deadline.has_passed()
    for part in range(3):
        (folder / f"step-1/{part}").write(b"")
        clock.now += STOP_SECONDS
        assert not deadline.has_passed()
    clock.now += STOP_SECONDS
    assert deadline.has_passed()
