"""What each worker and each reading task reserves, and whether the cluster can give it."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from rayrec.cluster import ray_compat
from rayrec.cluster.nodes import Resources as Resources
from rayrec.cluster.nodes import capacity, reservable
from rayrec.cluster.reader_sizing import BesideWorkers
from rayrec.config.schema import ClusterConfig
from rayrec.errors import UserError

_TRAINING_FRACTION = 0.75  # of the CPUs; reading gets the rest
_MAX_THREADS = 16
_MAX_THREADS_BESIDE_GPU = 4
# For each worker, on nodes that an autoscaler has yet to add.
_GUESSED_CPUS = 2
_GUESSED_CPUS_BESIDE_GPU = 4


@dataclass(frozen=True)
class Allocation:
    """What the workers and the readers of one run get."""

    per_worker: Resources
    threads: int  # for each worker
    readers: int  # at the start
    reader_cpus: float  # for each reader, at the start
    reader_rule: BesideWorkers  # sizes the readers anew as the cluster changes
    workers_per_node: int  # a guess, by which reading starts before the workers are placed
    fits_now: bool  # otherwise an autoscaler must add nodes first
    one_machine: bool

    @property
    def on_gpu(self) -> bool:
        return "GPU" in self.per_worker


def can_grow(config: ClusterConfig) -> bool:
    """Whether nodes may be added to the cluster, so that a request which does not fit now is worth waiting for."""
    if config.autoscaling == "auto":
        return ray_compat.has_autoscaler()
    return config.autoscaling


def allocate(config: ClusterConfig, nodes: list[Resources], growing: bool = False, streams: int = 1) -> Allocation:
    """Divide the cluster between a run's workers and its readers. Refuses workers that can never fit.

    `growing` says that the cluster autoscales. `streams` is the number of sources that are trained on.
    """
    fewest, most = config.worker_range
    needs = _needs_beside_cpus(config, nodes)
    if config.cpus_per_worker is None:
        cpus = _cpus_for_each_worker(needs, nodes, most, growing)
        needs["CPU"] = reservable(cpus * _TRAINING_FRACTION)
    else:
        needs["CPU"] = cpus = config.cpus_per_worker

    room = capacity(nodes, needs)
    fits_now = room >= fewest
    total = sum(map(Counter, nodes), Counter[str]())
    if not fits_now and not growing:
        raise UserError(
            f"The workers do not fit. The run needs {describe_workers(fewest, needs)}, and the cluster has "
            f"{describe({name: total[name] for name in needs})} in all, with room for {room}. Change the `cluster` "
            "settings, add nodes, or set cluster.autoscaling=true to wait for them."
        )
    rule = BesideWorkers(needs, config.worker_range, streams, config.readers, growing)
    size = rule(nodes)
    return Allocation(
        per_worker=needs,
        threads=config.threads or max(1, int(cpus)),
        readers=size.readers,
        reader_cpus=size.cpus,
        reader_rule=rule,
        workers_per_node=max([1, *(capacity([node], needs) for node in nodes)]),
        fits_now=fits_now,
        one_machine=len(nodes) == 1 and not growing,
    )


def _needs_beside_cpus(config: ClusterConfig, nodes: list[Resources]) -> Resources:
    needs = dict(config.resources_per_worker)
    if config.gpu_type:
        needs[f"accelerator_type:{config.gpu_type}"] = 0.001
    has_gpus = any(node.get("GPU") for node in nodes)
    if config.device == "cuda" or config.gpu_type or (config.device == "auto" and has_gpus):
        needs["GPU"] = config.gpus_per_worker
    return needs


def _cpus_for_each_worker(needs: Resources, nodes: list[Resources], workers: int, growing: bool) -> float:
    """A worker's part of a node's CPUs, its readers' included, such that all workers still fit with one node gone."""
    on_gpu = "GPU" in needs
    host_cpus = [node["CPU"] for node in nodes if capacity([node], needs | {"CPU": 0.01})]
    workers_per_host = math.ceil(workers / max(1, len(host_cpus) - 1))
    cpus = min(min(host_cpus, default=1) / workers_per_host, _MAX_THREADS_BESIDE_GPU if on_gpu else _MAX_THREADS)
    if growing:  # then a small request would only keep the cluster from growing
        guess = _GUESSED_CPUS_BESIDE_GPU if on_gpu else _GUESSED_CPUS
        cpus = max(cpus, min([guess, *host_cpus]))
    return cpus


def allocate_trials(
    config: ClusterConfig, at_most: int | None, nodes: list[Resources], growing: bool = False, streams: int = 1
) -> tuple[Allocation, int]:
    """What each trial of a sweep gets, and how many run at once.

    Many narrow trials do more than few wide ones, so a worker gets one thread unless the config says otherwise.
    """
    alone = allocate(config, nodes, growing, streams)
    workers = config.worker_range[1]
    threads = config.threads or 1
    cpus = min(config.cpus_per_worker or threads, max(node.get("CPU", 0) for node in nodes) or math.inf)
    needs = alone.per_worker | {"CPU": cpus}
    fitting = max(1, capacity(nodes, needs) // workers)
    concurrency = at_most or fitting
    if not growing:
        concurrency = min(concurrency, fitting)
    if workers == 1:  # such a trial reads the cache by itself, so no Ray Data task needs room
        return replace(alone, per_worker=needs, threads=threads), concurrency
    # Sized as one run of all the trials' workers, which leaves room for their readers.
    as_one_run = config.model_copy(update={"workers": concurrency * workers})
    together = allocate(as_one_run, nodes, growing, streams) if concurrency > 1 else alone
    rule = replace(together.reader_rule, runs=concurrency)
    size = rule(nodes)
    each = replace(together, threads=threads, readers=size.readers, reader_cpus=size.cpus, reader_rule=rule)
    return each, concurrency


def describe(resources: Resources) -> str:
    return ", ".join(f"{name} {amount:g}" for name, amount in sorted(resources.items()))


def describe_workers(count: int, needs: Resources) -> str:
    return f"1 worker with {describe(needs)}" if count == 1 else f"{count} workers with {describe(needs)} each"
