"""Training on three Ray nodes with addresses of their own, one of which is cut off in the middle of the epoch.

The run must go on with the other two, and end with the digest of an unbroken `--local` run. This needs Linux, root,
`ip`, and util-linux's `unshare` and `nsenter`.

Everything happens inside new network, mount and process namespaces. The nodes' bridge therefore leads nowhere else,
and the kernel removes every process, device and mount when the first process in there ends.
"""

import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.common import criteo_files, scratch_folder, train
from rayrec.checkpoints.run_folder import RunFolder
from rayrec.storage import Location

NODES = 3
ROWS = 100_000
CUT_AFTER_STEP = 100  # of 391
SETTINGS = [
    "criteo-light",
    "features.sparse.rows=10007",
    "data.block_mb=2",  # so that blocks are still being read, on every node, at the time of the cut
    "train.batch_size=256",
    f"checkpoint.every={CUT_AFTER_STEP}",
    "cluster.device=cpu",
    "cluster.threads=1",
]
ONE_WORKER_ON_EACH_NODE = [f"cluster.workers=[{NODES - 1},{NODES}]", "cluster.resources_per_worker={slot: 1}"]
PATIENCE_SECONDS = 600  # for each thing that is waited for
BRIDGE = "bridge0"


def main(rounds: int) -> None:
    """Run the scenario in namespaces of its own. It is a check rather than a timing, so it runs only once."""
    if os.geteuid() != 0 or not all(shutil.which(tool) for tool in ("ip", "unshare", "nsenter")):
        sys.exit("The namespaces benchmark needs Linux, root, and the commands ip, unshare and nsenter.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up as after Ctrl-C
    with scratch_folder() as scratch:
        isolated = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child"]
        command = [*isolated, sys.executable, "-m", "benchmarks.namespaces", str(scratch)]
        if subprocess.run(command, env=private_environment(scratch)).returncode:
            sys.exit("The namespaces benchmark failed.")


def private_environment(scratch: Path) -> dict[str, str]:
    """An environment in which all files go under `scratch`, and Ray calls no host but the nodes."""
    # Without this file, Ray's head asks the cloud metadata addresses where it runs.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}")
    (scratch / "tmp").mkdir()
    would_mislead = ("RAY_ADDRESS", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "GLOO_SOCKET_IFNAME")
    return {name: value for name, value in os.environ.items() if name not in would_mislead} | {
        "HOME": str(scratch),
        "TMPDIR": str(scratch / "tmp"),
        "RAY_TMPDIR": str(scratch / "tmp"),
        "RAYREC_BENCHMARK_DATA": str(scratch / "data"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",  # `ray start` posts one report even when they are off
        "AWS_EC2_METADATA_DISABLED": "true",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
    }


def run(*command: object) -> str:
    """Run a command that must succeed, and return what it prints."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def wait_until(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(f"Waited {PATIENCE_SECONDS} s for {what}.")
        time.sleep(0.1)


class Node:
    """A stand-in for a machine: a network namespace on the bridge, with its own host name and temporary folder."""

    def __init__(self, number: int, scratch: Path) -> None:
        self.name = f"node{number}"
        self.address = f"10.77.0.{number}"
        # The namespaces last as long as this process does. Its first line says that they exist.
        holder = ["unshare", "--net", "--mount", "--uts", "sh", "-c", "echo; exec sleep infinity"]
        self._holder = subprocess.Popen(holder, stdout=subprocess.PIPE)
        self._holder.stdout.readline()
        self.enter = ["nsenter", f"--target={self._holder.pid}", "--net", "--mount", "--uts", f"--wd={scratch}"]

        run("ip", "link", "add", "name", self.name, "type", "veth", "peer", "name", "eth0", "netns", self._holder.pid)
        run("ip", "link", "set", "dev", self.name, "master", BRIDGE, "up")
        run(*self.enter, "ip", "address", "add", f"{self.address}/24", "dev", "eth0")
        for device in ("lo", "eth0"):
            run(*self.enter, "ip", "link", "set", device, "up")
        run(*self.enter, sys.executable, "-c", f"import socket; socket.sethostname('{self.name}')")
        (scratch / self.name).mkdir()
        run(*self.enter, "mount", "--bind", scratch / self.name, scratch / "tmp")

    def start_ray(self, *options: str) -> None:
        resources = ["--num-cpus=1", "--num-gpus=0", '--resources={"slot": 1}', f"--object-store-memory={2**28}"]
        ray = [sys.executable, "-m", "ray.scripts.scripts"]
        run(*self.enter, *ray, "start", f"--node-ip-address={self.address}", *resources, *options)

    def has_worker(self) -> bool:
        """Whether one of Ray Train's workers runs here."""
        network = os.readlink(f"/proc/{self._holder.pid}/ns/net")
        for process in psutil.process_iter(["cmdline"]):
            if "ray::RayTrainWorker" in " ".join(process.info["cmdline"] or []):
                with suppress(FileNotFoundError):
                    if os.readlink(f"/proc/{process.pid}/ns/net") == network:
                        return True
        return False

    def cut_off(self) -> None:
        """Take the node off the bridge. Its processes live on, and its packets vanish without any error."""
        run("ip", "link", "set", "dev", self.name, "nomaster")


def make_nodes(scratch: Path) -> list[Node]:
    """The nodes on their bridge. They know each other's names, and ask no name server."""
    run("ip", "link", "set", "lo", "up")
    run("ip", "link", "add", "name", BRIDGE, "up", "type", "bridge")
    hosts = scratch / "hosts"
    hosts.touch()
    (scratch / "nsswitch.conf").write_text("hosts: files\n")
    for name in ("hosts", "nsswitch.conf"):
        run("mount", "--bind", scratch / name, f"/etc/{name}")
    nodes = [Node(number, scratch) for number in range(1, NODES + 1)]
    hosts.write_text("127.0.0.1 localhost\n" + "".join(f"{node.address} {node.name}\n" for node in nodes))
    return nodes


def train_through_a_cut(nodes: list[Node], settings: list[str], run_dir: Path) -> float:
    """Train on the nodes, and cut the last one off. Returns the seconds from the cut to the next checkpoint."""
    head, *others = nodes
    address = f"{head.address}:6379"
    head.start_ray("--head", "--port=6379", "--include-dashboard=false")
    for node in others:
        node.start_ray(f"--address={address}")
    arguments = [*settings, *ONE_WORKER_ON_EACH_NODE, f"run.dir={run_dir}", "--address", address]
    command = [*head.enter, sys.executable, "-m", "rayrec", "train", *arguments]
    driver = subprocess.Popen(command, stdout=sys.stderr)
    folder = RunFolder(Location.of(run_dir))

    def saved_step() -> int:
        if driver.poll():
            sys.exit(f"The run ended with exit code {driver.returncode}.")
        return max(folder.checkpoint_steps(), default=0)

    wait_until(lambda: saved_step() >= CUT_AFTER_STEP, "the first checkpoint")
    if not all(node.has_worker() for node in nodes):
        sys.exit("Not every node had a worker at the time of the cut.")
    others[-1].cut_off()
    cut_at, step_at_cut = time.monotonic(), saved_step()
    print(f"Cut {others[-1].address} off after the checkpoint of step {step_at_cut}.", file=sys.stderr, flush=True)
    wait_until(lambda: saved_step() > step_at_cut, "a checkpoint after the cut")
    seconds = time.monotonic() - cut_at
    wait_until(lambda: driver.poll() is not None, "the end of the run")
    saved_step()  # which checks the exit code
    return seconds


def compare_runs(scratch: Path) -> None:
    """Train with and without the cut, and print a row of results. This is the first process of the namespaces."""
    if os.getpid() != 1:  # anywhere else, it would change the machine's own network and mounts
        sys.exit("Run this as: python -m benchmarks namespaces")
    nodes = make_nodes(scratch)
    settings = [*SETTINGS, f"data.train={criteo_files(ROWS)}"]
    unbroken = train(scratch / "unbroken", *settings, "--local")
    try:
        seconds = train_through_a_cut(nodes, settings, scratch / "cut")
    except SystemExit:
        with suppress(FileNotFoundError):  # the log is about to be deleted
            print((scratch / "cut" / "ray.log").read_text()[-8000:], file=sys.stderr)
        raise
    cut = json.loads((scratch / "cut" / "result.json").read_text())
    if cut["workers"] != NODES - 1 or not 0 < (cut["resumed_from"] or 0) < cut["steps"]:
        sys.exit(f"The run did not resume in the middle of the epoch on {NODES - 1} workers: {cut}")
    if (cut["digest"], cut["rows"]) != (unbroken["digest"], unbroken["rows"]):
        sys.exit(f"The runs differ.\nUnbroken: {unbroken}\nCut: {cut}")
    print(
        f"| One of {NODES} nodes cut off, resumed from step {cut['resumed_from']} of {cut['steps']} "
        f"| digest {cut['digest']} | unbroken: {unbroken['digest']} | {seconds:.0f} s to the next checkpoint |"
    )


if __name__ == "__main__":
    compare_runs(Path(sys.argv[1]))
