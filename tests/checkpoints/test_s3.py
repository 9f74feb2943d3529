import threading

import pytest

from rayrec import UserError, storage
from rayrec.checkpoints import lock
from rayrec.checkpoints.fences import FolderLost
from rayrec.cli import main
from rayrec.storage import Location
from tests.conftest import S3_SECRET
from tests.helpers import scores, train


@pytest.fixture(autouse=True)
def quick_lease(monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.2)


def test_data_and_run_on_s3(s3, s3_logs, settings, capsys):
    remote = settings | {
        "data.train": f"{s3_logs}/train/*.tsv",
        "data.valid": f"{s3_logs}/valid.tsv",
        "run.dir": f"{s3}/run",
    }
    remote |= {"checkpoint.every": 10, "train.log_every": 10, "run.tensorboard": True}
    train(remote, train__max_steps=25)
    result = train(remote)
    local = train(settings, eval__every=25)  # the first start validated at its end, so that step can be the best
    assert (result["resumed_from"], result["digest"]) == (25, local["digest"])
    for weights in ("model", "checkpoints/step-000000047"):
        assert (scores(f"{s3}/run/{weights}") == scores(f"{settings['run.dir']}/{weights}")).all()
    with pytest.raises(SystemExit, match="0"):
        main(["predict", f"{s3}/run", f"{s3_logs}/valid.tsv", "-o", f"{s3}/scores.csv"])
    assert (s3 / "scores.csv").read().count(b"\n") == 701

    kept = [int(folder.name[5:14]) for folder in (s3 / "run" / "checkpoints").children()]
    assert kept == [25, 40, 47]  # 25 was the best when 40 was written
    assert (s3 / "run" / "metrics.jsonl").read().count(b"\n") == 8
    assert (s3 / "run" / "tensorboard").children()
    stored = b"".join(file.read() for file, info in (s3 / "run").children(recursive=True).items() if info.is_file)
    assert S3_SECRET not in stored.decode(errors="replace") + "".join(capsys.readouterr())


def test_a_missing_prefix_or_bucket(s3, settings):
    for uri in (f"{s3}/nothing", "s3://no-such-bucket/logs"):
        with pytest.raises(UserError, match="does not exist"):
            train(settings, data__train=uri)


def test_a_lease_keeps_others_out_until_its_owner_falls_silent(s3, monkeypatch):
    folder: Location = s3 / "leased"
    write, stalled, woken, lost = Location.write, threading.Event(), threading.Event(), threading.Event()

    def stall_the_heartbeat(file, content):
        if file == first.claim.file_in(folder):
            stalled.set()
            woken.wait(60)
            with file._fs.open_output_stream(file._fs_path) as late:  # it had passed its check
                return late.write(content)
        write(file, content)

    with lock.hold(folder, lost.set) as first:
        with pytest.raises(UserError, match="in use by a live run"), lock.hold(folder, pytest.fail):
            pass
        monkeypatch.setattr(Location, "write", stall_the_heartbeat)
        assert stalled.wait(60)
        monkeypatch.setattr(storage, "_fences", [])  # from here on, as another process
        with lock.hold(folder, pytest.fail) as second:
            woken.set()
            assert lost.wait(60)
            second.check()
        monkeypatch.undo()
        with pytest.raises(FolderLost):
            (folder / "result.json").write(b"late")
    assert not (folder / "result.json").exists()
