"""What each worker and each reading task reserves, and whether the cluster can give it."""

import math
from collections import Counter
from dataclasses import dataclass, replace

import ray
from ray._private import state

from rayrec.errors import UserError
from rayrec.training.config import ClusterConfig

Resources = dict[str, float]

_TRAINING_SHARE = 0.75  # of the CPUs; reading gets the rest
_MAX_THREADS = {False: 16, True: 4}  # for a worker without and with a GPU
_READERS_PER_WORKER = 8
_MANY_NODES = 1024  # stands for a group without a limit


@dataclass(frozen=True)
class Allocation:
    per_worker: Resources
    threads: int
    readers: int
    reader_cpus: float
    fits_now: bool
    one_machine: bool

    @property
    def on_gpu(self) -> bool:
        return "GPU" in self.per_worker


def live_nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def possible_nodes() -> list[Resources]:
    """One entry for each node that an autoscaler could have running; none on a fixed cluster."""
    groups = getattr(state.state.get_cluster_config(), "node_group_configs", [])
    counts = [group.max_count if 0 <= group.max_count < _MANY_NODES else _MANY_NODES for group in groups]
    return [dict(group.resources) for group, count in zip(groups, counts, strict=True) for _ in range(count)]


def allocate(config: ClusterConfig, nodes: list[Resources], possible: list[Resources]) -> Allocation:
    fewest, most = config.worker_range
    needs = dict(config.resources_per_worker)
    if config.gpu_type:
        needs[f"accelerator_type:{config.gpu_type}"] = 0.001
    has_gpus = any(node.get("GPU") for node in nodes + possible)
    if config.device == "cuda" or config.gpu_type or (config.device == "auto" and has_gpus):
        needs["GPU"] = config.gpus_per_worker

    hosts = [node for node in nodes if _capacity([node], needs | {"CPU": 0.01})]
    if _capacity(hosts, needs) < fewest:
        hosts = [node for node in possible if _capacity([node], needs | {"CPU": 0.01})] or hosts
    # Sized so that the workers still fit when one node is gone.
    per_host = math.ceil(most / max(1, len(hosts) - 1))
    cpus = min(min((node["CPU"] for node in hosts), default=1) / per_host, _MAX_THREADS["GPU" in needs])
    if config.cpus_per_worker is None:
        needs["CPU"] = _whole_if_over_one(cpus * _TRAINING_SHARE)
    else:
        needs["CPU"] = cpus = config.cpus_per_worker

    fits_now = _capacity(nodes, needs) >= fewest
    if not fits_now and _capacity(possible, needs) < fewest:
        held = sum(map(Counter, possible or nodes), Counter[str]())
        raise UserError(
            f"{fewest} worker(s) with {describe(needs)} each do not fit: the cluster has "
            f"{describe({name: held[name] for name in needs})} in all, with room for "
            f"{_capacity(possible or nodes, needs)}. Change the `cluster` settings, or add nodes."
        )
    spare = sum(node.get("CPU", 0) for node in (nodes if fits_now else possible))
    spare = max(0, spare - needs["CPU"] * min(most, _capacity(nodes if fits_now else possible, needs)))
    readers = config.readers or max(1, min(int(spare), _READERS_PER_WORKER * most))
    # Training's readers hold their CPUs while they wait for it, so validation's must fit beside them.
    reader_cpus = _whole_if_over_one(min(1, spare / (2 * readers + 1)))
    threads = config.threads or max(1, int(cpus))
    return Allocation(needs, threads, readers, reader_cpus, fits_now, one_machine=len(nodes) == 1 and not possible)


def allocate_trials(
    config: ClusterConfig, at_most: int | None, nodes: list[Resources], possible: list[Resources]
) -> tuple[Allocation, int]:
    """What each trial of a sweep gets, and how many run at once.

    Many narrow trials do more than few wide ones, so a worker gets one thread unless the config says otherwise.
    """
    alone, workers = allocate(config, nodes, possible), config.worker_range[1]
    pool, threads = possible or nodes, config.threads or 1
    cpus = min(config.cpus_per_worker or threads, max(node.get("CPU", 0) for node in pool))
    needs = alone.per_worker | {"CPU": cpus}
    count = max(1, min(_capacity(pool, needs) // workers, at_most or 2**20))
    if workers == 1:  # such a trial reads the cache by itself, so no Ray Data task needs room
        return replace(alone, per_worker=needs, threads=threads), count
    # Sized as one run of all the trials' workers, which leaves room for their readers.
    together = allocate(config.model_copy(update={"workers": count * workers}), nodes, possible) if count > 1 else alone
    readers = config.readers or max(1, together.readers // count)
    reader_cpus = _whole_if_over_one(together.reader_cpus * min(1, together.readers / (readers * count)))
    return replace(together, threads=threads, readers=readers, reader_cpus=reader_cpus), count


def describe(resources: Resources) -> str:
    return ", ".join(f"{name} {amount:g}" for name, amount in sorted(resources.items()))


def _capacity(nodes: list[Resources], needs: Resources) -> int:
    """How many workers fit."""
    return sum(
        min((int(node.get(name, 0) / amount + 1e-9) for name, amount in needs.items() if amount), default=2**20)
        for node in nodes
    )


def _whole_if_over_one(cpus: float) -> float:
    """Ray takes fractions only below one."""
    return math.floor(cpus) if cpus >= 1 else math.floor(cpus * 1000) / 1000
