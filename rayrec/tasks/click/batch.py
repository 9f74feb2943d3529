"""What a click model's batch has beside its features."""

from typing import NamedTuple

import torch

from rayrec.models.click import History
from rayrec.tasks.features.batch import Impressions
from rayrec.tasks.features.fields import Fields


class ClickBatch(NamedTuple):
    """Impressions with their labels."""

    impressions: Impressions
    labels: torch.Tensor
    """[rows, labels]"""
    weights: torch.Tensor | None
    """[rows, 1]"""
    num_targets: int


def histories_of(fields: Fields) -> tuple[History, ...]:
    """Where each history lies among the fields, and the candidate whose table it uses."""
    singles = {field.name: place for place, field in enumerate(fields.singles)}
    return tuple(
        History(place, singles.get(field.config.table or ""))
        for place, field in enumerate(fields.all)
        if field.config.holds == "history"
    )
