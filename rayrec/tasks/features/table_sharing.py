"""Which of the fields that share a table decides whether an id has a row.

A history holds the items that were clicked. If its ids counted towards `min_count` or a cap on rows, a rare candidate
would have a row just when it was clicked, and the model would learn that an item without a row never is. So one field
of each shared table leads: only its own counts decide which of its ids it finds there.
"""

from enum import IntEnum

from rayrec.tasks.features.fields import Field, Fields, IdMapper

_LIKELIEST_CANDIDATE_FIRST = ("one", "bag", "history")


class Role(IntEnum):
    """A field's part in its table."""

    ALONE = 0
    LEADER = 1
    FOLLOWER = 2


def roles_in_tables(fields: Fields) -> dict[str, Role]:
    """The role of each field, by its name.

    A single id leads before a bag, and a bag before a history. Among equals, the table's owner leads.
    """
    fields_by_mapper: dict[IdMapper, list[Field]] = {}
    for field in fields.all:
        fields_by_mapper.setdefault(field.id_mapper, []).append(field)
    roles = {}
    for sharing in fields_by_mapper.values():
        leader, *followers = sorted(sharing, key=_precedence)
        roles[leader.name] = Role.LEADER if followers else Role.ALONE
        roles |= {field.name: Role.FOLLOWER for field in followers}
    return roles


def _precedence(field: Field) -> tuple[int, bool]:
    return _LIKELIEST_CANDIDATE_FIRST.index(field.config.holds), field.name != field.id_mapper.owner
