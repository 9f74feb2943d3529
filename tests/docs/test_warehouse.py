"""The page that takes a Delta table and two side tables to an exported model, run as it is written."""

import re
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import DeltaTable, write_deltalake
from pyarrow import csv

import rayrec
from tests.commands import cli
from tests.docs.test_commands import WAREHOUSE, commands_of

ROWS = 16_000


def write_lake():
    """Eight days of impressions, whose clicks depend on the side tables. Returns the rows that stay in the table."""
    random = np.random.default_rng(0)
    age, price = random.integers(18, 80, 1000), random.lognormal(2, 1, 3000).round(2)
    Path("lake").mkdir()
    pq.write_table(pa.table({"user_id": range(1000), "age": age, "segment": age // 20}), "lake/users.parquet")
    tags = np.where(price < 5, "sale|small", "new")
    items = {"id": range(3000), "price": price, "brand": random.integers(9, size=3000), "tags": tags}
    csv.write_csv(pa.table(items), "lake/items.csv")
    user, item = random.integers(1000, size=ROWS), random.integers(3000, size=ROWS)
    shown_at = np.datetime64("2026-03-01T00:00:00", "us") + np.arange(ROWS) * (8 * 86_400 * 10**6 // ROWS)
    context = [random.choice(["phone", "desk"], ROWS), random.choice(["DE", "FR", "XX"], ROWS, p=[0.5, 0.45, 0.05])]
    events = {
        "day": shown_at.astype("datetime64[D]"),
        "shown_at": shown_at,
        "request_id": range(ROWS),
        "event": np.where(random.logistic(3 - np.log(price[item]) - age[user] / 25) > 0, "click", "view"),
        "user_id": user,
        "ad": pa.StructArray.from_arrays([item, random.integers(4, size=ROWS)], ["item_id", "slot"]),
        "context": pa.StructArray.from_arrays(context, ["device", "country"]),
    }
    write_deltalake("lake/events", pa.table(events), partition_by="day")
    DeltaTable("lake/events").delete("user_id = 7")
    return pa.table(events).filter(user != 7)


def test_from_a_delta_table_to_an_exported_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    events = write_lake()
    Path("shop.yaml").write_text(re.search(r"```yaml\n(.*?)```", WAREHOUSE.read_text(), re.DOTALL)[1])
    shown = {words[0]: cli(*words, *(["--local"] if words[0] == "train" else [])) for words in commands_of(WAREHOUSE)}

    assert "better" in shown["compare"]
    events = events.filter(events["day"].to_numpy() == np.datetime64("2026-03-08"))
    scores = pq.read_table("scores").sort_by("request_id")
    assert scores["request_id"].to_pylist() == events["request_id"].to_pylist()
    inputs = rayrec.load("runs/joined").onnx_inputs(events)
    exported = onnxruntime.InferenceSession("serving/model.onnx").run(None, inputs)[0]
    np.testing.assert_allclose(exported, scores["score"], atol=1e-5)
