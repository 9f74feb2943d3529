"""Impressions with a table of users and one of items, and the same rows as pandas joins them."""

import numpy as np
import pandas as pd

from rayrec.config.loading import load_config
from rayrec.data.blocks import read_group
from rayrec.data.preparation import run_here
from rayrec.data.rows import as_plain_arrays, concat_rows
from rayrec.storage import Location
from rayrec.training.plan import Plan
from rayrec.training.preparation import prepare

FEATURES = {
    "dense": {
        "columns": ["price", "hour", "age"],
        "scale": "minmax",
        "min": [1, 0, 10],
        "max": [9, 24, 80],
        "flag_missing": True,
    },
    "sparse": {"columns": ["user", "country", "item"], "rows": 997},
    "fields": {
        "brand": {"ids": "vocabulary", "min_count": 2},
        "price_band": {"columns": "price", "ids": "buckets", "quantiles": 4},
        "tags": {"holds": "bag", "weights": "tag_weights", "rows": 101},
        "liked": {"holds": "history", "table": "tags", "max_length": 2},
        "pair": {"cross": ["brand", "country", "plan", "hour"], "rows": 499},
    },
    "group": "plan",
}
SETTINGS = {
    "embeddings": {"dim": 4},
    "model": {"name": "dnn", "mlp": [8]},
    "train.batch_size": 256,
    "data.block_mb": 0.5,
    "run.tensorboard": False,
}


def tables(seed=0, num_rows=1500):
    """The impressions, users and items. Some users and items of the impressions are in no table."""
    random = np.random.default_rng(seed)
    lengths = random.integers(0, 4, 80)
    items = pd.DataFrame(
        {
            "item": [f"i{number}" for number in random.permutation(100)[:80]],
            "price": np.where(random.random(80) < 0.1, np.nan, random.integers(4, 40, 80) / 4),
            "brand": random.choice(["acme", "bolt", "cog", None], 80),
            "tags": [list(map(str, random.choice(list("abcdef"), length))) for length in lengths],
            "tag_weights": [random.random(length).round(2).tolist() for length in lengths],
            "unused": "never stored",
        }
    )
    users = pd.DataFrame(
        {
            "user": random.permutation(50)[:45] - 5,
            "age": random.integers(18, 70, 45),
            "country": random.choice(["DE", "FR", "NA"], 45),
            "plan": random.choice(["free", "paid"], 45),
            "liked": [list(map(str, random.choice(list("abcxyz"), 3))) for _ in range(45)],
        }
    )
    rows = pd.DataFrame(
        {
            "label": random.integers(0, 2, num_rows),
            "user": random.integers(-5, 45, num_rows),
            "item": [f"i{number}" for number in random.integers(0, 100, num_rows)],
            "hour": random.integers(0, 24, num_rows),
        }
    )
    return rows, users, items


def flattened(rows, users, items):
    return rows.merge(users, "left", "user").merge(items, "left", "item")


def saved(frame, path):
    frame.to_parquet(path)
    return str(path)


def joined_settings(folder, rows, users, items, features=FEATURES):
    joins = {
        "user": {"path": saved(users, folder / "users.parquet"), "key": "user"},
        "item": {"path": saved(items, folder / "items.parquet"), "key": "item"},
    }
    return SETTINGS | {"features": features, "data.train": saved(rows, folder / "rows.parquet"), "data.joins": joins}


def flat_settings(folder, rows, users, items, features=FEATURES):
    flat = saved(flattened(rows, users, items), folder / "flat.parquet")
    return SETTINGS | {"features": features, "data.train": flat}


def prepared(settings, folder):
    return prepare(Plan.of(load_config(settings)), run_here, Location.of(folder / "scratch"))


def arrays(plan, key="train"):
    """The encoded rows of one of a plan's sources, in file order."""
    groups = plan.sources[key].replace(seed=None).groups(0)
    return as_plain_arrays(concat_rows([shard.rows for group in groups for shard in read_group(group, 1)]))
