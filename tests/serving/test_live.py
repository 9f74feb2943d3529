import gc
import os
import shutil
import sys
import tempfile
import threading
import weakref
from pathlib import Path

import numpy as np
import psutil
import pytest
import safetensors.numpy

from rayrec import UserError, plugins
from rayrec.checkpoints.manifest import checksum, read_manifest, write_manifest
from rayrec.serving import copies, held_model, live, pacing
from rayrec.serving.live import LiveService
from rayrec.storage import Location
from tests.helpers import ROOT, SMALL, scores, table, train, wait_for

ROWS = table(20, seed=5).drop_columns("label")
SESSION_MODEL = ROOT / "tests" / "stored" / "format-3" / "causal"


@pytest.fixture(scope="module")
def runs(logs, tmp_path_factory):
    """Two click models of the same shape."""
    folder = tmp_path_factory.mktemp("runs")
    for seed in (0, 1):
        train(SMALL, data__train=str(logs / "train"), run__dir=folder / str(seed), train__max_steps=3, seed=seed)
    return folder / "0", folder / "1"


@pytest.fixture(scope="module")
def expected(runs):
    first, second = (scores(run, ROWS) for run in runs)
    assert np.abs(first - second).max() > 1e-3
    return first, second


@pytest.fixture
def link(runs, tmp_path):
    (tmp_path / "production").symlink_to(runs[0])
    return tmp_path / "production"


@pytest.fixture
def mapping(monkeypatch, tmp_path):
    """Makes every model count as large. Gives a function that lists the copies."""
    monkeypatch.setattr(held_model, "MAPPED_FROM_BYTES", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return lambda: list(tmp_path.glob("tmp/rayrec-models-*/*"))


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setattr(pacing, "_REST_SECONDS", 0)
    servers = []

    def start(*names, **options):
        reports = []
        servers.append(LiveService(*names, report=reports.append, **options))
        servers[-1].reports = reports
        return servers[-1]

    yield start
    for server in servers:
        server.stop()
    gc.unfreeze()


def point(link, target):
    link.with_suffix(".new").symlink_to(target)
    link.with_suffix(".new").replace(link)


def settle(server):
    for _ in range(3):
        server.check()


def assert_gives(service, wanted):
    (answer,) = service.predict([{"rows": ROWS.to_pylist()}])
    np.testing.assert_allclose(answer["score"], wanted, atol=1e-6)


def largest_table(model):
    listed = read_manifest(Location.of(model))["files"]
    files = [name for name, entry in listed.items() if entry["of"] not in ("dense", "profile")]
    return max((model / name for name in files if "learned" not in name), key=lambda file: file.stat().st_size)


def dense_file(model):
    return next(model.glob("dense*"))


def cut(file):
    os.truncate(file, file.stat().st_size // 2)


def flip(file):
    """Change one bit, and neither the size nor the time of modification."""
    before = file.stat()
    content = bytearray(file.read_bytes())
    content[-40] ^= 1
    file.write_bytes(content)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def poison(file):
    """Store one NaN, under a checksum that fits."""
    arrays = {name: array.copy() for name, array in safetensors.numpy.load(file.read_bytes()).items()}
    next(array for array in arrays.values() if array.dtype == np.float32).reshape(-1)[-1] = np.nan
    file.write_bytes(safetensors.numpy.save(arrays))
    manifest = read_manifest(Location.of(file.parent))
    manifest["files"][file.name]["checksum"] = checksum(file.read_bytes())
    write_manifest(Location.of(file.parent), manifest)


def test_a_link_is_followed_forward_and_back_by_a_thread(serve, link, runs, expected):
    server = serve(link, poll_seconds=0.01)
    first_version = server.current.version
    server.start()
    for number, swaps in ((1, 1), (0, 2)):
        point(link, runs[number])
        wait_for(lambda swaps=swaps: len(server.reports) == swaps)
        assert_gives(server.current, expected[number])
    server.stop()
    assert (server.current.version, server.num_swaps, server.num_refusals) == (first_version, 2, 0)
    assert first_version in server.reports[0] and str(runs[1]) in server.reports[0]
    assert "rayrec-swaps" not in [thread.name for thread in threading.enumerate()]


DAMAGE = {
    "a cut table": (lambda model: cut(largest_table(model)), "is damaged"),
    "a flipped bit in a table": (lambda model: flip(largest_table(model)), "is damaged"),
    "a flipped bit in the dense part": (lambda model: flip(dense_file(model)), "is damaged"),
    "a missing shard": (lambda model: largest_table(model).unlink(), "is missing"),
    "a cut profile": (lambda model: cut(model / "profile.json"), "is damaged"),
    "a missing profile": (lambda model: (model / "profile.json").unlink(), "is missing"),
    "a cut manifest": (lambda model: cut(model / "manifest.json"), "missing or damaged"),
    "no manifest": (lambda model: (model / "manifest.json").unlink(), "holds no model"),
    "a dangling link": (shutil.rmtree, "does not exist"),
    "NaN in a table": (lambda model: poison(largest_table(model)), "NaN"),
    "NaN in the dense part": (lambda model: poison(dense_file(model)), "NaN"),
}


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_model_is_reported_once_and_taken_when_whole(
    serve, link, runs, expected, tmp_path, kind, is_mapped, request, monkeypatch
):
    list_copies = request.getfixturevalue("mapping") if is_mapped else list
    damage, words = DAMAGE[kind]
    server, model = serve(link), tmp_path / "new"
    shutil.copytree(runs[1] / "model", model)
    damage(model)
    point(link, model)
    with monkeypatch.context() as patch:
        patch.setattr(live, "_FIRST_RETRY_SECONDS", 0)
        settle(server)
    (report,) = server.reports
    assert words in report and str(model) in report and "rayrec-models" not in report
    assert (server.num_swaps, server.num_refusals, len(list_copies())) == (0, 1, is_mapped)
    assert_gives(server.current, expected[0])
    with pytest.raises(UserError, match=words):
        serve(link)

    shutil.copytree(runs[1] / "model", model, dirs_exist_ok=True)
    server.check()
    assert_gives(server.current, expected[1])


def test_a_large_model_is_served_with_its_profile(serve, link, mapping):
    server = serve(link)
    assert len(mapping()) == 1
    server.current.predict([{"rows": ROWS.to_pylist()}])
    assert server.current.window.figures()["rows"] == len(ROWS)


def test_a_repair_is_noticed_at_once_though_sizes_and_times_stay(serve, link, runs, expected, tmp_path):
    server, model = serve(link), shutil.copytree(runs[1] / "model", tmp_path / "new")
    flip(largest_table(model))
    point(link, model)
    settle(server)
    flip(largest_table(model))
    server.check()
    assert_gives(server.current, expected[1])


def test_a_slow_copy_is_reported_once_and_a_short_gap_not_at_all(serve, link, runs, expected, tmp_path):
    server = serve(link)
    link.unlink()
    server.check()
    point(link, runs[0])
    settle(server)
    assert server.reports == []

    point(link, tmp_path / "new")
    settle(server)
    (tmp_path / "new").mkdir()
    for file in sorted((runs[1] / "model").iterdir(), key=lambda file: file.name != "manifest.json"):
        for content in (b"", file.read_bytes()):
            assert server.num_swaps == 0 or "safetensors" not in file.name
            (tmp_path / "new" / file.name).write_bytes(content)
            settle(server)
    assert server.num_refusals == 1
    assert_gives(server.current, expected[1])


def test_another_task_is_refused(serve, link, expected):
    server = serve(link)
    point(link, SESSION_MODEL)
    settle(server)
    assert (server.num_refusals, "a session model" in server.reports[0]) == (1, True)
    assert_gives(server.current, expected[0])


def test_no_code_is_run_but_what_was_named_at_the_start(serve, link, logs, tmp_path):
    marker, code = tmp_path / "ran", tmp_path / "mine.py"
    settings = {key: value for key, value in SMALL.items() if key != "model"}
    settings |= {"data.train": str(logs / "train"), "code": str(code), "model.name": "gated", "train.max_steps": 1}
    first_text = (ROOT / "examples" / "own_code.py").read_text() + f"\nopen({str(marker)!r}, 'w').close()\n"
    for name, text in {"edited": first_text + "EDITED = True\n", "first": first_text}.items():
        code.write_text(text)
        train(settings, run__dir=tmp_path / name)
    with_code = serve(link, code=[str(code)])
    marker.unlink()
    code.write_text(first_text + "EDITED = True\n")
    for name in ("first", "edited"):
        point(link, tmp_path / name)
        settle(with_code)
    assert (with_code.num_swaps, with_code.num_refusals, "other code" in with_code.reports[1]) == (1, 1, True)

    plugins.registry.models.clear()
    point(link, SESSION_MODEL.parents[1] / "format-2" / "hashed")
    without_code = serve(link)
    point(link, tmp_path / "edited")
    settle(without_code)
    assert (without_code.num_swaps, "--code" in without_code.reports[0], marker.exists()) == (0, True, False)


@pytest.mark.parametrize("is_mapped", [False, True])
def test_a_link_that_moves_in_mid_load_gives_one_whole_model(
    serve, link, runs, expected, monkeypatch, is_mapped, request
):
    if is_mapped:
        request.getfixturevalue("mapping")
    server = serve(link)
    point(link, runs[1])
    open_model = held_model.open_model

    def move_and_open(*arguments):
        point(link, runs[0])
        return open_model(*arguments)

    monkeypatch.setattr(held_model, "open_model", move_and_open)
    server.check()
    assert_gives(server.current, expected[1])
    server.check()
    assert_gives(server.current, expected[0])


def test_files_that_are_overwritten_in_place_do_not_reach_a_mapped_model(serve, runs, expected, mapping, tmp_path):
    model = shutil.copytree(runs[0] / "model", tmp_path / "model")
    server = serve(model)
    for file in model.glob("*.safetensors"):
        os.truncate(file, 0)
    assert_gives(server.current, expected[0])
    for file in (runs[1] / "model").glob("*.safetensors"):
        shutil.copyfile(file, model / file.name)
    settle(server)
    assert_gives(server.current, expected[0])
    shutil.copytree(runs[1] / "model", model, dirs_exist_ok=True)
    server.check()
    assert_gives(server.current, expected[1])


def test_a_request_keeps_its_model_and_then_nothing_is_left(serve, link, runs, expected, mapping):
    def usage():
        return len(mapping()), Path("/proc/self/maps").read_text().count("rayrec-models"), psutil.Process().num_fds()

    gc.collect()
    server = serve(link)
    at_first = usage()
    under_way = server.current
    models = [weakref.ref(under_way.model)]
    for number in (1, 0, 1):
        point(link, runs[number])
        settle(server)
        models.append(weakref.ref(server.current.model))
    assert_gives(under_way, expected[0])
    del under_way
    server.check()
    assert [model() is None for model in models] == [True, True, True, False]
    assert usage() == at_first and at_first[1] > 0
    server.stop()
    assert mapping() == []


def test_servers_share_one_copy_of_a_uri_and_the_last_deletes_it(serve, runs, expected, mapping, s3, tmp_path):
    def upload(run):
        for file in sorted((run / "model").iterdir()):
            (s3 / "live" / file.name).write(file.read_bytes())

    upload(runs[0])
    left_by_a_killed_server = copies._root() / "0123"
    left_by_a_killed_server.mkdir()
    first, second = serve(str(s3 / "live")), serve(str(s3 / "live"))
    (shared,) = mapping()
    assert first.current.model.snapshot.folder == second.current.model.snapshot.folder == Location.of(shared)
    upload(runs[1])
    settle(first)
    assert_gives(first.current, expected[1])
    assert_gives(second.current, expected[0])
    assert len(mapping()) == 2
    settle(second)
    assert len(mapping()) == 1 and not shared.exists()


def test_a_full_disk_is_refused_until_there_is_room(serve, link, runs, expected, mapping, monkeypatch):
    server = serve(link)
    point(link, runs[1])
    monkeypatch.setattr(live, "_FIRST_RETRY_SECONDS", 0)
    with monkeypatch.context() as patch:
        full = shutil.disk_usage("/")._replace(free=10)
        patch.setattr(shutil, "disk_usage", lambda path: full)
        settle(server)
        assert_gives(serve(link, in_place=True).current, expected[1])
    assert (len(server.reports), "TMPDIR" in server.reports[0]) == (1, True)
    server.check()
    assert_gives(server.current, expected[1])


def test_short_turns_end_with_the_block_and_rest_in_between(monkeypatch):
    rests = []
    monkeypatch.setattr(pacing, "_TURN_SECONDS", 0)
    monkeypatch.setattr(pacing.time, "sleep", rests.append)
    with pacing.taking_short_turns():
        abs(1)
    assert rests and sys.getprofile() is None
