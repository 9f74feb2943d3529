"""Formatting numbers, names and users' text for a drafted config or a report."""

import re
from collections.abc import Iterable

import yaml


def counted(count: float, noun: str) -> str:
    """A count with its noun, such as `1 row` or `2,000 rows`."""
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"


def percent(fraction: float) -> str:
    """A fraction as a percentage. Only 0 reads `0%`, and only 1 reads `100%`."""
    if 0 < fraction < 0.001:
        return "<0.1%"
    if 0.999 < fraction < 1:
        return ">99.9%"
    return f"{fraction:.1%}".replace(".0%", "%")


def in_bytes(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def one_line(text: str) -> str:
    """The text with unprintable characters escaped, so that it is safe in a YAML comment and on a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def listed(names: Iterable[str], most: int = 8) -> str:
    """The first `most` names with commas between them, and a count of the rest."""
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def words_of(name: str) -> list[str]:
    """The words of a column's name in lower case, which are the same for `userId` and `user_id`."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def as_yaml(value: object) -> str:
    """A value as YAML on one line. Text is quoted unless YAML could read it as nothing else."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_yaml(key)}: {as_yaml(member)}" for key, member in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(as_yaml, value))}]"
    is_plain = not isinstance(value, str) or re.fullmatch(r"[A-Za-z_/][\w/.-]*", value, re.ASCII)
    style = None if is_plain else '"'
    return yaml.safe_dump(value, default_style=style, allow_unicode=True, width=2**30).split("\n")[0]


def as_column(name: str) -> str:
    """A column's name as a config must spell it.

    A name such as `a1..a3`, `v[0]` or `x>1` would be read as a range, an element or a test. A trailing space prevents
    that, and columns are matched without it.
    """
    return f"{name} " if re.search(r"\d\.\..*\d]?$|\[\d+]$|[<>=]\s*-?\d+\.?\d*$", name) else name
