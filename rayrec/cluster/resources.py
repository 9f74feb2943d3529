"""What each worker and each reading task reserves, and whether the cluster can give it."""

import math
from collections import Counter
from dataclasses import dataclass, replace

import psutil
import ray

from rayrec.config.schema import ClusterConfig
from rayrec.errors import UserError

Resources = dict[str, float]

_TRAINING_SHARE = 0.75  # of the CPUs; reading gets the rest
_MAX_THREADS = {False: 16, True: 4}  # for a worker without and with a GPU
_READERS_PER_WORKER = 8
_GUESSED_CPUS = {False: 2, True: 4}  # for each worker, on nodes that an autoscaler has yet to add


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


def can_grow(config: ClusterConfig) -> bool:
    """Ray's autoscalers publish neither that they run nor their limits, so this goes by their traces."""
    if config.autoscaling != "auto":
        return config.autoscaling
    if any("ray.io/node-group" in node["Labels"] for node in ray.nodes()):
        return True
    ours = f"--gcs-address={ray.get_runtime_context().gcs_address}"
    commands = (process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"]))
    return any(ours in words and any(word.startswith("--autoscaling-config") for word in words) for words in commands)


def allocate(config: ClusterConfig, nodes: list[Resources], growing: bool = False, streams: int = 1) -> Allocation:
    """`streams` is the number of sources that are trained on."""
    fewest, most = config.worker_range
    needs = dict(config.resources_per_worker)
    if config.gpu_type:
        needs[f"accelerator_type:{config.gpu_type}"] = 0.001
    if config.device == "cuda" or config.gpu_type or (config.device == "auto" and any(n.get("GPU") for n in nodes)):
        needs["GPU"] = config.gpus_per_worker

    hosts = [node for node in nodes if _capacity([node], needs | {"CPU": 0.01})]
    # Sized so that the workers still fit when one node is gone.
    per_host = math.ceil(most / max(1, len(hosts) - 1))
    cpus = min(min((node["CPU"] for node in hosts), default=1) / per_host, _MAX_THREADS["GPU" in needs])
    if growing:  # then a small share would only keep the cluster from growing
        cpus = max(cpus, min([_GUESSED_CPUS["GPU" in needs], *(node["CPU"] for node in hosts)]))
    if config.cpus_per_worker is None:
        needs["CPU"] = _whole_if_over_one(cpus * _TRAINING_SHARE)
    else:
        needs["CPU"] = cpus = config.cpus_per_worker

    room, held = _capacity(nodes, needs), sum(map(Counter, nodes), Counter[str]())
    if room < fewest and not growing:
        raise UserError(
            f"{fewest} worker(s) with {describe(needs)} each do not fit: the cluster has "
            f"{describe({name: held[name] for name in needs})} in all, with room for {room}. Change the `cluster` "
            "settings, add nodes, or set cluster.autoscaling=true to wait for them."
        )
    spare = max(0, held["CPU"] - needs["CPU"] * min(most, room)) if room >= fewest else most
    readers = config.readers or max(1, min(int(spare), _READERS_PER_WORKER * most))
    # Training's readers hold their CPUs while they wait for it, so validation's must fit beside them.
    reader_cpus = _whole_if_over_one(min(1, spare / ((streams + 1) * readers + 1)))
    threads = config.threads or max(1, int(cpus))
    return Allocation(needs, threads, readers, reader_cpus, room >= fewest, one_machine=len(nodes) == 1 and not growing)


def allocate_trials(
    config: ClusterConfig, at_most: int | None, nodes: list[Resources], growing: bool = False, streams: int = 1
) -> tuple[Allocation, int]:
    """What each trial of a sweep gets, and how many run at once.

    Many narrow trials do more than few wide ones, so a worker gets one thread unless the config says otherwise.
    """
    alone, workers = allocate(config, nodes, growing, streams), config.worker_range[1]
    threads = config.threads or 1
    cpus = min(config.cpus_per_worker or threads, max(node.get("CPU", 0) for node in nodes) or math.inf)
    needs = alone.per_worker | {"CPU": cpus}
    fitting = max(1, _capacity(nodes, needs) // workers)
    count = (at_most or fitting) if growing else min(fitting, at_most or fitting)
    if workers == 1:  # such a trial reads the cache by itself, so no Ray Data task needs room
        return replace(alone, per_worker=needs, threads=threads), count
    # Sized as one run of all the trials' workers, which leaves room for their readers.
    as_one = config.model_copy(update={"workers": count * workers})
    together = allocate(as_one, nodes, growing, streams) if count > 1 else alone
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
