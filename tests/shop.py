"""A generated log with every kind of feature, and a config that uses them all."""

import numpy as np
import pyarrow as pa
from pyarrow import csv

SHOP = {
    "features": {
        "label": ["click", "stars>=4"],
        "dense.columns": "place[0..1]",
        "group": "user",
        "weight": "importance",
        "fields": {
            "item": {"ids": "vocabulary", "min_count": 2},
            "user": {"rows": 101},
            "slot": {"ids": "integer", "rows": 4},
            "price": {"ids": "buckets", "quantiles": 4},
            "price_by_slot": {"cross": ["price", "slot"], "rows": 53},
            "tags": {"holds": "bag", "separator": "|", "weights": "tag_weights", "pooling": "sum", "rows": 31},
            "seen": {"holds": "history", "separator": "^", "table": "item", "max_length": 3},
        },
    },
    "model": {"name": "mmoe", "expert_mlp": 16, "tower_mlp": 8},
    "embeddings": {"dim": 8, "optimizer.lr": 0.1},
    "optimizer.lr": 0.01,
    "data.block_mb": 0.04,
    "train.batch_size": 64,
    "run.tensorboard": False,
}
DIN = {"features.label": "click", "model": {"name": "din", "mlp": 16, "attention_mlp": 8}}


def shop_table(count, seed=0, items=range(20)):
    """A click is likely if the item is in the history, and stars go with the price."""
    random = np.random.default_rng(seed)
    item, price = random.choice(items, count), random.exponential(10, count).round(2)
    seen = [random.choice(items, random.integers(4)).tolist() for _ in range(count)]
    seen = [[*each[1:], own] if random.random() < 0.4 else each for own, each in zip(item.tolist(), seen, strict=True)]
    again = np.array([own in each for own, each in zip(item, seen, strict=True)])
    tags = [random.choice(["red", "sci fi", "new"], random.integers(3)).tolist() for _ in range(count)]
    columns = {
        "click": (random.random(count) < np.where(again, 0.8, 0.1)).astype(int),
        "stars": np.where(price + random.normal(0, 3, count) > 9, 5, 2),
        "user": random.integers(30, size=count),
        "item": item,
        "slot": random.integers(4, size=count),
        "price": price,
        "place": random.integers(9, size=(count, 2)).tolist(),
        "tags": tags,
        "tag_weights": [[0.5 * (1 + at) for at in range(len(each))] for each in tags],
        "seen": seen,
        "importance": random.integers(1, 3, count),
        "day": [f"2026-03-{1 + 10 * at // count:02}" for at in range(count)],
    }
    return pa.table(columns)


def write_shop(path, table):
    for name, separator in {"place": " ", "tags": "|", "tag_weights": "|", "seen": "^"}.items():
        joined = [separator.join(map(str, cell)) for cell in table[name].to_pylist()]
        table = table.set_column(table.column_names.index(name), name, [joined])
    csv.write_csv(table, path)
    return str(path)
