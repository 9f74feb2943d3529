"""What `rayrec init` asks of a task, what it gets back, and the lines of commented YAML that a draft is made of."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import yaml

from rayrec.inspection.wording import as_yaml, one_line

_COMMENT_COLUMN = 44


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


def setting_line(depth: int, key: str, value: object, reason: str = "") -> str:
    return commented(f"{'  ' * depth}{as_yaml(key)}: {as_yaml(value)}", reason)


def commented(text: str, reason: str) -> str:
    return f"{text:<{_COMMENT_COLUMN}}  {comment(reason)}" if reason else text


def comment(text: str, depth: int = 0) -> str:
    return f"{'  ' * depth}# {one_line(text)}"
