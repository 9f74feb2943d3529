"""Real servers on loopback, each in a thread of the test's process."""

import http.client
import json
import socket
import threading
from contextlib import contextmanager

import httpx
from prometheus_client.parser import text_string_to_metric_families

from rayrec.serving.app import make_app
from rayrec.serving.server import Server, bound_socket
from rayrec.serving.settings import ServeSettings

SECONDS = 60
"""How long a test waits for what should happen at once."""


@contextmanager
def listening(live, **settings):
    """Serve `live.current`, and give a client for it."""
    settings, is_ready = ServeSettings(**settings), threading.Event()
    bound = bound_socket("127.0.0.1", 0)
    server = Server(make_app(live, settings), settings.limits, is_ready.set)
    threading.Thread(target=server.run, args=([bound],), daemon=True).start()
    assert is_ready.wait(SECONDS)
    try:
        with client_for(f"http://127.0.0.1:{bound.getsockname()[1]}") as client:
            yield client
    finally:
        server.should_exit = True


def client_for(url):
    return httpx.Client(base_url=url, timeout=SECONDS, trust_env=False, verify=False)


def metric(client, name, **labels):
    """The sum of the samples that have these labels."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def connect(client, first_bytes=b""):
    """A socket to the client's server, for what a well-behaved client would not send."""
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), SECONDS)
    connection.sendall(first_bytes)
    return connection


def head(*headers, path="/predict"):
    return "\r\n".join([f"POST {path} HTTP/1.1", "Host: localhost", *headers, "", ""]).encode()


def send(client, request, path="/predict"):
    """Send a request on a connection of its own, without waiting for the answer."""
    body = json.dumps(request).encode()
    return connect(client, head(f"Content-Length: {len(body)}", path=path) + body)


def answer_on(connection):
    """The status and the JSON of the next answer. The connection is then closed."""
    with connection, http.client.HTTPResponse(connection) as response:
        response.begin()
        return response.status, json.loads(response.read())
