"""A task's inputs without the task itself, for commands that must start quickly and so cannot import torch."""

from collections.abc import Mapping
from typing import Any

from rayrec.tasks.click.features.config import ClickFeatures
from rayrec.tasks.click.inputs import ClickInputs
from rayrec.tasks.inputs import TaskInputs


def unchecked_inputs(settings: Mapping[str, Any]) -> TaskInputs | None:
    """The inputs of a config that is known to be valid. None if they depend on the model, and need the whole task."""
    if settings.get("task", "click") != "click":
        return None
    return ClickInputs(ClickFeatures(**settings.get("features", {})), fitted_state={}, weighted_metrics=True)
