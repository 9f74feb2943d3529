"""What other code may ask of an encoder that takes columns from side tables."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Self

import numpy as np
import pyarrow as pa


class JoiningEncoder(ABC):
    """An encoder that may take columns from side tables."""

    @abstractmethod
    def loaded(self) -> Self:
        """Itself, with its side tables indexed and encoded. Each process that it is sent to would else do that."""

    @abstractmethod
    def matches(self, table: pa.Table) -> Mapping[str, np.ndarray]:
        """For each side table that it uses, the match of each row of `table`."""

    @abstractmethod
    def with_shown_columns(self, table: pa.Table) -> pa.Table:
        """`table` with those columns of side tables that the user has asked to see beside the results."""
