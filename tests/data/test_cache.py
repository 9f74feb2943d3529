import os
from pathlib import Path

import numpy as np
import pytest

import rayrec.training.preparation  # noqa: F401 (or modules that it loads would keep the first test's counting encoder)
from rayrec.data import blocks, source
from rayrec.data.cache import CachedInput
from rayrec.storage import Location
from tests.helpers import lines, train, weight_bytes, write


@pytest.fixture
def run(settings, tmp_path, monkeypatch):
    """Trains in a new folder. Returns what decides the run, and how many chunks were parsed for it."""
    parsed, encode_chunk = [], blocks.encode_chunk
    monkeypatch.setattr(blocks, "encode_chunk", lambda *arguments: (parsed.append(1), encode_chunk(*arguments))[1])
    settings |= {"cache": {"dir": str(tmp_path / "cache"), "use": True}, "data.valid": None}

    def call(**overrides):
        parsed.clear()
        result = train(settings, run__dir=tmp_path / f"run-{len(list(tmp_path.iterdir()))}", **overrides)
        return (result["digest"], result["rows"], weight_bytes(f"{result['run_dir']}/model")), len(parsed)

    return call


def cached_bytes(tmp_path):
    return sum(file.stat().st_size for file in (tmp_path / "cache").rglob("*") if file.is_file())


@pytest.mark.parametrize("name", ["rows.tsv", "rows.gz"])
def test_rows_are_encoded_once_and_batches_do_not_change(run, settings, tmp_path, name):
    settings |= {"data.train": str(write(tmp_path / name, [*lines(3000), "bad"])), "data.max_bad_rows": 1}
    uncached, parsed_twice = run(cache__use=False, train__epochs=2)
    assert run(cache__use="auto", train__epochs=2) == (uncached, parsed_twice / 2)
    assert run(train__epochs=2) == (uncached, 0)
    assert run(cache__use="auto", seed=1, optimizer__lr=0.1)[1] == 0


def test_one_epoch_fills_nothing_unasked(run, tmp_path):
    run(cache__use="auto")
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize(
    "change", [{"features__sparse__rows": 13}, {"features__dense__scale": "none"}, {"data__block_mb": 0.02}]
)
def test_a_changed_setting_misses(run, change):
    run()
    assert run(**change) == run(cache__use=False, **change)


@pytest.mark.parametrize("judged_by_content", [True, False])
def test_a_file_changed_with_its_size_and_time_kept_misses(run, settings, tmp_path, monkeypatch, judged_by_content):
    monkeypatch.setattr(source, "_HASHED_INPUT_BYTES", 2**28 * judged_by_content)
    path = settings["data.train"] = write(tmp_path / "rows.tsv", lines(1000))
    before, times = run(), path.stat()
    write(path, lines(1000)[::-1])
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert before != run() == run(cache__use=False)


@pytest.mark.parametrize(
    "harm", [lambda data: data[:-40], lambda data: data[:-500] + b"?" + data[-499:], lambda data: bytes(len(data))]
)
def test_a_damaged_entry_is_read_from_the_file_again(run, settings, tmp_path, harm):
    settings["data.train"] = str(write(tmp_path / "rows.gz", lines(1000)))
    expected = run()[0]
    (entry,) = (tmp_path / "cache").glob("*/*.rows")
    entry.write_bytes(harm(entry.read_bytes()))
    assert run()[0] == run()[0] == expected
    assert run()[1] == 0


def test_the_cap_drops_the_least_recently_used(run, tmp_path):
    foreign = write(Path(tmp_path, "cache", "0" * 32, "mine.txt"), [])
    run(features__sparse__rows=11)
    one = cached_bytes(tmp_path)
    for rows in (12, 11, 13):
        run(features__sparse__rows=rows, cache__max_gb=2.5 * one / 1e9)
        assert cached_bytes(tmp_path) <= 2.5 * one
    assert [run(features__sparse__rows=rows, cache__use="auto")[1] > 0 for rows in (11, 12, 13)] == [False, True, False]
    before = cached_bytes(tmp_path)
    run(features__sparse__rows=14, cache__max_gb=0.5 * one / 1e9)
    assert (cached_bytes(tmp_path), foreign.exists()) == (before, True)


def test_entries_are_private_also_in_a_folder_that_was_open(run, tmp_path):
    (tmp_path / "cache").mkdir(mode=0o755)
    run()
    for earlier in (tmp_path / "cache").iterdir():
        earlier.chmod(0o755)
    run(features__sparse__rows=13)
    assert {folder.stat().st_mode & 0o777 for folder in (tmp_path / "cache").iterdir()} == {0o700}


def test_the_next_run_deletes_a_dead_draft_but_not_one_that_is_being_written(run, tmp_path):
    run()
    folder = min((tmp_path / "cache").iterdir())
    part = 1, lambda: ({"label": np.zeros(1)}, [])
    writing = CachedInput(Location.of(folder), [], 1).parts(999, 1, lambda: iter([part]))
    next(writing)[1]()
    (live,) = folder.glob(".*")
    write(folder / ".7.rows.0123abcd", ["left by a killed process"])
    run(cache__use="auto", features__sparse__rows=13)
    assert list(folder.glob(".*")) == [live]
    writing.close()
