"""The Python calls that train and tune."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rayrec.api.starting import compiling_ahead, imported
from rayrec.errors import Interrupted, UserError

if TYPE_CHECKING:
    from rayrec.config.loading import ConfigSource, Overrides
    from rayrec.config.schema import Config
    from rayrec.training.launch import Executor
    from rayrec.training.result import Result


def train(
    config: ConfigSource, overrides: Overrides = (), *, local: bool = False, address: str | None = None
) -> Result:
    """Train, or resume, and return the content of the run's result.json.

    `config` is a YAML path, the name of a shipped config, or a mapping. `overrides` is a mapping with dotted keys, or
    a list of `KEY=VALUE`. In a mapping, an input such as `data.train` may be a pandas or Polars frame, an Arrow table
    or a Ray Dataset. With `local` the loop runs in this process, without Ray.
    """
    started = time.time()
    with _starting(local, address):
        from rayrec.config.loading import validate
        from rayrec.training.launch import launch

        execute = executor(local, address)
        with _in_a_run_folder("train", config, overrides, _flags(local, address), address) as (settings, command):
            checked = validate(settings)
            with compiling_ahead(checked, local):
                result = launch(checked, execute, started, command)
            _index_model(checked, result["run_dir"])
            _log_model(checked)
            return result


def tune(
    config: ConfigSource, overrides: Overrides = (), *, local: bool = False, address: str | None = None
) -> dict[str, Any]:
    """Run, or resume, the sweep in the config's `tune` section, and return the content of its result.json.

    The arguments are those of `train`. With `local` the trials run one after another in this process, without Ray.
    """
    started = time.time()
    _check_one_place(local, address)
    with (
        _starting(local, address),
        _in_a_run_folder("tune", config, overrides, _flags(local, address), address) as (settings, command),
    ):
        from rayrec.checkpoints import lock
        from rayrec.sweeps.local import run_sweep_locally
        from rayrec.sweeps.outputs import write_outputs
        from rayrec.sweeps.sweep import Sweep
        from rayrec.training import status
        from rayrec.training.launch import Driver, announce, show_notes
        from rayrec.training.summary import introduce
        from rayrec.training.tracking import tracked

        sweep = Sweep(settings)
        driver = Driver(show_notes)
        sweep.check_folder()
        with lock.hold(sweep.root, driver.lose_folder):
            sweep.claim()
            introduce(sweep.plan, sweep.summary())
            announce(sweep.root, command)
            with tracked(sweep.base.run, sweep.as_dict(), resumed=bool(sweep.trials)) as tracker:
                if tracker:  # trials hang under the sweep's run, and must not race to make a new store
                    tracker.wait_until_open()
                if local:
                    run_sweep_locally(sweep, driver)
                else:
                    status.waiting_for("Connecting to Ray" if address else "Starting Ray")
                    from rayrec.cluster.tuner import run_sweep

                    run_sweep(sweep, driver, address)
                status.waiting_for("Writing the results")
                result = write_outputs(sweep, time.time() - started)
                if tracker:
                    tracker.add_result(result)
            _index_model(sweep.base, result["run_dir"])
            _log_model(sweep.base)
            return result


@contextmanager
def _starting(local: bool, address: str | None) -> Iterator[None]:
    """Do the slow imports, and show what the command is waiting for from before them to its end."""
    from rayrec.training import status

    with status.showing(), ExitStack() as stack:
        status.waiting_for("Loading PyTorch")
        stack.enter_context(imported(local, address))
        from rayrec.training.progress import telling_of_compilation

        status.waiting_for("Looking at the inputs")
        with telling_of_compilation(status.waiting_for):
            yield


def _flags(local: bool, address: str | None) -> list[str]:
    """The options of the command that does the same."""
    if local:
        return ["--local"]
    return ["--address", address] if address else []


def _check_one_place(local: bool, address: str | None) -> None:
    if local and address:
        raise UserError("--local runs without Ray, so it cannot be combined with --address.")


def _index_model(config: Config, run_dir: str) -> None:
    """Give the finished model an approximate index, if its catalogue is large."""
    if config.build_task().recommends:
        from rayrec.checkpoints.run_folder import find_model
        from rayrec.inference.index.building import index_after_training
        from rayrec.training import status

        status.draw("")
        index_after_training(find_model(run_dir), status.say)


def _log_model(config: Config) -> None:
    """Log the finished model, with its index, to MLflow if the run asks for that."""
    if config.run.mlflow and config.run.mlflow_model:
        from rayrec.serving.mlflow_upload import upload_model

        upload_model(config.run)


def executor(local: bool, address: str | None) -> Executor:
    """What runs the training loop: this process if `local`, and otherwise the Ray cluster at `address`."""
    _check_one_place(local, address)
    if local:
        from rayrec.training.launch import execute_locally

        return execute_locally
    from rayrec.cluster.trainer import RayExecutor

    return RayExecutor(address)


@contextmanager
def _in_a_run_folder(
    verb: str, config: ConfigSource, overrides: Overrides, flags: list[str], address: str | None
) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield settings that name a run folder and, if it is a new one that the user did not name, the command to
    resume.
    """
    from rayrec.config.loading import merge, read_settings

    settings = read_settings(config, overrides)
    command = ""
    new_folder = None
    run = settings.get("run") or {}
    if isinstance(run, dict) and run.get("dir") is None:
        name = Path(config).stem if isinstance(config, str | os.PathLike) else "run"
        new_folder = _make_folder(f"runs/{name}-{time.strftime('%Y%m%d-%H%M%S')}")
        settings = merge(settings, {"run.dir": str(new_folder)})
        command = shlex.join(["rayrec", verb, *_arguments_to_resume(config, overrides, new_folder), *flags])
    try:
        with _with_lasting_inputs(settings, verb, address) as settings:
            yield settings, command
    except Interrupted as stop:
        raise Interrupted(f"{stop} To resume: {command or 'repeat the command.'}") from None
    finally:
        with suppress(OSError):
            if new_folder:  # these are empty if the run was refused
                new_folder.rmdir()
                new_folder.parent.rmdir()


@contextmanager
def _with_lasting_inputs(settings: dict[str, Any], verb: str, address: str | None) -> Iterator[dict[str, Any]]:
    """Yield the settings with inputs that a resume will find unchanged: its tables are pinned to a version, and
    its frames are stored in the run folder.
    """
    from rayrec.api.inputs import name_frames
    from rayrec.api.run_frames import FRAMES, kept_in_run
    from rayrec.api.run_tables import with_pinned_tables
    from rayrec.checkpoints.inherited import with_inherited_settings
    from rayrec.config.loading import validate
    from rayrec.data.where.syntax import parse
    from rayrec.storage import Location, absolute_output
    from rayrec.sweeps.sweep import read_space

    run = settings["run"]
    if not isinstance(run, dict) or not isinstance(run["dir"], str | os.PathLike):
        validate(settings)  # which says what is wrong with it, unless it is a number
    root = Location.of(absolute_output(str(run["dir"])))
    settings, frames = name_frames(settings, root / FRAMES)
    settings = with_inherited_settings(settings)
    # Now, since a mistake in the config should not cost the execution of a Dataset.
    config = read_space(settings).base if verb == "tune" else validate(settings)
    for where in filter(None, (data.where for data in (config.data, *config.data.sources.values()))):
        parse(where)
    settings = with_pinned_tables(settings, config, verb == "tune")
    if not frames:
        yield settings
        return
    with kept_in_run(frames, config, verb == "tune", address):
        yield settings


def _arguments_to_resume(config: ConfigSource, overrides: Overrides, folder: Path) -> list[str]:
    """The user's own arguments with `folder` added or, if they cannot be typed again, the folder's copy of them."""
    is_typed = isinstance(config, str | os.PathLike) and isinstance(overrides, Sequence)
    if is_typed and folder.is_relative_to(Path.cwd()):
        return [str(config), *overrides, f"run.dir={folder}"]
    return [f"{folder}/config.yaml"]


def _make_folder(stem: str, number: int = 1) -> Path:
    """Make a new folder named `stem`, with a number added if another command has taken that name in the same second."""
    from rayrec.storage import absolute_output

    folder = Path(absolute_output(stem if number == 1 else f"{stem}-{number}"))
    if folder.parent.is_file():
        raise UserError(f"{folder.parent} is a file, so no run folder can be made in it. Set run.dir.")
    try:
        folder.mkdir(parents=True)
    except FileExistsError:
        return _make_folder(stem, number + 1)
    return folder
