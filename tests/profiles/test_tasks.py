"""Drift for session, retrieval and text models."""

import numpy as np
import pandas as pd
import pytest

import rayrec
from rayrec import DriftWarning
from rayrec.training import ordering
from tests.helpers import train
from tests.profiles.traffic import flags_of, impressions, nulled, renamed, scaled

pytestmark = pytest.mark.filterwarnings("error::rayrec.DriftWarning")
QUICK = {
    "train": {"max_steps": 2, "batch_size": 32},
    "eval.max_batches": 1,
    "cluster.threads": 1,
    "run.tensorboard": False,
}
SESSIONS = QUICK | {"task": "session", "model": {"name": "sasrec", "dim": 8}, "features.max_length": 10}
RETRIEVAL = QUICK | {"task": "retrieval", "model.dim": 8, "features.user_features.dense.columns": "age"}
TEXT = QUICK | {
    "task": "seq2seq",
    "features": {"max_length": 20, "vocabulary": {"kind": "words", "size": 100}},
    "model": {"dim": 16, "heads": 2, "feed_forward": 16, "encoder_layers": 1, "decoder_layers": 1},
}


def events(count, seed):
    """A log of sessions of five clicks, a good part of which are on items too rare to be kept."""
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "session": np.arange(count) // 5,
            "item": random.zipf(1.3, count),
            "time": 1_700_000_000 + random.integers(10, 60, count).cumsum(),
            "type": random.choice(["view", "buy"], count, p=[0.8, 0.2]),
        }
    )


def test_sessions(tmp_path):
    features = {"time_gaps": True, "event_types": ["view", "buy"]}
    model = train(
        SESSIONS, features=features, data={"train": events(10_000, 1), "valid": "last:10%"}, run__dir=tmp_path
    )["run_dir"]
    fresh = events(5000, 2)
    result = rayrec.drift(model, fresh)
    assert not result["drifted"]
    unseen = result["features"]["items"]["unseen"]
    assert 0.15 < unseen["now"] < unseen["expected"] + 0.04
    assert flags_of(rayrec.drift(model, renamed("item")(fresh))) == {"items": ["unseen"]}
    assert flags_of(rayrec.drift(model, fresh.assign(type="buy"))) == {"types": ["shift"]}
    slower = fresh.assign(time=fresh["time"][0] + (fresh["time"] - fresh["time"][0]) * 60)
    assert "other units" in rayrec.drift(model, slower)["features"]["times (gaps)"]["cause"]

    rayrec.evaluate(model, fresh)
    with pytest.warns(DriftWarning, match="items is unseen in 100%"):
        rayrec.evaluate(model, renamed("item")(fresh))
    with pytest.warns(DriftWarning, match="items is unseen in 100%"):
        rayrec.predict(model, renamed("item")(fresh), tmp_path / "out.parquet")


def test_sessions_that_train_from_a_shuffled_copy(tmp_path):
    data = {"train": "synthetic:4000", "valid": None, "block_mb": 0.01}
    settings = {"task": "session", "data": data, "model": {"name": "srgnn", "dim": 8}, "train.max_steps": 2}
    model = train(settings, run__dir=tmp_path)["run_dir"]
    assert list(tmp_path.glob(f"prepared/{ordering.PREFIX}*/*/*"))
    assert not rayrec.drift(model, "synthetic:500:1")["features"]["items"]["flags"]


def test_retrieval(tmp_path):
    model = train(RETRIEVAL, data={"train": impressions(10_000, 1), "valid": "random:10%"}, run__dir=tmp_path)[
        "run_dir"
    ]
    log = impressions(3000, 2)
    users = log[["user", "age"]].drop_duplicates()
    assert not rayrec.drift(model, log)["drifted"]
    assert not rayrec.drift(model, users)["drifted"]
    assert flags_of(rayrec.drift(model, renamed("item")(log))) == {"item": ["unseen"]}
    assert flags_of(rayrec.drift(model, renamed("user")(users))) == {"user": ["unseen"]}
    assert flags_of(rayrec.drift(model, scaled("age", 12)(users))) == {"age": ["shift"]}
    assert not rayrec.drift(model, users.assign(history=[[at % 50] for at in range(len(users))]))["drifted"]
    assert flags_of(rayrec.drift(model, users.assign(history=[["new"]] * len(users)))) == {"history": ["unseen"]}
    members = renamed("user")(users).rename(columns={"user": "member"})
    assert flags_of(rayrec.drift(model, members, overrides={"features.user": "member"})) == {"member": ["unseen"]}

    rayrec.load(model).predict(users)
    with pytest.warns(DriftWarning, match="age is missing or zero"):
        rayrec.load(model).predict(nulled("age")(users))
    with pytest.warns(DriftWarning, match="item is unseen"):
        rayrec.evaluate(model, renamed("item")(log))


@pytest.mark.parametrize("settings", [SESSIONS, RETRIEVAL], ids=["session", "retrieval"])
def test_sharded_catalogues_give_the_same_scores(ranks, tmp_path, settings):
    (events(2000, 1) if settings is SESSIONS else impressions(2000, 1)).to_csv(tmp_path / "log.csv", index=False)
    settings = settings | {"data.train": tmp_path / "log.csv", "optimizer.lr": 1e-6}
    runs = train(settings, run__dir=tmp_path / "1"), ranks.train(2, settings, run__dir=tmp_path / "2")
    alone, on_two = (rayrec.drift(run["run_dir"], tmp_path / "log.csv") for run in runs)
    assert alone["features"] == on_two["features"]
    assert on_two["scores"]["scores"]["typical"] == pytest.approx(alone["scores"]["scores"]["typical"], rel=0.05)


def test_text(tmp_path):
    def sentences(count, seed, prefix="w", longest=8):
        random = np.random.default_rng(seed)
        lines = [
            " ".join(f"{prefix}{word}" for word in random.integers(50, size=random.integers(1, longest)))
            for _ in range(count)
        ]
        return pd.DataFrame({"source": lines, "target": lines})

    model = train(TEXT, data__train=sentences(1000, 1), run__dir=tmp_path)["run_dir"]
    assert not rayrec.drift(model, sentences(500, 2))["drifted"]
    assert flags_of(rayrec.drift(model, sentences(500, 2, "other"))) == {"source": ["unseen"]}
    assert flags_of(rayrec.drift(model, sentences(500, 2, longest=20))) == {"source (length)": ["shift"]}
    assert flags_of(rayrec.drift(model, sentences(500, 2).assign(source=""))) == {"source": ["missing"]}
