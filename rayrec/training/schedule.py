"""The learning rate at each step, as a multiple of each optimizer's own."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from rayrec.settings import Settings


class ScheduleConfig(Settings):
    warmup_steps: NonNegativeInt = 0
    """The rate rises in a line from zero over these steps."""
    decay_start: NonNegativeInt = 0
    """The step until which the peak is held, if that is after the warm-up."""
    decay_steps: PositiveInt | None = None
    """The length of the polynomial decay; null holds the peak to the end."""
    power: PositiveFloat = 2
    """Of the polynomial; 1 is a straight line."""
    floor: Annotated[float, Field(ge=0, le=1)] = 0
    """The fraction of the peak at which the decay ends and stays."""

    def rate(self, step: int) -> float:
        """Steps count from 0."""
        if step < self.warmup_steps:
            return step / self.warmup_steps
        if self.decay_steps is None:
            return 1.0
        progress = min(1, max(0, step - max(self.decay_start, self.warmup_steps)) / self.decay_steps)
        return self.floor + (1 - self.floor) * (1 - progress) ** self.power
