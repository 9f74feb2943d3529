"""A process that imports Ray, torch and rayrec once, and forks the workers of a private cluster.

A run has seven or more Ray workers, and each would spend one to three seconds of CPU time on the same imports. Forked
ones start at once, and share the memory of those modules. The server computes nothing and never connects to Ray, so it
holds no lock, thread pool or CUDA context that a fork could break. The raylet reaches it through `worker_stub.py`.
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from uuid import uuid4

import psutil

from rayrec.cluster import worker_stub
from rayrec.cluster.worker_stub import STANDARD_STREAMS, own_process_at
from rayrec.kernels import THREADING_ENVIRONMENT

_PRELOADED = ("ray", "rayrec.cluster.torch_trainer", "torch.fx.experimental.symbolic_shapes")
# The server must import the same code as the driver, however the driver found it.
_PROGRAM = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
sys.path[:] = sys.argv[2:]
from rayrec.cluster.fork_server import serve
serve(int(sys.argv[1]))
"""
_running: list[str] = []


@contextmanager
def running(variables: Mapping[str, str]) -> Iterator[str]:
    """Keep a fork server for the length of the block, and yield its address. An outer block's server is used again.

    `variables` are those of the workers' environment that libraries read when they are imported.
    """
    if _running:
        yield _running[0]
        return
    address = f"rayrec-forks-{uuid4().hex}"
    # One thread, as Ray gives a task of one CPU. Whatever computes on more says so itself.
    environment = THREADING_ENVIRONMENT | {"OMP_NUM_THREADS": "1"} | os.environ | dict(variables)
    with socket.socket(socket.AF_UNIX) as listener:  # made here, so that requests can queue while the server imports
        listener.bind("\0" + address)
        listener.listen(socket.SOMAXCONN)
        server = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, str(listener.fileno()), *sys.path],
            env=environment,
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,  # which closes even if the driver is killed
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # if an import fails, the workers start the plain way and report it
        )
    _running.append(address)
    with server:
        try:
            yield address
        finally:
            _running.clear()
            _kill_with_workers(server.pid)


def _kill_with_workers(server: int) -> None:
    """Kill the server, and any worker that hung while its cluster was shut down."""
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(server)
        for process in [*parent.children(), parent]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def is_running() -> bool:
    """Whether this process keeps a fork server."""
    return bool(_running)


@contextmanager
def forked(command: Sequence[str]) -> Iterator[None]:
    """Have the server run a Python script with its arguments, at most until the block ends. Its output is dropped."""
    variables = {worker_stub.ADDRESS_VARIABLE: _running[0], worker_stub.SETUP_SCRIPT_VARIABLE: os.devnull}
    with subprocess.Popen(
        [sys.executable, worker_stub.__file__, *command],
        env=os.environ | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as stub:
        try:
            yield
        finally:
            stub.kill()


def serve(listener_descriptor: int) -> None:
    """The server's main function. It returns only in a worker that has ended, or when the driver has."""
    gc.disable()
    for name in _PRELOADED:
        import_module(name)
    from rayrec.cluster import ray_compat
    from rayrec.kernels import numba_compat

    numba_compat.load_registries()
    gc.freeze()  # or each worker's first collection would copy every page that holds an object
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended workers need no waiting for
    with socket.socket(fileno=listener_descriptor) as listener:
        connection = _fork_for_each_request(listener)
    if connection:
        _take_place_of_stub(connection)
        ray_compat.reread_environment()
        runpy.run_path(sys.argv[0], run_name="__main__")


def _fork_for_each_request(listener: socket.socket) -> socket.socket | None:
    """In a forked process, return the connection to its stub. In the server, return None once the driver has ended."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        with suppress(OSError):
            own_process_at(connection)
            if os.fork() == 0:
                return connection
        connection.close()
    return None


def _take_place_of_stub(connection: socket.socket) -> None:
    """Give this process what the raylet gave the stub, and end it when the stub ends."""
    stub = own_process_at(connection)
    _, streams, _, _ = socket.recv_fds(connection, 1, len(STANDARD_STREAMS))
    for number, stream in zip(STANDARD_STREAMS, streams, strict=True):
        os.dup2(stream, number)
        os.close(stream)
    with connection.makefile() as lines:
        request = json.loads(lines.readline())
    sys.argv = request["command"]
    os.environ.clear()
    os.environ.update(request["environment"])
    os.chdir(f"/proc/{stub}/cwd")
    # The raylet ends a worker's children by its process group, and has workers killed first if memory runs out.
    os.setpgid(0, 0)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{stub}/oom_score_adj").read_text())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Like any new process, it has random numbers of its own. Python's `random` sees to that itself.
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()

    def end_with_stub() -> None:
        with suppress(OSError):
            connection.recv(1)
        os._exit(1)

    connection.sendall(b".")
    threading.Thread(target=end_with_stub, name="rayrec-stub", daemon=True).start()
