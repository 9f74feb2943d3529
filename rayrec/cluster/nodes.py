"""The nodes of the cluster, and what fits on them."""

import math

import ray

Resources = dict[str, float]
"""Amounts by Ray's names for them, such as CPU and GPU."""


def live_nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def total(nodes: list[Resources], resource: str) -> float:
    return sum(node.get(resource, 0) for node in nodes)


def capacity(nodes: list[Resources], needs: Resources) -> int:
    """How many workers or tasks with these needs fit on the nodes."""
    return sum(
        min((int(node.get(name, 0) / amount + 1e-9) for name, amount in needs.items() if amount), default=2**20)
        for node in nodes
    )


def reservable(cpus: float) -> float:
    """Round a number of CPUs down to one that Ray accepts: it takes fractions only below one."""
    return math.floor(cpus) if cpus >= 1 else math.floor(cpus * 1000) / 1000
