"""Comparing new rows with a profile. A feature has drifted if a share has moved both significantly and far."""

import math
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple, TypedDict

import numpy as np

from rayrec.data.rows import Rows
from rayrec.profiles.clumps import clumps_of, clumps_of_scores
from rayrec.profiles.profile import Counts, FeatureProfile, Measure, Profile, Shares
from rayrec.profiles.values import Values, count, typical_size, values_of, watched_score
from rayrec.tasks.watched import Watched

FALSE_ALARM_RATE = 0.05
"""At most this share of fresh samples of unchanged data gets a flag on any feature."""
LEAST_SHIFT = 0.1
"""A share must move this far, unless it changes tenfold as the next two say."""
_LEAST_VANISHED = 0.005  # the share of rows that had a value or a known id, if hardly any has one now
_LEAST_APPEARED = 0.05  # the share of rows that are missing now, if hardly any was
_OTHER_UNITS_FROM = 3
_DIRECTIONS: dict[Measure, tuple[int, ...]] = {"missing": (1, -1), "unseen": (1,), "values": (1, -1), "familiar": (-1,)}

Flag = Literal["missing", "unseen", "shift"]


class Change(TypedDict):
    """A figure as the profile has it, and as the new rows do."""

    expected: float
    now: float


class FeatureDrift(TypedDict):
    """The figures of one feature or score. One that does not apply to it, or that no row gives, is None."""

    kind: Literal["number", "id", "length", "score"]
    missing: Change | None
    """The share of the rows without a value."""
    unseen: Change | None
    """The share of the ids that training did not see."""
    typical: Change | None
    """The median size of the numbers."""
    shift: float | None
    """The largest share of the values that has moved: across any cut for numbers, to or from frequent ids for ids."""
    flags: list[Flag]
    """Empty unless it has drifted."""
    cause: str | None
    """For a feature with flags, what has likely happened."""


class Figures(TypedDict):
    """How new rows differ from a profile."""

    drifted: bool
    features: dict[str, FeatureDrift]
    scores: dict[str, FeatureDrift]


class _Counted(NamedTuple):
    feature: Watched
    profile: FeatureProfile
    values: Values
    counts: Counts


def compare(
    features: Sequence[Watched],
    profile: Profile,
    rows: Rows,
    scores: Rows,
    ignored: Collection[str] = (),
    false_alarm_rate: float = FALSE_ALARM_RATE,
) -> Figures:
    """The figures of encoded rows, in the order of their input, and of the `score_arrays` of all or some of them.

    The features and scores that are `ignored` get no flags.
    """
    profiles = profile.by_name(features)
    present = [feature for feature in features if feature.name in profiles and len(rows.get(feature.array, ()))]
    columns = {feature.name: values_of(feature, rows) for feature in present}
    clumps = clumps_of(columns, profiles)
    counted = [_counted(one, profiles[one.name], columns[one.name], clumps[one.name]) for one in present]
    of_scores = [
        _counted(watched_score(name), profile.scores[name], values_of(watched_score(name), scores), clump)
        for name, clump in clumps_of_scores(clumps.values(), rows, scores).items()
        if name in profile.scores
    ]
    num_tests = sum(
        len(now.shares) * len(_DIRECTIONS[measure])
        for one in (*counted, *of_scores)
        for measure, now in one.counts.items()
    )
    needed = math.log(max(1, num_tests) / false_alarm_rate)  # Bonferroni's correction

    def judged(entries: list[_Counted], needed: float) -> dict[str, FeatureDrift]:
        return {one.feature.name: _judged(one, math.inf if one.feature.name in ignored else needed) for one in entries}

    by_feature = judged(counted, needed)
    drifted = any(entry["flags"] for entry in by_feature.values())
    # A model scores its training rows otherwise than fresh ones, so a baseline of those alone cannot flag by itself.
    by_score = judged(of_scores, needed if profile.scores_are_held_out or drifted else math.inf)
    drifted |= any(entry["flags"] for entry in by_score.values())
    return Figures(drifted=drifted, features=by_feature, scores=by_score)


def _counted(feature: Watched, profile: FeatureProfile, values: Values, clump: float) -> _Counted:
    return _Counted(feature, profile, values, count(feature, values, profile, clump))


def _judged(counted: _Counted, needed: float) -> FeatureDrift:
    feature, profile, values, counts = counted
    moved: set[Measure] = set()
    changes: dict[Measure, Change] = {}
    shifts = []
    for measure, now in counts.items():
        if not (baselines := [baseline[measure] for baseline in profile.baselines if measure in baseline]):
            continue
        for direction in _DIRECTIONS[measure]:
            if np.all([_has_moved(measure, before, now, direction, needed) for before in baselines], axis=0).any():
                moved.add(measure)
        before = np.array([baseline.shares for baseline in baselines])
        nearest = np.clip(now.shares, before.min(0), before.max(0))
        if measure in ("missing", "unseen"):
            changes[measure] = Change(expected=float(nearest[0]), now=now.shares[0])
        else:
            shifts += [
                max(0.0, float((direction * (now.shares - nearest)).max())) for direction in _DIRECTIONS[measure]
            ]
    flags: list[Flag] = [flag for flag in ("missing", "unseen") if flag in moved]
    if moved & {"values", "familiar"}:
        flags.append("shift")
    size = typical_size(feature, values) if profile.typical else None
    entry = FeatureDrift(
        kind=feature.kind,
        missing=changes.get("missing"),
        unseen=changes.get("unseen"),
        typical=Change(expected=profile.typical, now=size) if profile.typical and size else None,
        shift=round(max(shifts), 6) if shifts else None,
        flags=flags,
        cause=None,
    )
    if flags:
        entry["cause"] = _cause(feature, profile, entry)
    return entry


def _has_moved(measure: Measure, before: Shares, now: Shares, direction: int, needed: float) -> np.ndarray:
    """For each share, whether it has moved far in `direction`, with the `needed` evidence."""
    old, new = np.array(before.shares), np.array(now.shares)
    distance = direction * (new - old)
    is_far = distance >= LEAST_SHIFT
    if measure in ("missing", "unseen"):
        is_far |= (distance >= _LEAST_VANISHED) & (1 - new <= (1 - old) / 10)
    if measure == "missing":
        is_far |= (distance >= _LEAST_APPEARED) & (new >= 10 * old)
    pooled = (before.rows * old + now.rows * new) / (before.rows + now.rows)
    # This is the log of the likelihood ratio. Chance exceeds x about once in exp(x) times or less, even in few rows.
    evidence = before.rows * _divergence(old, pooled) + now.rows * _divergence(new, pooled)
    return is_far & (evidence > needed)


def _divergence(share: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The Kullback-Leibler divergence of one coin from another."""
    share, other = (np.clip(one, 1e-12, 1 - 1e-12) for one in (share, other))
    return share * np.log(share / other) + (1 - share) * np.log((1 - share) / (1 - other))


def word_for_missing(feature: Watched) -> str:
    """Without a flag, the model gets the same input for an empty cell as for a zero."""
    return "missing or zero" if feature.array.endswith("dense") and feature.missing is not None else "missing"


def word_for_unseen(feature: Watched) -> str:
    """A vocabulary that met no empty cell takes one for an unknown id."""
    hides_missing = feature.unknown is not None and feature.missing is None and feature.array.endswith("ids")
    return "unseen or missing" if hides_missing else "unseen"


def _cause(feature: Watched, profile: FeatureProfile, entry: FeatureDrift) -> str:
    flags, missing, unseen, typical = entry["flags"], entry["missing"], entry["unseen"], entry["typical"]
    if feature.kind == "score":
        return "the scores have moved"
    if "missing" in flags and missing and missing["now"] >= 0.99:
        return f"{word_for_missing(feature)} throughout: a broken join or export?"
    if "unseen" in flags and unseen:
        if unseen["now"] > profile.free_share / 2:
            return f"mostly {word_for_unseen(feature)}: ids renamed, or in another format?"
        return f"more {word_for_unseen(feature)} ids: time to train again?"
    if "shift" in flags and typical and feature.kind == "number":
        factor = typical["now"] / typical["expected"]
        if max(factor, 1 / factor) >= _OTHER_UNITS_FROM:
            rounded = float(f"{max(factor, 1 / factor):.2g}")
            return f"about {rounded:,g} times {'larger' if factor > 1 else 'smaller'}: other units?"
    if "missing" in flags and missing:
        if missing["now"] > missing["expected"]:
            return f"more often {word_for_missing(feature)}: a source that fails at times?"
        return f"less often {word_for_missing(feature)}: filled with a default?"
    if feature.kind == "id":
        return "other ids are frequent: other traffic, or ids numbered anew?"
    return "the lists have other lengths" if feature.kind == "length" else "the values have moved"
