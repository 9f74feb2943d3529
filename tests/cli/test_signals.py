"""Stop signals unwind a command, and leave no drafts or temporary copies."""

import os
import signal
import subprocess
import sys

import pytest

from rayrec.cli import main
from rayrec.config.loading import to_yaml
from rayrec.errors import Interrupted
from rayrec.signals import keeping_sigterm_handler, stopping_at_once, unwinding_on_signals
from tests.helpers import SMALL, command, lines, train, wait_for


@pytest.fixture(autouse=True)
def default_sighup():
    """Under `nohup` the tests would inherit an ignored SIGHUP, which rayrec leaves ignored."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_predict_leaves_nothing(settings, logs, tmp_path, monkeypatch, capsys, number):
    from rayrec.inference import output

    model, out, scratch = train(settings, train__max_steps=1)["run_dir"], tmp_path / "out", tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    seen = []

    def stop_while_writing(table):
        seen.extend([*out.iterdir(), *scratch.iterdir()])
        signal.raise_signal(number)

    monkeypatch.setattr(output, "_as_spreadsheet_text", stop_while_writing)
    with pytest.raises(SystemExit, match="130"):
        main(["predict", model, str(logs / "train"), "-o", str(out / "scores.csv"), "--local"])
    assert {path.parent for path in seen} == {out, scratch}
    assert [*out.iterdir(), *scratch.iterdir()] == []
    assert signal.getsignal(number) is signal.SIG_DFL


def test_a_command_that_waits_for_input_ends_cleanly(tmp_path):
    (tmp_path / "config.yaml").write_text(to_yaml(SMALL))
    arguments = command("encode", tmp_path / "config.yaml", "-", "-o", tmp_path / "out" / "rows.parquet")
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        print(*lines(100), sep="\n", file=process.stdin, flush=True)
        wait_for(lambda: process.poll() is not None or list(tmp_path.glob("out/.rows*")))
        process.terminate()
        assert (process.wait(60), process.stderr.read(), os.listdir(tmp_path / "out")) == (130, "", [])


def test_a_second_signal_lets_the_cleaning_up_finish():
    cleaned = []

    def work():
        try:
            signal.raise_signal(signal.SIGTERM)
        finally:
            signal.raise_signal(signal.SIGHUP)
            cleaned.append(True)

    with pytest.raises(Interrupted, match="Stopped."), stopping_at_once("Stopped."):
        work()
    assert cleaned


def test_a_signal_that_lands_in_a_finalizer_is_not_lost():
    class Finalized:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    def work():
        Finalized()
        wait_for(lambda: False, 30)

    with pytest.raises(KeyboardInterrupt), unwinding_on_signals():
        work()


def test_nohup_is_respected():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with unwinding_on_signals():
            assert signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, before)


def test_a_librarys_own_handler_is_undone():
    def start_as_ray_does():
        signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(number))
        signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt), keeping_sigterm_handler():
        start_as_ray_does()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
