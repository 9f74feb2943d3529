"""`rayrec serve` under wrk's load beside two hand-made servers, and retrieving and ranking a million items.

Each server has one core and wrk another. The click model is `criteo-light` with tables of 100,000 rows. In a request
for 500 candidates the user has the 13 numbers and 13 of the ids, and each candidate the other 13 ids. The model that
retrieves is that of `benchmarks.nearest`. Its ranker has the shape of `criteo-light`, and joins 12 ids to each item.
The models are made once, and kept with the other generated data.
"""

import json
import os
import urllib.request
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rayrec
from benchmarks import nearest
from benchmarks.common import DATA, criteo_table, medians, report, scratch_folder
from benchmarks.traffic import Traffic, click_model, listening, one_row_requests, server

SECONDS = 4
CANDIDATES = 500
TABLE_ROWS = 100_000
USER_COLUMNS = [f"{kind}{number}" for kind in "IC" for number in range(1, 14)]
ITEM_COLUMNS = [f"C{number}" for number in range(14, 27)]
PEERS = {"predict": "a script with `predict`", "onnx": "a script with ONNX Runtime"}
Request = dict[str, Any]


def on_core(place: int) -> list[str]:
    """The prefix of a command that may use only the first core (0) or the last (-1)."""
    return ["taskset", "-c", str(sorted(os.sched_getaffinity(0))[place])]


def exported(model: Path) -> Path:
    file = model.with_name(f"{model.name}.onnx")
    if not file.exists():
        rayrec.export(model, file)
    return file


def retriever() -> Path:
    folder = DATA / "served-sessions"
    if not (folder / "result.json").exists():
        nearest.write_sessions(sessions := DATA / "served-sessions.parquet", nearest.ITEMS)
        rayrec.train(nearest.CONFIG, {"data.train": str(sessions), "run.dir": str(folder)}, local=True)
    return folder


def ranker() -> Path:
    folder, random = DATA / "served-ranker", np.random.default_rng(0)
    if not (folder / "result.json").exists():
        items = {name: random.integers(TABLE_ROWS, size=nearest.ITEMS) for name in ITEM_COLUMNS[1:]}
        pq.write_table(pa.table({"item": np.arange(nearest.ITEMS)} | items), side := DATA / "served-items.parquet")
        rows = criteo_table(8192, 0).select(["label", *USER_COLUMNS])
        settings = {
            "data.train": rows.append_column("item", [random.integers(nearest.ITEMS, size=len(rows))]),
            "data.joins.items": {"path": str(side), "key": "item"},
            "features.sparse": {"columns": [*USER_COLUMNS[13:], "item", *items], "rows": TABLE_ROWS},
            "run": {"dir": str(folder), "tensorboard": False},
        }
        rayrec.train("criteo-light", settings, local=True)
    return folder


def users(count: int) -> list[Request]:
    return criteo_table(count, 8).select(USER_COLUMNS).to_pylist()


def candidate_requests(count: int = 40) -> list[Request]:
    rows = criteo_table(count * CANDIDATES, 9).select(ITEM_COLUMNS).to_pylist()
    return [{"user": user, "rows": rows[at::count]} for at, user in enumerate(users(count))]


def recommend_requests(count: int = 2000) -> list[Request]:
    sessions = nearest.sessions(nearest.ITEMS, count, 2).tolist()
    return [{"user": user, "items": sessions[at][: 1 + at % 9], "k": 10} for at, user in enumerate(users(count))]


def answer(url: str, request: Request) -> dict[str, Any]:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, json.dumps(request).encode()) as reply:
        return json.load(reply)


def load(url: str, path: str, requests: list[Request], connections: int, seconds: int = SECONDS) -> dict[str, float]:
    with scratch_folder() as folder:
        figures = Traffic(url, folder, seconds, connections, on_core(-1), requests, path).wait()
    assert not figures.failed, f"{figures.failed} requests failed"
    return figures._asdict()


def scoring(rounds: int) -> None:
    model = click_model(TABLE_ROWS)
    cases = {"One row": (one_row_requests(), 32), f"{CANDIDATES} candidates": (candidate_requests(), 8)}
    with ExitStack() as stack:
        urls = {"rayrec": stack.enter_context(server(model, prefix=on_core(0)))[1]}
        for name, file in (("predict", model), ("onnx", exported(model))):
            script = listening("benchmarks.peers.serving_scripts", name, file, prefix=on_core(0))
            urls[name] = stack.enter_context(script)[1]
        for what, (requests, connections) in cases.items():
            ours, *theirs = (answer(f"{url}/predict", requests[0])["score"] for url in urls.values())
            np.testing.assert_allclose(theirs, [ours] * len(theirs), atol=1e-5)
            contenders = {name: partial(load, url, "/predict", requests, connections) for name, url in urls.items()}
            got = medians(contenders, rounds)
            label = f"{what} in a request, {connections} connections"
            for name, peer in PEERS.items():
                report(label, got["rayrec"]["per_second"], peer, got[name]["per_second"], "requests/s")
            best = min(PEERS, key=lambda name: got[name]["p99_ms"])
            print(f"| Its p99 | {got['rayrec']['p99_ms']:.1f} ms | {PEERS[best]}: {got[best]['p99_ms']:.1f} | |")


def recommending(rounds: int) -> None:
    requests = recommend_requests()
    with server(retriever(), "--ranker", ranker(), "--candidates", CANDIDATES, prefix=on_core(0)) as (_, url):
        assert len(answer(f"{url}/recommend", requests[0])["items"]) == 10
        got = medians({"rayrec": partial(load, url, "/recommend", requests, 1, 2 * SECONDS)}, rounds)["rayrec"]
    what = f"Retrieving {CANDIDATES} of {nearest.ITEMS:,} items and ranking them, one connection"
    print(f"| {what} | {got['per_second']:,.0f} requests/s | | |")
    print(f"| Its p99 | {got['p99_ms']:.1f} ms | | |", flush=True)


def main(rounds: int) -> None:
    scoring(rounds)
    recommending(rounds)
