"""Making a profile from a sample of encoded rows."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rayrec.data.ragged import Ragged
from rayrec.data.rows import Rows, count_rows
from rayrec.profiles.clumps import clumps_of, clumps_of_scores, note_clumps
from rayrec.profiles.profile import FeatureProfile, IdSet, Profile, Shares
from rayrec.profiles.values import Values, count, flat_values, typical_size, values_of, watched_score
from rayrec.tasks.watched import Watched

FEWEST_HELD_OUT = 200
"""Fewer validation rows than this say too little to be a baseline."""
_MOST_SLOTS = 2**18
_BLOCKS = 16  # stretches of the sample, each of which stands in for fresh rows while the others stand for training
_MOST_COMMON = 16
_COMMON_FROM = 0.02
_LEVELS = np.array([0.01, 0.05, *np.arange(1, 10) / 10, 0.95, 0.99])
_SCORE_ROUNDING = 1e-4  # scores this close may be one score, computed in batches of different sizes


class Sample(NamedTuple):
    """Encoded rows in the order of their input, and the scores of some of them by output column."""

    rows: Rows
    num_read: int
    """How many rows it stands for."""
    scores: Rows = {}

    @property
    def num_rows(self) -> int:
        return count_rows(self.rows)


def build_profile(features: Sequence[Watched], trained: Sample, held_out: Sample | None = None) -> Profile:
    """The profile of the `trained` rows. A feature whose array they lack gets only its `new_share`."""
    present = [feature for feature in features if feature.array in trained.rows]
    scores = [watched_score(name) for name in trained.scores]
    columns, of_scores = _columns(present, trained.rows), _columns(scores, trained.scores)
    profiles = {feature.name: _profile_of(feature, columns[feature.name], trained.rows) for feature in present}
    score_profiles = {score.name: _of_numbers(score, of_scores[score.name]) for score in scores}

    clumps = note_clumps(columns, profiles)
    for feature in present:
        _add_trained(feature, columns[feature.name], profiles[feature.name], trained)
    _add_scores(trained, clumps.values(), score_profiles)
    has_held_out = held_out is not None and held_out.num_rows >= FEWEST_HELD_OUT
    if held_out and has_held_out:
        clumps = _add_held_out(present, held_out.rows, profiles)
        _add_scores(held_out, clumps.values(), score_profiles)
    for feature in features:
        if feature.new_share is not None:
            _add_new_share(profiles.setdefault(feature.name, FeatureProfile()), feature.new_share, trained)
    by_key = {feature.key: profiles[feature.name] for feature in features if feature.name in profiles}
    return Profile(rows=trained.num_rows, features=by_key, scores=score_profiles, scores_are_held_out=has_held_out)


def _columns(features: Sequence[Watched], rows: Rows) -> dict[str, Values]:
    return {feature.name: values_of(feature, rows) for feature in features}


def _profile_of(feature: Watched, values: Values, rows: Rows) -> FeatureProfile:
    return _of_ids(feature, values, rows) if feature.kind == "id" else _of_numbers(feature, values)


def _add_trained(feature: Watched, values: Values, profile: FeatureProfile, trained: Sample) -> None:
    """Give a profile its first baseline: the counts that fresh rows like those of training would have."""
    counts = count(feature, values, profile, profile.clump)
    if "unseen" in counts and feature.new_share is None and not feature.is_detail:
        (share,), num_rows = counts["unseen"]
        share += _new_share(feature, values, trained.rows, trained.num_read)
        counts["unseen"] = Shares([round(share, 6)], num_rows)
    if counts.pop("familiar", None):  # it is measured on the rows that did not choose those ids
        of_others = count(feature, values.where(_blocks(len(values.values)) % 2 == 1), profile, profile.clump)
        if "familiar" in of_others:
            counts["familiar"] = of_others["familiar"]
    profile.baselines = [counts]


def _add_held_out(features: Sequence[Watched], rows: Rows, profiles: Mapping[str, FeatureProfile]) -> dict[str, float]:
    """Give each profile a second baseline. Returns how the features clump in these rows."""
    columns = _columns(features, rows)
    clumps = clumps_of(columns, profiles)
    for feature in features:
        profile = profiles[feature.name]
        counts = count(feature, columns[feature.name], profile, clumps[feature.name])
        if "unseen" in counts and feature.new_share is None:  # it is now measured, and need not be estimated
            profile.baselines[0].pop("unseen", None)
        profile.baselines.append(counts)
    return clumps


def _add_scores(sample: Sample, feature_clumps: Iterable[float], profiles: Mapping[str, FeatureProfile]) -> None:
    """Add the scores of a sample to their profiles, as a baseline."""
    for name, clump in clumps_of_scores(feature_clumps, sample.rows, sample.scores).items():
        score = watched_score(name)
        profiles[name].baselines.append(count(score, values_of(score, sample.scores), profiles[name], clump))


def _add_new_share(profile: FeatureProfile, new_share: float, trained: Sample) -> None:
    if not profile.baselines:
        profile.baselines = [{"unseen": Shares([0], trained.num_rows)}]
    counts = profile.baselines[0]
    if "unseen" in counts:
        (share,), num_rows = counts["unseen"]
        counts["unseen"] = Shares([round(share + (1 - share) * new_share, 6)], num_rows)


def _of_numbers(feature: Watched, values: Values) -> FeatureProfile:
    """Cuts just above some quantiles, and one a little beyond each end, which a constant column needs."""
    ascending = np.sort(values.values[values.is_usable]).astype(np.float64)
    if not len(ascending):
        return FeatureProfile()
    quantiles = np.unique(ascending[(_LEVELS * len(ascending)).astype(int)])
    rounding = _SCORE_ROUNDING if feature.kind == "score" else 0
    above = ascending.searchsorted(quantiles + rounding * np.abs(quantiles), "right")
    above = above[above < len(ascending)]
    low, high = quantiles[0], quantiles[-1]
    margin = (high - low) / 4 or abs(high) / 20 or 0.5
    if feature.kind == "score":
        margin = max(margin, abs(high) / 20)
    if values.values.dtype.kind == "i":
        margin = 0.5
    cuts = np.unique([low - margin, *(ascending[above - 1] + ascending[above]) / 2, high + margin])
    return FeatureProfile(cuts=cuts.tolist(), typical=typical_size(feature, values))


def _of_ids(feature: Watched, values: Values, rows: Rows) -> FeatureProfile:
    profile = FeatureProfile()
    if feature.only_unseen:
        return profile
    size = _num_slots(feature)
    if not _has_vocabulary(feature):
        array = rows[feature.array]
        is_seen = np.zeros(size, bool)
        is_seen[(flat_values(feature, array) if isinstance(array, Ragged) else values.values) % size] = True
        profile.seen = IdSet.of(is_seen)
    slots = values.values[values.is_usable] % size
    if not len(slots):
        return profile
    distinct, counts = np.unique(slots, return_counts=True)
    is_common = counts >= max(2, _COMMON_FROM * len(slots))
    profile.common = distinct[is_common][np.argsort(-counts[is_common], kind="stable")[:_MOST_COMMON]].tolist()

    distinct, counts = np.unique(slots[_blocks(len(values.values))[values.is_usable] % 2 == 0], return_counts=True)
    order = np.argsort(-counts, kind="stable")
    is_familiar = np.zeros(size, bool)
    is_familiar[distinct[order][np.cumsum(counts[order]) - counts[order] < counts.sum() / 2]] = True
    profile.familiar = IdSet.of(is_familiar)
    return profile


def _new_share(feature: Watched, values: Values, rows: Rows, num_read: int) -> float:
    """The share of ids that will be unseen in fresh rows, beyond those that a vocabulary lacks even in these.

    It is the share whose id occurs in no other block of the sample. Whole blocks are left out, and not single rows, so
    that the users of a file that is sorted by user count as new.
    """
    size = _num_slots(feature)
    slots, blocks = _all_slots(feature, values, rows)
    any_block = np.zeros(size, np.int64)
    any_block[slots] = blocks
    is_in_several = np.zeros(size, bool)
    is_in_several[slots[any_block[slots] != blocks]] = True
    is_new = ~is_in_several[values.values[values.is_usable] % size]
    num_present = int((~values.is_missing).sum())
    share = float(is_new.sum() / num_present)
    if _has_vocabulary(feature) and feature.num_ids and is_new.any():
        # A vocabulary was made of all rows, and each of its ids was new only once, for as many rows as come together.
        is_alone = ~is_in_several[slots]
        rows_per_id = is_alone.sum() / len(np.unique(slots[is_alone]))
        num_values = len(slots) * num_read / len(values.values)
        share = min(share, float(feature.num_ids * rows_per_id / num_values))
    return share


def _all_slots(feature: Watched, values: Values, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The slot and the block of every id, of all those in a list too."""
    array, blocks = rows[feature.array], _blocks(len(values.values))
    if isinstance(array, Ragged):
        return flat_values(feature, array) % _num_slots(feature), blocks[array.row_numbers()]
    return values.values[values.is_usable] % _num_slots(feature), blocks[values.is_usable]


def _has_vocabulary(feature: Watched) -> bool:
    return feature.unknown is not None or feature.dropped is not None


def _num_slots(feature: Watched) -> int:
    return min(feature.num_ids or _MOST_SLOTS, _MOST_SLOTS)


def _blocks(num_rows: int) -> np.ndarray:
    return np.arange(num_rows) * _BLOCKS // num_rows
