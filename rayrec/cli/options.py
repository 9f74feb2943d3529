"""Arguments and options that several commands take."""

from typing import Annotated

from typer import Argument, Option

ConfigName = Annotated[str, Argument(metavar="CONFIG", help="A YAML file, or a shipped config such as demo.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Changes to the config, such as train.epochs=2.")
]
ModelName = Annotated[str, Argument(metavar="MODEL", help="A run folder, its model/ or one of its checkpoints.")]
Data = Annotated[list[str], Argument(metavar="DATA...", help="Files, folders, globs or URIs with the rows.")]
Local = Annotated[bool, Option("--local", help="Run in this process, without Ray.")]
Address = Annotated[str | None, Option(metavar="ADDR", help="Run on this Ray cluster, given as HOST:6379.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Sets = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting, such as data.separator=';'.")
]
Code = Annotated[list[str] | None, Option(metavar="FILE_OR_MODULE", help="Your code that the model needs.")]


def split_names(options: list[str] | None) -> list[str]:
    """The distinct names in an option that may be repeated and may hold commas."""
    return list(dict.fromkeys(name.strip() for names in options or [] for name in names.split(",") if name.strip()))
