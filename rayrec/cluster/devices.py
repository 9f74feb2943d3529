"""Which of the GPUs that Ray counts a run with `cluster.device: auto` may take.

Ray counts any GPU, among them an Apple chip and a card whose driver is too old for torch. So torch is asked too.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayrec.cluster.resources import Resources, can_grow
from rayrec.config.schema import ClusterConfig
from rayrec.runtime.cuda import CudaObstacle, cuda_obstacle

Node = dict[str, Any]
"""An entry of `ray.nodes()`."""

_ANSWER_SECONDS = 120


def usable_nodes(
    config: ClusterConfig, private: bool, note: Callable[[str], None], work: str = "Training"
) -> list[Resources]:
    """The resources of the live nodes, less the GPUs that `auto` must leave alone. `note` is told of those.

    `work` is what the note says will then be done on the CPU.
    """
    nodes = [node for node in ray.nodes() if node["Alive"]]
    return without_unusable_gpus(config, nodes, can_grow(config), _ask_here if private else _ask_each_node, note, work)


def without_unusable_gpus(
    config: ClusterConfig,
    nodes: Sequence[Node],
    growing: bool,
    ask: Callable[[Sequence[Node]], list[CudaObstacle | None]],
    note: Callable[[str], None],
    work: str = "Training",
) -> list[Resources]:
    """The resources of `nodes` as a run should see them. `ask` gives each node's obstacle to using CUDA.

    A config that asks for GPUs is taken at its word, and a worker that then cannot use its GPU ends the run.
    """
    with_gpus = [node for node in nodes if node["Resources"].get("GPU")]
    if config.device != "auto" or config.gpu_type or not with_gpus:
        return [node["Resources"] for node in nodes]
    usable = []
    hosts_by_advice: dict[str, list[str]] = {}
    for node, obstacle in zip(with_gpus, ask(with_gpus), strict=True):
        if obstacle:
            hosts_by_advice.setdefault(obstacle.advice, []).append(node["NodeManagerAddress"])
        else:
            usable.append(node)
    for advice, hosts in hosts_by_advice.items():
        consequence = "" if usable else f"{work} on the CPU. "
        note(f"{consequence}Ray counts a GPU on {', '.join(hosts)}, but torch cannot use it. {advice}")
    fewest = config.worker_range[0]
    # With more GPUs than one, the user surely meant to train on them, and too many workers are refused.
    if fewest > 1 and not growing and sum(node["Resources"]["GPU"] for node in usable) == 1:
        note(f"Training on the CPU: {fewest} workers cannot share the only GPU. With cluster.workers=1 it is used.")
        usable = []
    return [node["Resources"] if node in usable else _without_gpus(node["Resources"]) for node in nodes]


def _without_gpus(resources: Resources) -> Resources:
    return {name: amount for name, amount in resources.items() if name != "GPU"}


def _ask_here(nodes: Sequence[Node]) -> list[CudaObstacle | None]:
    """The answer for a private cluster, whose one node is this machine. It spares a process the import of torch."""
    return [cuda_obstacle() for _ in nodes]


def _ask_each_node(nodes: Sequence[Node]) -> list[CudaObstacle | None]:
    """Ask in a task that reserves nothing, so that it runs on a busy node too, and whose process then ends."""
    task = ray.remote(num_cpus=0, max_retries=0, max_calls=1)(_obstacle_on_this_node)
    placements = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    answers = [task.options(scheduling_strategy=placement).remote() for placement in placements]
    ready, _ = ray.wait(answers, num_returns=len(answers), timeout=_ANSWER_SECONDS)
    obstacles = dict.fromkeys(answers)
    for answer in ready:
        with suppress(ray.exceptions.RayError):  # the node has died, or lacks rayrec, which a later check explains
            obstacles[answer] = ray.get(answer)
    return list(obstacles.values())


def _obstacle_on_this_node() -> CudaObstacle | None:
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # Ray may hide the GPUs from a task that reserves none
        del os.environ["CUDA_VISIBLE_DEVICES"]
    return cuda_obstacle()
