"""What a pass over the data may ask of an encoder that takes columns from side tables."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

import numpy as np
import pyarrow as pa


@runtime_checkable
class JoiningEncoder(Protocol):
    """An encoder that may take columns from side tables."""

    def matches(self, table: pa.Table) -> Mapping[str, np.ndarray]:
        """For each side table that it uses, the match of each row of `table`."""

    def with_shown_columns(self, table: pa.Table) -> pa.Table:
        """`table` with those columns of side tables that the user has asked to see beside the results."""
