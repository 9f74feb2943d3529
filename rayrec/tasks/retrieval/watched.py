"""The users, their features and their items, as features to check for drift."""

from rayrec.tasks.features.watched import watched_features as watched_columns
from rayrec.tasks.retrieval.known import UNKNOWN
from rayrec.tasks.retrieval.queries import HISTORY, TARGETS, UNKNOWN_HISTORY, USER, UserEncoder
from rayrec.tasks.watched import Watched, rarest_share


def watched_features(encoder: UserEncoder) -> list[Watched]:
    """Rows of users have a history and the queries of a log have targets. Whichever is absent is not compared."""
    features, num_items = encoder.features, len(encoder.items)
    new_items = rarest_share(encoder.items.vocabulary.clicks)
    new_users = float((encoder.users.trained.lengths <= 1).mean())  # each would be new without one row of the log
    watched = [
        Watched(features.user, "id", USER, role="user", unknown=UNKNOWN, new_share=new_users, only_unseen=True),
        Watched(features.item, "id", TARGETS, role="item", unknown=UNKNOWN, num_ids=num_items, new_share=new_items),
        Watched(
            features.history,
            "id",
            HISTORY,
            role="history",
            dropped=UNKNOWN_HISTORY,
            new_share=new_items,
            only_unseen=True,
        ),
    ]
    if tower := encoder.towers.get("user"):
        watched += watched_columns(tower, "user/", taken=[feature.name for feature in watched])
    return watched
