"""Small models that recommend, and what their vectors say that they should recommend."""

import numpy as np
import pyarrow as pa

from tests.helpers import train

TOPIC_ITEMS = 20
QUICK = {"train": {"batch_size": 256, "max_steps": 12}, "run.tensorboard": False}
SESSION = QUICK | {"task": "session", "model": {"name": "causal_attention", "dim": 16, "negatives": 32}}


def item_id(number):
    """Ids that are no item's number in a model."""
    return 7 * number + 1000


def sessions(num_items, count, seed):
    """Sessions of five items of one topic."""
    random = np.random.default_rng(seed)
    topics = random.integers(num_items // TOPIC_ITEMS, size=(count, 1))
    return item_id(topics * TOPIC_ITEMS + random.integers(TOPIC_ITEMS, size=(count, 5))).tolist()


def all_sessions(num_items):
    return [*item_id(np.arange(num_items).reshape(-1, 5)).tolist(), *sessions(num_items, num_items // 5, 0)]


def train_sessions(folder, num_items, **overrides):
    return train(SESSION, data__train=pa.table({"items": all_sessions(num_items)}), run__dir=folder, **overrides)


def matrix(table):
    return table["vector"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)


def logits_of(model, rows):
    """The ids of all items, and their logits for each row, by NumPy from what `embed` gives."""
    items = model.embed(items=True)
    return np.array(items.column(0).to_pylist()), matrix(model.embed(rows)).astype(float) @ matrix(items).T


def assert_are_the_best(found, ids, logits, k, offered=None):
    """`found` are the top `k` of the `offered` ids, in order. Items that tie within rounding may swap."""
    offered = set(ids.tolist()) if offered is None else offered
    by_id = dict(zip(ids.tolist(), logits, strict=True))
    assert len(set(found)) == len(found) and set(found) <= offered
    best = sorted((by_id[item] for item in offered), reverse=True)[:k]
    np.testing.assert_allclose([by_id[item] for item in found], best, atol=1e-4)
