"""The `embeddings` section."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator

from rayrec.key_policy import FREE_ON_RESUME, FREE_ON_WARM_START
from rayrec.optim.config import TableOptimizerConfig
from rayrec.settings import Settings
from rayrec.storage import absolute_output


class EmbeddingsConfig(Settings):
    """The width, the optimizer and the placement of the embedding tables."""

    dim: Annotated[PositiveInt, Field(le=4096)] = 16
    """The width of the embedding vectors."""
    init_range: Annotated[NonNegativeFloat, FREE_ON_WARM_START] = 0.05
    """A table row's initial values are drawn uniformly between minus and plus this number."""
    optimizer: Annotated[TableOptimizerConfig, FREE_ON_WARM_START] = TableOptimizerConfig()
    placement: Annotated[Literal["device", "host", "disk"], FREE_ON_RESUME, FREE_ON_WARM_START] = "device"
    """Where the tables are kept: on the device of the dense part, in host memory, or in a memory-mapped file."""
    disk_dir: Annotated[str | None, FREE_ON_RESUME, FREE_ON_WARM_START] = None
    """A local folder on every node for `placement: disk`. By default it is `~/.cache/rayrec`."""
    cache_rows: Annotated[Annotated[int, Field(ge=0, le=2**30)] | None, FREE_ON_RESUME, FREE_ON_WARM_START] = None
    """With `placement: host` or `disk`, how many hot rows of a collection each worker keeps on its device; 0 keeps
    none. By default a GPU keeps as many as fit in an eighth of its free memory, up to 2^24, and a CPU none."""
    replicate_below: Annotated[NonNegativeInt, FREE_ON_RESUME, FREE_ON_WARM_START] = 0
    """Hashed tables with fewer rows than this are copied to every worker and all-reduced, not sharded."""
    min_count: Annotated[PositiveInt, FREE_ON_WARM_START] = 1
    """An id gets its row in a dynamic table when training has met it this often."""
    max_rows: Annotated[PositiveInt | None, FREE_ON_WARM_START] = None
    """Dynamic tables make no more rows than this, over all workers."""

    @field_validator("disk_dir")
    @classmethod
    def _make_absolute(cls, value: str | None) -> str | None:
        return value and absolute_output(value)
