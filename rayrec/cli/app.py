"""The list of commands. Each imports what it needs when it runs, so `--help` answers at once."""

from functools import partial
from typing import Annotated

from typer import Exit, Option, Typer

from rayrec import __version__
from rayrec.cli import checks, drafting, drift, encoding, importing, runs, scoring, serving, submitting
from rayrec.cli.help import Command, Commands

app = Typer(
    cls=Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"rayrec {__version__}")
        raise Exit


@app.callback()
def rayrec(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Train recommendation models, on one machine or on a Ray cluster.

    Each command explains itself with --help. Results go to standard output, and progress to standard error.

    Examples:
      rayrec train demo --local
      rayrec init clicks.csv --label click -o clicks.yaml
    """


to_train = partial(app.command, cls=Command, rich_help_panel="Train a model")
to_train()(drafting.init)
to_train()(drafting.check)
to_train()(runs.train)
to_train()(runs.tune)

to_judge = partial(app.command, cls=Command, rich_help_panel="Judge a model")
to_judge("eval")(scoring.evaluate)
to_judge()(scoring.compare)
to_judge()(drift.drift)

to_use = partial(app.command, cls=Command, rich_help_panel="Use a model")
to_use()(scoring.predict)
to_use()(serving.serve)
to_use()(scoring.embed)
to_use()(scoring.index)
to_use()(scoring.export)

_TOOLS = "Other tools"
as_tool = partial(app.command, cls=Command, rich_help_panel=_TOOLS)
as_tool(context_settings=submitting.CONTEXT_SETTINGS)(submitting.submit)
as_tool("time")(checks.time_steps)
as_tool()(checks.verify)
as_tool()(encoding.encode)
app.add_typer(importing.app, name="import", rich_help_panel=_TOOLS)
