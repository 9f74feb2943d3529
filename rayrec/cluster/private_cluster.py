"""Starting a private cluster: one on this machine that listens on loopback alone and calls no other host."""

import os
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import ray

from rayrec.cluster import auth_token, fork_server, ray_compat, worker_stub
from rayrec.cluster.environment import environment_variables


@contextmanager
def getting_ready(address: str | None) -> Iterator[bool]:
    """Start the fork server now if the block is likely to start a private cluster, and yield whether it runs."""
    ray_compat.check_private_names("core")
    address = address or os.environ.get("RAY_ADDRESS") or ray_compat.address_from_ray_start() or "local"
    with ExitStack() as stack:
        if ray_compat.can_fork_workers() and address == "local" and not ray.is_initialized():
            stack.enter_context(fork_server.running(_variables()))
        yield fork_server.is_running()


@contextmanager
def surroundings() -> Iterator[None]:
    """The settings and the fork server that the cluster needs. Both `start` it and shut it down inside the block."""
    with ExitStack() as stack:
        stack.enter_context(environment_variables(_variables() | auth_token.provide_token()))
        stack.enter_context(ray_compat.loopback_node_address())
        if ray_compat.can_fork_workers():
            address = stack.enter_context(fork_server.running(_variables()))
            stack.enter_context(environment_variables({worker_stub.ADDRESS_VARIABLE: address}))
        yield


def start() -> None:
    """Start the cluster and connect to it."""
    with ExitStack() as starting:
        if ray_compat.can_fork_workers():
            stub = ray_compat.starting_workers_with(worker_stub.__file__, worker_stub.SETUP_SCRIPT_VARIABLE)
            starting.enter_context(stub)
        starting.enter_context(ray_compat.without_api_server())
        starting.enter_context(ray_compat.without_dashboard_agent())
        ray.init(address="local", include_dashboard=False, configure_logging=False)


def _variables() -> dict[str, str]:
    """The environment variables of the cluster's processes."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes 127.0.0.1 the node's address
        "RAY_USAGE_STATS_ENABLED": "0",
        # Only a dashboard would read these, and each report takes a core from training.
        "RAY_enable_metrics_collection": "0",
        "RAY_task_events_report_interval_ms": "0",
        # The raylet often asks for its object store a moment too early, and would then sleep for a second.
        "RAY_raylet_client_connect_timeout_milliseconds": "20",
        "RAY_raylet_client_num_connect_attempts": "500",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
