"""Commands that turn another system's job into configs, and print or run the commands for them."""

from __future__ import annotations

import textwrap
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option, Typer

from rayrec.cli.options import Address, Local

if TYPE_CHECKING:
    from rayrec.upstream.importers.job import Command, Job

app = Typer(
    help="Turn a OneFlow, PaddleRec or MindSpore job into configs.", no_args_is_help=True, rich_markup_mode=None
)

_FOLDER = Path("imported")
Folder = Annotated[Path, Option("-o", "--output", metavar="FOLDER", file_okay=False, help="Where the configs go.")]
Force = Annotated[bool, Option("--force", help="Write over configs that differ.")]
Run = Annotated[bool, Option("--run", help="Also run the commands.")]


@app.command(context_settings={"ignore_unknown_options": True})
def oneflow(
    words: Annotated[
        list[str] | None, Argument(metavar="[FLAGS]...", help="The flags of train.py, or its whole command line.")
    ] = None,
    folder: Folder = _FOLDER,
    force: Force = False,
    run: Run = False,
    local: Local = False,
    address: Address = None,
) -> None:
    """Import the command line of OneFlow's DLRM."""
    from rayrec.upstream.importers.oneflow import import_oneflow

    _deliver(import_oneflow(words or [], folder), force, run, local, address)


@app.command()
def paddlerec(
    config: Annotated[Path, Argument(metavar="YAML", help="A config of PaddleRec 1.8, for SR-GNN or the DNN.")],
    workspace: Annotated[str | None, Option(metavar="FOLDER", help="What {workspace} stands for.")] = None,
    stock_code: Annotated[
        bool, Option("--stock-code", help="The model and reader files are unchanged copies of PaddleRec's.")
    ] = False,
    folder: Folder = _FOLDER,
    force: Force = False,
    run: Run = False,
    local: Local = False,
    address: Address = None,
) -> None:
    """Import a PaddleRec YAML, as a config for each runner."""
    from rayrec.upstream.importers.paddlerec.runners import import_paddlerec

    _deliver(import_paddlerec(config, folder, workspace, stock_code), force, run, local, address)


@app.command()
def mindspore(
    config: Annotated[Path, Argument(metavar="JSON", help="A config of MindSpore's ProphetNet or MASS.")],
    folder: Folder = _FOLDER,
    force: Force = False,
    run: Run = False,
    local: Local = False,
    address: Address = None,
) -> None:
    """Import a MindSpore Transformer JSON, as a config for each stage."""
    from rayrec.upstream.importers.mindspore import import_mindspore

    _deliver(import_mindspore(config, folder), force, run, local, address)


def _deliver(job: Job, force: bool, run: bool, local: bool, address: str | None) -> None:
    """What is printed is a shell script: all but the job's commands is a comment."""
    job.write(force)
    where = ["--local"] * local + (["--address", address] if address else [])
    commands = [
        each if each.words[0] == "export" else replace(each, words=[*each.words, *where]) for each in job.commands
    ]
    for line in [*(f"Wrote {path}" for path in job.configs), *job.notes]:
        _comment(line)
    for reason in dict.fromkeys(job.without_effect.values()):
        _comment(
            f"No effect, as {reason}: {', '.join(key for key, why in job.without_effect.items() if why == reason)}"
        )
    for reason in dict.fromkeys(each.left_out for each in commands if each.left_out):
        _comment("\n  ".join([f"Not run, as {reason}:", *(str(each) for each in commands if each.left_out == reason)]))
    wanted = [each for each in commands if not each.left_out]
    for file in filter(None, (each.json_file for each in wanted)):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
    print(*["set -e"] * (len(wanted) > 1), *wanted, sep="\n", flush=True)
    for command in wanted if run else []:
        _run(command)


def _comment(text: str) -> None:
    print(textwrap.indent(text, "# ", lambda line: True))


def _run(command: Command) -> None:
    """In this process, so that Ctrl-C and errors end it as they end the command itself."""
    from rayrec.cli.app import app as rayrec

    with ExitStack() as stack:
        if command.json_file:
            stack.enter_context(
                redirect_stdout(stack.enter_context(open(command.json_file, "a" if command.appends else "w")))
            )
        if code := rayrec(list(command.words), prog_name="rayrec", standalone_mode=False):
            raise Exit(code)
