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
from typing import TextIO

import ray

from rayrec import plugins
from rayrec.cluster import private_cluster, ray_compat
from rayrec.errors import UserError
from rayrec.signals import keeping_sigterm_handler
from rayrec.storage import Location

_RAY_LOGGERS = ("ray", "ray.data", "ray.serve", "ray.train", "ray.tune")


@contextmanager
def connected(address: str | None, log: Location | None = None) -> Iterator[bool]:
    """Connect to Ray for the length of the block, and yield whether the cluster is a private one.

    A private cluster is one that rayrec starts on this machine when it finds no other. A connection that the caller
    made is used, and left, as it is. Otherwise Ray's messages and the workers' output go to the file `log`.
    """
    ray_compat.check_private_names("core", "data")
    _ship_local_plugins()
    if ray.is_initialized():
        yield False
        return
    address = find_cluster(address)
    with ExitStack() as stack:
        log_file = stack.enter_context(_ray_logging_to(log))
        try:
            with keeping_sigterm_handler():
                if address is None:
                    stack.enter_context(private_cluster.surroundings())
                stack.callback(_shut_down)
                if address is None:
                    private_cluster.start()
                else:
                    ray.init(address=address, configure_logging=False)
        except (ConnectionError, ray.exceptions.AuthenticationError) as error:
            raise UserError(f"Cannot join the Ray cluster at {address}: {error}") from None
        ray_compat.redirect_worker_output(log_file.write)
        yield address is None


def _ship_local_plugins() -> None:
    """Have the code of plug-ins that workers could not import sent along with whatever refers to it."""
    for name, module in plugins.loaded.items():
        if plugins.is_file(name) or Path(module.__file__ or "/").is_relative_to(Path.cwd()):
            ray.cloudpickle.register_pickle_by_value(sys.modules[module.__name__.partition(".")[0]])


def _shut_down() -> None:
    with keeping_sigterm_handler():
        ray.shutdown()


def find_cluster(address: str | None) -> str | None:
    """The address of the cluster to join: the named one, the job's own, or one from `ray start`. None if none runs."""
    address = address or os.environ.get("RAY_ADDRESS") or None
    if address in (None, "auto"):
        started = ray_compat.address_from_ray_start()
        if started and is_listening(started):
            return started
        if address == "auto":
            raise UserError("No Ray cluster is running on this machine. Start one with `ray start --head`.")
    if address is None or address == "local":
        return None
    if "://" in address:
        raise UserError(
            f"{address} is not a cluster's own address (HOST:6379). From outside a cluster, use "
            "`rayrec submit` with its Jobs API (http://HOST:8265)."
        )
    if not is_listening(address):
        raise UserError(f"No Ray cluster answers at {address}. The address of a cluster reads HOST:6379.")
    return address


def is_listening(address: str) -> bool:
    """Whether something accepts connections at HOST:PORT."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


@contextmanager
def _ray_logging_to(log: Location | None) -> Iterator[TextIO]:
    """Send Ray's log messages to a file, and yield that file. A remote `log` is uploaded at the end."""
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
        for name in _RAY_LOGGERS:
            stack.enter_context(_only_handler(logging.getLogger(name), handler))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module=r"ray\b")
        yield file


@contextmanager
def _only_handler(logger: logging.Logger, handler: logging.Handler) -> Iterator[None]:
    """Let `handler` alone see the logger's messages for the length of the block."""
    handlers_before = logger.handlers
    propagated_before = logger.propagate
    logger.handlers = [handler]
    logger.propagate = False
    try:
        yield
    finally:
        logger.handlers = handlers_before
        logger.propagate = propagated_before
