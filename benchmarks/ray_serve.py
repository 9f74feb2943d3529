"""One-row requests on 32 connections to `rayrec serve --address`, against a default deployment of the same model.

Each has one replica on the same private cluster, and shares the machine's cores with its proxy and with wrk. The
default deployment is also run with room for all 32 requests in its replica, so that none waits in Serve's router.
"""

import socket
import subprocess
import sys
from pathlib import Path

import ray

from benchmarks.common import medians, report, scratch_folder
from benchmarks.traffic import Traffic, click_model, server
from rayrec.cluster.connection import connected

SECONDS = 5
_WARMING_SECONDS = 3
_TABLE_ROWS = 45_000


def requests_per_second(url: str) -> float:
    with scratch_folder() as folder:
        Traffic(url, folder, _WARMING_SECONDS).wait()
        figures = Traffic(url, folder, SECONDS).wait()
    if figures.failed:
        raise RuntimeError(f"{figures.failed} requests to {url} failed.")
    return figures.per_second


def ours(address: str, model: Path) -> float:
    with server(model, "--address", address) as (_, url):
        return requests_per_second(url)


def default_deployment(address: str, model: Path, *limit: str) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "benchmarks.peers.default_deployment", address, str(model), str(port), *limit]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        if not process.stdout.readline():
            raise RuntimeError("The default deployment did not start.")
        return requests_per_second(f"http://127.0.0.1:{port}")


def main(rounds: int) -> None:
    model = click_model(_TABLE_ROWS)
    with connected("local"):
        address = ray.get_runtime_context().gcs_address
        contenders = {
            "ours": lambda: ours(address, model),
            "default": lambda: default_deployment(address, model),
            "raised": lambda: default_deployment(address, model, "64"),
        }
        rates = medians(contenders, rounds)
    for name, peer in {"default": "a default deployment", "raised": "with max_ongoing_requests=64"}.items():
        report("One-row requests on Ray Serve", rates["ours"], peer, rates[name], "requests/s")


if __name__ == "__main__":
    main(1)
