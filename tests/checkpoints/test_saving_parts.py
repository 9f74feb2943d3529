"""The small parts of saving: the bytes of a file, the threads, the free memory and the time to stop."""

import threading
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import safetensors.numpy

from rayrec import retries
from rayrec.checkpoints import free_memory
from rayrec.checkpoints.free_memory import FreeMemory, copy_allowance
from rayrec.checkpoints.parallel import map_in_threads
from rayrec.checkpoints.tensor_bytes import to_safetensors
from rayrec.cluster.stop_deadline import OUTAGE_SECONDS, STOP_SECONDS, StopDeadline
from rayrec.storage import Location
from tests.helpers import write


@pytest.mark.parametrize("seed", range(20))
def test_the_bytes_are_those_of_the_safetensors_library(seed):
    random = np.random.default_rng(seed)
    arrays = {}
    for dtype in random.choice(["?", "u1", "i1", "u2", "i2", "f2", "u4", "i4", "f4", ">f4", "u8", "i8", "f8"], 8):
        name = "".join(random.choice(list('aB0./é"'), 4))
        arrays[name] = np.asarray(random.integers(0, 99, random.integers(0, 4, random.integers(3)))).astype(dtype).T
    expected = safetensors.numpy.save({name: array.copy(order="C") for name, array in arrays.items()})
    assert to_safetensors(arrays).tobytes() == expected


def test_threads_run_together_and_take_no_more_items_than_they_hold():
    taken, together = [], threading.Barrier(3, timeout=60)

    def items():
        for item in range(9):
            taken.append(item)
            yield item

    for index, result in enumerate(map_in_threads(lambda item: (together.wait(), -item)[1], items(), 3)):
        assert result == -index
        assert len(taken) <= index + 3
    assert len(taken) == 9


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "max", "memory.current": 5}, 1000),
        ("0::/", {"memory.max": 500, "memory.current": 400, "memory.stat": "anon 9\ninactive_file 50"}, 150),
        ("0::/job/step", {"job/memory.max": 300, "job/memory.current": 100, "job/step/memory.max": "max"}, 200),
        ("4:memory:/pod\n3:cpu:/pod", {"memory/memory.limit_in_bytes": 70, "memory/memory.usage_in_bytes": 90}, 0),
    ],
)
def test_free_memory_heeds_the_limits_of_a_container(tmp_path, monkeypatch, membership, files, expected):
    for name, content in (files | {"self/cgroup": membership}).items():
        write(tmp_path / name, [str(content)])
    monkeypatch.setattr(free_memory, "_PROC", tmp_path)
    monkeypatch.setattr(free_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    assert FreeMemory.here().in_container == expected


def test_ranks_share_half_of_the_memory_that_they_have_in_common():
    ranks = [*[FreeMemory("a", 1200, "pod-1", 400)] * 2, FreeMemory("a", 1200, "pod-2", 1200)]
    ranks.append(FreeMemory("b", 1200, "pod-3", 1200))
    assert [copy_allowance(rank, ranks) for rank in ranks] == [100, 100, 200, 600]


def test_a_stop_allows_for_a_large_file_and_for_pruning(tmp_path):
    clock, dense = SimpleNamespace(now=0), write(tmp_path / "step-1" / "dense", [])
    with dense.open("wb") as file:
        file.truncate(2**30)
    deadline = StopDeadline(Location.of(tmp_path), lambda: clock.now)
    clock.now += 5 * STOP_SECONDS
    assert not deadline.has_passed()
    dense.unlink()
    clock.now += STOP_SECONDS
    assert not deadline.has_passed()
    clock.now += STOP_SECONDS
    assert deadline.has_passed()


@pytest.mark.parametrize("listing", ["fails", "is retried", "works while writes fail"])
def test_a_stop_waits_out_an_outage_but_not_for_ever(listing):
    clock = SimpleNamespace(now=0)
    if listing == "works while writes fail":
        retries.relay("(worker) Waiting for storage")

    def children(recursive):
        if listing == "fails":
            raise OSError("503")
        if listing == "is retried":
            clock.now += 30
        return {}

    deadline = StopDeadline(SimpleNamespace(children=children), lambda: clock.now)
    while not deadline.has_passed():
        clock.now += 1
    assert OUTAGE_SECONDS < clock.now < OUTAGE_SECONDS + 3 * STOP_SECONDS
