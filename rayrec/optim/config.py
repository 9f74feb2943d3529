"""The settings of the dense optimizer and of the tables' optimizer."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from rayrec.key_policy import FREE_ON_WARM_START
from rayrec.settings import Settings

_Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerConfig(Settings):
    """The settings that the dense optimizer and the tables' optimizer share."""

    name: Annotated[str, FREE_ON_WARM_START.unless("train.init_optimizers")]
    lr: Annotated[PositiveFloat, Field(le=1e30)] = 1e-3
    """The peak learning rate."""
    weight_decay: NonNegativeFloat = 0
    """This multiple of each weight is added to its gradient. AdamW and LAMB add it to the update instead, and LAMB
    leaves out biases and norms."""
    eps: Annotated[float, Field(ge=1e-30)] = 1e-8
    """The small constant that adaptive optimizers add to the square root by which they divide."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    """The decay rates of Adam, AdamW and LAMB. The first is also `momentum`'s."""


class DenseOptimizerConfig(OptimizerConfig):
    """The `optimizer` section."""

    name: Literal["sgd", "momentum", "adagrad", "adam", "adamw", "lamb"] = "adam"
    """The optimizer of everything but the tables."""


class TableOptimizerConfig(OptimizerConfig):
    """The `embeddings.optimizer` section."""

    name: Literal["sgd", "adagrad", "rowwise_adagrad", "adam"] = "rowwise_adagrad"
    """The optimizer of the tables. A row is updated only when a batch uses it."""
    lr: Annotated[PositiveFloat, Field(le=1e30)] = 0.02
