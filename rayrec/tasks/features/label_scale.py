"""The fitted location and scale of a label, which are stored with the model."""

from typing import NamedTuple

from rayrec.data.preparation import FittedState
from rayrec.tasks.features.labels import Label


class LabelScale(NamedTuple):
    """The mean and the standard deviation of a label in training. A model predicts a regression in these units."""

    mean: float = 0
    deviation: float = 1

    @classmethod
    def of(cls, label: Label, fitted_state: FittedState) -> "LabelScale":
        stored = fitted_state.get(state_key(label))
        return cls() if stored is None else cls(*stored.tolist())


def state_key(label: Label) -> str:
    """The name of a label's scale in the fitted state."""
    return f".label/{label.name}"  # the dot keeps it apart from the fields' names
