"""The drift of a server's recent requests."""

import json
from types import SimpleNamespace

import pyarrow as pa
import pytest

import rayrec
from rayrec.profiles import window
from rayrec.serving.service import Service
from tests.profiles.traffic import flags_of, impressions, nulled, renamed
from tests.serving.servers import listening, metric


def as_json(rows):
    return json.loads(rows.drop(columns="click").to_json(orient="records"))


def test_a_server_exports_the_figures_of_drift(shop):
    service = Service(rayrec.load(shop))
    service.warm()
    rows = nulled("price")(renamed("item")(impressions(400, 2)))
    with listening(SimpleNamespace(current=service, num_swaps=0, num_refusals=0)) as client:
        assert metric(client, "rayrec_drift_rows") == 0
        for start in range(0, 400, 40):
            client.post("/predict", json={"rows": as_json(rows[start : start + 40])}).raise_for_status()
        item = rayrec.drift(shop, rows)["features"]["item"]
        assert metric(client, "rayrec_drift_rows", role="model") == 400
        assert metric(client, "rayrec_drift_detected") == 1
        assert metric(client, "rayrec_drift_unseen_share", feature="item") == item["unseen"]["now"]
        assert metric(client, "rayrec_drift_expected_unseen_share", feature="item") == item["unseen"]["expected"]
        assert metric(client, "rayrec_drift_missing_share", feature="price") == 1
        assert metric(client, "rayrec_drift_flagged", kind="id") == 1
        assert metric(client, "rayrec_drift_shift", feature="score") > 0.1
        assert "new-" not in client.get("/metrics").text


def test_the_window_moves_on(shop, monkeypatch):
    monkeypatch.setattr(window, "_MOST_BATCHES", 100)
    service = Service(rayrec.load(shop))
    for rows, flags in [(nulled("price")(impressions(100, 2)), {"price": ["missing"]}), (impressions(100, 3), {})]:
        for row in as_json(rows):
            service.predict([{"rows": [row]}])
        figures = service.window.figures()
        assert (figures["rows"], flags_of(figures)) == (100, flags)
    service.window._seconds = 0
    assert service.window.figures()["rows"] == 0


@pytest.mark.parametrize("size", [500, 5000])
def test_the_window_is_bounded_in_bytes(shop, monkeypatch, size):
    monkeypatch.setattr(window, "_MOST_BYTES", 2**19)
    model = rayrec.load(shop)
    recent = window.DriftWindow.of(model.snapshot, model.task)
    rows, _ = model.encoder.encode(pa.table(impressions(size, 2)))
    for _ in range(50):
        recent.observe(rows)
    assert 2000 < recent.figures()["rows"] < 2**19 / 50


def test_no_figure_is_the_value_of_one_request(shop):
    service, rows = Service(rayrec.load(shop)), as_json(impressions(40, 2))
    service.predict([{"user": {"price": 777}, "rows": [{}] * 50}])
    assert service.window.figures()["features"]["price"]["typical"] is None

    service = Service(service.model)
    for row in [{"price": 777}, *[{}] * 20]:
        service.predict([{"rows": [row]}])
    assert service.window.figures()["features"]["price"]["typical"] is None
    for row in rows:
        service.predict([{"rows": [row]}])
    assert service.window.figures()["features"]["price"]["typical"]["now"] > 0
