"""Rendering a page. The template escapes every value, and the page loads and runs nothing."""

from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined, Template

from rayrec.reports import charts
from rayrec.reports.charts import Chart


class Section(NamedTuple):
    """A part of a page under one heading. It is left out if it has neither charts nor a table."""

    title: str
    text: str = ""
    charts: Sequence[Chart] = ()
    table: Sequence[Sequence[Any]] = ()  # the first row is the header


def render(title: str, subtitle: str, facts: Mapping[str, str], sections: Sequence[Section], config: str) -> bytes:
    """An HTML page with `facts` as its headline figures, and the YAML text `config` folded away at the end."""
    page = _template().render(
        title=title, subtitle=subtitle, facts=facts, sections=sections, config=config, frame=charts
    )
    return page.encode()


@cache
def _template() -> Template:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string((files("rayrec.reports") / "page.html").read_text("utf-8"))


def as_text(value: Any) -> str:
    """A metric or a config value, short enough for a cell of a table."""
    if value is None:
        return "-"
    if isinstance(value, list):
        return "-".join(map(as_text, value)) or "none"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
