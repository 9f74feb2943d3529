"""What `rayrec init` asks of a task, what it gets back, and the lines of commented YAML that a draft is made of."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

import yaml

from rayrec.data.config import DataConfig
from rayrec.data.formats.sample import Sample
from rayrec.inspection.wording import as_column, as_yaml, one_line

_COMMENT_COLUMN = 44
_READING_REASONS = {
    "header": "line 1 names the label, so it is the header",
    "pad_short_rows": "many lines lack their last cells, which are taken to be empty",
    "columns": "the files do not name them; rename them here and below as you like",
}


class ReadingSettings(TypedDict, total=False):
    """The keys of `data` without which the files could not be read."""

    header: bool
    pad_short_rows: bool
    columns: list[str]


@dataclass(frozen=True)
class DraftOptions:
    """What the user has said of the config to draft, apart from its `data` section."""

    labels: list[str] = field(default_factory=list)
    """The columns or tests to predict, as they were typed."""
    features: Mapping[str, Any] = field(default_factory=dict)
    """The keys of `features` that were set, not yet checked."""


@dataclass(frozen=True)
class Draft:
    """A drafted config, with what `rayrec init` prints about it."""

    text: str
    """The config, as commented YAML."""
    summary: dict[str, str]
    """What was found, by title."""
    warnings: list[str]

    @property
    def settings(self) -> dict[str, Any]:
        """The config as a mapping, which `rayrec.train` takes."""
        return yaml.safe_load(self.text)


def layout_of(head: Sample) -> str:
    """How a file is laid out, in a few words."""
    if head.separator:
        return f"text with {head.separator!r} between cells and {'a' if head.header else 'no'} header"
    return f"{head.format} files"


def data_lines(
    data: DataConfig, layout: str, reading: ReadingSettings, valid: list[str], valid_reason: str
) -> list[str]:
    """The `data` section. What the user has set in `data` goes before the drafted `reading` and `valid`."""
    given = data.model_dump(mode="json", exclude_unset=True)
    inputs = given.pop("train")
    lines = [
        "data:",
        setting_line(1, "train", inputs if len(inputs) > 1 else inputs[0], layout),
        setting_line(1, "valid", given.pop("valid", valid if len(valid) > 1 else valid[0]), valid_reason),
    ]
    if given.get("columns"):
        given["columns"] = list(map(as_column, given["columns"]))
    for key, value in reading.items():
        if key not in given:
            shown = _with_ranges(reading["columns"]) if key == "columns" else value
            lines.append(setting_line(1, key, shown, _READING_REASONS[key]))
    joins = given.pop("joins", {})
    lines += [setting_line(1, key, value) for key, value in given.items()]
    if joins:
        lines += ["  joins:", *(setting_line(2, name, join) for name, join in joins.items())]
    return lines


def _with_ranges(names: list[str]) -> list[str]:
    """The names, with each run of generated ones shortened to a range such as `column2..column9`."""
    runs: list[list[str]] = []
    for name in names:
        number = re.fullmatch(r"(column|slot)(\d+)", name)
        if number and runs and runs[-1][-1] == f"{number[1]}{int(number[2]) - 1}":
            runs[-1].append(name)
        else:
            runs.append([as_column(name)])
    return [run[0] if len(run) == 1 else f"{run[0]}..{run[-1]}" for run in runs]


def setting_line(depth: int, key: str, value: object, reason: str = "") -> str:
    return commented(f"{'  ' * depth}{as_yaml(key)}: {as_yaml(value)}", reason)


def commented(text: str, reason: str) -> str:
    return f"{text:<{_COMMENT_COLUMN}}  {comment(reason)}" if reason else text


def comment(text: str, depth: int = 0) -> str:
    return f"{'  ' * depth}# {one_line(text)}"
