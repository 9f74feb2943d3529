"""Choosing the tables, the model and its training to suit the size of the data."""

from typing import Any, NamedTuple

import numpy as np

from rayrec.tasks.click.drafting.targets import Target
from rayrec.tasks.click.drafting.validation import FEW_POSITIVES, held_out_share, rarest_outcome

SMALL_ROWS = 1_000_000
MAX_TABLE_ROWS = 10_000_000
_MANY_FIELDS = 10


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


def training(rows: float, targets: list[Target], num_fields: int, can_attend: bool) -> list[Section]:
    """The sections on the model and its training. `can_attend` says that there are histories, each with a candidate."""
    batch_size = int(np.clip(2 ** round(np.log2(max(1, rows) / 400)), 16, 4096))
    steps = max(1, rows / batch_size)
    epochs = int(np.clip(round(400 / steps), 1, 20))
    is_small = rows < SMALL_ROWS
    if len(targets) > 1:
        model = Section("model", {"name": "mmoe"}, "experts that the labels share, and a tower for each")
    elif can_attend:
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
    rare = rarest_outcome(targets)
    if len(targets) == 1 and rare is not None and rows * held_out_share(rows) * rare.mean() < FEW_POSITIVES:
        reason = "validation has too few of one label for AUC to choose the best epoch"
        sections.append(Section("eval", {"metric": "logloss"}, reason))
    return sections
