"""`rayrec serve` as a user runs it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from rayrec import UserError
from rayrec.serving.settings import TOKEN_FILE_VARIABLE, TOKEN_VARIABLE, ServeSettings, read_token
from tests.commands import cli
from tests.helpers import ROOT, command, listens, train, wait_for, write
from tests.serving.servers import SECONDS, answer_on, client_for, connect, head

SESSION_MODEL = ROOT / "tests" / "stored" / "format-3" / "sasrec"
TOKEN = "not-a-real-token"
CODE = """
import os
from rayrec import plugins

open(os.path.join(os.path.dirname(__file__), "ran"), "w").close()

@plugins.transform(reads=["word"], writes=["shout"])
def shout(table):
    words = table["word"].to_pylist()
    if "private-fatal" in words:
        raise RuntimeError(words)
    return {"shout": [word and word.upper() for word in words]}
"""


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    monkeypatch.delenv(TOKEN_FILE_VARIABLE, raising=False)


@pytest.fixture
def run_with_code(tmp_path):
    """A model with a transform, whose code leaves the file `ran` when it runs."""
    (tmp_path / "own.py").write_text(CODE)
    data = write(tmp_path / "clicks.csv", ["label,price,word", *["1,2,a", "0,3,b"] * 8])
    features = {"transforms": ["shout"], "dense.columns": "price", "sparse": {"columns": "shout", "rows": 7}}
    settings = {"code": [str(tmp_path / "own.py")], "features": features, "model": {"name": "dnn", "mlp": [4]}}
    train(settings, data__train=str(data), run__dir=tmp_path / "run", train__batch_size=8, run__tensorboard=False)
    (tmp_path / "ran").unlink()
    return tmp_path / "run"


def test_it_serves_on_loopback_logs_no_values_and_finishes_its_requests(run_with_code, tmp_path):
    arguments = command("serve", run_with_code, "--port", 0, "--code", tmp_path / "own.py")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(arguments, env=os.environ | {TOKEN_VARIABLE: TOKEN}, **pipes) as server:
        try:
            client = client_for(re.search(r"http://\S+", server.stdout.readline())[0])
            sockets = psutil.Process(server.pid).net_connections()
            assert [each.laddr.ip for each in sockets if each.status == "LISTEN"] == ["127.0.0.1"]
            assert client.post("/predict?private-query", json={"rows": []}).status_code == 401
            client.headers["authorization"] = f"Bearer {TOKEN}"
            rows = [{"word": "private-word"}, {"price": "private-price"}, {"word": "private-fatal"}]
            good, bad, fatal = (client.post("/predict", json={"rows": [row]}) for row in rows)
            assert (good.status_code, bad.status_code) == (200, 400) and fatal.is_error
            client.get("/private-path")
            connect(client, b"private-noise\r\n\r\n").close()

            body = json.dumps({"rows": rows[:1]}).encode()
            headers = f"Authorization: Bearer {TOKEN}", f"Content-Length: {len(body)}", "Expect: 100-continue"
            under_way = connect(client, head(*headers))
            assert under_way.recv(100).startswith(b"HTTP/1.1 100")
            server.send_signal(signal.SIGTERM)
            wait_for(lambda: not listens(client.base_url.port))
            under_way.sendall(body)
            assert answer_on(under_way) == (200, good.json())
            output = "".join(server.communicate(timeout=SECONDS))
        finally:
            server.kill()
    assert server.returncode == 0
    assert "private" not in output and TOKEN not in output


@pytest.fixture
def refusal(monkeypatch):
    """The message of a command that must end before it serves."""
    monkeypatch.setattr("rayrec.serving.server.run_server", lambda *_: pytest.fail("it would serve"))
    monkeypatch.setattr("rayrec.cli.waiting.import_torch", lambda: None)  # which would freeze the collector
    return lambda *arguments: cli("serve", *arguments, code=2)


def test_a_models_own_code_runs_only_if_it_is_named(run_with_code, tmp_path, refusal, monkeypatch):
    monkeypatch.setattr("rayrec.plugins.registry.transforms", {})
    monkeypatch.setattr("rayrec.plugins.loaded", {})
    assert "--code" in refusal(run_with_code, "--port", 0)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_another_host_needs_a_token_or_trust(host, refusal, monkeypatch):
    monkeypatch.setattr("rayrec.serving.server.bound_socket", lambda *_: pytest.fail("it would take the address"))
    message = refusal(SESSION_MODEL, "--host", host)
    assert TOKEN_VARIABLE in message and "--token-file" in message and "--trusted-network" in message
    assert ServeSettings(host, trusted_network=True).token is None
    assert TOKEN not in repr(ServeSettings(host, token=TOKEN))


def test_a_token_comes_from_a_file_or_the_environment_and_is_never_empty(tmp_path, monkeypatch):
    assert read_token() is None
    monkeypatch.setenv(TOKEN_VARIABLE, "first")
    assert read_token() == "first"
    monkeypatch.setenv(TOKEN_FILE_VARIABLE, str(write(tmp_path / "second", ["second"], "\r\n")))
    assert (read_token(), read_token(write(tmp_path / "third", ["third"]))) == ("second", "third")
    for file in (write(tmp_path / "empty", [""]), write(tmp_path / "two", ["two words"]), tmp_path / "absent"):
        with pytest.raises(UserError, match=file.name):
            read_token(file)
    monkeypatch.delenv(TOKEN_FILE_VARIABLE)
    monkeypatch.setenv(TOKEN_VARIABLE, "")
    with pytest.raises(UserError, match=TOKEN_VARIABLE):
        read_token()


def test_mistakes_are_explained(refusal, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is in use" in refusal(SESSION_MODEL, "--port", port)
    assert str(tmp_path) in refusal(tmp_path, "--port", 0)
    assert "A ranker gives" in refusal(SESSION_MODEL, "--ranker", SESSION_MODEL, "--port", 0)
    assert "--address" in refusal(SESSION_MODEL, "--replicas", 2)
    assert "Name one with --ranker" in refusal(SESSION_MODEL, "--candidates", 5)
    monkeypatch.setitem(sys.modules, "uvloop", None)
    assert "pip install '.[serve]'" in refusal(SESSION_MODEL)
