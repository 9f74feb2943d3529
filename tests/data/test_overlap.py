"""No file is trained on that also validates or tests, and none is read twice."""

import pytest

from rayrec.config.loading import load_config
from rayrec.errors import UserError
from rayrec.training.plan import Plan
from tests.helpers import SMALL, lines, train, write


@pytest.fixture(autouse=True)
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["a.tsv", "b.tsv", "valid/c.tsv"]):
        write(tmp_path / "logs" / name, lines(100, seed))
    (tmp_path / "soft").symlink_to(tmp_path / "logs" / "valid")
    (tmp_path / "hard.tsv").hardlink_to(tmp_path / "logs" / "valid" / "c.tsv")
    write(tmp_path / "files.list", ["logs/valid/c.tsv"])


def files_read(settings=SMALL, **data):
    inputs = Plan.of(load_config(settings, {"data": data})).inputs
    return {role: [file.location.name for file in source.files] for role, source in inputs.items()}


@pytest.mark.parametrize("role", ["valid", "test", "held_back"])
@pytest.mark.parametrize("name", ["logs/valid", "soft", "hard.tsv", "logs/*/c*", "files.list"])
def test_a_scored_file_is_not_trained_on_under_any_name(role, name):
    assert files_read(train="logs", **{role: name})["train"] == ["a.tsv", "b.tsv"]


def test_a_file_is_read_once():
    names = ["logs", "soft", "hard.tsv", "logs/a.tsv"]
    assert files_read(train=names)["train"] == ["a.tsv", "b.tsv", "c.tsv"]
    assert files_read(train="logs/a.tsv", valid=["soft", "hard.tsv"])["valid"] == ["c.tsv"]
    assert len(files_read(train=names, valid="soft", overlap="allow")["train"]) == 6


def test_nothing_left_is_refused():
    with pytest.raises(UserError, match=r"hard\.tsv is also in data\.valid\..*data\.overlap=allow"):
        files_read(train="hard.tsv", valid="soft")


def test_both_sides_of_a_held_out_part_lose_the_test_file():
    found = files_read(train=["soft", "logs"], valid="random:10%", test="hard.tsv")
    assert found["train"] == found["valid"] == ["a.tsv", "b.tsv"]


def test_one_source_does_not_train_on_what_another_validates():
    found = files_read(sources={"x": {"train": "logs"}, "y": {"train": "logs/a.tsv", "valid": "soft"}})
    assert (found["train/x"], found["train/y"]) == (["a.tsv", "b.tsv"], ["a.tsv"])
    held_out = {"train": "logs", "valid": "random:10%"}
    assert len(files_read(sources={"x": held_out, "y": held_out})["train/y"]) == 3
    with pytest.raises(UserError, match=r"data\.sources\.y\.train would train on those rows"):
        files_read(sources={"x": held_out, "y": {"train": "logs/b.tsv"}})


@pytest.mark.parametrize("role", ["valid", "held_back"])
def test_sessions_and_parallel_text(tmp_path, role):
    for name in ("one", "two"):
        write(tmp_path / "sessions" / name, ["1 2 3", "2 3"])
        for side in ("de", "en"):
            write(tmp_path / "text" / f"{name}.{side}", ["ein satz"])
    assert files_read({"task": "session"}, train="sessions", **{role: "sessions/two"})["train"] == ["one"]
    text = {"task": "seq2seq", "features": {"source": "de", "target": "en"}}
    assert files_read(text, train="text", **{role: "text/two"})["train"] == ["one.de", "one.en"]


@pytest.mark.parametrize("fields", [{}, {"known": {"columns": "C1", "ids": "vocabulary"}}])
def test_a_run_is_that_on_the_remaining_files(fields, capsys):
    settings = SMALL | {"data.valid": "logs/valid", "features.fields": fields}
    inside = train(settings, data__train="logs", run__dir="inside")
    assert "Left out of training" in capsys.readouterr().err
    apart = train(settings, data__train="logs/*.tsv", run__dir="apart")
    assert (inside["rows"]["trained"], inside["digest"]) == (200, apart["digest"])
