"""The `embeddings` section, and the optimizer settings that it shares with the dense part."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from rayrec.settings import Settings
from rayrec.storage import absolute_output

_Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerConfig(Settings):
    name: str
    lr: Annotated[PositiveFloat, Field(le=1e30)] = 1e-3
    """The peak learning rate."""
    weight_decay: NonNegativeFloat = 0
    """Adds this multiple of a weight to its gradient. LAMB adds it to the update, and spares biases and norms."""
    eps: Annotated[float, Field(ge=1e-30)] = 1e-8
    """Added to the root in the divisor of Adagrad, Adam and LAMB."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    """The decay rates of Adam and LAMB. The first is also `momentum`'s."""


class DenseOptimizerConfig(OptimizerConfig):
    name: Literal["sgd", "momentum", "adagrad", "adam", "lamb"] = "adam"
    """For everything but the tables."""


class TableOptimizerConfig(OptimizerConfig):
    name: Literal["sgd", "adagrad", "rowwise_adagrad", "adam"] = "rowwise_adagrad"
    """Rows are updated only when a batch uses them."""
    lr: Annotated[PositiveFloat, Field(le=1e30)] = 0.02


class EmbeddingsConfig(Settings):
    dim: Annotated[PositiveInt, Field(le=4096)] = 16
    """The width of a row."""
    init_range: NonNegativeFloat = 0.05
    """Rows start uniform between minus and plus this."""
    optimizer: TableOptimizerConfig = TableOptimizerConfig()
    placement: Literal["device", "host", "disk"] = "device"
    """Beside the dense part, in host memory, or in a memory-mapped file."""
    disk_dir: str | None = None
    """A local folder on every node for `placement: disk`. By default `~/.cache/rayrec`."""
    replicate_below: NonNegativeInt = 0
    """Hashed tables with fewer rows are copied to every worker and all-reduced, not sharded."""
    min_count: PositiveInt = 1
    """Dynamic tables: an id gets its row when training has met it this often."""
    max_rows: PositiveInt | None = None
    """Dynamic tables: no row is made past this many, over all workers."""

    @field_validator("disk_dir")
    @classmethod
    def _make_absolute(cls, value: str | None) -> str | None:
        return value and absolute_output(value)
