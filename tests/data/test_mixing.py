"""Mixed sources, held-out parts and sampling."""

import random
from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from rayrec.config.loading import load_config
from rayrec.data.batches import Position
from rayrec.data.loader import LocalLoader
from rayrec.data.mixing import rows_due
from rayrec.distributed.process_group import ProcessGroup
from rayrec.errors import UserError
from rayrec.training.plan import Plan
from rayrec.training.streams import Streams
from tests.helpers import NAMES, SMALL, scores, table, train, weight_bytes, write

NUMBERED = SMALL | {"features.dense.scale": "none"}


def numbered(path, numbers):
    return str(write(path, [f"{number % 2}\t{number}\t0\t0\ta\tb\tc\td\te" for number in numbers]))


def batches(settings, name=None, **options):
    plan = Plan.of(load_config(NUMBERED, settings))
    streams = Streams(plan, LocalLoader(plan.sources), ProcessGroup())
    found = streams.scoring(name) if name else streams.training(Position(), **options)
    return (batch.rows["dense"][:, 0].astype(int).tolist() for batch in found)


def numbers(settings, name=None):
    return sorted(number for batch in batches(settings, name) for number in batch)


@pytest.fixture
def mixed(logs, tmp_path):
    other = table(150, seed=5).rename_columns({"label": "clicked", "C1": "site"}).drop_columns("C2")
    other = other.append_column("v", [np.array(other.select(["I1", "I2", "I3"])).tolist()]).drop_columns(NAMES[1:4])
    pq.write_table(other, tmp_path / "app.parquet")
    app = {"train": str(tmp_path / "app.parquet"), "valid": "random:30%", "constants": {"C2": "app"}, "ratio": 2}
    app["rename"] = {"label": "clicked", "C1": "site", "I1": "v[0]", "I2": "v[1]", "I3": "v[2]"}
    web = {"train": str(logs / "train"), "valid": str(logs / "valid.tsv"), "ratio": 5, "keep_negatives": 0.7}
    return SMALL | {"data.sources": {"web": web, "app": app}, "run.dir": str(tmp_path / "run"), "train.epochs": 2}


def test_no_remainder_is_lost():
    rng = random.Random(0)
    for _ in range(50):
        ratios = {name: rng.randint(1, 200) for name in "abcd"[: rng.randint(1, 4)]}
        dues = [rows_due(total, ratios) for total in range(sum(ratios.values()) + 1)]
        assert dues[-1] == ratios
        assert all(sorted(after[name] - before[name] for name in ratios)[-1] == 1 for before, after in pairwise(dues))
        assert all(after[name] >= before[name] for name in ratios for before, after in pairwise(dues))


def test_an_epoch_ends_with_the_main_source_while_the_others_restart(tmp_path):
    sources = {
        "main": {"train": numbered(tmp_path / "a.tsv", range(1000)), "ratio": 2},
        "extra": {"train": numbered(tmp_path / "b.tsv", range(5000, 5100))},
    }
    found = list(batches({"data.sources": sources, "train.batch_size": 100}))
    assert {len(batch) for batch in found[:-1]} == {100}
    assert {sum(number >= 5000 for number in batch) for batch in found[:-1]} == {33, 34}
    seen = Counter(number for batch in found for number in batch)
    assert seen == dict.fromkeys(range(1000), 1) | dict.fromkeys(range(5000, 5100), 5)


def test_a_share_below_one_row_still_comes(tmp_path):
    sources = {
        "main": {"train": numbered(tmp_path / "a.tsv", [1]), "ratio": 1},
        "extra": {"train": numbered(tmp_path / "b.tsv", range(5000, 5100)), "ratio": 39},
    }
    found = islice(batches({"data.sources": sources, "train.batch_size": 4}, endless=True), 100)
    assert sum(batch.count(1) for batch in found) == 10


def test_a_mix_is_the_same_on_any_ranks_and_through_a_stop(ranks, mixed, tmp_path):
    whole = train(mixed)
    assert {"auc", "web/auc", "app/auc"} <= whole["metrics"].keys()
    assert ranks.train(3, mixed, run__dir=tmp_path / "three")["digest"] == whole["digest"]
    np.testing.assert_allclose(scores(tmp_path / "three"), scores(whole["run_dir"]), atol=1e-3)
    for steps in (7, 61, None):
        broken = train(mixed, train__max_steps=steps, eval__keep="last", run__dir=tmp_path / "broken")
    last = f"checkpoints/step-{whole['steps']:09}"
    assert broken["digest"] == whole["digest"]
    assert weight_bytes(tmp_path / "broken" / last) == weight_bytes(tmp_path / "run" / last)


def test_each_sources_metrics_are_those_of_its_own_rows(mixed):
    result = train(mixed)
    expected = roc_auc_score(table(700, 1)["label"], scores(result["run_dir"]))
    assert result["metrics"]["web/auc"] == pytest.approx(expected, abs=1e-4)


def test_a_random_part_is_held_out_whatever_the_runs_seed(tmp_path):
    settings = {"data.train": numbered(tmp_path / "a.tsv", range(4000)), "data.valid": "random:20%"}
    held, kept = numbers(settings, "valid"), numbers(settings | {"seed": 3})
    assert sorted(held + kept) == list(range(4000)) and len(held) == pytest.approx(800, abs=80)
    assert numbers(settings | {"data.valid": "random:20%:1"}, "valid") != held


def test_a_bad_weight_does_not_move_the_split(tmp_path):
    rows = table(500).set_column(1, "I1", [range(500)]).append_column("w", [[1, None, *[1] * 498]])
    pq.write_table(rows, tmp_path / "rows.parquet")
    settings = {"data.train": str(tmp_path / "rows.parquet"), "data.valid": "random:20%", "features.weight": "w"}
    settings["data.max_bad_rows"] = 1
    assert sorted(numbers(settings) + numbers(settings, "valid")) == [0, *range(2, 500)]


@pytest.mark.parametrize("cut", ["2026-01-01", "1767225600"])
def test_the_rows_after_a_time(tmp_path, cut):
    days = ["2025-12-31 23:59", "2026-01-01", "2026-02-01T10:00", "2025-01-01"]
    rows = table(4).set_column(1, "I1", [range(4)]).append_column("when", [days])
    pq.write_table(rows, tmp_path / "rows.parquet")
    settings = {"data.train": str(tmp_path / "rows.parquet"), "data.valid": f"after:{cut}", "features.time": "when"}
    assert (numbers(settings), numbers(settings, "valid")) == ([0, 3], [1, 2])
    with pytest.raises(UserError, match="leaves no row .* to validate on"):
        numbers(settings | {"data.valid": "after:2030-01-01"}, "valid")


def test_a_sample_is_fresh_each_epoch(tmp_path):
    seen = Counter(
        numbers({"data": {"train": numbered(tmp_path / "a.tsv", range(4000)), "sample": 0.25}, "train.epochs": 2})
    )
    assert seen.total() == pytest.approx(2000, abs=130) and list(seen.values()).count(2) == pytest.approx(250, abs=60)


def test_scores_stay_calibrated_with_few_negatives(tmp_path):
    rng = np.random.default_rng(0)
    site = rng.integers(2, size=60_000)
    pq.write_table(
        pa.table({"site": site, "label": rng.random(60_000) < 0.02 + 0.08 * site}), tmp_path / "rows.parquet"
    )
    settings = {
        "features.fields.site.rows": 99,
        "model.name": "logistic",
        "embeddings": {"dim": 1, "optimizer.lr": 1.5},
    }
    data = {"train": str(tmp_path / "rows.parquet"), "keep_negatives": 0.1}
    result = train(settings, data=data, train={"batch_size": 256, "epochs": 4}, run__dir=tmp_path / "run")
    assert result["rows"]["trained"] < 40_000
    np.testing.assert_allclose(scores(tmp_path / "run", pa.table({"site": [0, 1]})), [0.02, 0.1], rtol=0.2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data.train": "logs"}, "each has its own train"),
        ({"data.main": "tv"}, "not among the sources"),
        ({"data.sources.app.rename.lable": "x"}, "Did you mean label"),
        ({"data.sources.app.ration": 1}, "Did you mean data.sources.app.ratio"),
    ],
)
def test_mistakes(mixed, change, message):
    with pytest.raises(UserError, match=message):
        load_config(mixed, change)
