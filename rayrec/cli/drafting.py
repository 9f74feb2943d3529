"""Commands that look at a sample of the data: one drafts a config, the other checks one."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from rayrec.api import configs
from rayrec.cli.options import ConfigName, Data, Overrides, Sets
from rayrec.cli.tables import print_entry
from rayrec.cli.waiting import working_on


def init(
    data: Data,
    label: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="The column to predict, or a test such as 'rating>=4'. Repeat it for several."),
    ] = None,
    out: Annotated[str, Option("-o", "--output", metavar="CONFIG", help="The file to write, or - to print.")] = "-",
    force: Annotated[bool, Option("--force", help="Replace CONFIG if it exists.")] = False,
    sets: Sets = None,
    task: Annotated[str, Option(metavar="NAME", help="What to predict: click, session or retrieval.")] = "click",
) -> None:
    """Draft a config from a sample of your data.

    It guesses the role of each column, and writes the reason for each guess as a comment. Read the comments before you
    train.

    Examples:
      rayrec init clicks.csv --label click -o clicks.yaml
      rayrec init events.csv --task session -o sessions.yaml
    """
    from rayrec.inspection.wording import one_line
    from rayrec.training.status import say_folded

    with working_on("Reading a sample"):
        from rayrec.config.drafting import draft_config

        draft = draft_config(data, label, task, sets or [], None if out == "-" else out, force)
    for warning in draft.warnings:
        say_folded(f"Warning: {one_line(warning)}", indent=len("Warning: "))
    if out == "-":
        print(draft.text, end="")
        return
    for title, text in (draft.summary | {"config": out}).items():
        print_entry(title, text)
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
    """Try a config on a sample of its data, without training.

    It shows what was found in each column and how much memory a worker will need. It exits with 2 if a run would stop.

    Examples:
      rayrec check clicks.yaml
      rayrec check criteo-light data.train=logs/train --strict
    """
    from rayrec.training.status import columns_of

    width = columns_of(sys.stdout)
    try:
        with working_on("Reading a sample"):
            report = configs.check(config, overrides or [])
    except configs.CheckFailed as failure:
        print(failure.report.text(width))
        raise
    print(report.text(width))
    if strict and report.warnings:
        raise Exit(1)
