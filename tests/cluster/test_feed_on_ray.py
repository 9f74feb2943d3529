"""The feed on Ray Data itself: a slow head, a new node, a request for CPUs, and ranks on several nodes."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import pytest
import ray
from ray.data._internal.cluster_autoscaler.default_autoscaling_coordinator import DefaultAutoscalingCoordinator

from rayrec.cluster import pipeline, ray_compat
from rayrec.cluster.background import in_background
from rayrec.cluster.connection import connected
from rayrec.cluster.coordinator import Coordinator
from rayrec.cluster.pipeline import ReaderPool, fetch
from rayrec.cluster.ray_loader import RayLoader
from rayrec.cluster.reader_sizing import FixedReaders, PoolSize
from rayrec.data.batches import Position
from rayrec.data.blocks import ROW_HASH
from rayrec.data.loader import LocalLoader
from tests.helpers import source, wait_for

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module", autouse=True)
def connection(cluster):
    with connected(cluster.address):
        yield


def test_a_follower_reads_past_a_slow_head_until_its_room_is_full(tmp_path):
    result_bytes, room, go, progress = 2**20, 20, tmp_path / "go", tmp_path / "progress"
    progress.touch()

    def head():
        while not go.exists():
            time.sleep(0.05)
        yield np.full(1, -1)

    def follower():
        for number in range(60):
            with open(progress, "a") as file:
                file.write("x")
            yield np.full(result_bytes // 8, number)

    pool = ReaderPool(lambda nodes: PoolSize(2, 1, room * result_bytes), result_bytes)
    results = in_background(lambda: [result[-1] for result in pool.results([partial(head), partial(follower)])])
    wait_for(lambda: progress.stat().st_size >= room)
    time.sleep(1.5)  # in which Ray Data's own limits would let fifteen more pass
    assert progress.stat().st_size <= room + 4
    go.touch()
    assert results.result(60) == list(range(-1, 60))


def test_results_keep_their_order_across_executions_and_tasks_without_any(monkeypatch):
    def task(number):
        yield from [number] * (number % 3)

    monkeypatch.setattr(pipeline, "_TASKS_PER_EXECUTION", 3)
    work = [partial(task, number) for number in range(10)]
    assert list(ReaderPool(FixedReaders(2, 1), 100).results(work)) == [1, 2, 2, 4, 5, 5, 7, 8, 8]


def test_readers_spread_to_a_node_that_is_added_while_they_read(cluster, tmp_path):
    def task(number):
        (tmp_path / f"{number}-{ray.get_runtime_context().get_node_id()}").touch()
        while not (tmp_path / "go").exists():
            time.sleep(0.05)
        yield number, ray.get_runtime_context().get_assigned_resources()["CPU"]

    def rule(nodes):
        return PoolSize(1, 1, 1e6) if len(nodes) == 3 else PoolSize(2, 2, 1e6)  # only the new node has two CPUs

    with closing(ReaderPool(rule, 100).run([partial(task, 0), partial(task, 1)])) as reading:
        results = in_background(lambda: list(map(fetch, reading)))
        wait_for(lambda: list(tmp_path.iterdir()))
        node = cluster.add_node(num_cpus=2)
        try:
            wait_for((tmp_path / f"1-{node.node_id}").exists)
            (tmp_path / "go").touch()
            assert results.result(60) == [(0, 1), (1, 2)]
        finally:
            cluster.remove_node(node)


def test_a_request_for_cpus_reaches_the_actor_that_talks_to_the_autoscaler():
    def reserved_cpus():
        time.sleep(0.05)
        reserved = requester.get_reserved_resources()
        return sum(each["CPU"] for each in (reserved.values() if isinstance(reserved, dict) else reserved))

    requester = DefaultAutoscalingCoordinator("test")
    for cpus in (2, 0):
        ray_compat.request_cpus("test", cpus, 60)
        wait_for(lambda cpus=cpus: reserved_cpus() == cpus, 30)


def test_ranks_on_several_nodes_get_the_shards_that_they_would_read_themselves():
    sources = {"train": source("synthetic:6000", seed=1)}
    placement = (5, 3)

    def read(loader):
        shards = loader.shards("train", Position(group=1))
        return [(shard.group, shard.block, shard.epoch_span, shard.rows[ROW_HASH].tolist()) for shard in shards]

    pool = ReaderPool(FixedReaders(2, 1), sources["train"].config.block_bytes)
    coordinator = ray.remote(num_cpus=0, max_concurrency=16)(Coordinator).remote(sources, pool)
    ray.get(coordinator.begin_attempt.remote("first"))
    with ThreadPoolExecutor(8) as ranks:
        found = list(ranks.map(read, [RayLoader(coordinator, "first", rank, placement) for rank in range(8)]))
    assert found == [read(LocalLoader(sources, rank, 8)) for rank in range(8)]
