"""Loss scaling, which keeps small fp16 gradients from rounding to zero.

torch's GradScaler is not used, because the decision to skip a step must also cover the tables and every rank.
"""

from typing import Annotated

from pydantic import BaseModel, Field, PositiveInt

from rayrec.settings import Settings

MAX_CONSECUTIVE_SKIPS = 50
"""The run ends after this many consecutive overflows that the scale cannot be lowered for."""


class LossScaleConfig(Settings):
    """The `train.loss_scale` section."""

    initial: Annotated[float, Field(ge=1, le=2**64)] = 65536
    """With `fp16`, the loss is multiplied by this before the backward pass. An overflow skips the step."""
    dynamic: bool = True
    """Whether the scale falls after an overflow and rises again later. Otherwise it is fixed."""
    factor: Annotated[float, Field(gt=1)] = 2
    """An overflow divides the scale by this, down to 1."""
    window: PositiveInt = 2000
    """After this many consecutive steps without an overflow, the scale is multiplied by `factor`."""


class LossScale(BaseModel):
    """The current loss scale and its counters. Checkpoints store these fields by name."""

    value: float = 1
    clean_in_a_row: int = 0  # steps since the scale last grew or a gradient overflowed
    skipped_in_a_row: int = 0  # consecutive overflows at a scale that is fixed or already 1
    skipped: int = 0  # all steps of the run that overflowed

    def after(self, overflowed: bool, config: LossScaleConfig) -> "LossScale":
        """A copy that has recorded one more step."""
        following = self.model_copy()
        following.record(overflowed, config)
        return following

    def record(self, overflowed: bool, config: LossScaleConfig) -> None:
        """Count one step, and adapt the scale if it is dynamic."""
        if overflowed:
            self.skipped += 1
            self.clean_in_a_row = 0
            if config.dynamic and self.value > 1:
                self.value = max(1, self.value / config.factor)
                self.skipped_in_a_row = 0
            else:
                self.skipped_in_a_row += 1
            return
        self.skipped_in_a_row = 0
        self.clean_in_a_row += 1
        if config.dynamic and self.clean_in_a_row == config.window:
            self.value *= config.factor
            self.clean_in_a_row = 0
