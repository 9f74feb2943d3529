"""Numbers and users' text as they are written in a config or a report."""

import re
from collections.abc import Iterable

import yaml


def counted(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


def percent(share: float) -> str:
    """Never rounds some to none, or most to all."""
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}".replace(".0%", "%")


def in_bytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def one_line(text: str) -> str:
    """Safe in a YAML comment and on a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def listed(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def as_yaml(value: object) -> str:
    """On one line. Text is quoted unless YAML could read it as nothing else."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_yaml(key)}: {as_yaml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_yaml, value))}]"
    is_plain = not isinstance(value, str) or re.fullmatch(r"[A-Za-z_/][\w/.-]*", value, re.ASCII)
    style = None if is_plain else '"'
    return yaml.safe_dump(value, default_style=style, allow_unicode=True, width=2**30).split("\n")[0]


def as_column(name: str) -> str:
    """Columns are matched without surrounding spaces, so one keeps `a1..a3`, `v[0]` or `x>1` from meaning more."""
    return f"{name} " if re.search(r"\d\.\..*\d]?$|\[\d+]$|[<>=]\s*-?\d+\.?\d*$", name) else name
