"""The list of commands. Each imports what it needs when it runs, so `--help` answers at once."""

import typer

from rayrec.cli import checks, drafting, encoding, importing, runs, scoring, submitting

app = typer.Typer(
    help="Train recommendation models on Ray.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(drafting.init)
app.command()(drafting.check)
app.command()(runs.train)
app.command()(runs.tune)
app.command(context_settings=submitting.CONTEXT_SETTINGS)(submitting.submit)
app.command("eval")(scoring.evaluate)
app.command()(scoring.predict)
app.command()(scoring.embed)
app.command()(scoring.index)
app.command()(scoring.compare)
app.command()(scoring.export)
app.command()(encoding.encode)
app.command("time")(checks.time_steps)
app.command()(checks.verify)
app.add_typer(importing.app, name="import")
