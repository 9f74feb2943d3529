"""What the commands show while they work, on a terminal and in a pipe."""

import contextlib
import io
import re

import numba
import pytest

from rayrec.cli import main
from rayrec.cli.tables import aligned, with_short_names
from rayrec.config.loading import load_config, to_yaml
from rayrec.training import status
from rayrec.training.progress import telling_of_compilation
from rayrec.training.summary import changed_settings
from tests.helpers import train, write


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown_by(*arguments, stream=io.StringIO, code=0):
    """Standard output and standard error of a command that exits with `code`."""
    out, err = stream(), stream()
    with pytest.raises(SystemExit) as end, contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        main(list(map(str, arguments)))
    assert end.value.code == code, err.getvalue()
    return out.getvalue(), err.getvalue()


def lasting_lines(written):
    """The lines that are left on a terminal, which is told to erase and to move up as a status is drawn again."""
    lines, row = [""], 0
    for piece in re.split(r"(\x1b\[[\d;?]*[A-Za-z]|\n|\r)", written):
        if piece == "\n":
            row += 1
            lines += [""] * (row == len(lines))
        elif piece == "\x1b[1A":
            row -= 1
        elif piece == "\x1b[2K":
            lines[row] = ""
        elif not piece.startswith(("\x1b", "\r")):
            lines[row] += piece
    return [line for line in lines if line]


@pytest.fixture
def config(settings, tmp_path):
    return write(tmp_path / "config.yaml", [to_yaml(settings)])


@pytest.fixture
def drawn(monkeypatch):
    """A terminal of 60 columns, and the texts of the spinners that it is given, however briefly."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "60")
    texts = []
    spinner = status.Spinner
    monkeypatch.setattr(status, "Spinner", lambda name, text: texts.append(str(text)) or spinner(name, text))
    return texts


def test_a_run_opens_with_what_was_set_its_inputs_and_its_size(config, settings):
    out, err = shown_by("train", config, "optimizer.lr=0.02", "data.valid=random:10%", "--local")
    entries = {line[:12].strip(): line[12:] for line in err.splitlines()}
    assert re.fullmatch(rf"{re.escape(settings['data.train'])} \(\d files, [\d.]+ KiB\)", entries["train"])
    assert entries["valid"] == "random:10%, held out of the training input"
    assert "optimizer.lr=0.02" in entries["settings"].split("  ")
    assert "max_bad_rows" not in err
    assert entries["run folder"] == settings["run.dir"]
    checked = load_config(settings)
    task = checked.build_task()
    in_tables = sum(table.rows * table.dim for table in task.tables())
    assert f" weights, {in_tables:,} in {len(task.tables())} embedding tables" in entries["model size"]
    waits = [line for line in err.splitlines() if line.endswith("...") and "kernels" not in line]
    assert waits == ["Preparing the data...", "Building the model...", "Reading the first rows..."]
    assert (len(err.splitlines()) < 20, "\x1b" in out + err) == (True, False)


def test_only_settings_that_differ_from_their_defaults_are_shown():
    fields = {name: {} for name in "abcde"}
    config = load_config({"train.batch_size": 7, "optimizer.name": "adam", "features.fields": fields})
    changed = [entry for entry in changed_settings(config) if not entry.endswith("columns=[]")]  # fields imply those
    assert changed == ["features.fields=[a, b, c and 2 more]", "train.batch_size=7"]


def test_on_a_terminal_the_status_leaves_nothing_behind(config, settings, logs, drawn):
    out, err = shown_by("train", config, "--local", stream=Terminal)
    assert {"Loading PyTorch...", "Building the model...", "Validating...", "Saving the model..."} <= set(drawn)
    left = lasting_lines(err)
    assert left[0].startswith("task")
    assert [line for line in left if line.endswith("...") or "rows/s" in line] == []
    assert [line for line in left + out.splitlines() if len(line) > 60 and "/" not in line] == []

    out, err = shown_by("eval", settings["run.dir"], logs / "valid.tsv", stream=Terminal)
    assert ("Scoring... 100%" in drawn, lasting_lines(err), out[:6]) == (True, [], "auc 0.")
    assert shown_by("eval", settings["run.dir"], logs / "valid.tsv")[1] == ""


def test_a_check_fits_a_terminal_and_keeps_its_words(config, drawn):
    narrow, piped = (shown_by("check", config, stream=stream)[0] for stream in (Terminal, io.StringIO))
    assert narrow.split() == piped.split()
    longest_in_memory = [max(map(len, text.partition("Memory")[2].splitlines())) for text in (narrow, piped)]
    assert longest_in_memory[0] <= 60 < longest_in_memory[1]


def test_a_sweep_leaves_its_table_on_a_terminal(config, drawn):
    grid = ["tune.search=grid", "tune.space.optimizer.lr={grid: [0.5]}", "train.max_steps=8"]
    grid += ["tune.rerun_top=1", "tune.rerun_seeds=2"]
    left = lasting_lines(shown_by("tune", config, *grid, "--local", stream=Terminal)[1])
    assert sorted(line[:3] for line in left[-5:-3]) == ["000", "001"]
    assert [line.strip() for line in left if "trials done" in line] == ["2 of 2 trials done, and 2 of 2 reruns"]


def test_an_error_is_broken_between_words_on_a_terminal_only(drawn):
    arguments = ["train", "demo", "--local", "--address", "127.0.0.1:1"]
    narrow, piped = (lasting_lines(shown_by(*arguments, stream=each, code=2)[1]) for each in (Terminal, io.StringIO))
    assert (len(narrow), max(map(len, narrow)) <= 60) == (2, True)
    assert [" ".join(map(str.strip, narrow))] == piped


def test_a_comparison_shortens_settings_but_keeps_them_apart(settings, logs, tmp_path, drawn):
    settings["train.max_steps"] = 1
    a = train(settings, optimizer__lr=0.00123456789, optimizer__eps=1.00001e-8)["run_dir"]
    b = train(settings, optimizer__lr=0.5, data__train=logs / "valid.tsv", data__valid=None, run__dir=tmp_path / "b")
    out, _ = shown_by("compare", a, b["run_dir"], logs / "valid.tsv", stream=Terminal)
    table = out.split("\n\n")[1].splitlines()
    values = {key: cells for key, *cells in map(str.split, table)}
    assert (values["optimizer.lr"], values["optimizer.eps"]) == (["0.001235", "0.5"], ["1.00001e-08", "1e-08"])
    assert values["data.train"][0].endswith("/train")
    assert max(map(len, table)) <= 60


def test_a_compilation_is_told_of_until_it_ends():
    def kernel():
        return 1

    kernel.__module__ = "rayrec.kernels"
    compiled, told = numba.njit(kernel), []
    with telling_of_compilation(told.append, afterwards="Scoring"):
        compiled()
        compiled()
    assert told == ["Compiling kernels, which later runs will reuse", "Scoring"]


def test_long_names_give_way_to_the_figures_only_on_a_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "40")
    rows = [["feature", "unseen"], ["item.category (item_category)", "0.0% -> 97.3%"]]
    assert with_short_names(rows) == rows
    with contextlib.redirect_stdout(Terminal()):
        assert list(aligned(with_short_names(rows)))[1] == "item.cate...em_category)  0.0% -> 97.3%"
