"""Which reading tasks may go on, how the pool is sized, and how it follows the cluster. None of it needs Ray."""

import random

import pytest

from rayrec.cluster import cluster_follower
from rayrec.cluster.cluster_follower import ClusterFollower
from rayrec.cluster.read_window import ReadWindow
from rayrec.cluster.reader_sizing import BesideWorkers, FixedReaders, PoolSize, WholeCluster

HEAD_NODE = {"memory": 8e9, "object_store_memory": 4e9}
GPU_NODE = {"CPU": 32, "GPU": 4, "memory": 128e9, "object_store_memory": 64e9}
CPU_NODE = {"CPU": 16, "memory": 32e9, "object_store_memory": 16e9}
PER_WORKER = {"CPU": 3, "GPU": 1}


def simulate(lengths, readers, store_bytes, takes_per_tick):
    """Each running task makes a result of one byte in a tick. Returns the ticks, and the most bytes that waited."""
    window = ReadWindow(len(lengths), PoolSize(readers, 1, store_bytes), result_bytes=1)
    left = {}
    ticks = taken = most_waiting = 0
    while taken < sum(lengths):
        ticks += 1
        assert ticks <= 3 * sum(lengths) + len(lengths), "stuck"
        while window.num_started < len(lengths) and window.may_start(window.num_started):
            left[window.num_started] = lengths[window.num_started]
            window.started()
        assert len(left) <= readers
        for number in sorted(left):
            if left[number] and window.may_hand_over(number):
                window.handed_over(number, 1)
                left[number] -= 1
            if not left[number]:
                window.finished(number)
                del left[number]
        most_waiting = max(most_waiting, window.num_handed_over - taken)
        ready = window.num_ready()
        for _ in range(min(ready, takes_per_tick)):
            window.took_result()
            taken += 1
        window.consumer_waits = ready < takes_per_tick
    return ticks, most_waiting


def test_long_tasks_are_read_side_by_side():
    """As groups of Parquet's default row groups are, which hold 25 blocks each."""
    ticks, _ = simulate([25] * 80, readers=8, store_bytes=400, takes_per_tick=100)
    assert ticks <= 1.1 * 25 * 80 / 8


def test_scarce_room_goes_to_the_nearest_followers():
    ticks, most_waiting = simulate([25] * 80, readers=8, store_bytes=75, takes_per_tick=100)
    assert ticks <= 25 * 80 / 3.5
    assert most_waiting <= 75 + 2


def test_short_tasks_pass_a_long_head():
    ticks, _ = simulate([100] + [1] * 300, readers=4, store_bytes=1000, takes_per_tick=1000)
    assert ticks <= 102


def test_little_is_read_ahead_of_a_slow_consumer():
    assert simulate([1] * 200, readers=4, store_bytes=1000, takes_per_tick=1)[1] <= 2 * 4 + 1
    assert simulate([200], readers=4, store_bytes=1000, takes_per_tick=1)[1] <= 2


@pytest.mark.parametrize("seed", range(40))
def test_any_work_ends_within_its_room(seed):
    draw = random.Random(seed)
    lengths = [draw.choice([0, 1, 1, 3, 60]) for _ in range(draw.randint(1, 40))]
    store_bytes = draw.choice([0, 1, 10, 100])
    _, most_waiting = simulate(lengths, draw.randint(1, 9), store_bytes, draw.choice([1, 3, 100]))
    assert most_waiting <= store_bytes + 2


def test_readers_for_the_whole_cluster_grow_from_a_head_without_cpus():
    sizes = [WholeCluster()([HEAD_NODE, *[CPU_NODE] * count]) for count in (0, 1, 3)]
    assert [(size.readers, size.cpus) for size in sizes] == [(1, 1), (16, 1), (48, 1)]
    assert WholeCluster(memory=10**10)([CPU_NODE] * 2)[:2] == (6, 5)


def test_readers_beside_workers_follow_the_spare_cpus():
    rule = BesideWorkers(PER_WORKER, (8, 8), growing=True)
    sizes = [rule([HEAD_NODE, GPU_NODE, GPU_NODE, *[CPU_NODE] * count]) for count in (0, 1, 9)]
    assert [(size.readers, size.cpus_to_ask_for) for size in sizes] == [(40, 64), (56, 64), (64, 0)]
    assert sizes[0].store_bytes == 128e9 / 4
    assert BesideWorkers(PER_WORKER, (8, 8))([GPU_NODE] * 2).cpus_to_ask_for == 0
    assert BesideWorkers(PER_WORKER, (8, 8), readers=5)([GPU_NODE] * 9).readers == 5


@pytest.fixture
def ray_calls(monkeypatch):
    """Stands in for the calls that a follower makes, and has it look whenever it is asked to."""
    calls = type("Calls", (), {"nodes": [HEAD_NODE], "free": {}, "requests": []})
    monkeypatch.setattr(cluster_follower, "LOOK_SECONDS", 0)
    monkeypatch.setattr(cluster_follower, "live_nodes", lambda: calls.nodes)
    monkeypatch.setattr(cluster_follower.ray, "available_resources", lambda: calls.free)
    monkeypatch.setattr(cluster_follower.ray_compat, "request_cpus", lambda _, cpus, __: calls.requests.append(cpus))
    return calls


def start_all(window):
    while window.may_start(window.num_started):
        window.started()
    return window.num_running


def look(follower, times=1):
    for _ in range(times):
        follower.look_if_due()


def test_a_window_grows_and_shrinks_with_the_cluster(ray_calls):
    window = ReadWindow(1000, WholeCluster()(ray_calls.nodes), 1)
    follower = ClusterFollower(window, WholeCluster())
    assert start_all(window) == 1
    ray_calls.nodes = [HEAD_NODE, CPU_NODE, CPU_NODE]
    look(follower)
    assert start_all(window) == 32
    ray_calls.nodes = [HEAD_NODE, CPU_NODE]
    look(follower)
    for number in range(20):
        window.finished(number)
    assert start_all(window) == 16


@pytest.mark.parametrize(("consumer_waits", "requests"), [(True, [32, 0]), (False, [])])
def test_cpus_are_asked_for_only_while_the_ranks_wait(ray_calls, consumer_waits, requests):
    ray_calls.nodes = [GPU_NODE]
    rule = BesideWorkers(PER_WORKER, (4, 4), growing=True)
    window = ReadWindow(1000, rule(ray_calls.nodes), 1)
    follower = ClusterFollower(window, rule)
    start_all(window)
    window.consumer_waits = consumer_waits
    look(follower, 4)
    assert ray_calls.requests == []
    look(follower, 4)
    follower.close()
    assert ray_calls.requests == requests


@pytest.mark.parametrize(("free_cpus", "released"), [(0, [True, False]), (1, [False, False])])
def test_a_follower_makes_way_only_for_a_head_that_may_have_no_cpu(ray_calls, free_cpus, released):
    ray_calls.nodes, ray_calls.free = [{"CPU": 3, "object_store_memory": 40}], {"CPU": free_cpus}
    rule = FixedReaders(3, 1)
    window = ReadWindow(1000, rule(ray_calls.nodes), 1)
    follower = ClusterFollower(window, rule)
    start_all(window)
    window.handed_over(2, 10)
    window.consumer_waits = True
    look(follower, 10)
    assert [window.may_hand_over(number) for number in (1, 2)] == [False, False]
    look(follower, 30)
    assert [window.may_hand_over(number) for number in (1, 2)] == released
