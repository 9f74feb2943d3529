"""The server that forks a private cluster's workers, with plain scripts in their place."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from rayrec.cluster import fork_server, rehearsal, worker_stub
from rayrec.config.loading import load_config
from tests.helpers import wait_for

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="workers are forked on Linux alone"),
    pytest.mark.xdist_group("fork_server"),
]

REPORT = """
import json, os, sys
preloaded = "torch" in sys.modules
draws = preloaded and [sys.modules["numpy"].random.rand(), sys.modules["torch"].rand(1).item()]
facts = dict(preloaded=preloaded, draws=draws, pid=os.getpid(), cwd=os.getcwd(), words=sys.argv[1:])
print(json.dumps(facts | {"colour": os.environ.get("COLOUR")}), flush=True)
sys.stdin.read()
"""
# In the server, any question to CUDA would leave every worker unable to use it.
NO_CUDA = """
import torch
def refuse(*arguments):
    raise SystemExit("CUDA was asked before the fork")
torch.cuda.is_available = torch.cuda.device_count = torch.cuda.init = refuse
"""


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forks")
    (folder / "no_cuda.py").write_text(NO_CUDA)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setattr(
            fork_server, "_PROGRAM", fork_server._PROGRAM.replace("from rayrec", "import no_cuda\nfrom rayrec")
        )
        with fork_server.running({}) as address:
            yield address


def start(address, folder, context):
    """Run the stub as a raylet does. The same script stands for the worker and for Ray's own way of starting it."""
    (script := folder / "report.py").write_text(REPORT)
    variables = {worker_stub.ADDRESS_VARIABLE: address, worker_stub.SETUP_SCRIPT_VARIABLE: str(script)}
    words = [script, "--node=1", f"--serialized-runtime-env-context={json.dumps(context)}", "--language=PYTHON"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    stub = subprocess.Popen(
        [sys.executable, worker_stub.__file__, *words], env=os.environ | variables, cwd=folder, **pipes
    )
    return stub, json.loads(stub.stdout.readline())


def test_a_forked_worker_has_the_stubs_surroundings_and_its_own_random_numbers(address, tmp_path):
    reports = []
    for colour in ("red", "blue"):
        stub, report = start(address, tmp_path, {"env_vars": {"COLOUR": colour}})
        stub.communicate(timeout=60)
        assert report["preloaded"]
        assert (report["colour"], report["cwd"], report["words"]) == (colour, str(tmp_path), ["--node=1"])
        reports.append(report)
    assert not set(reports[0]["draws"]) & set(reports[1]["draws"])


@pytest.mark.parametrize("victim", ["stub", "worker"])
def test_a_stub_and_its_worker_end_together(address, tmp_path, victim):
    stub, report = start(address, tmp_path, {})
    with stub:
        os.kill(stub.pid if victim == "stub" else report["pid"], signal.SIGKILL)
        wait_for(lambda: stub.poll() is not None and not psutil.pid_exists(report["pid"]), 30)
        assert report["pid"] != stub.pid


@pytest.mark.parametrize(
    ("server", "context"),
    [("gone", {}), ("", {"command_prefix": ["source", "activate"]}), ("", {"py_executable": "uv run"})],
)
def test_ray_starts_the_workers_that_the_server_cannot(address, tmp_path, server, context):
    stub, report = start(address + server, tmp_path, context)
    stub.communicate(timeout=60)
    assert (report["preloaded"], report["pid"]) == (False, stub.pid)


@pytest.mark.parametrize("name", ["criteo-light", "criteo-dnn"])
def test_a_rehearsal_steps_the_configs_own_model(name, monkeypatch):
    config, stepped = load_config(name), []
    step = rehearsal.TrainStep.step
    monkeypatch.setattr(rehearsal.TrainStep, "step", lambda self, *rest: stepped.append((self, step(self, *rest)())))
    rehearsal.rehearse(json.loads(json.dumps(rehearsal.step_settings(config))))
    ((train_step, totals),) = stepped
    assert (train_step.config.model, totals.loss > 0) == (config.model, True)


def test_a_worker_that_hangs_is_killed_with_the_server(tmp_path, monkeypatch):
    monkeypatch.setattr(fork_server, "_running", [])  # for a server of its own
    with fork_server.running({}) as own_address:
        stub, report = start(own_address, tmp_path, {})
        worker = psutil.Process(report["pid"])
        worker.suspend()
    wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    stub.communicate(timeout=60)
