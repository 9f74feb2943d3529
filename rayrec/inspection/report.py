"""The report that `rayrec check` prints."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rayrec.inspection.wording import counted, one_line

_MOST_SHOWN = 10
_NARROWEST = 20  # columns for a broken text, however little room the terminal leaves


@dataclass
class Report:
    """Tables of facts about a config and its data, with warnings and errors."""

    sections: dict[str, list[Sequence[str]]] = field(default_factory=dict)
    """Tables by title. A row of one cell is a note."""
    warnings: list[str] = field(default_factory=list)
    """Signs that a run, though it would go ahead, may not be what was meant."""
    errors: list[str] = field(default_factory=list)
    """Reasons for which a run would stop."""

    def add(self, title: str, *cells: str) -> None:
        """Add a row to the table with this title."""
        self.sections.setdefault(title, []).append(list(map(one_line, cells)))

    def error_lines(self) -> list[str]:
        """The first few distinct errors, one on each line."""
        errors = list(dict.fromkeys(self.errors))
        lines = [one_line(error.replace("\n", " ")) for error in errors[:_MOST_SHOWN]]
        if len(errors) > _MOST_SHOWN:
            lines.append(f"And {len(errors) - _MOST_SHOWN} more.")
        return lines

    def text(self, width: int | None = None) -> str:
        """The whole report. With a `width`, longer notes and warnings are broken into several lines."""
        lines = []
        for title, rows in self.sections.items():
            lines += [title, *_aligned(rows, width), ""]
        warnings = list(dict.fromkeys(self.warnings))
        lines += [_hanging("Warning: ", one_line(warning), width) for warning in warnings]
        verdict = "A run would stop." if self.errors else "Nothing in the sample would stop a run."
        return "\n".join([*lines, f"{counted(len(warnings), 'warning')}. {verdict}"])

    def __str__(self) -> str:
        return self.text()


def _aligned(rows: list[Sequence[str]], width: int | None) -> Iterator[str]:
    """The lines of a table. A row's last cell may be long, so it widens no column."""
    widths = [max(len(row[at]) for row in rows if at < len(row) - 1) for at in range(max(map(len, rows)) - 1)]
    for row in rows:
        yield _hanging("  ".join(["", *map(str.ljust, row[:-1], widths), ""]), row[-1], width).rstrip()


def _hanging(head: str, text: str, width: int | None) -> str:
    """`head` followed by `text`, which goes on below its own start if it is too long for the `width`."""
    if width is None:
        return head + text
    lines = textwrap.wrap(text, max(width - len(head), _NARROWEST), break_long_words=False, break_on_hyphens=False)
    return head + f"\n{' ' * len(head)}".join(lines)
