"""Choosing the validation split, the model and its training to suit the size of the data."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from rayrec.data.config import Holdout
from rayrec.data.selection import Selection
from rayrec.inspection.wording import percent
from rayrec.tasks.click.drafting.roles import Role
from rayrec.tasks.click.drafting.survey import Survey

SMALL_ROWS = 1_000_000
MAX_TABLE_ROWS = 10_000_000
_FEW_POSITIVES = 50
_MANY_FIELDS = 10


class Validation(NamedTuple):
    """How the validation rows are held out."""

    setting: str  # the value of `data.valid`
    time: Role | None  # the column that it cuts by
    reason: str


class Section(NamedTuple):
    """A top-level section of the drafted config."""

    name: str
    settings: dict[str, Any]
    reason: str = ""


def table_rows(distinct: float) -> int:
    """The size of a hashed table for this many distinct ids, rounded to two digits.

    A few ids get a hundred rows each, because there rows are cheap and a collision hurts most. Many ids get five.
    """
    wanted = min(max(1000, min(100 * distinct, 100_000), 5 * distinct), MAX_TABLE_ROWS)
    return int(float(f"{wanted:.2g}"))


def held_out_share(rows: float) -> float:
    """The share of this many rows to validate on."""
    if rows < 5000:
        return 0.2
    return 0.1 if rows < 10**7 else 0.02


def validation(roles: list[Role], survey: Survey) -> Validation:
    """Hold out the latest rows if a column of times allows that, and otherwise random ones."""
    labels, extent = survey.labels, survey.extent
    share = held_out_share(extent.all_rows)

    def at_random(since: str) -> Validation:
        return Validation(_random_holdout(survey, share), None, f"at random, since {since}")

    times = [(role, role.seconds) for role in roles if role.seconds is not None and np.isfinite(role.seconds).all()]
    if not times:
        return at_random("no column gives each row a time")
    # The latest column is taken for the event's time, as others, such as that of a sign-up, come before it.
    role, seconds = max(times, key=lambda time: np.median(time[1]))
    if not extent.is_whole and extent.places < 8:
        return at_random(f"the sample does not show the whole span of {role.column.name}")
    moments, counts = np.unique(seconds, return_counts=True)
    share_from_moment_on = counts[::-1].cumsum()[::-1] / len(seconds)
    cut = moments[np.abs(share_from_moment_on - share).argmin()]
    later = seconds >= cut
    if share / 3 <= later.mean() <= 0.3 and all(0 < labels[side].mean() < 1 for side in (later, ~later)):
        reason = f"the latest {percent(later.mean())} of the rows, as in real use"
        return Validation(f"after:{_as_time(cut)}", role, reason)
    return at_random(f"no moment in {role.column.name} leaves a fair part, with both labels, on each side")


def _random_holdout(survey: Survey, share: float) -> str:
    """A `random:` setting. Where one label is rare, it has the seed that gives validation its fair part of it."""
    settings = [f"random:{share:.0%}", *(f"random:{share:.0%}:{seed}" for seed in range(1, 20))]
    rare = survey.labels == (survey.labels.mean() < 0.5)
    if not survey.extent.is_whole or rare.sum() * share >= _FEW_POSITIVES:
        return settings[0]

    def unfairness(text: str) -> tuple[bool, float]:
        selection = Selection(Holdout.of([text]), held_out=True)
        held_out = np.concatenate(
            [selection.is_on_side({"": np.empty(rows)}, place) for place, rows in survey.chunk_rows.items()]
        )
        leaves_a_side_empty = held_out.sum() in (0, len(held_out))
        return leaves_a_side_empty, abs(rare[held_out].sum() - max(1, round(rare.sum() * share)))

    return min(settings, key=unfairness)


def _as_time(seconds: float) -> str:
    if seconds < 10**8:  # YYMMDDHH
        return f"{seconds:.0f}"
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S")


def training(rows: float, positive_rate: float, num_fields: int, can_attend: bool) -> list[Section]:
    """The sections on the model and its training. `can_attend` says that there are histories, each with a candidate."""
    batch_size = int(np.clip(2 ** round(np.log2(max(1, rows) / 400)), 16, 4096))
    steps = max(1, rows / batch_size)
    epochs = int(np.clip(round(400 / steps), 1, 20))
    is_small = rows < SMALL_ROWS
    if can_attend:
        model = Section("model", {"name": "din", "mlp": [128, 64]}, "weighs each history against its candidate")
    elif is_small or num_fields < _MANY_FIELDS:
        model = Section("model", {"name": "dnn"}, "an MLP over all features, which does well with few rows or fields")
    else:
        model = Section("model", {"name": "dlrm"}, "quick, and made for many rows and fields")
    table_optimizer = {"name": "rowwise_adagrad", "lr": 0.1 if is_small else 0.05, "eps": 0.001}
    schedule = {"decay_epochs": epochs, "power": 1, "floor": 0.05}
    sections = [
        model,
        Section("embeddings", {"dim": 16, "init_range": 0.01, "optimizer": table_optimizer}),
        Section("optimizer", {"name": "adam", "lr": 0.003 if is_small else 0.001}),
        Section("schedule", schedule, "change it together with train.epochs"),
        Section("train", {"batch_size": batch_size, "epochs": epochs}, f"about {steps:,.0f} steps an epoch"),
    ]
    if rows * held_out_share(rows) * min(positive_rate, 1 - positive_rate) < _FEW_POSITIVES:
        reason = "validation has too few of one label for AUC to choose the best epoch"
        sections.append(Section("eval", {"metric": "logloss"}, reason))
    return sections
