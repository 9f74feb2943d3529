"""The same run on any number of ranks and through any stop. tests/cluster does it with Ray and real kills."""

import json
import os
import signal
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

from rayrec import Interrupted, UserError
from rayrec.checkpoints.snapshot import Snapshot
from rayrec.config.loading import to_yaml
from rayrec.training import loop
from tests.helpers import command, lines, read_jsonl, scores, train, wait_for, weight_bytes, write

STEPS = {"train.max_steps": 100, "eval.keep": "last"}
TABLES = {
    "hashed": {"embeddings.optimizer.name": "adam", "embeddings.optimizer.lr": 0.01, "embeddings.replicate_below": 60},
    "dynamic": {"features.sparse.ids": "dynamic", "embeddings.min_count": 2, "embeddings.max_rows": 1500},
}


def checkpoint(settings, step):
    return Path(settings["run.dir"], "checkpoints", f"step-{step:09}")


def assert_same_run(found, expected, exactly):
    assert (found["digest"], found["steps"], found["rows"]) == (expected["digest"], expected["steps"], expected["rows"])
    if exactly:
        assert weight_bytes(f"{found['run_dir']}/model") == weight_bytes(f"{expected['run_dir']}/model") != {}
    else:
        assert np.abs(scores(found["run_dir"]) - scores(expected["run_dir"])).mean() < 2e-4
        assert found["metrics"] == pytest.approx(expected["metrics"], abs=1e-3)


@pytest.mark.parametrize("layout", ["uneven", "gzip", "one file"])
def test_any_number_of_ranks(ranks, settings, tmp_path, layout):
    if layout != "uneven":
        settings["data.train"] = str(write(tmp_path / ("a.gz" if layout == "gzip" else "a.tsv"), lines(3000)))
    alone = train(settings | STEPS, checkpoint={"at_start": True, "keep": 9})
    assert alone["epochs"] == 2
    assert np.abs(scores(checkpoint(settings, 0)) - scores(alone["run_dir"])).mean() > 0.02
    for size in (2, 3):
        assert_same_run(ranks.train(size, settings | STEPS, size == 3, run__dir=tmp_path / str(size)), alone, False)


def test_the_digest_sees_the_order_and_the_content(settings, tmp_path):
    changed = write(tmp_path / "changed.tsv", [*lines(3000)[:-1], lines(3000)[-1] + "f"])
    same = write(tmp_path / "same.tsv", lines(3000))
    runs = [(same, 0, True), (same, 1, True), (same, 0, False), (changed, 0, False)]
    digests = {
        train(settings, data__train=path, seed=seed, data__shuffle=shuffle, run__dir=tmp_path / str(at))["digest"]
        for at, (path, seed, shuffle) in enumerate(runs)
    }
    assert len(digests) == 4


@pytest.mark.parametrize("tables", TABLES)
@pytest.mark.parametrize("size", [1, 3])
def test_extending_gives_the_same_bits_with_dropout(ranks, settings, tmp_path, tables, size):
    settings |= STEPS | TABLES[tables] | {"model.dropout": 0.2}
    unbroken = ranks.train(size, settings, run__dir=tmp_path / "unbroken")
    for steps in (13, 47, 100):
        result = ranks.train(size, settings, train__max_steps=steps)
    assert result["resumed_from"] == 47
    assert_same_run(result, unbroken, exactly=True)


def test_bf16_resumes_to_the_same_bits_and_keeps_its_quality_on_two_ranks(ranks, settings, tmp_path):
    # The layers are wide enough for oneDNN's products. No row comes twice, as overfitting would magnify any rounding.
    settings |= {"data.train": "synthetic:8000:7", "data.valid": "synthetic:4000:8", "optimizer.lr": 0.002}
    settings |= {"train.max_steps": 30, "eval.keep": "last", "train.batch_size": 256, "model.top_mlp": [512, 32]}
    in_fp32 = train(settings, run__dir=tmp_path / "fp32")
    settings["train.precision"] = "bf16"
    unbroken = train(settings, run__dir=tmp_path / "unbroken")
    assert unbroken["metrics"]["auc"] > 0.55
    train(settings, train__max_steps=13)
    assert_same_run(train(settings), unbroken, exactly=True)
    for other in (in_fp32, ranks.train(2, settings, run__dir=tmp_path / "two")):
        assert other["digest"] == unbroken["digest"]
        assert other["metrics"]["auc"] == pytest.approx(unbroken["metrics"]["auc"], abs=5e-3)


@pytest.mark.parametrize("tables", TABLES)
def test_resizing(ranks, settings, tmp_path, tables):
    settings |= STEPS | TABLES[tables]
    for size, steps in ((3, 20), (1, 60), (2, 100)):
        result = ranks.train(size, settings, train__max_steps=steps)
    assert_same_run(result, train(settings, run__dir=tmp_path / "unbroken"), exactly=False)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("tables", TABLES)
@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        ("ids-001*.state*", flip_a_bit),
        ("dense.weights*", Path.unlink),
        ("manifest.json", flip_a_bit),
        ("manifest.json", Path.unlink),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(ranks, settings, tmp_path, tables, pattern, harm):
    settings |= STEPS | TABLES[tables] | {"checkpoint.every": 10, "train.max_steps": 40}
    ranks.train(2, settings, train__max_steps=30)
    harm(min(checkpoint(settings, 30).glob(pattern)))
    result = ranks.train(2, settings)
    assert result["resumed_from"] == 20
    assert_same_run(result, ranks.train(2, settings, run__dir=tmp_path / "unbroken"), exactly=True)


def test_damage_is_reported_and_never_ends_in_a_silent_restart(settings, capsys):
    train(settings, train__max_steps=20, checkpoint__every=10)
    for step in (10, 20):
        flip_a_bit(checkpoint(settings, step) / "dense.state.safetensors")
    with pytest.raises(UserError, match="Every checkpoint"):
        train(settings)
    assert "step 20 cannot be used" in capsys.readouterr().err


def test_a_crash_keeps_the_early_stopping_state_and_the_history(settings, tmp_path, monkeypatch):
    settings |= {"train.epochs": 30, "eval.every": 20, "eval.patience": 4, "checkpoint.every": 7, "train.log_every": 5}
    unbroken = train(settings, run__dir=tmp_path / "unbroken")
    write_snapshot = Snapshot.write

    def crash_near_the_end(folder, train_step, state):
        if state["step"] > unbroken["steps"] - 15:
            raise RuntimeError
        write_snapshot(folder, train_step, state)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(Snapshot, "write", crash_near_the_end)
        train(settings)
    assert_same_run(train(settings), unbroken, exactly=True)
    histories = [read_jsonl(tmp_path / name / "metrics.jsonl") for name in ("run", "unbroken")]
    assert [line | {"rows_per_second": 0} for line in histories[0]] == [
        line | {"rows_per_second": 0} for line in histories[1]
    ]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(settings, tmp_path, monkeypatch, number):
    digest_term = loop.digest_term
    with monkeypatch.context() as patch, pytest.raises(Interrupted, match="saved after step 12"):
        patch.setattr(
            loop,
            "digest_term",
            lambda rows, step: (step == 10 and os.kill(os.getpid(), number), digest_term(rows, step))[1],
        )
        train(settings)
    result = train(settings)
    assert result["resumed_from"] == 12
    assert_same_run(result, train(settings, run__dir=tmp_path / "unbroken"), exactly=True)


def test_repeating_a_finished_run_changes_nothing(settings):
    first = train(settings)
    weights, again = weight_bytes(f"{settings['run.dir']}/model"), train(settings)
    assert (again["metrics"], again["digest"], again["steps"]) == (first["metrics"], first["digest"], 47)
    assert weight_bytes(f"{settings['run.dir']}/model") == weights


def test_another_run_or_other_files_are_refused(settings, tmp_path):
    settings["data.train"] = str(write(tmp_path / "logs" / "a.tsv", lines(200)).parent)
    train(settings)
    with pytest.raises(UserError, match=r"different run(.|\n)*optimizer.lr: 0.01 there, 0.5 here"):
        train(settings, optimizer__lr=0.5)
    (tmp_path / "logs" / "a.tsv").touch()
    assert train(settings, train__epochs=2)["resumed_from"] == 4
    write(tmp_path / "logs" / "a.tsv", lines(200)[::-1])
    write(tmp_path / "logs" / "b.tsv", lines(1))
    with pytest.raises(UserError, match=r"a\.tsv has changed\n.*b\.tsv is new"):
        train(settings, train__epochs=3)


def test_a_newer_format_is_refused_as_such(settings):
    train(settings, train__max_steps=1)
    manifest = Path(settings["run.dir"], "model", "manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(UserError, match="format 99"):
        scores(settings["run.dir"])


def test_one_live_run_to_a_folder_and_a_takeover_after_a_kill(settings, tmp_path):
    settings |= {"train.max_steps": 600, "checkpoint.every": 1, "model.dropout": 0.1, "eval.keep": "last"}
    (tmp_path / "config.yaml").write_text(to_yaml(settings))
    with subprocess.Popen(command("train", tmp_path / "config.yaml", "--local"), stderr=subprocess.DEVNULL) as owner:
        wait_for(lambda: list(Path(settings["run.dir"]).glob("checkpoints/*/manifest.json")))
        owner.send_signal(signal.SIGSTOP)
        with pytest.raises(UserError, match=f"in use by a live run .process {owner.pid}"):
            train(settings)
        owner.send_signal(signal.SIGCONT)
        threading.Timer(0.2, owner.kill).start()
    result = train(settings, checkpoint__every=None)
    assert 0 < result["resumed_from"] < 600
    assert_same_run(result, train(settings, run__dir=tmp_path / "unbroken", checkpoint__every=None), exactly=True)
