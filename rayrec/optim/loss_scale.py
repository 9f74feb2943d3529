"""Loss scaling, which keeps small fp16 gradients from rounding to zero."""

from typing import Annotated

from pydantic import BaseModel, Field, PositiveInt

from rayrec.settings import Settings

MOST_SKIPS_IN_A_ROW = 50


class LossScaleConfig(Settings):
    initial: Annotated[float, Field(ge=1, le=2**64)] = 65536
    """With `fp16`, the loss is multiplied by this before the backward pass. An overflow skips the step."""
    dynamic: bool = True
    """Whether the scale follows the overflows."""
    factor: Annotated[float, Field(gt=1)] = 2
    """An overflow divides the scale by this, down to 1."""
    window: PositiveInt = 2000
    """So many clean steps in a row multiply it by `factor`."""


class LossScale(BaseModel):
    value: float = 1
    clean_in_a_row: int = 0
    skipped_in_a_row: int = 0  # that no smaller scale can answer
    skipped: int = 0

    def record(self, overflowed: bool, config: LossScaleConfig) -> None:
        stuck = overflowed and not (config.dynamic and self.value > 1)
        self.skipped += overflowed
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if stuck else 0
        self.clean_in_a_row = 0 if overflowed else self.clean_in_a_row + 1
        if config.dynamic and overflowed:
            self.value = max(1, self.value / config.factor)
        elif config.dynamic and self.clean_in_a_row == config.window:
            self.value, self.clean_in_a_row = self.value * config.factor, 0
