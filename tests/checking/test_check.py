import re
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import typer

import rayrec
from rayrec.checking.check import check_config
from rayrec.cli.drafting import check
from rayrec.config.loading import load_config, to_yaml
from rayrec.distributed.process_group import ProcessGroup
from rayrec.errors import UserError
from rayrec.inspection import sampling
from rayrec.optim.dense import DenseParameters
from rayrec.runtime.network import build_network
from rayrec.tasks.click.drafting.estimates import LeakTest
from rayrec.tasks.seq2seq import check as text_checks
from tests.tasks.click.test_drafting import log, only, save

FEATURES = {"label": "y", "dense": {"columns": ["real"]}, "fields": {"article": {"rows": 500}}}
NAMES = ("y", "real", "article")


def checked(train, overrides=None, features=FEATURES):
    return check_config(load_config({"features": features, "data.train": train and str(train)}, overrides or {}))


def cells(report, section, name):
    rows = next(rows for title, rows in report.sections.items() if title.startswith(section))
    return next(row[1:] for row in rows if row[0] == name)


def number(text):
    return float(re.sub(r"[^\d.]", "", text))


def test_the_figures_match_a_plain_count(tmp_path):
    train, valid = only(log(600), *NAMES), only(log(2000), *NAMES)
    report = checked(save(tmp_path / "t.csv", train), {"data.valid": str(save(tmp_path / "v.csv", valid))})
    assert number(cells(report, "Features", "real")[0]) == pytest.approx(train["real"].count("") / 6, abs=0.06)
    known = sorted(set(train["article"]))
    encoder = load_config({"features": FEATURES}).build_task().inputs.encoder("predict")
    rows = encoder.encode(pa.table({"article": known, "real": [0.0] * len(known)}))[0]["ids"][:, 0]
    colliding = sum(count for count in Counter(rows.tolist()).values() if count > 1) / len(known)
    unseen = np.mean([each not in known for each in valid["article"]])
    expected = [0, len(known), 500, 100 * colliding, 100 * unseen]
    assert list(map(number, cells(report, "Features", "article"))) == pytest.approx(expected, abs=0.06)
    assert any("share a table row" in text for text in report.warnings) and not report.errors


def test_unseen_ids_in_a_held_out_part_and_in_mixed_sources(tmp_path):
    web = {"y": [0, 1] * 50, "article": [*range(10)] * 9 + [*range(5, 15)], "t": [1] * 90 + [2] * 10}
    sources = {
        "web": {"train": str(save(tmp_path / "web.csv", web)), "valid": "after:2"},
        "app": {
            "train": str(save(tmp_path / "app.csv", {"y": [0, 1], "product": [10, 11]})),
            "valid": str(save(tmp_path / "later.csv", {"y": [0, 1, 0, 1], "product": [0, 1, 11, 99]})),
            "rename": {"article": "product"},
        },
    }
    report = checked(None, {"data.sources": sources}, {"label": "y", "time": "t", "fields": {"article": {}}})
    unseen = dict(zip(cells(report, "Features", "")[4:], cells(report, "Features", "article")[4:], strict=True))
    assert unseen == {"unseen in valid/web": "30%", "unseen in valid/app": "25%"}
    assert checked(
        tmp_path / "web.csv", {"data.valid": "after:3"}, {"label": "y", "time": "t", "fields.article": {}}
    ).errors


def test_every_kind_of_field(tmp_path):
    fields = {
        "article": {"ids": "vocabulary", "min_count": 12},
        "recent": {"holds": "history", "separator": " ", "table": "article"},
        "even": {"ids": "integer", "rows": 200},
        "binned": {"columns": "dwell", "ids": "buckets", "quantiles": 4},
        "pair": {"cross": ["town", "even"], "rows": 100_000},
        "token": {"ids": "dynamic"},
    }
    columns = log()
    report = checked(save(tmp_path / "log.csv", columns), features={"label": "y", "fields": fields})
    assert number(cells(report, "Features", "pair")[1]) == len(set(zip(columns["town"], columns["even"], strict=True)))
    # A candidate's own count decides whether it has a row. Histories count only for ids that are never candidates.
    counts = dict(Counter(" ".join(columns["recent"]).split())) | dict(Counter(map(str, columns["article"])))
    assert number(cells(report, "Features", "article")[1]) == sum(count >= 12 for count in counts.values())
    assert number(cells(report, "Features", "recent")[0]) == pytest.approx(columns["recent"].count("") / 30, abs=0.06)
    assert cells(report, "Leaks", "train") == ["y", "dwell (AUC 1.000)"]


def test_a_shared_vocabulary_is_counted_as_a_run_fits_it(tmp_path):
    """Histories name the rare candidate often, which gives it no row, and also an item that is never a candidate."""
    columns = {"y": [0, 1] * 5, "article": ["usual"] * 9 + ["rare"], "recent": ["rare old"] * 10}
    fields = {
        "article": {"ids": "vocabulary", "min_count": 3},
        "recent": {"holds": "history", "separator": " ", "table": "article"},
    }
    data = {"data.valid": str(save(tmp_path / "v.csv", {name: cells[-4:] for name, cells in columns.items()}))}
    report = checked(save(tmp_path / "t.csv", columns), data, {"label": "y", "fields": fields})
    assert cells(report, "Features", "article")[1:] == ["2", "learned", "", "25%"]


def test_files_that_differ_are_reported_and_the_rest_is_checked(tmp_path):
    columns = log(200)
    for name in "abc":
        pq.write_table(
            pa.table({"y": columns["y"], "real": columns["dwell"], "article": columns["article"]}), tmp_path / name
        )
    odd = {"y": columns["y"], "real": columns["dwell"], "article": columns["town"], "extra": columns["even"]}
    pq.write_table(pa.table(odd), tmp_path / "d")
    save(tmp_path / "e", only(columns, "y", "real"))
    (tmp_path / "f").write_bytes((tmp_path / "a").read_bytes()[:-20])
    report = checked(tmp_path)
    assert any("/d adds extra; stores article as text, not int64" in text for text in report.warnings)
    assert any("/e is text, not parquet; lacks article" in text for text in report.warnings)
    first, second = report.error_lines()
    assert "/e has no column article" in first and "/f cannot be read" in second
    assert cells(report, "Sample", "train")[0].startswith("800 of ")


def test_bad_rows_and_exit_codes(tmp_path, capsys):
    columns = only(log(), *NAMES)
    columns["real"][6] = columns["real"][2000] = "1,5"
    path = save(tmp_path / "log.csv", columns)
    config = tmp_path / "c.yaml"
    config.write_text(to_yaml({"features": FEATURES, "data": {"train": str(path), "valid": "random:10%"}}))
    with pytest.raises(UserError, match="log.csv, line 8, column real: '1,5' is not .* 2 bad rows"):
        check(str(config))
    assert "Memory for each worker" in capsys.readouterr().out
    check(str(config), ["data.max_bad_rows=2"])
    with pytest.raises(typer.Exit) as stop:
        check(str(config), ["data.max_bad_rows=2"], strict=True)
    assert stop.value.exit_code == 1


def test_work_is_bounded_and_the_whole_is_estimated(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "SAMPLE_BYTES", 2**17)
    random = np.random.default_rng(0)
    ids = random.integers(10_000, 50_000, (200, 500))
    for at, own in enumerate(ids):
        save(tmp_path / f"{at:03}.csv", {"y": random.integers(0, 2, 500), "article": own})
    report = checked(tmp_path, {"data.valid": "random:10%"}, {"label": "y", "fields": {"article": {}}})
    assert re.fullmatch(r"1\d,\d+ of about 100,000 rows, from .*3\d of 200 files", cells(report, "Sample", "train")[0])
    _, distinct, _, _, unseen = map(number, cells(report, "Features", "article"))
    assert distinct == pytest.approx(len(np.unique(ids)), rel=0.3)
    assert 3 < unseen < 25  # it is e^-2.25, or 11%; in the sample alone, 70%


def test_leaks_are_found_without_false_alarms():
    random = np.random.default_rng(0)
    for rows in [4, 10, 50, 100, 1000] * 40:
        labels = random.random(rows) < random.choice([0.05, 0.5])
        unique, copies = random.permutation(rows), random.choice([1, 5])
        test = LeakTest(np.tile(labels, copies), np.tile(unique, copies))
        for keys in (unique, unique % 2, unique % 10, unique * 0):
            assert not test.of_ids(np.tile(keys, copies)) and not test.of_numbers(np.tile(keys * 1.0, copies))
    test = LeakTest(labels := random.random(2000) < 0.1, unique := np.arange(2000))
    assert test.of_ids(labels * (unique + 1))  # an order's id, present only after a click
    assert test.of_numbers(np.where(labels, random.normal(size=2000), np.nan))
    assert test.of_numbers(labels * -6 + random.normal(size=2000))
    assert not test.of_numbers(labels + random.normal(size=2000))


@pytest.mark.parametrize(("sparse", "dense"), [("adam", "lamb"), ("rowwise_adagrad", "adam"), ("sgd", "sgd")])
def test_memory_is_what_a_run_allocates(sparse, dense):
    overrides = {"embeddings.optimizer.name": sparse, "optimizer.name": dense, "model.top_mlp": [1024, 1024]}
    config = load_config("demo", overrides | {"data.train": "synthetic:1000", "data.valid": None})
    report, network = check_config(config), build_network(config, config.build_task(), ProcessGroup())
    weights, *state = (array.nbytes for array in network.tables.collections["ids"].shard.store.arrays.values())
    flat = DenseParameters(network.model, config.optimizer, torch.device("cpu"), 1)
    expected = [weights, sum(state), 3 * flat.message.nbytes + sum(each.nbytes for each in flat.state().values())]
    found = [number(cells(report, "Memory", name)[0]) for name in ("tables", "optimizer state", "dense part")]
    assert found == pytest.approx([each / 2**20 for each in expected], abs=0.06)
    shared = check_config(load_config(config, {"cluster.workers": 4}))
    assert number(cells(shared, "Memory", "tables")[0]) == pytest.approx(weights / 2**22, abs=0.06)


WIDE = {
    "many fields": {"features.sparse.columns": "C1..C200", "model.top_mlp": 8, "train.batch_size": 2048},
    "wide layers": {"model.top_mlp": [4096, 4096], "train.batch_size": 16},
}


@pytest.mark.parametrize("name", WIDE)
def test_memory_covers_the_peak_of_a_wide_model(name, tmp_path):
    """The growth of this process's peak, so the libraries that it has loaded do not count."""
    settings = {"data.train": "synthetic:4096", "data.valid": None, "features.sparse.rows": 100, "train.max_steps": 2}
    settings |= {"cluster.threads": 1, "run.tensorboard": False}
    rayrec.train("demo", settings | {"run.dir": tmp_path / "warm"}, local=True)
    status, reset = Path("/proc/self/status"), Path("/proc/self/clear_refs")

    def peak_mib():
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 2**10

    try:
        reset.write_text("5")
    except OSError:
        pytest.skip("this system cannot reset a process's peak memory")
    before = peak_mib()
    rayrec.train("demo", settings | WIDE[name] | {"run.dir": tmp_path / "run"}, local=True)
    growth, report = peak_mib() - before, check_config(load_config("demo", settings | WIDE[name]))
    parts = ("tables", "dense part", "checkpoint", "step", "blocks")
    assert growth < sum(number(cells(report, "Memory", part)[0]) for part in parts) < 1000


def test_validation_files_are_left_out_of_training_as_in_a_run(tmp_path):
    (tmp_path / "days").mkdir()
    save(tmp_path / "days" / "1.csv", only(log(600), *NAMES))
    last = {"data.valid": str(save(tmp_path / "days" / "2.csv", only(log(200), *NAMES)))}
    report = checked(tmp_path / "days", last)
    assert cells(report, "Sample", "train") == ["all 600 rows of 1 file"] and "2.csv." in str(report)
    assert not report.errors and not any("flatter" in text for text in report.warnings)
    allowed = checked(tmp_path / "days", last | {"data.overlap": "allow"})
    assert any("2.csv is trained on too" in text for text in allowed.warnings)
    assert "no rows besides" in checked(last["data.valid"], last).errors[0]


def test_huge_tables_are_not_allocated():
    report = check_config(load_config("demo", {"features.sparse.rows": 2 * 10**9, "data.train": "synthetic:1000"}))
    assert any("this machine has" in text for text in report.warnings)


def test_sessions_and_sentences(tmp_path, monkeypatch):
    (tmp_path / "sessions.txt").write_text("1 2 3\n2 3\n4 1 2 5\n")
    report = check_config(load_config("diginetica-fast", {"data.train": str(tmp_path / "sessions.txt")}))
    assert cells(report, "Sample", "train") == ["all 3 rows of 1 file"] and not report.errors
    events = {"session_id": [1, 1, 2], "item_id": [4, 5, 4], "time": ["2026-01-01", "soon", "2026-01-02"]}
    report = check_config(load_config("diginetica-srgnn", {"data.train": str(save(tmp_path / "events.csv", events))}))
    assert "line 3, column time" in report.errors[0]
    for name, text in {"a.en": "one\ntwo\n", "a.de": "eins\nzwei\n", "b.en": "one\ntwo\n", "b.de": "eins\n"}.items():
        (tmp_path / name).write_text(text)
    config = load_config("multi30k", {"data.train": str(tmp_path / "a"), "data.valid": str(tmp_path / "b")})
    report = check_config(config)
    assert cells(report, "Sample", "train")[0].startswith("all 2 rows") and "b.de" in report.errors[0]
    weights = sum(each.numel() for each in config.build_task().build_model().parameters())
    assert cells(report, "Memory", "dense part")[1].startswith(f"{weights:,} weights")
    monkeypatch.setattr(text_checks, "_MAX_SENTENCE_BYTES", 4)
    assert cells(check_config(config), "Sample", "train")[0].startswith("not read")
