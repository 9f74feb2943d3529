"""Roles that show only beside other columns: index codes, weights, and lists that hold another field's ids."""

import re
from itertools import groupby

import numpy as np
import pyarrow.compute as pc

from rayrec.inspection.wording import words_of
from rayrec.tasks.click.drafting.columns import Column
from rayrec.tasks.click.drafting.names import hint_of, is_a_user
from rayrec.tasks.click.drafting.numbers import rate_zigzags
from rayrec.tasks.click.drafting.roles import Role
from rayrec.tasks.click.drafting.side_tables import Joined
from rayrec.tasks.click.drafting.targets import Target


def find_index_codes(roles: list[Role], targets: list[Target]) -> None:
    """Make ids of the columns that pass for counts by themselves, where a label or their neighbours show otherwise."""
    for role in roles:
        is_doubtful = role.kind == "number" and role.may_be_index
        if is_doubtful and any(rate_zigzags(role.column.numbers, target.values) for target in targets):
            role.kind = "id"
            role.reason = "whole numbers between which the label goes up and down, as it does between codes"
    for _, group in groupby(roles, key=lambda role: re.sub(r"\d+", "#", role.column.name)):
        family = list(group)  # neighbours whose names differ only by a number, as `f7` and `f8` do
        _find_small_counts(family)
        counts_have_gaps = any(role.kind == "number" and not role.column.filled.all() for role in family)
        for must_be_amounts, run in groupby(family, key=_must_be_an_amount):
            if not must_be_amounts:
                _join_indices(list(run), counts_have_gaps)


def _find_small_counts(family: list[Role]) -> None:
    """Make a number of a column that stands between two and has a few values, each rarer than the one before."""
    for before, role, after in zip(family, family[1:], family[2:], strict=False):
        column = role.column
        if role.kind != "id" or role.may_be_index or not before.kind == after.kind == "number":
            continue
        if column.numeric_fraction < 1 or hint_of(column.name):
            continue
        values, counts = np.unique(column.known_numbers, return_counts=True)
        if (
            len(values) > 3
            and values[0] == 0
            and (np.diff(counts) <= 2 * np.sqrt(counts[1:])).all()
            and values[-1] < 16
        ):
            role.kind, role.reason = "number", f"a few whole numbers among columns of counts; 0 to {values[-1]:.0f}"


def _must_be_an_amount(role: Role) -> bool:
    """Whether a column of numbers cannot hold indices. A missing id would have been given one too."""
    return role.kind == "number" and not (role.may_be_index and role.column.filled.all())


def _join_indices(run: list[Role], counts_have_gaps: bool) -> None:
    """Make ids of the doubtful columns that stand between columns of indices.

    Where the counts beside the `run` are known by their empty cells, those at its ends are taken too.
    """
    indices = [at for at, role in enumerate(run) if role.kind == "id" and role.may_be_index]
    if len(indices) < 2:
        return
    # Indices that were made for just these rows skip no value in any column.
    may_skip = any(_skips_values(run[at].column) for at in indices)
    takes_the_ends = counts_have_gaps and 3 * len(indices) >= len(run)
    for role in run if takes_the_ends else run[indices[0] : indices[-1]]:
        if role.kind == "number" and (may_skip or not _skips_values(role.column)):
            role.kind, role.reason = "id", "whole numbers that could be counts, but stand among columns of indices"


def _skips_values(column: Column) -> bool:
    return bool(column.num_distinct < np.ptp(column.known_numbers))


def adjust_to_joins(roles: list[Role], joined: Joined) -> None:
    """Make ids of the keys of side tables, and keep the times in those tables from deciding the validation."""
    for role in roles:
        if role.column.name in joined.keys and role.kind == "number":
            role.kind, role.reason = "id", "the key of a side table"
        elif role.column.name in joined.columns and role.kind == "time":
            role.moments = role.warning = None


def pair_sparse_vectors(roles: list[Role]) -> None:
    """Make a weighted bag of the indices and values of libsvm or libffm lines, as in `features` and `features_values`.

    A value's place in its list means nothing, unless every row has the same indices.
    """
    by_name = {role.column.name: role for role in roles}
    for name, role in by_name.items():
        values = by_name.get(f"{name}_values")
        if values is None or not role.column.filled.any():
            continue
        if len(role.column.values) == role.column.num_distinct * len(role.column.chunks):
            role.kind, role.reason = "none", "the same indices in every sampled row"
        elif role.column.lengths is not None or values.column.num_distinct > 1:
            role.kind, role.reason = "bag", "the indices of a sparse vector"
            role.weights, role.is_summed = values, True
            values.kind, values.warning = "none", None
        else:
            role.kind, role.reason = "id", "the one index of its field"


def pair_lists(roles: list[Role]) -> None:
    """Give each list the field whose table it shares and the column of its weights, where there are such."""
    fields = [role for role in roles if role.kind == "id"]
    for role in roles:
        if role.kind not in ("bag", "history") or role.weights:
            continue
        scores = [_same_ids_score(role, field.column) for field in fields]
        if any(scores):
            role.table = fields[int(np.argmax(scores))]
        for other in roles:
            if _holds_weights_of(other, role):
                role.weights = other


def _holds_weights_of(candidate: Role, role: Role) -> bool:
    """Whether an unused column holds a number for each item of a list."""
    items = candidate.column
    if candidate.kind != "none" or candidate.warning or candidate.separator != role.separator:
        return False
    return (
        items.lengths is not None
        and role.column.lengths is not None
        and np.array_equal(items.lengths, role.column.lengths)
        and bool(np.isfinite(items.numbers).all())
        and items.num_distinct > 1
    )


def _stems(column: Column) -> set[str]:
    """The starts of the words in a column's own name. `item.tags` holds tags, and not items."""
    words = words_of(column.name.rpartition(".")[2])
    return {word[:4] for word in (column.words if words in (["id"], ["ids"]) else words)}


def _same_ids_score(role: Role, field: Column) -> float:
    """How much a list seems to hold the ids of a field, by their overlap and their names. It is 0 if it does not."""
    items = role.column
    common = pc.sum(pc.is_in(items.distinct.filter(pc.not_equal(items.distinct, b"")), field.distinct)).as_py() or 0
    if common < max(3, 0.1 * min(items.num_distinct, field.num_distinct)):
        return 0
    jaccard = common / (items.num_distinct + field.num_distinct - common)
    named_alike = bool(_stems(items) & _stems(field) - {"id", "ids", "user"})
    if items.numeric_fraction == field.numeric_fraction == 1:
        # Two sets of ids that are both numbered from 1 overlap even if they have nothing to do with each other.
        item_ids, field_ids = np.unique(items.known_numbers), np.unique(field.known_numbers)
        in_range = ((field_ids[0] <= item_ids) & (item_ids <= field_ids[-1])).sum()
        by_chance = in_range * len(field_ids) / (np.ptp(field_ids) + 1)
        if common < 3 * by_chance and not (named_alike or (role.kind == "history" and jaccard > 0.3)):
            return 0
    score = jaccard + 1 if named_alike else jaccard
    return score / 2 if is_a_user(field.name) else score  # a list seldom holds users
