"""Roles that show only beside other columns: leaks, weights, and lists that hold another field's ids."""

import numpy as np
import pyarrow.compute as pc

from rayrec.tasks.click.drafting.columns import Column
from rayrec.tasks.click.drafting.estimates import LeakTest
from rayrec.tasks.click.drafting.roles import Role, is_a_user

_MIXER = np.uint64(0x9E3779B97F4A7C15)


def leave_out_leaks(roles: list[Role], labels: np.ndarray) -> None:
    features = [role for role in roles if role.kind in ("number", "id", "bag", "history")]
    row_keys = np.zeros(len(labels), np.uint64)
    for role in features:
        np.add.at(row_keys, role.column.rows, role.column.codes.astype(np.uint64))
        row_keys *= _MIXER
    test = LeakTest(labels, row_keys)
    for role in features:
        column = role.column
        if auc := test.of_numbers(column.numbers) if role.kind == "number" else test.of_ids(column.codes, column.rows):
            role.kind, role.reason = "none", f"alone it gives the label away (AUC {auc:.3f})"
            role.warning = "add it only if it is known before the label is"


def pair_lists(roles: list[Role]) -> None:
    for role in roles:
        if role.kind not in ("bag", "history"):
            continue
        fields = [each for each in roles if each.kind == "id"]
        kinship = [_kinship(role, field.column) for field in fields]
        if any(kinship):
            role.table = fields[int(np.argmax(kinship))]
        for other in roles:
            items = other.column
            if (
                other.kind == "none"
                and other.separator == role.separator
                and items.lengths is not None
                and np.array_equal(items.lengths, role.column.lengths)  # type: ignore[arg-type]
                and np.isfinite(items.numbers).all()
                and items.num_distinct > 1
                and not other.warning
            ):
                role.weights = other


def _kinship(role: Role, field: Column) -> float:
    """Above 0 if the list seems to hold the field's ids. Two sets that are both numbered from 1 overlap anyway."""
    items = role.column
    common = pc.sum(pc.is_in(items.distinct.filter(pc.not_equal(items.distinct, b"")), field.distinct)).as_py() or 0
    if common < max(3, 0.1 * min(items.num_distinct, field.num_distinct)):
        return 0
    likeness = common / (items.num_distinct + field.num_distinct - common)
    named_alike = bool({word[:4] for word in items.words} & {word[:4] for word in field.words} - {"id", "ids", "user"})
    if items.numeric_share == field.numeric_share == 1:
        own, theirs = np.unique(items.known_numbers), np.unique(field.known_numbers)
        by_chance = ((theirs[0] <= own) & (own <= theirs[-1])).sum() * len(theirs) / (np.ptp(theirs) + 1)
        if common < 3 * by_chance and not (named_alike or (role.kind == "history" and likeness > 0.3)):
            return 0
    return (likeness + named_alike) / (1 + is_a_user(field))
