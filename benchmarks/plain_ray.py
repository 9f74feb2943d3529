"""Ray as a peer or a job finds it: started in the ordinary way, but kept to this machine."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rayrec.cluster.connection import is_listening

_START_SECONDS = 120


@contextmanager
def on_loopback() -> Iterator[dict[str, str]]:
    """Variables under which Ray listens on 127.0.0.1 alone, wants a token, and calls no other host."""
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # without it, the head asks which cloud it runs in
        yield {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "GLOO_SOCKET_IFNAME": "lo",
        }


@contextmanager
def cluster_for_jobs() -> Iterator[dict[str, str]]:
    """Keep a head node running, and yield the variables with which `rayrec submit` reaches it."""
    port, jobs_port, agent_port = _free_port(), _free_port(), _free_port()
    ports = [f"--port={port}", f"--dashboard-port={jobs_port}", f"--dashboard-agent-listen-port={agent_port}"]
    command = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", "--disable-usage-stats", *ports]
    with on_loopback() as variables:
        path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}  # a job runs `python`
        environment = os.environ | variables | path
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, start_new_session=True) as head:
            try:
                deadline = time.monotonic() + _START_SECONDS
                while not all(is_listening(f"127.0.0.1:{each}") for each in (jobs_port, agent_port)):
                    if head.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError("`ray start` did not bring up the Jobs API.")
                    time.sleep(0.2)
                yield variables | {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{jobs_port}"}
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(head.pid, signal.SIGKILL)  # `ray stop` would end every Ray on the machine


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
