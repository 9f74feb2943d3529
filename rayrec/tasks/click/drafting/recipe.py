"""The validation split, the model and its training, for the size of the data."""

from datetime import UTC, datetime
from typing import Any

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


def table_rows(distinct: float) -> int:
    """Rows are cheap while there are few ids, and there a collision hurts most."""
    wanted = min(max(1000, min(100 * distinct, 100_000), 5 * distinct), MAX_TABLE_ROWS)
    return int(float(f"{wanted:.2g}"))


def held_out_share(rows: float) -> float:
    return 0.2 if rows < 5000 else 0.1 if rows < 10**7 else 0.02


def validation(roles: list[Role], found: Survey) -> tuple[str, Role | None, str]:
    """`data.valid`, the column of its time, and why."""
    labels, extent = found.labels, found.extent
    share, why = held_out_share(extent.all_rows), "no column gives each row a time"
    times = [(role, role.seconds) for role in roles if role.seconds is not None and np.isfinite(role.seconds).all()]
    if times:
        role, seconds = max(times, key=lambda each: np.median(each[1]))  # a sign-up comes before the click
        moments, counts = np.unique(seconds, return_counts=True)
        cut = moments[np.abs(counts[::-1].cumsum()[::-1] / len(seconds) - share).argmin()]
        later = seconds >= cut
        if not extent.is_whole and extent.places < 8:
            why = f"the sample does not show the whole span of {role.column.name}"
        elif share / 3 <= later.mean() <= 0.3 and all(0 < labels[side].mean() < 1 for side in (later, ~later)):
            return f"after:{_as_time(cut)}", role, f"the latest {percent(later.mean())} of the rows, as in real use"
        else:
            why = f"no moment in {role.column.name} leaves a fair part, with both labels, on each side"
    return _at_random(found, share), None, f"at random, since {why}"


def _at_random(found: Survey, share: float) -> str:
    """Where one label is rare, the seed is that which gives validation its fair part of it."""
    texts = [f"random:{share:.0%}", *(f"random:{share:.0%}:{seed}" for seed in range(1, 20))]
    rare = found.labels == (found.labels.mean() < 0.5)
    if not found.extent.is_whole or rare.sum() * share >= _FEW_POSITIVES:
        return texts[0]

    def unfairness(text: str) -> tuple[bool, float]:
        selection = Selection(Holdout.of([text]), held_out=True)
        pieces = found.pieces.items()
        held = np.concatenate([selection.on_its_side({"": np.empty(rows)}, place) for place, rows in pieces])
        return held.sum() in (0, len(held)), abs(rare[held].sum() - max(1, round(rare.sum() * share)))

    return min(texts, key=unfairness)


def _as_time(seconds: float) -> str:
    if seconds < 10**8:  # YYMMDDHH
        return f"{seconds:.0f}"
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S")


def training(
    rows: float, positive_rate: float, num_fields: int, attends: bool
) -> list[tuple[str, dict[str, Any], str]]:
    """Sections of the config, each with its reason. `attends`: every history has a candidate."""
    batch_size = int(np.clip(2 ** round(np.log2(max(1, rows) / 400)), 16, 4096))
    steps = max(1, rows / batch_size)
    epochs = int(np.clip(round(400 / steps), 1, 20))
    is_small = rows < SMALL_ROWS
    evaluation: dict[str, Any] = {}
    if rows * held_out_share(rows) * min(positive_rate, 1 - positive_rate) < _FEW_POSITIVES:
        evaluation["metric"] = "logloss"
    model: tuple[dict[str, Any], str]
    if attends:
        model = {"name": "din", "mlp": [128, 64]}, "weighs each history against its candidate"
    elif is_small or num_fields < _MANY_FIELDS:
        model = {"name": "dnn"}, "an MLP over all features, which does well with few rows or fields"
    else:
        model = {"name": "dlrm"}, "quick, and made for many rows and fields"
    optimizer = {"name": "rowwise_adagrad", "lr": 0.1 if is_small else 0.05, "eps": 0.001}
    sections = [
        ("model", *model),
        ("embeddings", {"dim": 16, "init_range": 0.01, "optimizer": optimizer}, ""),
        ("optimizer", {"name": "adam", "lr": 0.003 if is_small else 0.001}, ""),
        ("schedule", {"decay_epochs": epochs, "power": 1, "floor": 0.05}, "change it together with train.epochs"),
        ("train", {"batch_size": batch_size, "epochs": epochs}, f"about {steps:,.0f} steps an epoch"),
        ("eval", evaluation, "validation has too few of one label for AUC to choose the best epoch"),
    ]
    return [section for section in sections if section[1]]
