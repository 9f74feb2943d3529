"""Generated impressions of a fixed population, and ways to break them."""

import numpy as np
import pandas as pd

NUM_USERS, NUM_ITEMS = 1500, 600
_world = np.random.default_rng(0)
_AGES = _world.integers(18, 70, NUM_USERS)
_COUNTRIES = _world.choice(["de", "fr", "us", "jp"], NUM_USERS, p=[0.5, 0.3, 0.15, 0.05])
_BUDGETS = _world.normal(0, 0.5, NUM_USERS)

CLICKS = {
    "features": {
        "label": "click",
        "dense.columns": ["age", "price"],
        "sparse": {"columns": ["item"], "rows": 20_000},
        "fields": {
            "user": {"ids": "vocabulary"},
            "country": {"rows": 101},
            "shop": {"ids": "dynamic"},
            "age": {"ids": "buckets", "quantiles": 8},
            "tags": {"holds": "bag", "separator": "|", "rows": 997},
        },
    },
    "model": {"name": "dnn", "mlp": [8]},
    "embeddings.dim": 4,
    "optimizer.lr": 0.02,
    "train": {"batch_size": 256, "max_steps": 20},
    "cluster.threads": 1,
    "run.tensorboard": False,
}


def impressions(count, seed, rows_per_user=1):
    """Independent rows, or runs of about `rows_per_user`. A user's budget shapes their items and prices."""
    random = np.random.default_rng(seed)
    users = random.integers(NUM_USERS, size=count).repeat(random.geometric(1 / rows_per_user, count))[:count]
    items = (NUM_ITEMS * random.random(count) ** (2 * np.exp(_BUDGETS[users]))).astype(int)
    prices = np.exp(3 + _BUDGETS[users] + random.normal(0, 0.7, count)).round(2)
    return pd.DataFrame(
        {
            "click": (random.random(count) < np.where(prices > 20, 0.1, 0.6)).astype(int),
            "user": [f"user-{user}" for user in users],
            "age": _AGES[users],
            "country": _COUNTRIES[users],
            "item": items,
            "shop": [f"shop-{item % 40}" for item in items],
            "price": np.where(random.random(count) < 0.05, np.nan, prices),
            "tags": [f"tag-{item % 7}|tag-{7 + item % 5}" for item in items],
        }
    )


def renamed(column):
    return lambda rows: rows.assign(**{column: "new-" + rows[column].astype(str)})


def nulled(column):
    return lambda rows: rows.assign(**{column: None})


def scaled(column, factor):
    return lambda rows: rows.assign(**{column: rows[column] * factor})


def flags_of(result):
    return {name: entry["flags"] for name, entry in result["features"].items() if entry["flags"]}
