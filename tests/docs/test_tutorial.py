"""The tutorial, with its own commands in their order, and what the page says of their results."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import httpx
import pytest
import yaml
from pyarrow import csv

import rayrec
from rayrec.serving.replies import VERSION_HEADER
from tests.commands import cli
from tests.docs.test_commands import TUTORIAL, lines_of
from tests.helpers import ROOT, command, free_port, wait_for


class Terminal:
    """Runs the lines that a reader types. A server runs in the background, on a free port in place of 8000."""

    def __init__(self):
        self.port = free_port()
        self.server = None
        self.outputs = defaultdict(list)
        """What each program, or each command of rayrec, has printed."""

    def type(self, line):
        match shlex.split(line):
            case ["pip", "install", ".[serve]"]:
                pass  # the tests' own extra includes it
            case ["cd", folder]:
                os.chdir(folder)
            case ["rayrec", "serve", *arguments]:
                self.start_server(arguments)
            case ["rayrec", "train", "towers.yaml", *arguments]:  # a quarter of the run reaches the same recall
                self.outputs["train"].append(cli("train", "towers.yaml", *arguments, "train.max_steps=218"))
            case ["rayrec", name, *arguments]:
                self.outputs[name].append(cli(name, *arguments))
            case ["ln", *_] if self.server:
                before = self.served_version()
                self.run_in_shell(line)
                wait_for(lambda: self.served_version() != before)
            case [program, *_]:
                self.outputs[program].append(self.run_in_shell(line))

    def run_in_shell(self, line):
        line = re.sub(r"^python\b", shlex.quote(sys.executable), line.replace(":8000/", f":{self.port}/"))
        environment = os.environ | {"no_proxy": "127.0.0.1"}
        return subprocess.run(line, shell=True, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout

    def start_server(self, arguments):
        self.stop_server()
        self.server = subprocess.Popen(command("serve", *arguments, "--port", self.port), stdout=subprocess.PIPE)
        assert self.server.stdout.readline().startswith(b"Serving")

    def stop_server(self):
        if self.server:
            self.server.send_signal(signal.SIGTERM)
            self.server.communicate(timeout=60)

    def served_version(self):
        return httpx.get(f"http://127.0.0.1:{self.port}/v2/health/ready", trust_env=False).headers[VERSION_HEADER]


@pytest.fixture
def terminal(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    terminal = Terminal()
    yield terminal
    terminal.stop_server()


def metric(name, output):
    return float(re.search(rf"\b{name} ([\d.]+)", output)[1])


def test_from_raw_logs_to_a_served_model(terminal):
    for line in lines_of(TUTORIAL):
        terminal.type(line)
    outputs, page = terminal.outputs, TUTORIAL.read_text()

    shown_config = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    assert yaml.safe_load(Path("ranker.yaml").read_text())["features"] == shown_config["features"]
    assert "0 warnings" in outputs["check"][0]

    first_week, _, towers = outputs["train"]
    assert metric("auc", first_week) == pytest.approx(0.76, abs=0.02)
    assert metric("auc", outputs["eval"][0]) == pytest.approx(0.68, abs=0.02)
    assert "B is better than A" in outputs["compare"][0]
    assert metric("recall@20", towers) == pytest.approx(0.30, abs=0.03)
    assert metric("popular_recall@20", towers) == pytest.approx(0.08, abs=0.02)

    sound, broken = outputs["drift"]
    assert "No drift" in sound
    assert {"basket", "user_id"} <= set(re.findall(r"^(\w+): ", broken, re.MULTILINE))

    predicted, recommended = map(json.loads, outputs["curl"])
    assert predicted["score"] == pytest.approx([csv.read_csv("scores.csv")["score"][0].as_py()], rel=1e-5)
    user = csv.read_csv("today.csv").to_pylist()[0]
    ranked = rayrec.load("runs/week2").predict([user | {"item_id": item} for item in recommended["items"]])
    assert len(recommended["items"]) == 3
    assert recommended["scores"] == pytest.approx(sorted(ranked["score"].to_pylist(), reverse=True), rel=1e-5)
