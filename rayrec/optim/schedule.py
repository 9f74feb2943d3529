"""The learning rate at each step, as a multiple of each optimizer's `lr`.

It is a plain function of the run's progress rather than an `lr_scheduler`, so a checkpoint needs no state for it.
"""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rayrec.settings import Settings


class ScheduleConfig(Settings):
    """The `schedule` section: a warm-up, a hold at the peak, and a decay."""

    warmup_steps: NonNegativeInt = 0
    """The learning rate rises linearly from zero over this many steps."""
    decay: Literal["polynomial", "cosine", "exponential", "step", "inverse_sqrt"] = "polynomial"
    """How the learning rate decays. `polynomial` and `cosine` reach `floor` after one period. `exponential` and `step`
    multiply the rate by `factor` in each period, smoothly or at once. `inverse_sqrt` multiplies it by
    sqrt(`warmup_steps` / step), and has no period."""
    decay_start: NonNegativeInt = 0
    """The step at which the decay begins, if that is after the warm-up. It has no effect with `decay_epochs`."""
    decay_steps: PositiveInt | None = None
    """The period of the decay, in steps. With neither this nor `decay_epochs`, the rate stays at its peak."""
    decay_epochs: PositiveFloat | None = None
    """The period of the decay in epochs, counted from the start of the run. Within an epoch, progress is the share of
    the input that has been read."""
    power: PositiveFloat = 2
    """The exponent of polynomial decay; 1 is a straight line."""
    cycle: bool = False
    """Whether a polynomial or cosine schedule rises again after each period, and decays towards the end of the next."""
    factor: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The factor by which exponential and step decay multiply the rate in each period."""
    floor: Annotated[float, Field(ge=0, le=1)] = 0
    """The lowest learning rate, as a fraction of the peak."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.decay_steps and self.decay_epochs:
            raise ValueError("set decay_steps or decay_epochs, and the other to null")
        return self

    def lr_scale(self, step: int, epochs_done: float = 0) -> float:
        """The multiple of the peak learning rate for a step. Steps count from 0."""
        scale = self._decayed(step, epochs_done)
        if step < self.warmup_steps:
            scale *= step / self.warmup_steps
        return scale

    def _decayed(self, step: int, epochs_done: float) -> float:
        """The multiple of the peak that the decay alone gives."""
        if self.decay == "inverse_sqrt":
            if step < max(self.decay_start, self.warmup_steps, 1):
                return 1
            return max(self.floor, math.sqrt(max(1, self.warmup_steps) / step))

        periods = self._periods_done(step, epochs_done)
        if self.decay == "exponential":
            return max(self.floor, self.factor**periods)
        if self.decay == "step":
            return max(self.floor, self.factor ** math.floor(periods))

        if self.cycle and periods > 1:
            periods /= math.ceil(periods)
        progress = min(1, periods)
        height = (1 + math.cos(math.pi * progress)) / 2 if self.decay == "cosine" else (1 - progress) ** self.power
        return self.floor + (1 - self.floor) * height

    def _periods_done(self, step: int, epochs_done: float) -> float:
        """How many periods of the decay have passed; none if no period is set."""
        if self.decay_steps:
            return max(0, step - max(self.decay_start, self.warmup_steps)) / self.decay_steps
        if self.decay_epochs:
            return epochs_done / self.decay_epochs
        return 0
