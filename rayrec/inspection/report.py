"""The report that `rayrec check` prints."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rayrec.inspection.wording import counted, one_line

_MOST_SHOWN = 10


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

    def __str__(self) -> str:
        lines = []
        for title, rows in self.sections.items():
            lines += [title, *_aligned(rows), ""]
        warnings = list(dict.fromkeys(self.warnings))
        lines += [f"Warning: {one_line(warning)}" for warning in warnings]
        verdict = "A run would stop." if self.errors else "Nothing in the sample would stop a run."
        return "\n".join([*lines, f"{counted(len(warnings), 'warning')}. {verdict}"])


def _aligned(rows: list[Sequence[str]]) -> list[str]:
    """The lines of a table. A row's last cell may be long, so it widens no column."""
    widths = [max(len(row[at]) for row in rows if at < len(row) - 1) for at in range(max(map(len, rows)) - 1)]
    return ["  " + "  ".join([*map(str.ljust, row[:-1], widths), row[-1]]).rstrip() for row in rows]
