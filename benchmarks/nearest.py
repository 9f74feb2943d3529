"""One query against a large catalogue, from Python: the approximate index beside rayrec's own exact search.

The vectors are those of a session model that is trained here, on generated sessions. Each item has a topic and,
independently, a brand, both of 200 items, and topics belong to 50 themes. A session draws half of its clicks from one
topic, 25% from one brand, 15% from its topic's theme and 10% from all items, so the clusters overlap. Popularity
follows Zipf's law, and every item is clicked at least once. As in a real catalogue, a head of items is thus well
trained, and a long tail has had a few updates on top of its random start. The timed queries are fresh sessions, which
neither training nor the index's own measurement has seen.

python -m benchmarks.nearest [ITEMS] runs one round on another number of items.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rayrec
from benchmarks.common import medians, report, scratch_folder, seconds
from rayrec.inference.model import Model

ITEMS = 1_000_000
TOP_K = 100
TOPIC_ITEMS = 200
THEMES = 50
SESSION_CLICKS = 10
CLICKS_PER_ITEM = 6
QUERIES = 1000
EXACT_QUERIES = 30  # that are timed. All are compared, in one call
CONFIG = {
    "task": "session",
    "model": {"name": "causal_attention", "dim": 128, "negatives": 256, "dropout": 0, "item_optimizer.lr": 0.05},
    "optimizer": {"name": "adam", "lr": 0.005},
    "train": {"batch_size": 512, "epochs": 1},
    "run.tensorboard": False,
}


def zipf(random: np.random.Generator, count: int, size: tuple[int, ...], exponent: float) -> np.ndarray:
    weights = np.arange(1, count + 1) ** -exponent
    return random.choice(count, size, p=weights / weights.sum())


def sessions(num_items: int, count: int, seed: int) -> np.ndarray:
    """Item ids [count, SESSION_CLICKS]. Topic t has the items from t * TOPIC_ITEMS, and the theme t % THEMES."""
    random = np.random.default_rng(seed)
    num_topics, shape = num_items // TOPIC_ITEMS, (count, SESSION_CLICKS)
    own = zipf(random, num_topics, (count, 1), 0.5)
    related = zipf(random, num_topics // THEMES, shape, 0.5) * THEMES + own % THEMES
    brand, anywhere = zipf(random, num_topics, (count, 1), 0.5), zipf(random, num_topics, shape, 1.0)
    kinds = random.choice(4, shape, p=[0.5, 0.25, 0.15, 0.1])
    places = np.choose(kinds, [own, brand, related, anywhere]) * TOPIC_ITEMS + zipf(random, TOPIC_ITEMS, shape, 1.0)
    by_brand = np.random.default_rng(0).permutation(num_items)
    return np.where(kinds == 1, by_brand[places], places)


def write_sessions(file: Path, num_items: int) -> None:
    """Drawn sessions, and others that go through each topic's items once."""
    random = np.random.default_rng(0)
    once = random.permuted(np.arange(num_items).reshape(-1, TOPIC_ITEMS), axis=1).reshape(-1, SESSION_CLICKS)
    clicks = random.permutation(np.concatenate([once, sessions(num_items, (CLICKS_PER_ITEM - 1) * len(once), 1)]))
    lists = pa.ListArray.from_arrays(np.arange(0, clicks.size + 1, SESSION_CLICKS, dtype=np.int32), clicks.ravel())
    pq.write_table(pa.table({"items": lists}), file)


def latencies(model: Model, queries: list[dict[str, list[int]]], exact: bool) -> np.ndarray:
    """The milliseconds of each call of `predict` on one row, after one that is not timed."""
    model.predict(queries[:1], TOP_K, exact=exact)
    return 1000 * np.array([seconds(lambda row=row: model.predict([row], TOP_K, exact=exact)) for row in queries])


def measure(num_items: int) -> dict[str, float]:
    with scratch_folder() as folder:
        write_sessions(folder / "sessions.parquet", num_items)
        started = time.time()
        inputs = {"data.train": str(folder / "sessions.parquet"), "run.dir": str(folder / "run")}
        result = rayrec.train(CONFIG, inputs, local=True)
        building = time.time() - started - result["timings"]["total"]
        model = rayrec.load(folder / "run", "cpu")
    assert model.index and model.index["used"], "the model has no index"
    queries = [{"items": clicks[: 1 + row % 9]} for row, clicks in enumerate(sessions(num_items, QUERIES, 2).tolist())]
    approximate = latencies(model, queries, exact=False)
    found, best = (model.predict(queries, TOP_K, exact=exact)["items"].to_pylist() for exact in (False, True))
    return {
        "median": float(np.median(approximate)),
        "p99": float(np.quantile(approximate, 0.99)),
        "exact": float(np.median(latencies(model, queries[:EXACT_QUERIES], exact=True))),
        "recall": float(np.mean([len({*ours} & {*theirs}) / TOP_K for ours, theirs in zip(found, best, strict=True)])),
        "stated": model.index["recall"],
        "building": building,
        "cells": model.index["cells"],
        "shortlist": model.index["shortlist"],
    }


def main(rounds: int, num_items: int = ITEMS) -> None:
    got = medians({"nearest": lambda: measure(num_items)}, rounds)["nearest"]
    what = f"top {TOP_K} of {num_items:,} items"
    report(f"One query at a time, {what}", 1000 / got["median"], "exact search", 1000 / got["exact"], "queries/s")
    print(f"| Its latency | {got['median']:.2f} ms, {got['p99']:.2f} at p99 | exact search: {got['exact']:.1f} | |")
    print(f"| Its recall of the exact {what} | {got['recall']:.1%} | stated by the index: {got['stated']:.1%} | |")
    print(f"| Building and measuring the index | {got['building']:.0f} s | | |")


if __name__ == "__main__":
    main(1, *map(int, sys.argv[1:]))
