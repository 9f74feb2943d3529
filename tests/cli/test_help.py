"""The help of every command, as a terminal of 80 columns shows it."""

import re
import shlex
import tomllib

import pytest
from typer.core import TyperOption
from typer.main import get_command

import rayrec
from rayrec.cli.app import app
from rayrec.cli.help import Command, Commands, examples_of
from tests.commands import cli
from tests.helpers import ROOT

RAYREC = get_command(app)


def all_commands(command=RAYREC, path=()):
    yield path, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from all_commands(inner, (*path, name))


COMMANDS = dict(all_commands())
each_command = pytest.mark.parametrize("path", COMMANDS, ids=" ".join)


@each_command
def test_help_is_plain_and_fits(path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    shown = cli(*path, "--help")
    assert isinstance(COMMANDS[path], Command | Commands)
    assert re.findall(r"<\w+|\[\[|\{[A-Z]|\bNone\b|\b(?:TEXT|INTEGER|FLOAT)\b|x>=", shown) == []
    assert [line for line in shown.splitlines() if len(line) > 80 and not line.startswith("  rayrec submit")] == []
    for parameter in COMMANDS[path].params:
        assert parameter.help.endswith(".")
        assert parameter.metavar or (isinstance(parameter, TyperOption) and parameter.is_flag)
    for name, inner in getattr(COMMANDS[path], "commands", {}).items():
        assert re.search(rf"^  {name} +{re.escape(inner.help.splitlines()[0])}$", shown, re.MULTILINE)


@each_command
def test_every_example_parses(path):
    examples = examples_of(COMMANDS[path])
    assert examples
    for example in examples:
        assert f"\n  {example}\n" in cli(*path, "--help")
        program, *words = shlex.split(example)
        assert (program, tuple(words[: len(path)])) == ("rayrec", path)
        command = RAYREC
        while isinstance(command, Commands):
            command = command.commands[words.pop(0)]
        values = command.make_context(command.name, words).params
        if command.name == "submit":
            RAYREC.commands[values["verb"]].make_context("", list(values["arguments"]))


def test_the_version_is_the_packages():
    assert rayrec.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert cli("--version") == f"rayrec {rayrec.__version__}\n"
