"""Joining a Ray cluster, or starting a private one and stopping it again."""

import logging
import os
import socket
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO
from unittest.mock import patch

import ray
from ray._private import node, ray_constants, ray_logging, utils

from rayrec import plugins
from rayrec.errors import UserError
from rayrec.signals import keeping_sigterm_handler
from rayrec.storage import Location


def _private_environment() -> dict[str, str]:
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this makes 127.0.0.1 the node's address
        "RAY_USAGE_STATS_ENABLED": "0",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }


@contextmanager
def connected(address: str | None, log: Location | None = None) -> Iterator[bool]:
    """Yields whether the cluster is a private one. A connection that the caller made is used, and left, as it is."""
    for name, module in plugins.loaded.items():
        if plugins.is_file(name) or Path(module.__file__ or "/").is_relative_to(Path.cwd()):
            # Workers could not import it, so its code is sent along.
            ray.cloudpickle.register_pickle_by_value(sys.modules[module.__name__.partition(".")[0]])
    if ray.is_initialized():
        yield False
        return
    address = find_cluster(address)
    with ExitStack() as stack:
        log_file = stack.enter_context(_chatter_to(log))
        stack.callback(_shut_down)
        try:
            with keeping_sigterm_handler():
                if address:
                    ray.init(address=address, configure_logging=False)
                else:
                    _start_private_cluster(stack)
        except (ConnectionError, ray.exceptions.AuthenticationError) as error:
            raise UserError(f"Cannot join the Ray cluster at {address}: {error}") from None

        def log_worker_output(batch: dict[str, Any], ignore_prefix: bool = False) -> None:
            log_file.writelines(f"({batch.get('pid')}) {line}\n" for line in batch.get("lines", []))

        ray_logging.global_worker_stdstream_dispatcher.remove_handler("ray_print_logs")
        ray_logging.global_worker_stdstream_dispatcher.add_handler("ray_print_logs", log_worker_output)
        yield address is None


def _shut_down() -> None:
    with keeping_sigterm_handler():
        ray.shutdown()


def find_cluster(address: str | None) -> str | None:
    """The named cluster, the job's own, or one from `ray start`; None if there is none."""
    address = address or os.environ.get("RAY_ADDRESS") or None
    if address in (None, "auto"):
        started = utils.read_ray_address()
        if started and answers(started):
            return started
        if address == "auto":
            raise UserError("No Ray cluster is running on this machine. Start one with `ray start --head`.")
    if address in (None, "local"):
        return None
    assert address
    if "://" in address:
        raise UserError(
            f"{address} is not a cluster's own address (HOST:6379). From outside a cluster, use "
            "`rayrec submit` with its Jobs API (http://HOST:8265)."
        )
    if not answers(address):
        raise UserError(f"No Ray cluster answers at {address}. The address of a cluster reads HOST:6379.")
    return address


def answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


def _start_private_cluster(stack: ExitStack) -> None:
    stack.enter_context(patch.dict(os.environ, _private_environment()))
    stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    # Even without a dashboard, Ray's API server would ask the cloud metadata addresses where it runs and post a
    # usage report. Nothing here needs it, nor the autoscaler's monitor.
    with patch.object(node.Node, "start_api_server"), patch.object(node.Node, "start_monitor"):
        ray.init(address="local", include_dashboard=False, configure_logging=False)


@contextmanager
def _chatter_to(log: Location | None) -> Iterator[TextIO]:
    with ExitStack() as stack:
        if log and log.is_local:
            path = log.path
        else:
            path = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "ray.log")
            if log:
                stack.callback(lambda: log.write(Location.of(path).read()))
        file = stack.enter_context(open(path, "a", buffering=1))
        handler = logging.StreamHandler(file)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        for logger in map(logging.getLogger, ("ray", "ray.data", "ray.train", "ray.tune")):
            stack.enter_context(patch.object(logger, "handlers", [handler]))
            stack.enter_context(patch.object(logger, "propagate", False))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"ray\b")
        yield file
