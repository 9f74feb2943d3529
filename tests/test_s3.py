import threading
import time

import pytest

from rayrec import UserError
from rayrec.cli import main
from rayrec.storage import Location
from rayrec.training import lock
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
    result, local = train(remote), train(settings)
    assert (result["resumed_from"], result["digest"]) == (25, local["digest"])
    assert (scores(f"{s3}/run") == scores(settings["run.dir"])).all()
    with pytest.raises(SystemExit, match="0"):
        main(["predict", f"{s3}/run", f"{s3_logs}/valid.tsv", "-o", f"{s3}/scores.csv"])
    assert (s3 / "scores.csv").read().count(b"\n") == 701

    kept = [int(folder.name[5:]) for folder in (s3 / "run" / "checkpoints").children()]
    assert kept == [25, 40, 47]  # 25 was the best when 40 was written
    assert (s3 / "run" / "metrics.jsonl").read().count(b"\n") == 8
    assert (s3 / "run" / "tensorboard").children()
    stored = b"".join(file.read() for file, info in (s3 / "run").children(recursive=True).items() if info.is_file)
    assert S3_SECRET not in stored.decode(errors="replace") + "".join(capsys.readouterr())


def test_a_missing_prefix_or_bucket(s3, settings):
    for uri in (f"{s3}/nothing", "s3://no-such-bucket/logs"):
        with pytest.raises(UserError, match="does not exist"):
            train(settings, data__train=uri)


def test_a_lease_keeps_others_out_until_its_owner_falls_silent(s3):
    folder: Location = s3 / "leased"
    with lock.hold(folder, pytest.fail):
        with pytest.raises(UserError, match="in use by a live run"), lock.hold(folder, pytest.fail):
            pass
        left_by_a_dead_owner = (folder / ".lock").read()
    (folder / ".lock").write(left_by_a_dead_owner)
    began, lost = time.monotonic(), threading.Event()
    with lock.hold(folder, lost.set):
        assert time.monotonic() - began > lock.SILENT_BEATS * lock.BEAT_SECONDS
        while not lost.wait(0.05):
            (folder / ".lock").write(b"a third run")
    assert (folder / ".lock").read() == b"a third run"
