"""Choosing the rows that a drafted config validates on: the latest if the data shows which they are."""

import re
from collections import defaultdict
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from rayrec.data.config import DataConfig, Holdout
from rayrec.data.formats.partitions import partition_values
from rayrec.data.selection import Selection
from rayrec.errors import UserError
from rayrec.inspection.wording import percent
from rayrec.tasks.click.drafting.moments import Moments
from rayrec.tasks.click.drafting.roles import Role
from rayrec.tasks.click.drafting.survey import Survey
from rayrec.tasks.click.drafting.targets import Target

FEW_POSITIVES = 50
_DAY = 86_400
_DATE_PARTS = ("year", "month", "day")


class Validation(NamedTuple):
    """How the validation rows are held out."""

    inputs: list[str]  # the value of `data.valid`
    time: Role | None  # the column that it cuts by
    reason: str
    date_parts: tuple[str, ...] = ()  # the columns of the folders that it cuts by


def held_out_share(rows: float) -> float:
    """The share of this many rows to validate on."""
    if rows < 5000:
        return 0.2
    return 0.1 if rows < 10**7 else 0.02


def choose_validation(roles: list[Role], survey: Survey, data: DataConfig) -> Validation:
    """The user's `data.valid` if it is set, or the latest rows if one of the `roles` gives times, or random rows."""
    times = [(role, role.moments) for role in roles if role.moments and np.isfinite(role.moments.seconds).all()]
    # The latest column is taken for the event's time, as others, such as that of a sign-up, come before it.
    time = max(times, key=lambda time: np.median(time[1].seconds), default=None)
    if "valid" in data.model_fields_set:
        holdout = data.holdout
        if not holdout or not holdout.is_by_time:
            return Validation(data.valid or ["none"], None, "as you set it")
        if not time:
            raise UserError(f"data.valid={holdout} needs a time in each row. Name its column in features.time.")
        return Validation([holdout.text], time[0], "as you set it")
    if not time:
        return _by_folder(survey) or _at_random(survey, "no column gives each row a time")
    # A partition's day goes before the exact time that lies in it, so that whole days validate.
    for role, moments in times:
        is_its_day = np.median(np.abs(time[1].seconds - moments.seconds)) < 2 * _DAY
        if role.column.is_partition and is_its_day and (by_day := _by_time(role, moments, survey)).time:
            return by_day
    return _by_time(*time, survey)


def _at_random(survey: Survey, since: str) -> Validation:
    share = held_out_share(survey.extent.all_rows)
    return Validation([_random_holdout(survey, share)], None, f"at random, since {since}")


def _by_time(role: Role, moments: Moments, survey: Survey) -> Validation:
    """Hold out the latest rows, unless the sample shows no fair cut.

    A single file is cut at a fixed moment. An input of several may gain days, so its cut counts back from the end.
    """
    extent, name, seconds = survey.extent, role.column.name, moments.seconds
    share = held_out_share(extent.all_rows)
    has_every_partition = role.column.is_partition and extent.sampled_files == extent.files > 1
    if not extent.is_whole and extent.places < 8 and not has_every_partition:
        return Validation([f"last:{share:.0%}"], role, "the latest rows, as in real use")
    distinct, counts = np.unique(seconds, return_counts=True)
    are_days = moments.is_counter or not (np.diff(distinct) % _DAY).any()
    first = _first_held_out(counts, share, are_days)
    later = seconds >= distinct[first or 0]
    if first is None or not all(_varies(target, side) for target in survey.targets for side in (later, ~later)):
        return _at_random(survey, f"no moment in {name} leaves a fair part, in which the label varies, on each side")
    cut = distinct[first]
    if extent.files > 1 and are_days and not moments.is_counter:
        setting = f"last:{(distinct[-1] - cut) / _DAY + 1:.0f}d"
    elif extent.files > 1:
        setting = f"last:{max(0.01, later.mean()):.0%}"
    elif moments.is_counter:
        setting = f"after:{np.format_float_positional(cut, trim='-')}"
    else:
        setting = f"after:{datetime.fromtimestamp(cut, UTC):%Y-%m-%dT%H:%M:%S}"
    return Validation([setting], role, f"the latest {percent(later.mean())} of the rows, as in real use")


def _by_folder(survey: Survey) -> Validation | None:
    """The last days, if folders such as `year=2024/month=3/day=1` date the files. Training leaves their files out."""
    if tuple(survey.head.partitions[:3]) != _DATE_PARTS:
        return None
    sizes: dict[tuple[int, ...], int] = defaultdict(int)
    folders = defaultdict(set)
    for file in survey.files:
        parts = [partition_values(file).get(name) or b"" for name in _DATE_PARTS]
        folder = re.match(r".*/day=\d+(?=/)", str(file))
        if not folder or not all(part.isdigit() for part in parts):
            return None
        date = tuple(map(int, parts))
        sizes[date] += file.size
        folders[date].add(folder[0])
    dates = sorted(sizes)
    share = held_out_share(survey.extent.all_rows)
    first = _first_held_out(np.array([sizes[date] for date in dates]), share, are_days=True)
    if first is None:
        return None
    latest = [folder for date in dates[first:] for folder in sorted(folders[date])]
    return Validation(latest, None, "the latest days, as in real use; they are not trained on", _DATE_PARTS)


def _first_held_out(sizes: np.ndarray, share: float, are_days: bool) -> int | None:
    """The first of some moments to hold out, given the amount of data at each. None if no cut comes near the `share`.

    Of a few days, the last is held out although it is far more than that.
    """
    share_from_here_on = sizes[::-1].cumsum()[::-1] / sizes.sum()
    is_fair = (share_from_here_on >= share / 3) & (share_from_here_on <= (0.5 if are_days else 0.3))
    return int(np.where(is_fair, np.abs(share_from_here_on - share), np.inf).argmin()) if is_fair.any() else None


def _varies(target: Target, rows: np.ndarray) -> bool:
    values = target.values[rows]
    return len(np.unique(values[np.isfinite(values)])) > 1


def rarest_outcome(targets: list[Target]) -> np.ndarray | None:
    """The rows that have the rarest value of any binary label. None if no label is binary."""
    outcomes = [target.values == value for target in targets if target.is_binary for value in (0, 1)]
    return min(outcomes, key=np.count_nonzero, default=None)


def _random_holdout(survey: Survey, share: float) -> str:
    """A `random:` setting. Where one label is rare, it has the seed that gives validation its fair part of it."""
    settings = [f"random:{share:.0%}", *(f"random:{share:.0%}:{seed}" for seed in range(1, 20))]
    rare = rarest_outcome(survey.targets)
    if rare is None or not survey.extent.is_whole or rare.sum() * share >= FEW_POSITIVES:
        return settings[0]

    def unfairness(text: str) -> tuple[bool, float]:
        selection = Selection(Holdout.of([text]), held_out=True)
        held_out = np.concatenate(
            [selection.is_on_side({"": np.empty(rows)}, place) for place, rows in survey.chunk_rows.items()]
        )
        leaves_a_side_empty = held_out.sum() in (0, len(held_out))
        return leaves_a_side_empty, abs(rare[held_out].sum() - max(1, round(rare.sum() * share)))

    return min(settings, key=unfairness)
