"""The command that runs another command as a Ray job."""

import json
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option
from typer.core import TyperOption

from rayrec import plugins
from rayrec.errors import UserError

TRAINING_COMMANDS = ("train", "tune")
SCORING_COMMANDS = ("eval", "predict", "compare", "embed", "index")
"""A command can join these if its parameters have the usual names: `model*`, `data`, `out`, `sets` and `code`."""
Verb = StrEnum("Verb", [*TRAINING_COMMANDS, *SCORING_COMMANDS])  # type: ignore[misc]
# Unknown options are the submitted command's. Its `-o/home/x` would be searched for an `-h`.
CONTEXT_SETTINGS = {"ignore_unknown_options": True, "help_option_names": ["--help"]}


def submit(
    context: Context,
    verb: Annotated[Verb, Argument(metavar="COMMAND", help=f"One of {', '.join(Verb)}.")],
    arguments: Annotated[list[str], Argument(metavar="ARGUMENTS...", help="Those of that command.")],
    address: Annotated[
        str | None, Option(metavar="ADDR", help="The cluster's Jobs API. Default: http://127.0.0.1:8265.")
    ] = None,
    wait: Annotated[bool, Option(help="Follow the log and exit as the job does, unless --no-wait.")] = True,
    code: Annotated[list[str] | None, Option(metavar="PATH", help="A Python file or package of yours to ship.")] = None,
    runtime_env: Annotated[
        str | None, Option(metavar="ENV", help="A Ray runtime environment, as a YAML file or as JSON.")
    ] = None,
) -> None:
    """Run another command as a job on a Ray cluster.

    rayrec, the config and your code are sent to the cluster. Data and models are not, so the cluster must be able to
    read them.

    Examples:
      rayrec submit train clicks.yaml run.dir=s3://runs/first --address http://head:8265
      rayrec submit eval s3://runs/first s3://logs/test --address http://head:8265
    """
    root = context.find_root()
    command = root.command.commands[verb]  # type: ignore[attr-defined]
    values = command.make_context(verb, list(arguments), parent=root).params  # so a mistake shows before any upload
    if values.get("gate") and not wait:
        raise UserError("--gate answers by the exit code, which --no-wait does not wait for. Leave out one of them.")

    from rayrec.cluster.submit import Job
    from rayrec.cluster.submit import submit as submit_job

    shipped = _local_code(code or [])
    files = {}
    if verb in TRAINING_COMMANDS:
        if missing := [name for name in code or [] if not Path(name).exists()]:
            raise UserError(f"--code: {missing[0]} does not exist.")
        name = f"{Path(values['config']).stem}.yaml"
        files[name], own_code = _whole_config(verb, values["config"], values["overrides"] or [])
        shipped += _local_code(own_code)
        values |= {"config": f"./{name}", "overrides": None}
    else:
        values = _for_the_cluster(values) | {"code": list(map(_name_in_job, code or []))}
    _check_distinct_names(shipped)
    job = Job([verb, *_as_arguments(command.params, values)], files, shipped, prints_result=verb in SCORING_COMMANDS)
    raise Exit(submit_job(job, address, runtime_env, wait))


def _whole_config(verb: str, config: str, overrides: list[str]) -> tuple[str, list[str]]:
    """The YAML of a checked config that needs no other file, and the entries of its `code`."""
    from rayrec.config.keys import names_input
    from rayrec.config.loading import flatten, merge, read_settings, to_yaml, validate
    from rayrec.sweeps.sweep import read_space

    settings = read_settings(config, overrides)
    if verb == "tune":
        read_space(settings)
    checked = validate(settings)
    resolved = dict(flatten(checked.as_dict()))
    # The job starts in a folder of Ray's, where a relative input would mean nothing.
    settings = merge(settings, {key: value for key, value in resolved.items() if names_input(checked, key)})
    settings["code"] = list(map(_name_in_job, resolved["code"]))
    return to_yaml(settings), resolved["code"]


def _for_the_cluster(values: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters of a scoring command, such that they mean the same in the job's working folder."""
    from rayrec.data.config import absolute_inputs
    from rayrec.inference.load import overrides_in
    from rayrec.storage import absolute

    changed = {name: _model_for_the_cluster(value) for name, value in values.items() if name.startswith("model")}
    if values.get("data"):
        try:
            changed["data"] = absolute_inputs(values["data"])  # type: ignore[assignment]
        except ValueError as error:
            raise UserError(f"DATA: {error}.") from None
    changed |= {name: absolute(values[name]) for name in ("allow_items", "exclude_items") if values.get(name)}
    if values.get("out"):
        absolute(values["out"])  # refuses a URI with credentials before the cluster sees it
    sets = [*(overrides_in(values["config"]) if values.get("config") else []), *(values.get("sets") or [])]
    return {**values, **changed, "config": None, "sets": [text for given in sets for text in _with_full_paths(given)]}


def _model_for_the_cluster(name: str) -> str:
    """A model's full name. A relative one that is not here is taken for the `run.dir` of a submitted run."""
    from rayrec.storage import absolute, is_uri

    if is_uri(name) or name.startswith(("/", "~", "file:")):
        return absolute(name)
    run = name.partition("/checkpoints/")[0]  # a checkpoint's name, such as epoch-2, need not be a folder
    return absolute(name) if Path(run).exists() else f"~/rayrec/{name}"


def _with_full_paths(assignment: str) -> list[str]:
    """A `KEY=VALUE` as it is or, if it names input files, as one for each key with those names made absolute."""
    from rayrec.config.keys import names_input
    from rayrec.config.loading import flatten, load_config, read_settings
    from rayrec.data.config import absolute_inputs

    if not assignment.startswith("data."):
        return [assignment]
    defaults = load_config({})
    settings = dict(flatten(read_settings({}, [assignment])))
    inputs = [key for key, value in settings.items() if value and names_input(defaults, key)]
    if not inputs:
        return [assignment]
    for key in inputs:
        try:
            names = absolute_inputs(settings[key])
        except ValueError as error:
            raise UserError(f"{key}: {error}.") from None
        settings[key] = names if isinstance(settings[key], list) else names[0]
    return [f"{key}={json.dumps(value, ensure_ascii=False, default=str)}" for key, value in settings.items()]


def _as_arguments(parameters: list[Any], values: Mapping[str, Any]) -> list[str]:
    """The command line that gives a command's parameters these values. No value can pass for an option."""
    options = []
    positional = []
    for parameter in parameters:
        value = values.get(parameter.name)
        if value is None or value is False:
            continue
        texts = list(map(str, value if isinstance(value, list | tuple) else [value]))
        if not isinstance(parameter, TyperOption):
            positional += texts
        elif value is True:
            options.append(parameter.opts[0])
        else:
            options += [f"{max(parameter.opts, key=len)}={text}" for text in texts]
    return [*options, "--", *positional]


def _local_code(names: list[str]) -> list[Path]:
    """The code that must be shipped: files, folders, and modules in the working folder. Others are installed."""
    paths = []
    for name in names:
        if plugins.is_file(name) or "/" in name or Path(name).exists():
            if not Path(name).exists():
                raise UserError(f"The code {name} does not exist.")
            paths.append(Path(name))
        else:
            top = name.partition(".")[0]
            paths += list(filter(Path.exists, (Path(top), Path(f"{top}.py"))))[:1]
    return paths


def _name_in_job(code: str) -> str:
    """What a file, package or module is called once it lies in the job's working folder."""
    return Path(code).resolve().name if Path(code).exists() else code


def _check_distinct_names(code: list[Path]) -> None:
    """Refuse two paths of the same name, since all code lands in one folder of the job."""
    by_name: dict[str, Path] = {}
    for path in map(Path.resolve, code):
        if by_name.setdefault(path.name, path) != path:
            raise UserError(f"{by_name[path.name]} and {path} cannot both be shipped under one name. Rename one.")
