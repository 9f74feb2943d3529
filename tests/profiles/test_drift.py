"""`rayrec drift` on click models: what it flags, how seldom it does so falsely, and what it prints."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import rayrec
from rayrec import UserError
from rayrec.data.rows import count_rows, slice_rows
from rayrec.profiles import sampling
from rayrec.profiles.comparison import compare
from rayrec.profiles.profile import usable_profile
from tests.commands import cli, cli_json
from tests.helpers import ROOT, train
from tests.profiles.traffic import CLICKS, flags_of, impressions, nulled, renamed, scaled

FAULTS = {
    "hashed ids renamed": (renamed("item"), "item", "unseen", "ids renamed"),
    "a vocabulary's ids renamed": (renamed("user"), "user", "unseen", "ids renamed"),
    "dynamic ids renamed": (renamed("shop"), "shop", "unseen", "ids renamed"),
    "a few ids renamed": (renamed("country"), "country", "unseen", "ids renamed"),
    "ids numbered anew": (lambda rows: rows.assign(item=599 - rows["item"]), "item", "shift", "numbered anew"),
    "a number nulled": (nulled("price"), "price", "missing", "throughout"),
    "an id nulled": (nulled("item"), "item", "missing", "throughout"),
    "a bag nulled": (nulled("tags"), "tags", "missing", "throughout"),
    "a bag cut short": (lambda rows: rows.assign(tags=rows["tags"].str[:5]), "tags (length)", "shift", "lengths"),
    "cents": (scaled("price", 100), "price", "shift", "times larger: other units"),
    "thousands": (scaled("price", 0.001), "price", "shift", "times smaller: other units"),
}


def drift(model, rows, **options):
    return rayrec.drift(model, rows, local=True, **options)


def false_alarms(model, rows, size):
    """How many of the consecutive samples of `rows` get a flag, and how many there are."""
    model = rayrec.load(model)
    features, profile = model.task.inputs.watched(), usable_profile(model.snapshot)
    encoded, _ = model.encoder.encode(pa.table(rows))
    scores = {"score": model.predict(rows)["score"].to_numpy()}
    starts = range(0, count_rows(encoded) - size + 1, size)[:60]
    samples = [(slice_rows(encoded, at, at + size), slice_rows(scores, at, at + size)) for at in starts]
    return sum(compare(features, profile, *sample)["drifted"] for sample in samples), len(samples)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(("count", "rows_per_user"), [(300, 1), (4000, 20)])
def test_a_fault_is_flagged_with_its_cause(shop, fault, count, rows_per_user):
    spoil, feature, flag, cause = FAULTS[fault]
    result = drift(shop, spoil(impressions(count, 2, rows_per_user)))
    assert result["drifted"]
    assert flag in flags_of(result)[feature]
    assert cause in result["features"][feature]["cause"]
    assert {name.partition(" ")[0] for name in flags_of(result)} == {feature.partition(" ")[0]}


@pytest.mark.parametrize("trained_in_clumps", [False, True])
def test_at_most_one_in_twenty_fresh_samples_is_flagged(shop, tmp_path, trained_in_clumps):
    if trained_in_clumps:
        shop = train(CLICKS, data={"train": impressions(40_000, 1, 5), "valid": "random:10%"}, run__dir=tmp_path)[
            "run_dir"
        ]
    for rows_per_user in (1, 50):
        rows = impressions(40_000, 3, rows_per_user)
        for size in (10, 100, 2000):
            flagged, count = false_alarms(shop, rows, size)
            assert flagged <= count / 20, (rows_per_user, size)


def test_the_figures_are_those_of_the_raw_rows(shop):
    trained, rows = impressions(15_000, 1), impressions(2000, 4)
    rows.loc[:499, "price"] = None
    rows.loc[1000:1599, "user"] = [f"stranger-{at}" for at in range(600)]
    result = drift(shop, rows)
    price, user = result["features"]["price"], result["features"]["user"]
    assert price["missing"] == pytest.approx({"expected": 0.05, "now": rows["price"].isna().mean()}, abs=0.01)
    assert price["typical"] == pytest.approx(
        {"expected": trained["price"].median(), "now": rows["price"].median()}, 0.02
    )
    assert user["unseen"]["now"] == pytest.approx((~rows["user"].isin(trained["user"])).mean(), abs=0.002)
    assert result["rows"] == {"read": 2000, "rejected": 0, "compared": 2000}

    dearer = scaled("price", 2)(impressions(5000, 4))
    cuts = np.linspace(1, 200, 400)[:, None]
    below = [(prices.dropna().to_numpy() < cuts).mean(1) for prices in (trained["price"], dearer["price"])]
    result = drift(shop, dearer)
    assert result["features"]["price"]["shift"] == pytest.approx(np.abs(below[0] - below[1]).max(), abs=0.03)
    assert result["scores"]["score"]["flags"] == ["shift"]


def test_a_small_change_is_no_drift_however_many_rows_show_it(shop):
    assert not drift(shop, scaled("price", 1.05)(impressions(30_000, 5)))["drifted"]


def test_a_bounded_sample_stands_for_all_the_files(shop, tmp_path, monkeypatch):
    monkeypatch.setattr("rayrec.inference.drift.SAMPLE_ROWS", 2000)
    for part in range(8):
        rows = impressions(2500, part)
        (nulled("price")(rows) if part >= 6 else rows).to_csv(tmp_path / f"{part}.csv", index=False)
    result = drift(shop, tmp_path)
    assert result["rows"]["read"] == 20_000
    assert 2000 <= result["rows"]["compared"] < 2100
    assert result["features"]["price"]["missing"]["now"] == pytest.approx(0.29, abs=0.15)


def test_a_sampler_holds_a_bounded_number_of_rows():
    sampler = sampling.Sampler(1000)
    for chunk in range(200):
        sampler.add(sampling.draw({"row": np.arange(500) + 500 * chunk}, (chunk,)))
        assert sampler._num_rows <= 2000
    sample = sampler.sample()
    assert sample.num_read == 100_000
    assert (np.diff(sample.rows["row"]) > 0).all()
    assert 30_000 < sample.rows["row"].mean() < 70_000


def test_the_command_gates(shop, tmp_path):
    fresh, broken = tmp_path / "fresh.csv", tmp_path / "broken.csv"
    impressions(1000, 6).drop(columns="click").to_csv(fresh, index=False)
    renamed("item")(impressions(1000, 6)).to_csv(broken, index=False)
    assert cli("drift", shop, fresh, "--gate").endswith("No drift, on 1,000 rows.\n")
    text = cli("drift", shop, broken)
    assert "item: mostly unseen: ids renamed" in text
    assert cli("drift", shop, broken, "--gate", code=1) == text
    assert cli_json("drift", shop, broken, "--gate", code=1) == drift(shop, broken)
    ignoring = cli_json("drift", shop, broken, "--gate", "--ignore", "item,score")
    assert ignoring["features"]["item"]["unseen"]["now"] > 0.9
    assert flags_of(drift(shop, scaled("age", 12)(impressions(300, 6)), ignore="age")) == {}
    assert "Did you mean item?" in cli("drift", shop, broken, "--ignore", "itme", code=2)


def test_unusable_rows(shop, tmp_path):
    rows = impressions(100, 6)
    with pytest.raises(UserError, match="price"):
        drift(shop, rows.drop(columns="price"))
    with pytest.raises(UserError, match=r"no (usable )?rows"):
        drift(shop, rows[:0])
    rows.assign(price=["dear", *rows["price"][1:]]).to_csv(tmp_path / "a.csv", index=False)
    assert "line 2" in cli("drift", shop, tmp_path / "a.csv", code=2)
    result = drift(shop, tmp_path / "a.csv", overrides={"data.max_bad_rows": 1})
    assert result["rows"] == {"read": 100, "rejected": 1, "compared": 99}
    assert not drift(shop, rows[:1])["drifted"]


def test_models_without_a_usable_profile(shop, tmp_path):
    rows = impressions(100, 6)
    assert "an earlier rayrec trained it" in cli("drift", ROOT / "tests/stored/format-2/hashed", "a.csv", code=2)
    with pytest.raises(UserError, match="is a checkpoint"):
        drift(next(Path(shop, "checkpoints").glob("step-*")), rows)
    model = shutil.copytree(Path(shop, "model"), tmp_path / "model")
    (model / "profile.json").write_text("{")
    with pytest.raises(UserError, match=r"profile\.json is damaged"):
        drift(model, rows)
    assert rayrec.load(model).predict(rows) == rayrec.load(shop).predict(rows)


def test_criteo(criteo, tmp_path):
    names = ["label", *(f"I{at}" for at in range(1, 14)), *(f"C{at}" for at in range(1, 27))]
    rows = pd.read_csv(criteo / "valid" / "part-0.tsv", sep="\t", names=names, dtype=dict.fromkeys(names[14:], str))
    data = {"train": str(criteo / "train"), "valid": "random:10%"}
    model = train({**CLICKS, "features": {"sparse.rows": 50_000}}, data=data, run__dir=tmp_path)["run_dir"]
    assert false_alarms(model, rows, 300) == (0, 21)
    assert not drift(model, rows)["drifted"]
    broken = scaled("I5", 100)(nulled("C7")(renamed("C2")(rows[:200])))
    assert flags_of(drift(model, broken)).keys() == {"I5", "C7", "C2"}
