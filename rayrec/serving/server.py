"""Running the application on uvicorn, in this process."""

import asyncio
import errno
import gc
import os
import resource
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from rayrec.errors import UserError
from rayrec.serving.limits import Limits

_IDLE_SECONDS = 75  # longer than most load balancers keep a connection, so that they are the ones to close it
_LAST_CALL_SECONDS = 0.25
_CHECKS_PER_LIMIT = 10
_OBJECTS_PER_COLLECTION = 20_000  # Python's 700 would search for cycles several times in each batch of requests


def bound_socket(host: str, port: int) -> socket.socket:
    """A socket that has the port but refuses connections until the server runs, so that a taken port shows early."""
    try:
        addresses = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError):
        raise UserError(f"Cannot find the host {host}. Give --host an address of this machine.") from None
    family, kind, protocol, _, address = min(addresses, key=lambda found: found[0] != socket.AF_INET)
    bound = socket.socket(family, kind, protocol)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind(address)
    except OSError as error:
        bound.close()
        raise _cannot_listen(host, port, error) from None
    return bound


def run_server(app: ASGIApp, bound: socket.socket, limits: Limits, on_ready: Callable[[], None]) -> None:
    """Serve until SIGTERM or Ctrl-C, and finish the requests under way. A second Ctrl-C ends the process at once."""
    try:
        bound.listen()
    except OSError as error:  # another server took the port while the model was loading
        host, port, *_ = bound.getsockname()
        raise _cannot_listen(host, port, error) from None
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError):  # macOS refuses its own "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # the usual 1,024 are less than a queue
    Server(app, limits, on_ready).run([bound])


def _cannot_listen(host: str, port: int, error: OSError) -> UserError:
    if error.errno == errno.EADDRINUSE:
        return UserError(f"Port {port} is in use on {host}. Choose another with --port; 0 takes any free one.")
    return UserError(f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and --port.")


class Server(uvicorn.Server):
    """uvicorn without an access log, which calls `on_ready` once it takes requests."""

    def __init__(self, app: ASGIApp, limits: Limits, on_ready: Callable[[], None]) -> None:
        config = uvicorn.Config(
            app,
            loop="uvloop",
            http=type("Connection", (Connection,), {"limits": limits}),
            ws="none",
            lifespan="off",
            interface="asgi3",
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
        )
        super().__init__(config)
        self._on_ready = on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Stop as uvicorn does, but do not raise the signal again afterwards: stopping is how a server ends well."""
        if self.should_exit and sig == signal.SIGINT:
            os._exit(128 + sig)  # the thread that scores cannot be interrupted
        self.should_exit = True


class Connection(HttpToolsProtocol):
    """uvicorn's connection, with the limits that it lacks: on the size of headers, and on waiting for a client."""

    limits = Limits()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._head_bytes = 0  # received since the last headers ended or the last piece of a body came
        self._is_stopping = False
        self._stalled_at: Any = None
        self._num_stalled_checks = 0
        self._schedule_check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        super().data_received(data)
        if self._head_bytes > self.limits.header_bytes and not self.transport.is_closing():
            self.send_400_response(f"The headers are over the limit of {self.limits.header_bytes:,} bytes.")

    def on_headers_complete(self) -> None:
        limit = self.limits.header_bytes
        if self._head_bytes > limit and len(self.url) + sum(len(key) + len(text) for key, text in self.headers) > limit:
            raise ValueError  # for which the parser answers 400
        self._head_bytes = 0
        super().on_headers_complete()
        if self._is_stopping:
            self.cycle.keep_alive = False

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def shutdown(self) -> None:
        """Close after the present answer. An idle connection waits a moment, as a request may be on its way."""
        self._is_stopping = True
        if self.cycle is None or self.cycle.response_complete or self.cycle.response_started:
            self.loop.call_later(_LAST_CALL_SECONDS, super().shutdown)
        else:
            super().shutdown()

    def _schedule_check(self) -> None:
        self._next_check = self.loop.call_later(self.limits.client_seconds / _CHECKS_PER_LIMIT, self._check_progress)

    def _check_progress(self) -> None:
        """Drop a client that has kept the server waiting at one place for too long. Sampling costs a request nothing.

        The application times the reading of a body itself, and uvicorn the pause between requests.
        """
        is_between_requests = self.cycle is None or self.cycle.response_complete
        is_idle = self.timeout_keep_alive_task is not None
        is_stalled = self.transport.get_write_buffer_size() > 0 or (is_between_requests and not is_idle)
        if is_stalled and self._stalled_at is self.cycle:
            self._num_stalled_checks += 1
        else:
            self._stalled_at, self._num_stalled_checks = self.cycle, 0
        if self._num_stalled_checks >= _CHECKS_PER_LIMIT:
            self.transport.abort()
        else:
            self._schedule_check()
