"""Finding the columns that would tell a model its label, because they are recorded with it or after it."""

from typing import NamedTuple

import numpy as np

from rayrec.tasks.click.drafting.columns import Column
from rayrec.tasks.click.drafting.estimates import LEAK_AUC, LeakTest
from rayrec.tasks.click.drafting.names import is_an_outcome
from rayrec.tasks.click.drafting.roles import Role
from rayrec.tasks.click.drafting.targets import Target

_MIXER = np.uint64(0x9E3779B97F4A7C15)
_LEAST_EVIDENCE = 14  # -ln of the probability of a pattern under chance: about one in a million
_LEAST_EVIDENCE_IF_NAMED = 4.6  # one in a hundred, for a column that is named like an outcome
_MOST_EXCEPTIONS = 0.005  # of the number that chance would give
_LEAST_RULED_OUT = 0.2  # of the rows; a flag that rules the label out for fewer, such as one for bots, is no outcome
_NOTHING = r"^(?i:0(\.0*)?|false|f|no|n|none)$"


def leave_out_leaks(roles: list[Role], targets: list[Target]) -> None:
    """Change the role of each column that gives a label away to `none`, with a warning."""
    features = [role for role in roles if role.kind in ("number", "id", "bag", "history")]
    row_keys = np.zeros(len(targets[0].values), np.uint64)  # a hash of each row's features, by which copies are known
    for role in features:
        np.add.at(row_keys, role.column.rows, role.column.codes.astype(np.uint64))
        row_keys *= _MIXER
    for target in targets:
        search = _LeakSearch(target, row_keys)
        for role in features:
            if role.kind != "none" and (reason := search.reason_against(role)):
                role.kind = "none"
                role.reason = reason
                role.warning = "add it only if it is known before the label is"


class _LeakSearch:
    """The tests of columns against one label. A regression's label counts as true where it is not 0."""

    def __init__(self, target: Target, row_keys: np.ndarray) -> None:
        self.target = target
        self.known = np.isfinite(target.values)
        self.is_true = self.known & (target.values != 0)
        self.test = LeakTest(self.is_true, row_keys)
        # Few columns make many rows alike by chance, so only rows that copy the one before them count as copies.
        self.counted = self.known & np.append(True, (row_keys[1:] != row_keys[:-1]) | np.diff(self.is_true))

    def reason_against(self, role: Role) -> str | None:
        column = role.column
        name = self.target.name
        if not self.target.is_binary:
            if role.kind == "number" and (correlation := self._rank_correlation(column)) >= LEAK_AUC:
                return f"alone it gives {name} away (rank correlation {correlation:.3f})"
            if self.is_true[self.known].mean() > 1 - _LEAST_RULED_OUT / 4:  # 0 is then a value like any other
                return None
        if role.kind == "number":
            auc = self.test.of_numbers(column.numbers)
        else:
            auc = self.test.of_ids(column.codes, column.rows)
        if auc and self.target.is_binary:
            return f"alone it gives {name} away (AUC {auc:.3f})"
        if auc:
            return f"alone it shows where {name} is 0 (AUC {auc:.3f})"
        return self._implication(column) if column.lengths is None else None

    def _rank_correlation(self, column: Column) -> float:
        rows = self.known & np.isfinite(column.numbers)
        if rows.sum() < max(20, len(rows) / 2):
            return 0
        ranks = [_ranks(values[rows]) for values in (column.numbers, self.target.values)]
        return abs(float(np.corrcoef(ranks)[0, 1])) if all(map(np.ptp, ranks)) else 0

    def _implication(self, column: Column) -> str | None:
        """How the column implies the label, as a purchase implies a click, or is implied by it. None if neither.

        A strong feature makes the label likely. Only an outcome makes it certain.
        """
        name = self.target.name
        true, false = ("true", "false") if self.target.is_binary else ("not 0", "0")
        evidence = _LEAST_EVIDENCE_IF_NAMED if is_an_outcome(column.name) else _LEAST_EVIDENCE
        for happened, not_happened in _sides(column):
            if self._always(self.is_true, happened.rows, evidence):
                return f"it implies the label: {name} is {true} in {happened}"
            rules_out_many = not_happened.rows.mean() >= _LEAST_RULED_OUT
            if rules_out_many and self._always(~self.is_true, not_happened.rows, evidence):
                return f"the label implies it: {name} is {false} in {not_happened}"
        return None

    def _always(self, outcome: np.ndarray, rows: np.ndarray, least_evidence: float) -> bool:
        """Whether the `rows` have the `outcome`, with hardly an exception, and are too many for that to be chance."""
        outcome, rows = outcome[self.counted], rows[self.counted]
        if not rows.any() or not 0 < (rate := outcome.mean()) < 1:
            return False
        exceptions = (rows & ~outcome).sum()
        is_beyond_chance = -rows.sum() * np.log(rate) >= least_evidence
        return bool(is_beyond_chance and exceptions <= _MOST_EXCEPTIONS * rows.sum() * (1 - rate))


class _Side(NamedTuple):
    """The rows in which a column says that something happened, or those in which it says that it did not."""

    rows: np.ndarray
    value: str

    def __str__(self) -> str:
        return f"the {self.rows.sum():,} rows where it is {self.value}"


def _sides(column: Column) -> list[tuple[_Side, _Side]]:
    """The ways to read a column as the record of an event: where that happened, and where it did not.

    Such a column has two values, or is mostly 0 or empty. An age of 0 or one category among many may also settle a
    label, but is no event.
    """
    is_nothing = ~column.filled | column.matches(_NOTHING)
    if len(column.distinct) == 2:
        first, second = (_Side(column.codes == code, _shown(column.distinct[code].as_py())) for code in (0, 1))
        return [(first, second), (second, first)]
    if is_nothing.mean() >= 0.5 or is_an_outcome(column.name):
        nothing = "0 or empty" if column.numeric_fraction == 1 else "false or empty"
        return [(_Side(~is_nothing, f"not {nothing}"), _Side(is_nothing, nothing))]
    return []


def _shown(cell: bytes) -> str:
    return cell.decode(errors="replace")[:30] or "empty"


def _ranks(values: np.ndarray) -> np.ndarray:
    """The rank of each value. Equal values share the mean of their ranks."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[codes]
