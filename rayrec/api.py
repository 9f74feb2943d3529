"""The Python calls. Heavy modules are imported on use, so that `import rayrec` is quick and scoring needs no Ray."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rayrec.errors import Interrupted, UserError

if TYPE_CHECKING:
    from rayrec.inference.model import Model
    from rayrec.training.config_file import ConfigSource, Overrides
    from rayrec.training.launch import Executor


def train(
    config: ConfigSource, overrides: Overrides = (), *, local: bool = False, address: str | None = None
) -> dict[str, Any]:
    """Train, or resume, and return the content of the run's result.json.

    `config` is a YAML path, the name of a shipped config, or a mapping. `overrides` is a mapping with dotted keys, or
    a list of `KEY=VALUE`. With `local` the loop runs in this process, without Ray.
    """
    started = time.time()
    from rayrec.training.config_file import read_settings, validate
    from rayrec.training.launch import launch

    settings, command = with_run_dir("train", config, overrides, read_settings(config, overrides))
    command = command and command + " --local" * local
    with _saying_how_to_resume(command):
        return launch(validate(settings), executor(local, address), started, command)


def tune(config: ConfigSource, overrides: Overrides = (), *, address: str | None = None) -> dict[str, Any]:
    """Run, or resume, the sweep in the config's `tune` section, and return the content of its result.json."""
    started = time.time()
    from rayrec.cluster.tuner import run_sweep
    from rayrec.sweeps.outputs import write_outputs
    from rayrec.sweeps.sweep import Sweep
    from rayrec.training import lock
    from rayrec.training.config_file import read_settings, to_yaml
    from rayrec.training.launch import Driver, announce
    from rayrec.training.monitor import say

    settings, command = with_run_dir("tune", config, overrides, read_settings(config, overrides))
    sweep, driver = Sweep(settings), Driver(lambda event: say(event["text"]))
    say(to_yaml(sweep.as_dict()))
    sweep.check_folder()
    with _saying_how_to_resume(command), lock.hold(sweep.root, driver.lose_folder):
        sweep.claim()
        announce(sweep.root, command)
        run_sweep(sweep, driver, address)
        return write_outputs(sweep, time.time() - started)


def load(model: str | os.PathLike[str], device: str = "cpu") -> Model:
    """Open a run folder, its `model/` or one of its checkpoints for scoring."""
    from rayrec.inference.model import Model
    from rayrec.training.run_folder import find_model

    return Model(find_model(os.fspath(model)), device)


def executor(local: bool, address: str | None) -> Executor:
    if local and address:
        raise UserError("--local runs without Ray, so it cannot be combined with --address.")
    if local:
        from rayrec.training.launch import execute_locally

        return execute_locally
    from rayrec.cluster.trainer import RayExecutor

    return RayExecutor(address)


@contextmanager
def _saying_how_to_resume(command: str) -> Iterator[None]:
    try:
        yield
    except Interrupted as stop:
        raise Interrupted(f"{stop} To resume: {command or 'repeat the command.'}") from None


def with_run_dir(
    verb: str, config: ConfigSource, overrides: Overrides, settings: dict[str, Any]
) -> tuple[dict[str, Any], str]:
    """Settings that name a run folder and, if the user named none, the command that resumes in it."""
    from rayrec.storage import absolute_output
    from rayrec.training.config_file import merge

    run = settings.get("run") or {}
    if not isinstance(run, dict) or run.get("dir") is not None:
        return settings, ""
    named = isinstance(config, str | os.PathLike)
    stem = f"runs/{Path(str(config)).stem if named else 'run'}-{time.strftime('%Y%m%d-%H%M%S')}"
    folders = (absolute_output(stem + (f"-{number}" if number > 1 else "")) for number in count(1))
    folder = next(folder for folder in folders if not os.path.exists(folder))
    if named and isinstance(overrides, Sequence) and "working_dir_files" not in Path.cwd().parts:
        arguments = [str(config), *overrides, f"run.dir={folder}"]
    else:
        arguments = [f"{folder}/config.yaml"]
    return merge(settings, {"run.dir": folder}), shlex.join(["rayrec", verb, *arguments])
