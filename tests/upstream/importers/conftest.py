"""What the tests of the importers share."""

import shlex
from pathlib import Path
from typing import NamedTuple

import pytest
import yaml

from rayrec.cli import main
from rayrec.config.loading import flatten, load_config


class Imported(NamedTuple):
    settings: dict  # resolved, by `config:dotted.key`
    commands: list
    comments: str

    def changes_from(self, base):
        return {key: value for key, value in self.settings.items() if base.settings.get(key) != value}

    def reports(self, key):
        lines = [line for line in self.comments.splitlines() if line.startswith("# No effect")]
        return any(key in line.rpartition(": ")[2].split(", ") for line in lines)


@pytest.fixture
def rayrec_import(capsys, tmp_path, monkeypatch):
    """Runs in an empty folder. Paths within it are given from `~`. With a code other than 0, returns the message."""
    monkeypatch.chdir(tmp_path)

    def short(value):
        if isinstance(value, list):
            return list(map(short, value))
        return value.replace(str(tmp_path), "~") if isinstance(value, str) else value

    def call(*arguments, code=0, force=True):
        capsys.readouterr()
        words = ["import", *map(str, arguments)]
        if force:
            words.append("--force")
        with pytest.raises(SystemExit) as stop:
            main(words)
        shown = capsys.readouterr()
        assert stop.value.code == code, shown.err[-500:]
        if code:
            return short(shown.err)
        lines, settings = short(shown.out).splitlines(), {}
        for path in (Path(line.removeprefix("# Wrote ")) for line in lines if line.startswith("# Wrote ")):
            written = yaml.safe_load(path.read_text())
            resolved = load_config(path).as_dict() if "run" in written else written
            settings |= {f"{path.stem}:{key}": short(value) for key, value in flatten(resolved)}
        commands = [shlex.split(line)[1:] for line in lines if line.startswith("rayrec ")]
        return Imported(settings, commands, "\n".join(line for line in lines if not line.startswith("rayrec ")))

    return call


def of(config, changes):
    return {f"{config}:{key}": value for key, value in changes.items()}
