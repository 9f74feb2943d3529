"""The `embeddings` section."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator

from rayrec.optim.config import TableOptimizerConfig
from rayrec.settings import Settings
from rayrec.storage import absolute_output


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
