"""Commands that turn another system's job into configs, and print or run the commands for them."""

from __future__ import annotations

import textwrap
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Context, Exit, Option, Typer

from rayrec.cli.help import Command as PlainCommand
from rayrec.cli.help import Commands
from rayrec.cli.options import Address, Local

if TYPE_CHECKING:
    from rayrec.upstream.importers.job import Command, Job

app = Typer(cls=Commands, no_args_is_help=True, rich_markup_mode=None)

_FOLDER = Path("imported")
Folder = Annotated[Path, Option("-o", "--output", metavar="FOLDER", file_okay=False, help="Where the configs go.")]
Force = Annotated[bool, Option("--force", help="Write over configs that differ.")]
Run = Annotated[bool, Option("--run", help="Run the commands after printing them.")]


@app.callback()
def import_job() -> None:
    """Turn a OneFlow, PaddleRec or MindSpore job into configs.

    It writes the configs, and prints the rayrec commands that do the job's work.

    Examples:
      rayrec import paddlerec config.yaml --workspace diginetica
    """


@app.command(cls=PlainCommand, context_settings={"ignore_unknown_options": True})
def oneflow(
    context: Context,
    words: Annotated[
        list[str] | None, Argument(metavar="[FLAGS]...", help="The flags of train.py, or its whole command line.")
    ] = None,
    folder: Folder = _FOLDER,
    force: Force = False,
    run: Run = False,
    local: Local = False,
    address: Address = None,
) -> None:
    """Import the command line of OneFlow's DLRM.

    Examples:
      rayrec import oneflow --data_dir criteo --learning_rate 24
    """
    from rayrec.upstream.importers.oneflow import import_oneflow

    _deliver(context, import_oneflow(words or [], folder), force, run, local, address)


@app.command(cls=PlainCommand)
def paddlerec(
    context: Context,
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
    """Import a PaddleRec YAML, as a config for each runner.

    Examples:
      rayrec import paddlerec config.yaml --workspace diginetica --run
    """
    from rayrec.upstream.importers.paddlerec.runners import import_paddlerec

    _deliver(context, import_paddlerec(config, folder, workspace, stock_code), force, run, local, address)


@app.command(cls=PlainCommand)
def mindspore(
    context: Context,
    config: Annotated[Path, Argument(metavar="JSON", help="A config of MindSpore's ProphetNet or MASS.")],
    folder: Folder = _FOLDER,
    force: Force = False,
    run: Run = False,
    local: Local = False,
    address: Address = None,
) -> None:
    """Import a MindSpore JSON, as a config for each stage.

    Examples:
      rayrec import mindspore finetune.json -o configs/gigaword
    """
    from rayrec.upstream.importers.mindspore import import_mindspore

    _deliver(context, import_mindspore(config, folder), force, run, local, address)


def _deliver(context: Context, job: Job, force: bool, run: bool, local: bool, address: str | None) -> None:
    """Write a job's configs, print its commands as a shell script, and run them if that was asked for."""
    job.write(force)
    commands = [_with_cluster_options(command, local, address) for command in job.commands]
    _print_report(job, commands)
    wanted = [command for command in commands if not command.left_out]
    for command in wanted:
        if command.json_file:
            Path(command.json_file).parent.mkdir(parents=True, exist_ok=True)
    if len(wanted) > 1:
        print("set -e")
    print(*wanted, sep="\n", flush=True)
    if run:
        for command in wanted:
            _run(context, command)


def _with_cluster_options(command: Command, local: bool, address: str | None) -> Command:
    if command.words[0] == "export":  # which never uses Ray
        return command
    words = list(command.words)
    if local:
        words.append("--local")
    if address:
        words += ["--address", address]
    return replace(command, words=words)


def _print_report(job: Job, commands: list[Command]) -> None:
    """Print, as shell comments, what was written, which keys have no effect and which commands are left out."""
    for path in job.configs:
        _comment(f"Wrote {path}")
    for note in job.notes:
        _comment(note)
    for reason in dict.fromkeys(job.without_effect.values()):
        keys = [key for key, why in job.without_effect.items() if why == reason]
        _comment(f"No effect, as {reason}: {', '.join(keys)}")
    for reason in dict.fromkeys(command.left_out for command in commands if command.left_out):
        left_out = [str(command) for command in commands if command.left_out == reason]
        _comment("\n  ".join([f"Not run, as {reason}:", *left_out]))


def _comment(text: str) -> None:
    print(textwrap.indent(text, "# ", lambda line: True))


def _run(context: Context, command: Command) -> None:
    """Run a command in this process, so that Ctrl-C and errors end the import as they would end the command."""
    rayrec = context.find_root().command
    with ExitStack() as stack:
        if command.json_file:
            file = stack.enter_context(open(command.json_file, "a" if command.appends else "w"))
            stack.enter_context(redirect_stdout(file))
        if code := rayrec.main(list(command.words), prog_name="rayrec", standalone_mode=False):
            raise Exit(code)
