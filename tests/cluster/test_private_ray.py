"""The Ray that rayrec starts by itself, as on a user's machine: without the settings that the other tests apply."""

import json
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import grpc
import psutil
import pytest

from rayrec.cluster import ray_compat
from rayrec.config.loading import to_yaml
from tests.helpers import command, train, wait_for

pytestmark = pytest.mark.ray

# Loaded by every Python process of the run. A request to another host is recorded and never sent.
GUARD = """
import os, sys
def refuse(event, arguments):
    host = arguments[1][0] if event == "socket.connect" and isinstance(arguments[1], tuple) else None
    host = arguments[0] if event == "socket.getaddrinfo" else host
    if host not in (None, "127.0.0.1", "::1", "localhost"):
        with open(os.environ["OUTSIDE_REQUESTS"], "a") as log:
            print(host, sys.argv, file=log)
        raise OSError("no outside requests")
sys.addaudithook(refuse)
"""


def raylet_of(family):
    (raylet,) = [process for process in family if process.is_running() and process.name() == "raylet"]
    return raylet


def is_trainer(process):
    with suppress(psutil.Error):
        return " ".join(process.cmdline()).startswith("ray::RayTrainWorker")


def answer_to_a_client(family, token):
    """The status with which the run's own cluster answers a request for its nodes."""
    raylet = raylet_of(family)
    (address,) = [word.partition("=")[2] for word in raylet.cmdline() if word.startswith("--gcs-address=")]
    assert address.startswith("127.0.0.1:")
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        list_nodes = channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetAllNodeInfo")
        return list_nodes.future(
            b"", timeout=30, metadata=[("authorization", f"Bearer {token}")] if token else []
        ).code()


def answer_of_a_worker(family, token):
    """The status with which one of the run's training workers answers a question."""
    worker = next(filter(is_trainer, family))
    # Ray's server listens first, before those of torch.
    port = min((each.fd, each.laddr.port) for each in worker.net_connections() if each.status == "LISTEN")[1]
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        ask = channel.unary_unary("/ray.rpc.CoreWorkerService/NumPendingTasks")
        return ask.future(b"", timeout=30, metadata=[("authorization", f"Bearer {token}")] if token else []).code()


def test_three_workers_on_loopback_until_ctrl_c(settings, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(GUARD)
    (tmp_path / "config.yaml").write_text(to_yaml(settings | {"train.max_steps": 10**6, "train.log_every": 5}))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_"))}
    environment |= {"HOME": str(tmp_path), "OUTSIDE_REQUESTS": str(tmp_path / "outside")}
    # What is on the path already may be another release of Ray.
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    environment["RAY_TMPDIR"] = os.environ["RAY_TMPDIR"] + "/own"
    arguments = command("train", tmp_path / "config.yaml", "cluster.workers=3", "cluster.device=cpu")
    history = Path(settings["run.dir"], "metrics.jsonl")
    with subprocess.Popen(
        arguments, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as driver:
        try:
            wait_for(lambda: driver.poll() is not None or (history.exists() and "auc" in history.read_text()))
            family, listening = psutil.Process(driver.pid).children(recursive=True), set()
            for process in [psutil.Process(driver.pid), *family]:
                with suppress(psutil.NoSuchProcess):
                    listening |= {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}
            token = (tmp_path / ".ray" / "auth_token").read_text().strip()
            asks = (answer_to_a_client, answer_of_a_worker)
            answers = [ask(family, offered) for ask in asks for offered in (token, None)]
            are_forked = {each.ppid() == raylet_of(family).pid for each in family if is_trainer(each)} == {False}
            os.killpg(driver.pid, signal.SIGINT)  # as a terminal does
            shown = driver.communicate(timeout=60)[1]
        finally:
            driver.kill()
    assert listening
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert answers == [grpc.StatusCode.OK, grpc.StatusCode.UNAUTHENTICATED] * 2
    assert are_forked == ray_compat.can_fork_workers()
    assert not (tmp_path / "outside").exists(), (tmp_path / "outside").read_text()
    assert (driver.returncode, "Traceback" in shown, "pid=" in shown) == (130, False, False), shown
    assert ("Starting Ray..." in shown, "authentication" in shown) == (True, False), shown

    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    wait_for(lambda: not any(map(is_alive, family)), 10)
    saved = int(shown.partition("saved after step ")[2].partition(".")[0])
    assert max(json.loads(line)["step"] for line in history.read_text().splitlines()) <= saved
    resumed = train(settings, train__max_steps=saved + 5)
    unbroken = train(settings, train__max_steps=saved + 5, run__dir=tmp_path / "unbroken")
    assert (resumed["resumed_from"], resumed["digest"]) == (saved, unbroken["digest"])
