"""What preparing finds out about a run's data, apart from what the model is fitted with."""

from collections.abc import Iterable
from typing import NotRequired, TypedDict

from pydantic import BaseModel

from rayrec.data.cutoff import time_text
from rayrec.data.joins.unmatched import count_unmatched, describe_share, is_sampled
from rayrec.data.preparation import FittedState, read_record
from rayrec.data.source import Source

STATE_KEY = "data.findings"
"""Their name in the fitted state, with which they last through a resume."""


class ReportedFindings(TypedDict):
    """The findings in a run's result."""

    held_out_from: NotRequired[dict[str, str]]
    """By validation source, the first time that `last:` held out, in UTC."""
    unmatched: NotRequired[dict[str, dict[str, float]]]
    """By side table and then by source, the fraction of the rows whose key it lacks."""


class Findings(BaseModel):
    """The cutoffs of hold-outs and the unmatched rows of joins. Sources go by their `Source.key`."""

    cutoffs: dict[str, float] = {}
    """By validation source, the first time that `last:` holds out, in seconds."""
    unmatched: dict[str, dict[str, float]] = {}
    sampled: list[str] = []
    """The sources whose unmatched rows were counted on a sample."""
    unused_joins: list[str] = []

    @classmethod
    def of(cls, fitted_state: FittedState) -> "Findings":
        return read_record(cls, fitted_state[STATE_KEY]) if STATE_KEY in fitted_state else cls()

    def add_unmatched(self, sources: Iterable[Source]) -> None:
        """Count the rows of each source that its side tables lack."""
        for source in sources:
            for join, share in count_unmatched(source).shares.items():
                self.unmatched.setdefault(join, {})[source.key] = share
            if is_sampled(source):
                self.sampled.append(source.key)

    def notes(self) -> list[str]:
        """Sentences for the user."""
        notes = [f"Held out for {key}: the rows from {time_text(time)} (UTC) on." for key, time in self.cutoffs.items()]
        notes += [f"No feature uses a column of data.joins.{name}." for name in self.unused_joins]
        for join, shares in self.unmatched.items():
            for key, share in shares.items():
                rows = f"the sampled rows of {key}" if key in self.sampled else f"the rows of {key}"
                notes.append(describe_share(join, share, rows))
        return notes

    def reported(self) -> ReportedFindings:
        reported = ReportedFindings()
        if self.cutoffs:
            reported["held_out_from"] = {key: time_text(time) for key, time in self.cutoffs.items()}
        if self.unmatched:
            reported["unmatched"] = self.unmatched
        return reported
