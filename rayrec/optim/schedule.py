"""The learning rate at each step, as a multiple of each optimizer's own."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rayrec.settings import Settings


class ScheduleConfig(Settings):
    warmup_steps: NonNegativeInt = 0
    """The rate rises in a line from zero over these steps."""
    decay: Literal["polynomial", "exponential", "step", "inverse_sqrt"] = "polynomial"
    """Polynomial reaches `floor` after one period. Exponential and step multiply by `factor` each period, smoothly or
    at once. `inverse_sqrt` is the root of `warmup_steps` over the step, and has no period."""
    decay_start: NonNegativeInt = 0
    """The step until which the peak is held, if that is after the warm-up. It does not count for `decay_epochs`."""
    decay_steps: PositiveInt | None = None
    """The period of the decay. With neither this nor `decay_epochs`, the peak is held to the end."""
    decay_epochs: PositiveFloat | None = None
    """The period in epochs, from the start of the run. Within an epoch it goes by the share of the input read."""
    power: PositiveFloat = 2
    """Of the polynomial; 1 is a straight line."""
    cycle: bool = False
    """The polynomial rises again after each period, and decays towards the end of the next."""
    factor: Annotated[float, Field(gt=0, le=1)] = 0.1
    """Of exponential and step decay."""
    floor: Annotated[float, Field(ge=0, le=1)] = 0
    """The fraction of the peak at which the decay ends and stays."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.decay_steps and self.decay_epochs:
            raise ValueError("set decay_steps or decay_epochs, and the other to null")
        return self

    def lr_scale(self, step: int, epochs_done: float = 0) -> float:
        """Steps count from 0."""
        if self.decay_steps:
            periods = max(0, step - max(self.decay_start, self.warmup_steps)) / self.decay_steps
        else:
            periods = epochs_done / (self.decay_epochs or math.inf)
        if self.decay == "inverse_sqrt":
            held = step < max(self.decay_start, self.warmup_steps, 1)
            decayed = 1 if held else max(self.floor, math.sqrt(max(1, self.warmup_steps) / step))
        elif self.decay == "polynomial":
            periods /= max(1, math.ceil(periods)) if self.cycle else 1
            decayed = self.floor + (1 - self.floor) * (1 - min(1, periods)) ** self.power
        else:
            decayed = max(self.floor, self.factor ** (math.floor(periods) if self.decay == "step" else periods))
        return decayed * (step / self.warmup_steps if step < self.warmup_steps else 1)
