"""The layout of `--help`, without the names of Python types that Typer would show.

A command's docstring is its help. The first line is its entry in the list of commands, and must fit there at 80
columns. It ends with `Examples:` and indented command lines, which are shown as they are written. Every argument, and
every option that takes a value, has a `metavar`, which is shown as it is written too.
"""

import inspect
from collections.abc import Iterator
from typing import Any

from typer.core import TyperCommand, TyperGroup, TyperOption

_EXAMPLES = "\n\nExamples:\n"


def examples_of(command: TyperCommand | TyperGroup) -> list[str]:
    """The lines under `Examples:` in a command's help."""
    return inspect.cleandoc("\n" + _help_of(command).partition(_EXAMPLES)[2]).splitlines()


class Command(TyperCommand):
    """A command with plain help."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = [str(parameter.metavar) for parameter in self.params if not isinstance(parameter, TyperOption)]
        return [*arguments, "[OPTIONS]"]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        parameters: list[Any] = self.get_params(ctx)
        arguments = [(each.metavar, each.help) for each in parameters if not isinstance(each, TyperOption)]
        _write_help(self, ctx, formatter, {"Arguments": arguments})


class Commands(TyperGroup):
    """A list of commands, each under the heading that is its `rich_help_panel`."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["COMMAND ..."]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        commands: dict[str, Any] = dict(self.commands)
        width = max(map(len, commands))  # so that all sections align
        sections: dict[str, list[tuple[str, str]]] = {}
        for name, command in commands.items():
            summary = _help_of(command).partition("\n")[0]
            sections.setdefault(command.rich_help_panel or "Commands", []).append((name.ljust(width), summary))
        _write_help(self, ctx, formatter, sections)


def _help_of(command: TyperCommand | TyperGroup) -> str:
    return inspect.cleandoc(command.help or "")


def _write_help(
    command: TyperCommand | TyperGroup, ctx: Any, formatter: Any, sections: dict[str, list[tuple[str, str]]]
) -> None:
    """Write the usage, the description, `sections`, the options and the examples."""
    command.format_usage(ctx, formatter)
    formatter.write_paragraph()
    with formatter.indentation():
        formatter.write_text(_help_of(command).partition(_EXAMPLES)[0])
    for title, rows in (sections | {"Options": list(_option_rows(command.get_params(ctx)))}).items():
        if rows:
            with formatter.section(title):
                formatter.write_dl(rows)
    with formatter.section("Examples"):
        for line in examples_of(command):
            formatter.write(f"  {line}\n")


def _option_rows(parameters: list[Any]) -> Iterator[tuple[str, str]]:
    for option in parameters:
        if not isinstance(option, TyperOption) or option.hidden:
            continue
        names = ", ".join([*option.opts, *option.secondary_opts])
        if option.is_flag:
            yield names, option.help or ""
        elif option.required:
            yield f"{names} {option.metavar}", f"{option.help} Required."
        elif option.default is not None:
            yield f"{names} {option.metavar}", f"{option.help} Default: {option.default}."
        else:
            yield f"{names} {option.metavar}", option.help or ""
