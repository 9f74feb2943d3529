"""What the server does around any model: access, limits, batching and overload."""

import asyncio
import gzip
import json
import threading
import tracemalloc
import zlib
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest

from rayrec.serving import batching
from rayrec.serving.batching import Pace, RequestBatcher
from rayrec.serving.bodies import decode_json
from rayrec.serving.limits import MIB, Limits
from rayrec.serving.requests import OverLimit, RequestError
from tests.helpers import wait_for
from tests.serving.servers import SECONDS, answer_on, connect, head, listening, metric, send

TOKEN = "not-a-real-token"
ONE_ROW = {"rows": [{"x": 1}]}


class Echo:
    """A service that answers with the column x. A batch waits while the `gate` is closed."""

    version = "echo-1"
    recommends = False
    window = ranker_window = None
    model = SimpleNamespace(config=SimpleNamespace(task="click"))

    def __init__(self):
        self.batches = []
        self.gate = threading.Event()
        self.gate.set()

    def predict(self, requests):
        batch = [[row["x"] for row in request["rows"]] for request in requests]
        self.batches.append(batch)
        assert self.gate.wait(SECONDS)
        if fatal := [values for values in batch if "raise" in values]:
            raise ValueError(fatal)
        return [
            RequestError("Bad.", values.index("bad"), "x") if "bad" in values else {"x": values} for values in batch
        ]


@pytest.fixture
def echo():
    return Echo()


@pytest.fixture
def serve(echo):
    live = SimpleNamespace(current=echo, num_swaps=0, num_refusals=0)
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(listening(live, **settings))
        echo.gate.set()


def rows(*values):
    return {"rows": [{"x": value} for value in values]}


def queue_up(client, echo, requests):
    """Hold a first request in the model, and send these to wait behind it in order. Returns all the connections."""
    echo.gate.clear()
    num_batches = len(echo.batches)
    connections = [send(client, rows("first"))]
    wait_for(lambda: len(echo.batches) > num_batches)
    for request in requests:
        connections.append(send(client, request))
        wait_for(lambda: metric(client, "rayrec_waiting_requests") == len(connections) - 1)
    return connections


def test_a_token_guards_everything_but_the_health_checks(serve, echo):
    client = serve(token=TOKEN)
    for authorization in (None, "Bearer wrong", f"Bearer {TOKEN}x", f"Basic {TOKEN}", TOKEN, "Bearer"):
        headers = {"authorization": authorization} if authorization else {}
        for path in ("/predict", "/recommend", "/v2/models/m/infer", "/v2/models/m", "/metrics", "/openapi.json", "/x"):
            response = client.post(path, json=ONE_ROW, headers=headers)
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
            assert "rayrec-model-version" not in response.headers
    assert not echo.batches
    assert [client.get(f"/v2/health/{check}").status_code for check in ("live", "ready")] == [200, 200]
    headers = {"authorization": f"bearer {TOKEN}", "host": "ranker.example"}
    assert client.post("/predict", json=ONE_ROW, headers=headers).json() == {"x": [1]}


def test_a_page_of_another_site_cannot_call_an_open_server(serve):
    own, trusting = serve(), serve(trusted_network=True)
    for headers, status in [
        ({"origin": "https://site.example"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "site.example:8000"}, 403),
        ({"host": "localhost.site.example"}, 403),
        ({"origin": "http://localhost:8888", "host": "[::1]:8000"}, 200),
    ]:
        assert own.post("/predict", json=ONE_ROW, headers=headers).status_code == status
        assert trusting.post("/predict", json=ONE_ROW, headers=headers).status_code == 200


def test_wrong_paths_and_methods_are_explained(serve):
    client = serve(name="ranker")
    assert "/openapi.json" in client.get("/score").json()["error"]
    assert (client.get("/predict").status_code, client.get("/predict").headers["allow"]) == (405, "POST")
    assert "session and retrieval" in client.post("/recommend", json={}).json()["error"]
    statuses = {"ranker": 200, "other": 404, "ranker/versions/echo-1": 200, "ranker/versions/1": 404}
    assert {model: client.get(f"/v2/models/{model}/ready").status_code for model in statuses} == statuses


def test_requests_that_wait_are_scored_together_and_fail_alone(serve, echo, caplog):
    client = serve()
    connections = queue_up(client, echo, [rows(1, 2), rows(3, "bad"), rows("raise", "secret"), rows(4)])
    assert echo.batches == [[["first"]]]  # a lone request does not wait for company
    echo.gate.set()
    assert [answer_on(connection) for connection in connections] == [
        (200, {"x": ["first"]}),
        (200, {"x": [1, 2]}),
        (400, {"error": "Bad.", "row": 1, "column": "x"}),
        (500, {"error": "The server failed with ValueError. Its log says where."}),
        (200, {"x": [4]}),
    ]
    assert len(echo.batches[1]) == 4
    assert "test_server.py" in caplog.text and "secret" not in caplog.text


@pytest.mark.parametrize(
    ("limits", "num_waiting"),
    [(Limits(waiting_requests=3), 3), (Limits(waiting_seconds=1e-9), 1)],
    ids=["count", "age"],
)
def test_overload_is_shed_while_the_model_is_busy(serve, echo, limits, num_waiting):
    client = serve(limits=limits)
    connections = queue_up(client, echo, [ONE_ROW] * num_waiting)
    shed = client.post("/predict", json=ONE_ROW)
    assert (shed.status_code, shed.headers["retry-after"]) == (503, "1")
    assert answer_on(connect(client, head("Content-Length: 100")))[0] == 503  # before its body is read
    assert client.get("/v2/health/ready").status_code == 200
    echo.gate.set()
    assert {answer_on(connection)[0] for connection in connections} == {200}
    assert client.post("/predict", json=ONE_ROW).status_code == 200
    assert metric(client, "rayrec_shed_requests_total") == 2


def test_the_request_of_a_client_that_left_is_not_scored(serve, echo, monkeypatch):
    monkeypatch.setattr(batching, "_STALE_SECONDS", 0)
    client = serve()
    first, leaving, staying = queue_up(client, echo, [rows("leaves"), rows("stays")])
    leaving.close()
    client.get("/metrics")  # so that the server has seen it go
    echo.gate.set()
    assert [answer_on(first)[0], answer_on(staying)[0]] == [200, 200]
    assert echo.batches == [[["first"]], [["stays"]]]


def test_the_pace_keeps_slow_work_off_the_event_loop_and_in_short_batches():
    pace = Pace()
    assert not pace.is_quick(1, 100)
    pace.learn(1, 100, 1e-6, was_scored=False)
    assert not pace.is_quick(1, 100)
    pace.learn(1, 100, 1e-4, was_scored=True)
    assert pace.is_quick(16, 1600) and not pace.is_quick(200, 1600) and not pace.is_quick(1, 100_000)
    assert pace.batch_rows == batching.BATCH_ROWS and pace.least_seconds_for(10_000) < 0.01
    pace.learn(100, 10_000, 1.0, was_scored=True)
    assert not pace.is_quick(16, 1600)
    assert (pace.batch_rows, pace.least_seconds_for(300)) == (50, 3)


def test_too_large_a_request_is_refused_before_it_is_read_or_queued(serve, echo):
    client = serve(limits=Limits(body_bytes=MIB, rows=3))
    status, refusal = answer_on(connect(client, head(f"Content-Length: {MIB + 1}")))
    assert status == 413 and "--max-body-mb" in refusal["error"]
    endless = b"%x\r\n" % (100 * MIB) + b" " * (MIB + 1)
    assert answer_on(connect(client, head("Transfer-Encoding: chunked") + endless))[0] == 413
    too_many = client.post("/predict", json=rows(1, 2, 3, 4))
    assert too_many.status_code == 413 and "--max-rows" in too_many.text
    assert not echo.batches
    assert client.post("/predict", content=json.dumps(rows(1, 2, 3)).ljust(MIB)).status_code == 200
    with connect(client, head("Cookie: " + "x" * 70_000)) as connection:
        assert connection.recv(12) == b"HTTP/1.1 400"


def test_compressed_bodies_are_read_only_up_to_the_limit(serve):
    client, text = serve(limits=Limits(body_bytes=MIB)), json.dumps(ONE_ROW).encode()

    def status(content, encoding):
        return client.post("/predict", content=content, headers={"content-encoding": encoding}).status_code

    assert [status(gzip.compress(text), "gzip"), status(zlib.compress(text), "deflate")] == [200, 200]
    for broken in (text, gzip.compress(text)[:-4], gzip.compress(text) * 2):
        assert status(broken, "gzip") == 400
    assert status(text, "br") == 415
    bomb = gzip.compress(bytes(32 * MIB), 1)
    tracemalloc.start()
    try:
        assert status(bomb, "gzip") == 413
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()


def test_unfinished_bodies_share_a_bound_on_memory(serve):
    client, body = serve(limits=Limits(body_bytes=1000, held_bytes=1500)), json.dumps(ONE_ROW).ljust(900)
    with connect(client, head("Content-Length: 1000") + b" " * 900):
        wait_for(lambda: client.post("/predict", content=body).status_code == 503)
    wait_for(lambda: client.post("/predict", content=body).status_code == 200)
    for content in ("{" + body, body) * 3:  # neither a refusal nor an answer keeps its bytes
        assert client.post("/predict", content=content).status_code in (200, 400)


def test_slow_clients_are_dropped_and_a_slow_model_is_not(serve, echo):
    client = serve(limits=Limits(client_seconds=0.3))
    (patient,) = queue_up(client, echo, [])
    silent, in_headers = connect(client), connect(client, head()[:-5])
    assert answer_on(connect(client, head("Content-Length: 100") + b"{"))[0] == 408
    for connection in (silent, in_headers):
        with connection:
            assert connection.recv(1) == b""
    echo.gate.set()
    assert answer_on(patient)[0] == 200


def test_a_client_that_does_not_read_its_answer_is_dropped(serve, echo):
    echo.predict = lambda requests: [{"x": ["x" * 32 * MIB]}]
    with send(serve(limits=Limits(client_seconds=0.3)), ONE_ROW) as connection:
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_for(lambda: is_reset(connection))


def is_reset(connection):
    try:
        connection.send(b"\r\n")  # which HTTP allows between requests
    except ConnectionError:
        return True
    return False


def test_a_body_that_is_lost_to_an_upgrade_is_explained(serve):
    """Java's client offers HTTP/2 in this way by default."""
    offer = head("Connection: Upgrade", "Upgrade: h2c", "Content-Length: 2") + b"{}"
    status, refusal = answer_on(connect(serve(), offer))
    assert status == 400 and "HTTP/1.1" in refusal["error"]


def test_json_is_read_as_python_writes_it():
    values = [2**64 + 1, -(2**70), 0.1, float("inf"), "é\U0001f600", None]
    assert decode_json(json.dumps(values).encode(), 16) == values
    assert np.isnan(decode_json(b"NaN", 16))


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (b"", "not JSON"),
        (b'{"a":}', "column 6"),
        (b'"\xff"', "Unicode"),
        (rb'"\ud800"', "Unicode"),
        (b"9" * 5000, "digits"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_broken_json_is_explained(text, reason):
    with pytest.raises(RequestError, match=reason):
        decode_json(text, 16)


def test_the_limit_on_nesting_is_exact():
    random = np.random.default_rng(0)

    def tree(depth):
        """A value that nests exactly this deep."""
        if not depth:
            return "[{" * random.integers(3)
        members = [tree(depth - 1), *(tree(random.integers(depth)) for _ in range(random.integers(2)))]
        random.shuffle(members)
        return members if random.random() < 0.5 else dict(zip("ab", members, strict=False))

    for depth in [*range(1, 9)] * 20:
        value = tree(depth)
        assert decode_json(json.dumps(value).encode(), depth) == value
        with pytest.raises(OverLimit):
            decode_json(json.dumps(value).encode(), depth - 1)
    with pytest.raises(OverLimit, match="Row 1 .*column deep"):
        decode_json(json.dumps({"rows": [{"flat": tree(13)}, {"deep": tree(14)}]}).encode(), 16)
    with pytest.raises(OverLimit):
        decode_json(b"[" * MIB, 16)


def test_requests_that_keep_arriving_join_the_batch(monkeypatch):
    monkeypatch.setattr(batching, "_TAKE_IN_SECONDS", SECONDS)

    async def batches_of(turns_apart):
        echo, batcher, outcomes = Echo(), RequestBatcher(Limits(), lambda *_: None), []
        for _ in range(5):
            outcomes.append(batcher.submit(echo.predict, ONE_ROW, 10, None))
            for _ in range(turns_apart):
                await asyncio.sleep(0)
        await asyncio.gather(*outcomes)
        return list(map(len, echo.batches))

    monkeypatch.setattr(batching, "_STALE_SECONDS", SECONDS)
    assert asyncio.run(batches_of(turns_apart=2)) == [5]
    assert asyncio.run(batches_of(turns_apart=5))[0] == 1
