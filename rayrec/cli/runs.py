"""Commands that start a run."""

import json
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from rayrec import plugins
from rayrec.api import training
from rayrec.cli.options import Address, AsJson, ConfigName, Local, Overrides
from rayrec.errors import UserError


class Verb(StrEnum):
    """The commands that can be submitted as a job."""

    train = "train"
    tune = "tune"


def train(
    config: ConfigName,
    overrides: Overrides = None,
    local: Local = False,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Train a model, or resume the run in run.dir."""
    result = training.train(config, overrides or [], local=local, address=address)
    if as_json:
        print(json.dumps(result))
        return
    from rayrec.training.monitor import format_metrics

    rows = result["rows"]
    seconds = result["timings"]["total"]
    print(f"trained     {result['steps']:,} steps, {rows['trained']:,} rows, {seconds:,.1f} s")
    if rows["rejected"]:
        print(f"rejected    {rows['rejected']:,} rows, listed in {result['run_dir']}/rejected.jsonl")
    for title, metrics in (("validation", result["metrics"]), ("test", result.get("test_metrics"))):
        if metrics:
            print(f"{title:<12}{format_metrics(metrics)}")
    print(f"model       {result['run_dir']} (step {result['model_step']:,})")


def tune(config: ConfigName, overrides: Overrides = None, address: Address = None) -> None:
    """Search the space in the config's tune section, or resume the sweep in run.dir."""
    result = training.tune(config, overrides or [], address=address)
    from rayrec.reports.page import as_text
    from rayrec.training.monitor import format_metrics

    counts = ", ".join(f"{count} {status}" for status, count in result["trials"].items())
    values = "  ".join(f"{key}={as_text(value)}" for key, value in result["best"]["values"].items())
    print(f"trials      {counts}, {result['timings']['total']:,.1f} s")
    print(f"best        trial {result['best']['trial']}: {values}")
    for title, key in (("validation", "metrics"), ("at first", "start"), ("test", "test_metrics")):
        if result.get(key):
            print(f"{title:<12}{format_metrics(result[key])}")
    if result["reruns"]:
        print(f"reruns      {result['reruns']['verdict']}")
    print(f"config      {result['run_dir']}/best.yaml")


def submit(
    verb: Verb,
    config: ConfigName,
    overrides: Overrides = None,
    address: Annotated[str | None, Option(metavar="ADDR", help="A Jobs API; by default http://127.0.0.1:8265.")] = None,
    wait: Annotated[bool, Option(help="Follow the log, and exit with the job's status.")] = True,
    code: Annotated[list[Path] | None, Option(exists=True, help="A Python file or package of yours to ship.")] = None,
    runtime_env: Annotated[str | None, Option(help="A Ray runtime environment, as a YAML file or as JSON.")] = None,
) -> None:
    """Run a command as a Ray job. Ships rayrec, the config and your code, never data."""
    from rayrec.cluster.submit import submit as submit_job
    from rayrec.config.keys import names_input
    from rayrec.config.loading import flatten, merge, read_settings, validate
    from rayrec.sweeps.sweep import read_space

    settings = read_settings(config, overrides or [])
    if verb is Verb.tune:
        read_space(settings)
    checked = validate(settings)
    resolved = dict(flatten(checked.as_dict()))
    # The job starts in a folder of Ray's, where a relative input would mean nothing.
    settings = merge(settings, {key: value for key, value in resolved.items() if names_input(checked, key)})
    settings["code"] = [Path(name).name if plugins.is_file(name) else name for name in resolved["code"]]
    shipped_code = _local_code(resolved["code"]) + (code or [])
    _check_distinct_names(shipped_code)
    raise Exit(submit_job(verb, Path(config).stem, settings, address, shipped_code, runtime_env, wait))


def _local_code(names: list[str]) -> list[Path]:
    """The entries of the config's `code` that must be shipped: files, and modules in the working folder."""
    files = [Path(name) for name in names if plugins.is_file(name)]
    modules = [_local_module(name) for name in names if not plugins.is_file(name)]
    return files + [path for path in modules if path]


def _check_distinct_names(code: list[Path]) -> None:
    """Refuse two paths of the same name, since all code lands in one folder of the job."""
    by_name: dict[str, Path] = {}
    for path in map(Path.resolve, code):
        if by_name.setdefault(path.name, path) != path:
            raise UserError(f"{by_name[path.name]} and {path} cannot both be shipped under one name. Rename one.")


def _local_module(name: str) -> Path | None:
    """The package or file in the working folder that holds a module. None if the module is installed elsewhere."""
    top = name.partition(".")[0]
    return next(filter(Path.exists, (Path(top), Path(f"{top}.py"))), None)
