"""Roles that show only beside other columns: leaks, weights, and lists that hold another field's ids."""

import numpy as np
import pyarrow.compute as pc

from rayrec.tasks.click.drafting.columns import Column
from rayrec.tasks.click.drafting.estimates import LeakTest
from rayrec.tasks.click.drafting.roles import Role, is_a_user

_MIXER = np.uint64(0x9E3779B97F4A7C15)


def leave_out_leaks(roles: list[Role], labels: np.ndarray) -> None:
    """Change the role of each column that gives the label away to `none`, with a warning."""
    features = [role for role in roles if role.kind in ("number", "id", "bag", "history")]
    row_keys = np.zeros(len(labels), np.uint64)  # a hash of each row's features, by which copies are known
    for role in features:
        np.add.at(row_keys, role.column.rows, role.column.codes.astype(np.uint64))
        row_keys *= _MIXER
    test = LeakTest(labels, row_keys)
    for role in features:
        column = role.column
        auc = test.of_numbers(column.numbers) if role.kind == "number" else test.of_ids(column.codes, column.rows)
        if auc:
            role.kind = "none"
            role.reason = f"alone it gives the label away (AUC {auc:.3f})"
            role.warning = "add it only if it is known before the label is"


def pair_lists(roles: list[Role]) -> None:
    """Give each list the field whose table it shares and the column of its weights, where there are such."""
    fields = [role for role in roles if role.kind == "id"]
    for role in roles:
        if role.kind not in ("bag", "history"):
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


def _same_ids_score(role: Role, field: Column) -> float:
    """How much a list seems to hold the ids of a field, by their overlap and their names. It is 0 if it does not."""
    items = role.column
    common = pc.sum(pc.is_in(items.distinct.filter(pc.not_equal(items.distinct, b"")), field.distinct)).as_py() or 0
    if common < max(3, 0.1 * min(items.num_distinct, field.num_distinct)):
        return 0
    jaccard = common / (items.num_distinct + field.num_distinct - common)
    named_alike = bool({word[:4] for word in items.words} & {word[:4] for word in field.words} - {"id", "ids", "user"})
    if items.numeric_fraction == field.numeric_fraction == 1:
        # Two sets of ids that are both numbered from 1 overlap even if they have nothing to do with each other.
        item_ids, field_ids = np.unique(items.known_numbers), np.unique(field.known_numbers)
        in_range = ((field_ids[0] <= item_ids) & (item_ids <= field_ids[-1])).sum()
        by_chance = in_range * len(field_ids) / (np.ptp(field_ids) + 1)
        if common < 3 * by_chance and not (named_alike or (role.kind == "history" and jaccard > 0.3)):
            return 0
    score = jaccard + 1 if named_alike else jaccard
    return score / 2 if is_a_user(field) else score  # a list seldom holds users
