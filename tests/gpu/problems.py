"""A small problem for every task and kind of feature, without dropout, so that runs on any device can be compared."""

import numpy as np

from rayrec.config.loading import merge
from tests.helpers import SMALL, lines, write
from tests.shop import DIN, SHOP, shop_table, write_shop
from tests.tasks.retrieval import library

STEPS = 10
_SHORT_RUN = {"train.max_steps": STEPS, "eval.keep": "last", "run.tensorboard": False}
# With their usual eps, adaptive optimizers turn the rounding of a gradient near zero into a whole step.
_STEADY = {"optimizer.eps": 0.01, "embeddings": {"optimizer": {"eps": 0.001}, "init_range": 0.02}}
_SEQUENTIAL = {
    "model": {"dim": 16, "layers": 1, "negatives": 32, "dropout": 0, "layer_dropout": 0},
    "optimizer.eps": 0.01,
}


def _clicks(folder):
    files = {"train": write(folder / "train.tsv", lines(1000)), "valid": write(folder / "valid.tsv", lines(200, 1))}
    return merge(merge({}, SMALL), _STEADY) | {"data": {role: str(file) for role, file in files.items()}}


def _shop(folder):
    return merge(merge({}, SHOP), _STEADY) | {
        "data.train": write_shop(folder / "train.csv", shop_table(1000)),
        "data.valid": write_shop(folder / "valid.csv", shop_table(200, 1)),
    }


def _prices(folder):
    """A regression that float32 could not hold. Its fields have one id each, so a CUDA graph carries its labels."""
    files = {}
    for role, table in (("train", shop_table(1000)), ("valid", shop_table(200, 1))):
        table = table.set_column(table.column_names.index("price"), "price", [table["price"].to_numpy() + 1e9])
        files[role] = write_shop(folder / f"{role}.csv", table)
    fields = {"item": {"rows": 101}, "stars": {"rows": 11}}
    features = {"label": "price", "objective": "regression", "dense.columns": "slot", "fields": fields}
    return merge(merge({}, SHOP | {"features": {}, "model": {"name": "dnn", "mlp": 16}}), _STEADY) | {
        "features": features,
        "data": files,
    }


def _sessions(folder):
    starts = np.random.default_rng(0).integers(61, size=800)
    sessions = [" ".join(str((start + at) % 61) for at in range(2 + row % 5)) for row, start in enumerate(starts)]
    files = {
        "train": str(write(folder / "train.txt", sessions)),
        "valid": str(write(folder / "valid.txt", sessions[:60])),
    }
    return {"task": "session", "data": files, "optimizer.lr": 0.01, "train.batch_size": 64}


def _library(folder):
    return merge(merge({}, library.with_features(folder)), _STEADY)


def _sentences(folder):
    random = np.random.default_rng(0)
    for role, count in (("train", 400), ("valid", 10)):
        sentences = [" ".join(random.permutation(list("abcdef"))[: random.integers(1, 5)]) for _ in range(count)]
        write(folder / f"{role}.en", sentences)
        write(folder / f"{role}.de", [sentence.upper() for sentence in sentences])
    size = {"dim": 32, "heads": 2, "feed_forward": 32, "encoder_layers": 1, "decoder_layers": 1}
    return {
        "task": "seq2seq",
        "data": {"train": str(folder / "train"), "valid": str(folder / "valid")},
        "features": {"source": "en", "target": "de", "max_length": 6, "vocabulary.kind": "words"},
        "model": size | {"dropout": 0, "attention_dropout": 0, "beam_width": 2},
        "optimizer": {"name": "sgd", "lr": 0.1},
        "train.batch_size": 32,
    }


_MIXED_LABELS = {
    "features.label": ["click", "price"],
    "features.objective": ["binary", "regression"],
    "model": SHOP["model"],
}
PROBLEMS = {
    "plain": (_clicks, {}),
    "dynamic": (_clicks, {"features.sparse.ids": "dynamic"}),
    "bags": (_shop, {}),
    "histories": (_shop, DIN),
    "regression": (_prices, {}),
    "mixed_labels": (_prices, _MIXED_LABELS),
    "srgnn": (_sessions, {"model": {"name": "srgnn", "dim": 16}}),
    "causal": (
        _sessions,
        {"model": {"name": "causal_attention", "dim": 16, "negatives": 32, "dropout": 0}, "optimizer.eps": 0.001},
    ),
    "sasrec": (_sessions, _SEQUENTIAL | {"model.name": "sasrec", "features.exclude_seen": True}),
    "hstu": (_sessions, _SEQUENTIAL | {"model.name": "hstu", "model.item_optimizer": {"name": "sgd", "lr": 0.01}}),
    "two_tower": (_library, {}),
    "only_ids": (library.plain, {}),
    "seq2seq": (_sentences, {}),
}
"""For each problem, what writes its files and gives its settings, and the settings that it changes."""


def problem(name, folder):
    """The settings of the problem `name`, whose files are written to `folder`."""
    write_files, changes = PROBLEMS[name]
    return merge(merge({}, write_files(folder) | changes), _SHORT_RUN)
