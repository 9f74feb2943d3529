"""An owner is paused just before each change that it makes to its run folder, and wakes after a takeover."""

import fcntl
import json
import os
import re
import threading
from contextlib import suppress
from itertools import count

import pytest

from rayrec import UserError, storage
from rayrec.checkpoints import lock
from rayrec.checkpoints.fences import FolderLost
from rayrec.checkpoints.run_folder import RunFolder, find_model
from rayrec.checkpoints.snapshot import Snapshot
from rayrec.storage import Location, behind
from tests.helpers import train

CHANGES = ("open_output_stream", "copy_file", "move", "delete_file", "delete_dir")
SHORT = {
    "data.train": "synthetic:640",
    "data.valid": "synthetic:64:2",
    "eval.keep": "last",
    "checkpoint": {"every": 1, "keep": 1},
}


class Pauses:
    """Calls `meanwhile` before the change numbered `at`, which has by then passed every check."""

    def __init__(self, monkeypatch, root):
        self.root, self.seen, self.at, self.meanwhile = root, [], None, None
        self.counting = threading.Lock()  # several threads write a checkpoint
        file_system, pauses = storage._file_system, self

        class Watched:
            def __init__(self, real):
                self.real = real

            def __getattr__(self, name):
                return pauses.watched(name, getattr(self.real, name)) if name in CHANGES else getattr(self.real, name)

        monkeypatch.setattr(storage, "_file_system", lambda name: (Watched(file_system(name)[0]), file_system(name)[1]))
        for name in ("rename", "replace"):
            monkeypatch.setattr(os, name, self.watched(name, getattr(os, name)))

    def watched(self, name, change):
        def call(*paths, **options):
            meanwhile = None
            with self.counting:
                if self.meanwhile and self.root.path in str(paths[0]):
                    self.seen.append(f"{name} {str(paths[-1]).removeprefix(self.root.path)}")
                    if len(self.seen) - 1 == self.at:
                        meanwhile, self.meanwhile = self.meanwhile, None
            if meanwhile:
                with pytest.MonkeyPatch.context() as another_process:
                    another_process.setattr(storage, "_fences", [])
                    meanwhile()
            return change(*paths, **options)

        return call

    def arm(self, at, meanwhile):
        self.seen, self.at, self.meanwhile = [], at, meanwhile


@pytest.fixture(params=["disk", "s3"])
def root(request, tmp_path, monkeypatch):
    """A place for runs in which every owner looks dead, and none hears of a takeover from its heartbeat."""
    monkeypatch.setattr(lock, "SILENT_BEATS", 0)
    monkeypatch.setattr(lock, "BEAT_SECONDS", 3600)
    monkeypatch.setattr(fcntl, "flock", lambda file, operation: None)
    return request.getfixturevalue("s3") / tmp_path.name if request.param == "s3" else Location.of(tmp_path)


def stored_work(folder):
    """The manifests of the model and of each checkpoint that counts, once all their files have been checked."""
    snapshots = [find_model(folder), *map(Snapshot.open, RunFolder(folder).checkpoints().values())]
    for snapshot in snapshots:
        for name in snapshot.manifest["files"]:
            snapshot.read_file(name)
    return [(snapshot.folder, snapshot.manifest) for snapshot in snapshots]


def pauses_to_try(changes, root):
    """On S3 each takes seconds, so unless RAYREC_EVERY_PAUSE is set, there it is the last change of each main kind."""
    if root.is_local or os.environ.get("RAYREC_EVERY_PAUSE"):
        return range(len(changes))
    kinds = {re.sub(r"[\w-]+\.\w+\.safetensors|\d", "", change): at for at, change in enumerate(changes)}
    return [at for kind, at in kinds.items() if re.search(r"checkpoints|model|run\.json", kind)]


def test_an_owner_that_wakes_harms_nothing_of_its_successor(root, settings, monkeypatch):
    pauses, settings = Pauses(monkeypatch, root), settings | SHORT
    pauses.arm(None, pytest.fail)
    train(settings, run__dir=str(root / "counted"), train__max_steps=2)
    tried = pauses_to_try(pauses.seen, root)
    assert len(tried) >= 7
    for at in tried:
        folder, left = root / f"paused-{at}", []

        def take_over(folder=folder, left=left):
            train(settings, run__dir=str(folder), train__max_steps=3)
            left.extend(stored_work(folder))

        pauses.arm(at, take_over)
        try:  # after its last change, it has no occasion to notice
            train(settings, run__dir=str(folder), train__max_steps=2)
        except UserError as error:
            assert re.search("took over|has just started", str(error)), pauses.seen[-1]
        assert [manifest["state"]["step"] for _, manifest in left] == [3, 3], pauses.seen[-1]
        assert stored_work(folder) == left, pauses.seen[-1]
        assert RunFolder(folder).identity.read_json()["config"]["train"]["max_steps"] == 3
        if root.is_local:
            assert (folder / "result.json").read_json()["steps"] == 3


def test_a_crash_while_the_model_is_replaced_leaves_a_model(root, settings, monkeypatch):
    class Killed(BaseException):
        pass

    def kill():
        assert find_model(root / "run").state["step"] in range(1, steps + 1)
        find_model(root / "run").check_weights(0, 1)
        raise Killed

    pauses, settings, steps = Pauses(monkeypatch, root), settings | SHORT | {"run.dir": str(root / "run")}, 2
    train(settings, train__max_steps=steps)
    checkpoint = Snapshot.open(RunFolder(root / "run").checkpoint(steps))
    for at in count():
        with lock.hold(root / "run", pytest.fail), suppress(Killed):
            pauses.arm(at, kill)
            checkpoint.copy_weights(root / "run" / "model")
            pauses.arm(None, None)
            break
        if not root.is_local and at == 6:  # each crash there leaves one more folder to delete
            break
    assert at > 3
    train(settings, train__max_steps=3)
    names = [file.name for file, info in (root / "run" / "model").children(recursive=True).items() if info.is_file]
    assert sorted(names) == sorted([*find_model(root / "run").manifest["files"], "manifest.json"])


def test_workers_stop_writing_when_they_are_replaced_or_their_driver_is_gone(root):
    def write_as(workers, name):
        with behind(workers):
            (root / name).write(b"")

    with lock.hold(root, pytest.fail) as driver:
        first, second = driver.for_new_workers(), driver.for_new_workers()
        with pytest.raises(FolderLost):
            write_as(first, "replaced")
        write_as(second, "current")
        (root / "driver").write(b"")
    with pytest.raises(FolderLost):
        write_as(second, "orphaned")
    with pytest.raises(FolderLost):
        driver.for_new_workers()
    assert [file.name for file in root.children() if not file.name.startswith(".")] == ["current", "driver"]


def test_a_stale_sweep_deletes_none_of_its_successors_weights(root, monkeypatch):
    pauses, weights = Pauses(monkeypatch, root), root / "trials" / "000" / "model"

    def take_over():
        with lock.hold(root, pytest.fail):
            (weights / "new").write(b"")

    with lock.hold(root, pytest.fail), suppress(FolderLost):
        (weights / "old").write(b"")
        pauses.arm(0, take_over)
        weights.delete()
    assert (weights / "new").exists()


def test_a_run_copied_from_s3_opens_and_resumes_on_a_disk(s3, settings, tmp_path):
    remote = s3 / "to-copy"
    train(settings | SHORT, run__dir=str(remote), train__max_steps=2)
    assert find_model(f"{remote}/checkpoints/step-000000002").state["step"] == 2
    for file, info in remote.children(recursive=True).items():
        if info.is_file:
            Location.of(settings["run.dir"] + file.path.removeprefix(remote.path)).write(file.read())
    assert train(settings | SHORT, train__max_steps=3)["resumed_from"] == 2
    assert json.loads((tmp_path / "run" / "model" / "manifest.json").read_text())["state"]["step"] == 3
    assert os.listdir(tmp_path / "run" / "checkpoints") == ["step-000000003"]
    with pytest.raises(UserError, match="different run"):
        train(settings | SHORT, run__dir=str(remote), seed=1)
