"""What an importer makes: configs, the commands that run them, and a report."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BeforeValidator

from rayrec.checkpoints.run_folder import find_model
from rayrec.config.limits import parse_yaml
from rayrec.config.loading import merge, to_yaml, validate
from rayrec.errors import UserError
from rayrec.settings import Settings
from rayrec.storage import Location, absolute, absolute_output

RUNTIME = "it is about the upstream runtime"
"""The commonest reason for `Job.ignore`."""
KEEP_EVERY_CHECKPOINT = {"checkpoint.keep": 1_000_000, "checkpoint.every_minutes": None}
"""The settings for a job that keeps all its checkpoints. Saving by the clock as well would fill the disk."""
ANY_CASE = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)


@dataclass(frozen=True)
class Command:
    """One rayrec command line of an imported job."""

    words: Sequence[str]  # after `rayrec`
    json_file: str = ""  # where its standard output goes, if not to the terminal
    appends: bool = False  # to that file
    left_out: str = ""  # why it is offered but is no part of the job

    def __str__(self) -> str:
        redirection = f" {'>>' if self.appends else '>'} {shlex.quote(self.json_file)}" if self.json_file else ""
        return shlex.join(["rayrec", *self.words]) + redirection


@dataclass
class Job:
    """An imported job. An importer fills it in, and the `import` command writes, prints and runs it."""

    upstream: str  # the name of the system that it came from
    folder: Path  # of the configs
    configs: dict[Path, dict[str, Any]] = field(default_factory=dict)
    commands: list[Command] = field(default_factory=list)
    without_effect: dict[str, str] = field(default_factory=dict)  # the reason for each key
    notes: list[str] = field(default_factory=list)

    def run_dir(self, name: str, parent: str | None) -> str:
        """A folder for the run `name` inside `parent`, so that it shares none with another run or with upstream."""
        return str(Location.of(absolute_output(parent or str(self.folder))) / file_name(name))

    def add_training(self, name: str, settings: Mapping[str, Any], json_file: str = "", left_out: str = "") -> None:
        """Add a config, checked as `train` would check it, and the command that trains it."""
        config = self._add_config(name, settings)
        try:
            validate(parse_yaml(self._text(config), str(config)))
        except UserError as error:
            raise UserError(f"{name} gives a config that rayrec refuses. {error}") from None
        words = ["train", str(config)]
        if json_file:
            words.append("--json")
        self.commands.append(Command(words, json_file, left_out=left_out))

    def add_evaluation(
        self,
        name: str,
        settings: Mapping[str, Any],
        models: Sequence[str],
        inputs: Sequence[str],
        json_file: str = "",
        left_out: str = "",
    ) -> None:
        """Add a config of scoring settings, and a command for each model that evaluates it on `inputs`."""
        options = ["--config", str(self._add_config(name, settings))]
        if json_file:
            options.append("--json")
        for number, model in enumerate(models):
            self.commands.append(
                Command(["eval", model, *inputs, *options], json_file, appends=number > 0, left_out=left_out)
            )

    def ignore(self, section: Settings, keys: Iterable[str], reason: str, prefix: str = "") -> None:
        """Report that those of `keys` which the user has set in `section` have no effect, and why."""
        self.without_effect |= {prefix + key: reason for key in keys if key in section.model_fields_set}

    def write(self, force: bool) -> None:
        """Write the configs. An existing file must be the same, so that repeating a command resumes its runs."""
        contents = {path: self._text(path).encode() for path in self.configs}
        for path, content in contents.items():
            if not force and path.exists() and path.read_bytes() != content:
                raise UserError(f"{path} exists, with other content. Choose another folder with -o, or add --force.")
        for path, content in contents.items():
            Location.of(path).write(content)

    def _add_config(self, name: str, settings: Mapping[str, Any]) -> Path:
        path = self.folder / f"{file_name(name)}.yaml"
        if path in self.configs:
            raise UserError(f"Two configs would be named {path.name}. Rename {name}.")
        self.configs[path] = merge({}, settings)
        return path

    def _text(self, config: Path) -> str:
        return f"# Imported from {self.upstream}.\n{to_yaml(self.configs[config])}"


def file_name(label: str) -> str:
    """A label with every character that is unsafe in a file name replaced."""
    return re.sub(r"[^\w.-]+", "_", label).lstrip(".-") or "run"


def model_path(path: str, key: str) -> str:
    """The absolute path of a model, which must be rayrec's. One that does not exist yet is left to the run."""
    if Location.of(path).exists():
        try:
            find_model(path)
        except UserError as error:
            raise UserError(f"{key}: {error} rayrec loads its own weights, not those of other frameworks.") from None
    return absolute(path)


def files_in(folder: Location, names: Sequence[str]) -> list[str]:
    """The inputs that stand for these files of a folder: the folder itself, if it holds nothing else."""
    is_all = {child.name for child in folder.children()} == set(names)
    return [str(folder)] if is_all else [str(folder / name) for name in names]
