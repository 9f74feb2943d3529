"""Checkpoints that upload while training goes on: what they hold, and what is left when something goes wrong."""

import errno
import re
import threading
import time
from functools import partial

import pytest

from rayrec import Interrupted, UserError, storage
from rayrec.checkpoints import saver
from rayrec.checkpoints.fences import FolderLost, claims_on
from rayrec.checkpoints.run_folder import RunFolder, find_model
from rayrec.checkpoints.snapshot import Snapshot
from rayrec.config.loading import load_config
from rayrec.embeddings import shards
from rayrec.errors import Diverged
from rayrec.storage import Location
from rayrec.training import loop
from rayrec.training.launch import Driver, launch
from tests.checkpoints.folder_store import URI, folder_store
from tests.helpers import SMALL, train

ON_DISK = SMALL | {
    "data.train": "synthetic:3200",
    "train.max_steps": 12,
    "model.dropout": 0.1,
    "checkpoint": {"every": 4, "keep": 1},
}
REMOTE = ON_DISK | {"run.dir": f"{URI}/run"}
RUN = RunFolder(Location.of(REMOTE["run.dir"]))


class Killed(BaseException):
    """Nothing that the process does from here on reaches the store."""


def checked_files(folder):
    """The checksums of a snapshot's files, once each has been read."""
    snapshot = find_model(folder)
    for name in snapshot.manifest["files"]:
        snapshot.read_file(name)
    return snapshot.manifest["files"]


def assert_same_run(result, unbroken):
    assert result["digest"] == unbroken["digest"]
    assert checked_files(result["run_dir"]) == checked_files(unbroken["run_dir"])


def in_step(patch, action):
    """Call `action` with the number of each step, from 1, once the step has changed the weights."""
    digest_term = loop.digest_term
    patch.setattr(loop, "digest_term", lambda rows, step: (action(step + 1), digest_term(rows, step))[1])


def holding_step_4_until(released):
    def before(change, path):
        if change == "write" and "step-000000004" in path:
            assert released.wait(60), "training waited for the upload"

    return before


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(ON_DISK, run__dir=tmp_path_factory.mktemp("unbroken"), checkpoint__keep=9)


def test_training_goes_on_and_changes_nothing_in_the_checkpoint(tmp_path, monkeypatch, unbroken):
    released, committed_at = threading.Event(), []

    def watch(step):
        if RUN.checkpoint_steps() == [4]:
            committed_at.append(step)
        elif step >= 7 and not committed_at:
            released.set()
            time.sleep(0.1)

    in_step(monkeypatch, watch)
    monkeypatch.setattr(loop.TrainingLoop, "_is_checkpoint_due", lambda self, *_: self.state.step in (4, 50))
    with folder_store(tmp_path, holding_step_4_until(released)):
        train(REMOTE, train__max_steps=50, checkpoint__keep=9)
        assert committed_at[0] > 7  # and before the next save, which would have waited for it
        expected = RunFolder(Location.of(unbroken["run_dir"])).checkpoint(4)
        assert checked_files(RUN.checkpoint(4)) == checked_files(expected)
        for key in ("step", "digest", "position"):
            assert Snapshot.open(RUN.checkpoint(4)).state[key] == Snapshot.open(expected).state[key]


@pytest.mark.parametrize("fault", [Killed, OSError])
@pytest.mark.parametrize(
    ("stage", "resumed_from"),
    [
        (r"write .*step-000000004.*dense.weights", None),
        (r"write .*step-000000008.*ids-000-00000.state", 4),
        (r"write .*step-000000008.*manifest", 4),
        (r"delete .*step-000000004.*manifest", 8),
        (r"delete .*step-000000004[.\d-]+$", 8),
        (r"copy .*ids-000", 12),
    ],
)
def test_a_fault_at_any_stage_ends_the_run_and_it_resumes(tmp_path, unbroken, stage, resumed_from, fault):
    is_dead = threading.Event()

    def before(change, path):
        if re.match(stage, f"{change} {path}"):
            if fault is OSError:
                raise OSError(errno.EACCES, "Permission denied")
            is_dead.set()
        if is_dead.is_set() and ".owners" not in path:  # the lease is released, so that nobody need wait for it
            raise Killed

    with folder_store(tmp_path, before), pytest.raises(Killed if fault is Killed else (UserError, OSError)):
        train(REMOTE)
    with folder_store(tmp_path):
        result = train(REMOTE)
        assert result["resumed_from"] == resumed_from
        assert_same_run(result, unbroken)
        assert len((RUN.root / "checkpoints").children()) == 1


@pytest.mark.parametrize(
    ("error", "resumed_from"), [(None, 6), (Diverged("not finite"), 4), (UserError("a bad row"), 4)]
)
def test_a_stop_or_an_error_waits_for_the_save_in_flight(tmp_path, unbroken, error, resumed_from):
    released = threading.Event()

    def end_the_run(step):
        if step == 5:
            patch.setattr(Driver, "stop_requested", lambda driver: True)
        if step == 6:
            released.set()
            if error:
                raise error

    with folder_store(tmp_path, holding_step_4_until(released)):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(type(error) if error else Interrupted):
            in_step(patch, end_the_run)
            train(REMOTE)
        result = train(REMOTE)
        assert result["resumed_from"] == resumed_from
        assert_same_run(result, unbroken)


def test_an_abandoned_save_does_not_count_and_leaves_no_thread(tmp_path, monkeypatch):
    released, close = threading.Event(), saver.Saver.close

    def second_ctrl_c(step):
        if step == 6:
            raise Interrupted("Stopped without saving.")

    in_step(monkeypatch, second_ctrl_c)
    monkeypatch.setattr(saver.Saver, "close", lambda self: (self._abandoned.set(), released.set(), close(self)))
    monkeypatch.setattr(shards, "PART_BYTES", 2**12)  # 68 files
    with folder_store(tmp_path, holding_step_4_until(released)), pytest.raises(Interrupted):
        train(REMOTE)
    assert len(list(tmp_path.rglob("*.safetensors"))) <= 8
    assert not list(tmp_path.rglob("manifest.json"))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith(("rayrec-saver", "rayrec-files"))]


def test_a_worker_that_is_replaced_during_an_upload_commits_and_prunes_nothing(tmp_path):
    def before(change, path):
        if change == "write" and re.search("step-000000008.*dense.weights", path):
            successor = claims_on(RUN.root)[-1]._replace(event="2").file_in(RUN.root)
            (tmp_path / "bucket" / successor.path.lstrip("/")).touch()

    with folder_store(tmp_path, before):
        with pytest.raises(FolderLost):
            train(REMOTE)
        assert RUN.checkpoint_steps() == [4]
    assert storage._fences == []


@pytest.mark.parametrize("room", ["none", "for the rows but not their keys", "on a disk"])
def test_without_room_or_on_a_disk_nothing_is_left_in_flight(tmp_path, monkeypatch, unbroken, room):
    if room != "on a disk":
        files = Location.of(unbroken["run_dir"]) / "checkpoints" / "step-000000004"
        nearly_all = sum(info.size for info in files.children().values()) - 20_000
        monkeypatch.setattr(saver, "copy_allowance", lambda *_: 0 if room == "none" else nearly_all)
    run = RunFolder(Location.of(tmp_path / "run")) if room == "on a disk" else RUN
    newest = {}
    in_step(monkeypatch, lambda step: newest.update({step: run.checkpoint_steps()}))
    with folder_store(tmp_path):
        assert_same_run(train(ON_DISK, run__dir=str(run.root)), unbroken)
    assert (newest[5], newest[9]) == ([4], [8])


def job_on_store(folder, failing, job, plan, group, loader, reporter):
    """Run a rank's job. The upload of step 4 is late on the last rank, and files that match `failing` fail."""
    released = threading.Event()
    hold = holding_step_4_until(released)

    def before(change, path):
        if group.rank == group.size - 1:
            hold(change, path)
        if re.search(failing, path):
            raise OSError(errno.EACCES, "Permission denied")
        if change == "copy":
            (folder / f"copied-by-{group.rank}-{path.rpartition('/')[2]}").touch()

    with folder_store(folder, before), pytest.MonkeyPatch.context() as patch:
        in_step(patch, lambda step: step == 7 and released.set())
        return job(plan, group, loader, reporter)


def test_ranks_commit_together_fail_together_and_share_the_copying_of_the_model(ranks, tmp_path):
    def train_on_store(failing):
        def execute(job, plan, driver):
            return ranks.executor(2)(partial(job_on_store, tmp_path, failing, job), plan, driver)

        return launch(load_config(REMOTE), execute, 0)

    with folder_store(tmp_path):
        for failing in ("step-000000008.*ids-001", "step-000000008.*manifest"):
            with pytest.raises(UserError, match="Permission denied"):
                train_on_store(failing)
            assert RUN.checkpoint_steps() == [4]
        result = train_on_store("nothing fails")
        assert_same_run(result, ranks.train(2, ON_DISK, run__dir=tmp_path / "unbroken"))
        copies = [file.name.split("-", 3)[2:] for file in tmp_path.glob("copied-by-*")]
        assert sorted(name for _, name in copies) == sorted(checked_files(RUN.root).keys() - {"profile.json"})
        assert {rank for rank, _ in copies} == {"0", "1"}
