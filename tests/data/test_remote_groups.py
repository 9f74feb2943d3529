"""Reading whole groups, and taking a lease, on an object store that fails now and then."""

import threading

import pytest

from rayrec import UserError, storage
from rayrec.checkpoints import lock
from tests.data.test_remote_reads import SLOW_DOWN, store  # noqa: F401
from tests.helpers import assert_same_arrays, lines, read, write


def test_a_groups_splits_are_fetched_by_other_threads_and_give_the_same_rows(store, tmp_path):  # noqa: F811
    path = write(tmp_path / "a.tsv", lines(3000))
    (store.root / "a.tsv").write(path.read_bytes())
    threads = set()

    def fault(name):
        threads.add(threading.current_thread().name.rpartition("_")[0])
        return SLOW_DOWN if store.calls[name] % 7 == 0 else None

    store.fault = fault
    assert_same_arrays(read(store.root, ["data.block_mb=0.1"]), read(path, ["data.block_mb=0.1"]))
    assert "rayrec-read-ahead" in threads


def test_an_owner_is_not_taken_for_dead_while_the_store_fails_writes(store, monkeypatch):  # noqa: F811
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)
    store.real.create_dir("bucket/.owners")
    with lock.hold(store.root, pytest.fail) as owner:
        monkeypatch.setattr(storage, "_fences", [])  # from here on, as another process
        store.fail_first(25, SLOW_DOWN, only="open_output_stream")
        with pytest.raises(UserError, match="in use by a live run"), lock.hold(store.root, pytest.fail):
            pass
        owner.check()
        storage._fences.append(owner)
