"""The profile that a run stores."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import rayrec
from rayrec import UserError
from rayrec.training import profiling
from tests.helpers import ROOT, table, train
from tests.profiles.traffic import CLICKS, flags_of, impressions, nulled


def profile_of(result):
    return json.loads(Path(result["run_dir"], "model", "profile.json").read_text())


def test_it_is_the_same_on_any_number_of_ranks_and_through_a_resume(ranks, settings, tmp_path):
    settings |= {"train.max_steps": 20, "eval.keep": "last"}
    alone = profile_of(train(settings, run__dir=tmp_path / "alone"))
    train(settings, train__max_steps=7)
    assert profile_of(train(settings)) == alone
    on_two = profile_of(ranks.train(2, settings, run__dir=tmp_path / "two"))
    assert on_two["features"] == alone["features"]
    np.testing.assert_allclose(on_two["scores"]["score"]["cuts"], alone["scores"]["score"]["cuts"], atol=1e-3)


def test_the_scores_are_those_of_the_kept_weights(tmp_path):
    rows = impressions(4000, 1)
    opposite = impressions(1000, 2).assign(click=lambda rows: 1 - rows["click"])
    data = {"train": rows, "valid": opposite}
    result = train(CLICKS, data=data, eval={"every": 2, "metric": "logloss"}, run__dir=tmp_path)
    assert result["model_step"] < 10
    median = np.median(rayrec.load(tmp_path).predict(rows)["score"].to_numpy())
    assert profile_of(result)["scores"]["score"]["typical"] == pytest.approx(median, rel=0.02)
    assert rayrec.drift(tmp_path, rows)["scores"]["score"]["shift"] < 0.03


def test_it_holds_no_ids_of_the_rows(shop):
    stored = Path(shop, "model", "profile.json").read_text()
    assert len(stored) < 20_000
    for word in ("user-", "shop-", "tag-", '"de"'):
        assert word not in stored


@pytest.mark.parametrize("layout", ["sorted.csv", "sorted.csv.gz", "in one block.csv", "streamed.csv"])
def test_sorted_files_are_sampled_from_all_over(tmp_path, layout):
    impressions(8000, 1).sort_values("price").to_csv(tmp_path / layout, index=False)
    data = {
        "train": tmp_path / layout,
        "block_mb": 1 if "block" in layout else 0.1,
        "shuffle": "streamed" not in layout,
    }
    train(CLICKS, data=data, run__dir=tmp_path / "run")
    assert any((tmp_path / "run").glob("prepared/order-*/copy-*")) == ("sorted" in layout)
    result = rayrec.drift(tmp_path / "run", impressions(3000, 2))
    assert not result["drifted"]
    assert result["features"]["price"]["shift"] < 0.08


def test_a_hold_out_by_time_is_profiled(tmp_path):
    rows = impressions(6000, 1).assign(time=1_700_000_000 + np.arange(6000) * 100)
    result = train(CLICKS, features__time="time", data={"train": rows, "valid": "last:1d"}, run__dir=tmp_path)
    assert profile_of(result)["scores_are_held_out"]
    assert profile_of(result)["rows"] == pytest.approx(6000 - 864, abs=10)


def test_a_run_whose_data_fails_at_the_end_keeps_its_model(settings, monkeypatch, capsys):
    def fail(source):
        raise OSError("the disk is gone")

    settings["train.max_steps"] = 2
    with monkeypatch.context() as patch:
        patch.setattr(profiling, "sample_of_source", fail)
        model = train(settings)["run_dir"]
    assert "gets no profile" in capsys.readouterr().err
    with pytest.raises(UserError, match="repeating its `rayrec train` command adds a profile"):
        rayrec.drift(model, table(100))
    assert train(settings)["resumed_from"] == 2
    assert not rayrec.drift(model, table(100))["drifted"]


def test_a_run_of_an_earlier_format_gets_one_without_training(tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/format-2/hashed", tmp_path / "run")
    result = train(run / "config.yaml", run__dir=run)
    assert result["resumed_from"] == result["steps"]
    assert profile_of(result)["features"]


def test_a_sweep_profiles_its_winner_alone(tmp_path):
    tune = {"search": "grid", "scheduler": "none", "space": {"optimizer.lr": {"grid": [0.001, 0.02]}}}
    data = {"train": impressions(3000, 1), "valid": impressions(500, 2)}
    result = rayrec.tune(CLICKS | {"tune": tune, "data": data, "run.dir": tmp_path}, local=True)
    assert list(tmp_path.rglob("profile.json")) == [tmp_path / "model" / "profile.json"]
    assert flags_of(rayrec.drift(tmp_path, nulled("price")(impressions(500, 3)))) == {"price": ["missing"]}
    with pytest.raises(UserError, match="is a trial"):
        rayrec.drift(tmp_path / "trials" / result["best"]["trial"], impressions(500, 3))
