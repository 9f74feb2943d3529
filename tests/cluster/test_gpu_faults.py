"""Faults of GPUs and hung collectives, as a worker, the watchdog and a sweep see them. No Ray is started here."""

import os
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rayrec.cluster import trial_worker
from rayrec.cluster.heartbeats import HUNG_SECONDS, Heartbeat, Watchdog, WorkerProcess
from rayrec.cluster.resources import allocate
from rayrec.config.loading import load_config, read_settings
from rayrec.distributed.shared_memory import SharedMemory
from rayrec.errors import PeerLost
from rayrec.runtime.gpu_faults import GpuFault, recognizing_gpu_faults
from rayrec.runtime.waiting import WaitMeter
from rayrec.sweeps.sweep import Sweep
from rayrec.sweeps.trial import Trial
from rayrec.training import launch
from tests.helpers import wait_for

ECC = "CUDA error: uncorrectable ECC error encountered"
ASSERTION = "CUDA error: device-side assert triggered"


@pytest.mark.parametrize(
    "message",
    [
        f"{ECC}\nCUDA kernel errors might be asynchronously reported at some other API call",
        "CUDA error: unspecified launch failure",
        "CUDA error: unknown error",
        "CUDA error: uncorrectable NVLink error detected during the execution",
        "CUDA error: CUDA-capable device(s) is/are busy or unavailable",
        "Xid 79, GPU has fallen off the bus",
        "NCCL error in: NCCLUtils.cpp:77, unhandled system error (run with NCCL_DEBUG=INFO for details)",
    ],
)
def test_a_hardware_fault_is_recognized_behind_other_errors(message):
    with pytest.raises(GpuFault) as raised, recognizing_gpu_faults():
        try:
            raise RuntimeError(message)
        finally:
            raise OSError("and then cleaning up failed")
    assert str(raised.value).endswith(message.splitlines()[0])


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError(ASSERTION),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("CUDA error: invalid configuration argument"),
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("NCCL error: invalid usage"),
        RuntimeError("NCCL error: unhandled system error\nError while creating shared memory: No space left on device"),
        KeyError("no column is named xid"),
        PeerLost("Another worker has gone."),
    ],
)
def test_a_programs_own_error_is_left_as_it_is(error):
    with pytest.raises(type(error)) as raised, recognizing_gpu_faults():
        raise error
    assert raised.value is error


@contextmanager
def watched(work, device="cpu"):
    """Run `work` in a thread. Yields a function that gives the thread's wait once so many more seconds have passed."""
    clock = SimpleNamespace(now=0)
    meter = WaitMeter(lambda: clock.now)

    def train():
        meter.watch_this_thread(torch.device(device))
        work()

    def after(seconds):
        meter.seconds()
        clock.now += seconds
        return meter.seconds()

    threading.Thread(target=train, daemon=True).start()
    yield after


def test_a_rank_waits_only_while_one_collective_lasts():
    (from_self, to_self), (from_peer, peer_writes) = os.pipe(), os.pipe()
    memory = SharedMemory.__new__(SharedMemory)
    memory._rank, memory._turn, memory._write_ends, memory._read_ends = 0, 0, [to_self], [from_self, from_peer]
    memory._outboxes = [np.zeros((2, 1024), np.uint8)] * 2
    finished = []
    with watched(lambda: [finished.append(memory.all_reduce(np.ones(1))) for _ in range(2)]) as after:
        wait_for(lambda: after(400) >= 400)
        assert after(400) >= 800
        os.write(peer_writes, b"!")
        wait_for(lambda: finished)
        assert after(0) == 0  # at the same instruction, but in another call
        os.write(peer_writes, b"!")
        wait_for(lambda: len(finished) == 2)
        assert after(400) == 0
    for end in (from_self, to_self, from_peer, peer_writes):
        os.close(end)


def test_a_long_call_is_a_wait_only_while_the_gpu_has_work(monkeypatch):
    stream = SimpleNamespace(query=lambda: False)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda device: stream)
    released = threading.Event()
    with watched(released.wait, "cuda") as after:
        wait_for(lambda: after(400) >= 400)
        stream.query = lambda: True
        assert after(3600) == 0
        released.set()


@pytest.mark.parametrize(
    ("waits", "one_run", "killed"),
    [
        ([7000, 0, 7000], True, []),  # one rank saves or validates
        ([7000, HUNG_SECONDS - 1, 7000], True, []),
        ([7000, HUNG_SECONDS + 1, 7000], True, [0, 1, 2]),
        ([0, HUNG_SECONDS + 1, 0], False, [1]),
    ],
)
def test_workers_are_killed_only_if_none_can_end_the_wait(waits, one_run, killed):
    notes, examined = [], []

    def examine(process, even_if_running):
        examined.append((process.pid, even_if_running))
        return Future()

    watchdog = Watchdog(notes.append, examine, lambda: 0, one_run)
    for _ in range(2):
        watchdog.record(Heartbeat(f"P{n}", WorkerProcess("node", "host", n, 0), wait) for n, wait in enumerate(waits))
        watchdog.check()
    assert examined == [(pid, True) for pid in killed]
    assert len(notes) == bool(killed)


@pytest.fixture
def actor(settings, monkeypatch):
    """`run` calls Tune's function for a sweep's first trial, whose training raises `error` if that is set."""
    tune = {"search": "grid", "scheduler": "none", "space": {"optimizer.lr": {"grid": [0.03]}}}
    sweep = Sweep(read_settings(settings | {"tune": tune, "train.max_steps": 1}))
    state = SimpleNamespace(error=None, attempts=0)
    train = launch.train

    def failing_train(*arguments):
        state.attempts += 1
        if state.error:
            raise RuntimeError(state.error)
        return train(*arguments)

    def report(result):
        if "trial" in result:
            sweep.update(Trial.model_validate_json(result["trial"]))

    monkeypatch.setattr(launch, "train", failing_train)
    monkeypatch.setattr(trial_worker, "_restart_heartbeats", lambda *_: None)
    monkeypatch.setattr(trial_worker, "cuda_is_broken", lambda: state.error is not None)
    monkeypatch.setattr(trial_worker.ray.tune, "report", report)
    monkeypatch.setattr(trial_worker.ray.util, "get_node_ip_address", lambda: "host")
    sweep.claim()
    trial = sweep.next_trial()
    config = load_config(sweep.config_of(trial), {"run.dir": str(sweep.folder_of(trial))})
    allocation = allocate(config.cluster, [{"CPU": 1}])
    assignment = trial_worker.Assignment(trial, config, allocation, sweep.guard, None, nested=False)
    state.run = lambda: trial_worker.trainable({"assignment": assignment})
    state.status = lambda: sweep.trials[trial.name].status
    return state


def test_a_trial_whose_gpu_fails_goes_on_in_another_actor(actor):
    actor.error = ECC
    with pytest.raises(GpuFault, match="ECC"):
        actor.run()
    assert (actor.status(), actor.attempts) == ("running", 1)
    actor.error = None
    actor.run()
    assert actor.status() == "completed"


def test_a_trial_that_breaks_cuda_fails_and_its_actor_is_dropped(actor):
    actor.error = ASSERTION
    with pytest.raises(GpuFault, match="no longer works"):
        actor.run()
    actor.error = None
    attempts = actor.attempts
    actor.run()
    assert (actor.status(), actor.attempts) == ("failed", attempts)
