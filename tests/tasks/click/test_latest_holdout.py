"""Validating on the last day, hours or percent of the clicks."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayrec.config.loading import load_config
from rayrec.data import cutoff
from rayrec.data.config import Holdout
from rayrec.data.cutoff import TimeHistogram, cutoff_of
from rayrec.data.findings import Findings
from rayrec.errors import UserError
from tests.commands import cli
from tests.helpers import train
from tests.tasks.click.joined_shop import SETTINGS, arrays, prepared, saved

FEATURES = {"dense": {"columns": "number", "scale": "none"}, "fields": {"day": {"ids": "vocabulary"}}, "time": "at"}


def log(unit, start="2024-03-01", num_rows=1000):
    """Five days of clicks in random order, with times that are cut to `unit`."""
    random = np.random.default_rng(0)
    at = pd.Series(pd.Timestamp(start) + pd.to_timedelta(random.integers(0, 5 * 86400, num_rows), "s")).dt.floor(unit)
    labels = random.integers(0, 2, num_rows)
    return pd.DataFrame({"label": labels, "number": np.arange(num_rows), "at": at, "day": at.dt.day})


def settings_for(frame, folder, holdout):
    return SETTINGS | {"features": FEATURES, "data.train": saved(frame, folder / "log.parquet"), "data.valid": holdout}


def numbers(plan, key):
    return arrays(plan, key)["dense"][:, 0].tolist()


@pytest.mark.parametrize(("unit", "span"), [("D", "1d"), ("h", "1d"), ("s", "12h"), ("h", "1h"), ("D", "2d")])
def test_the_rows_within_the_span_before_the_last_are_held_out(tmp_path, unit, span):
    frame = log(unit)
    plan = prepared(settings_for(frame, tmp_path, f"last:{span}"), tmp_path)
    is_late = frame["at"] > frame["at"].max() - pd.Timedelta(span.replace("d", "D"))
    assert numbers(plan, "valid") == frame.number[is_late].tolist()
    assert numbers(plan, "train") == frame.number[~is_late].tolist()
    assert len(plan.task.fitted_state["day"]) == frame.day[~is_late].nunique()
    reported = Findings.of(plan.task.fitted_state).reported()
    assert reported == {"held_out_from": {"valid": frame["at"][is_late].min().isoformat()}}


def test_a_percentage_takes_the_latest_rows_and_keeps_equal_times_together(tmp_path):
    frame = log("s").drop_duplicates("at")[:900]
    plan = prepared(settings_for(frame, tmp_path, "last:10%"), tmp_path)
    assert numbers(plan, "valid") == sorted(frame.nlargest(90, "at").number)
    frame = log("D")
    plan = prepared(settings_for(frame, tmp_path, "last:1%"), tmp_path)
    assert numbers(plan, "valid") == frame.number[frame.day == 5].tolist()


def test_the_histogram_is_bounded_and_does_not_depend_on_the_chunks(monkeypatch):
    monkeypatch.setattr(cutoff, "MAX_BINS", 500)
    times = 1.7e9 + np.random.default_rng(0).random(20_000) * 5 * 86400
    assert len(TimeHistogram.of(times)) <= 500
    found = {}
    for text in ("last:10%", "last:1d"):
        ways = [[times], np.array_split(times, 70), np.array_split(np.sort(times), 9)]
        (found[text],) = {cutoff_of(Holdout.of([text]), map(TimeHistogram.of, parts), "log") for parts in ways}
    assert (times >= found["last:10%"]).mean() == pytest.approx(0.1, abs=1 / 250)
    np.testing.assert_array_equal(times >= found["last:1d"], times > times.max() - 86400)


def test_only_the_rows_that_pass_the_filter_decide_the_cutoff(tmp_path):
    frame = log("D")
    plan = prepared(settings_for(frame, tmp_path, "last:1d") | {"data.where": "day < 4"}, tmp_path)
    assert numbers(plan, "valid") == frame.number[frame.day == 3].tolist()
    assert numbers(plan, "train") == frame.number[frame.day < 3].tolist()


def test_each_source_of_a_mix_has_its_own_cutoff(tmp_path):
    frames = {"web": log("D"), "app": log("D", start="2024-03-11")}
    sources = {
        name: {"train": saved(frame, tmp_path / f"{name}.parquet"), "valid": "last:1d"}
        for name, frame in frames.items()
    }
    plan = prepared(SETTINGS | {"features": FEATURES, "data.sources": sources}, tmp_path)
    for name, frame in frames.items():
        assert numbers(plan, f"valid/{name}") == frame.number[frame.day == frame.day.max()].tolist()
        assert numbers(plan, f"train/{name}") == frame.number[frame.day < frame.day.max()].tolist()


def test_a_cached_and_resumed_run_is_that_of_the_reported_cutoff(tmp_path, capsys):
    settings = settings_for(log("h"), tmp_path, "last:1d") | {"cache.dir": str(tmp_path / "cache"), "train.epochs": 3}
    train(settings, run__dir=str(tmp_path / "last"), train__max_steps=5)
    assert "Held out for valid: the rows from 2024-03-05T00:00:00 (UTC) on." in capsys.readouterr().err
    resumed = train(settings, run__dir=str(tmp_path / "last"))
    fixed = train(settings, run__dir=str(tmp_path / "after"), data__valid="after:2024-03-05T00:00:00", cache__use=False)
    assert resumed["resumed_from"] == 5
    assert resumed["held_out_from"] == {"valid": "2024-03-05T00:00:00"}
    assert resumed["digest"] == fixed["digest"]


def test_a_holdout_needs_times_and_must_leave_rows(tmp_path):
    settings = settings_for(log("D"), tmp_path, "last:5d")
    with pytest.raises(UserError, match=r"leaves nothing .* from 2024-03-01T00:00:00 to 2024-03-05T00:00:00"):
        prepared(settings, tmp_path)
    with pytest.raises(UserError, match=r"needs features.time"):
        load_config(settings | {"features": FEATURES | {"time": None}})
    (tmp_path / "config.yaml").write_text(json.dumps(settings))
    assert "leaves nothing" in cli("check", tmp_path / "config.yaml", code=2)
    assert "the rows from 2024-03-04T00:00:00 (UTC) on" in cli("check", tmp_path / "config.yaml", "data.valid=last:2d")


@pytest.mark.parametrize("start", [14_102_050, 20_240_290, 2_024_030_050])
@pytest.mark.parametrize("holdout", ["last:40%", "after:{cut}"])
def test_a_counter_keeps_its_order_where_a_whole_chunk_of_it_spells_dates(tmp_path, start, holdout):
    frame = log("s", num_rows=100).assign(at=start + np.arange(100))
    settings = settings_for(frame, tmp_path, holdout.format(cut=start + 60))
    pq.write_table(pa.Table.from_pandas(frame), settings["data.train"], row_group_size=10)
    plan = prepared(settings | {"data.order": "streamed"}, tmp_path)
    assert (numbers(plan, "train"), numbers(plan, "valid")) == (list(range(60)), list(range(60, 100)))


def test_hours_of_2020_stay_hours_where_a_whole_chunk_of_them_spells_days(tmp_path):
    hours = pd.date_range("2020-03-10", periods=120, freq="h")
    frame = log("s", num_rows=120).assign(at=hours.strftime("%y%m%d%H").astype(int))
    settings = settings_for(frame, tmp_path, "after:2020-03-12")
    with pq.ParquetWriter(settings["data.train"], pa.Schema.from_pandas(frame)) as writer:
        for start, stop in [(0, 12), (12, 72), (72, 120)]:
            writer.write_table(pa.Table.from_pandas(frame[start:stop]))
    assert numbers(prepared(settings, tmp_path), "valid") == list(range(48, 120))


def test_filtered_sources_of_one_file_may_hold_out_their_last_day_if_it_is_the_same(tmp_path):
    frame = log("D")

    def mixed(**filters):
        path = saved(frame, tmp_path / "log.parquet")
        sources = {name: {"train": path, "where": where, "valid": "last:1d"} for name, where in filters.items()}
        return prepared(SETTINGS | {"features": FEATURES, "data.sources": sources}, tmp_path)

    plan = mixed(low="number < 500", high="number >= 500")
    assert numbers(plan, "valid/low") + numbers(plan, "valid/high") == frame.number[frame.day == 5].tolist()
    with pytest.raises(UserError, match=r"would train on those rows\. Give both the same after:"):
        mixed(early="day < 5", whole="day > 0")
