"""The items of sessions and the details of their clicks, as features to check for drift."""

import numpy as np

from rayrec.data.rows import Purpose
from rayrec.tasks.session.features.config import SessionFeatures
from rayrec.tasks.session.features.details import TIMES, TYPES
from rayrec.tasks.session.features.encoder import NO_TARGET, UNKNOWN_CLICKS
from rayrec.tasks.watched import Watched


def watched_features(features: SessionFeatures, purpose: Purpose, num_items: int, new_share: float) -> list[Watched]:
    """Lengths are left out, since training has whole sessions and a server is asked about their beginnings."""
    name = features.events.item or features.items
    if purpose == "evaluate":
        return [Watched(name, "id", "target", role="items", unknown=NO_TARGET, only_unseen=True)]
    watched = [
        Watched(name, "id", "seen", role="items", dropped=UNKNOWN_CLICKS, num_ids=num_items, new_share=new_share)
    ]
    if features.time_gaps:
        watched.append(
            Watched(f"{TIMES} (gaps)", "number", "gaps", missing=0, start_marks=1, is_detail=True, unscaled=_seconds)
        )
    if features.event_types:
        watched.append(Watched(TYPES, "id", "types", missing=0, num_ids=1 + len(features.event_types), is_detail=True))
    return watched


def _seconds(buckets: np.ndarray) -> np.ndarray:
    """The shortest gap in each of the `gap_buckets`."""
    return 2 ** (buckets - 1) - 1
