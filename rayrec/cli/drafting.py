"""Commands that look at a sample of the data: one drafts a config, the other checks one."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from rayrec.cli.options import ConfigName, Data, Overrides, Sets
from rayrec.errors import UserError

if TYPE_CHECKING:
    from rayrec.data.config import DataConfig


def init(
    data: Data,
    label: Annotated[str, Option(metavar="COLUMN", help="The column to predict, or a test such as 'rating>=4'.")],
    out: Annotated[str, Option("-o", "--output", metavar="CONFIG", help="The YAML file to write; - prints it.")],
    force: Annotated[bool, Option("--force", help="Replace CONFIG if it exists.")] = False,
    sets: Sets = None,
) -> None:
    """Draft a commented config for a click model from a sample of your data."""
    from rayrec.inspection.wording import one_line
    from rayrec.storage import Location
    from rayrec.tasks.registry import DEFAULT_TASK, TASKS

    reading = _data_config(data, sets or [])
    if out != "-":
        _check_output(out, reading.train or [], force)
    draft = TASKS[DEFAULT_TASK].draft_config(reading, label)
    for warning in draft.warnings:
        print(f"Warning: {one_line(warning)}", file=sys.stderr)
    if out == "-":
        print(draft.text, end="")
        return
    Location.of(out).write(draft.text.encode())
    for title, text in (draft.summary | {"config": out}).items():
        print(f"{title:<12}{one_line(text)}")
    config = shlex.quote(out)
    run = shlex.quote(f"runs/{Path(out).stem}")
    print(
        "\nRead the config's comments, then:\n"
        f"  rayrec check {config}\n"
        f"  rayrec train {config} run.dir={run} --local\n"
        f"  rayrec predict {run} {shlex.join(data) if len(data) < 4 else 'DATA...'} -o scores.csv"
    )


def check(
    config: ConfigName,
    overrides: Overrides = None,
    strict: Annotated[bool, Option("--strict", help="Exit with 1 if there are warnings.")] = False,
) -> None:
    """Try a config on a sample of its data, without training. Exits with 2 if a run would stop."""
    from rayrec.checking.check import check_config
    from rayrec.config.loading import load_config

    report = check_config(load_config(config, overrides or []))
    print(report)
    if report.errors:
        raise UserError("\n".join(report.error_lines()))
    if strict and report.warnings:
        raise Exit(1)


def _data_config(data: list[str], sets: list[str]) -> "DataConfig":
    """The `data` section that `init` reads with. `--set` may give any of its keys but the inputs."""
    from rayrec.config.loading import check_section, read_settings
    from rayrec.data.config import DataConfig

    known = [key for key in DataConfig.model_fields if key not in ("train", "sources", "main")]
    allowed = [f"data.{key}" for key in known]
    for assignment in sets:
        if assignment.partition("=")[0] not in allowed:
            raise UserError(f"--set takes {', '.join(allowed)}; not {assignment}.")
    section = read_settings({}, sets).get("data", {}) | {"train": data}
    return check_section(DataConfig, section, lambda: known)


def _check_output(out: str, inputs: list[str], force: bool) -> None:
    """Refuse a path for the config that would replace a file, or that would later be read as data."""
    from rayrec.storage import is_uri

    if is_uri(out):
        raise UserError("A config is read from a local file, so -o takes no URI.")
    path = Path(out).expanduser().resolve()
    for name in inputs:
        source = Path(name).resolve()
        if path == source:
            raise UserError(f"{out} is the data itself. Name another file.")
        inside = path.is_relative_to(source) and not any(part[0] in "._" for part in path.relative_to(source).parts)
        if inside or path.match(str(source)):
            raise UserError(f"{out} would lie in {name} and be read as data. Put it elsewhere.")
    if path.is_dir():
        raise UserError(f"{out} is a folder. Name a file, such as {Path(out) / 'config.yaml'}.")
    if path.exists() and not force:
        raise UserError(f"{out} exists already. Name another file, or replace it with --force.")
