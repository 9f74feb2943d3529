"""What export asks of each kind of model."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from rayrec.data.rows import Rows

Arrays = dict[str, np.ndarray]
TOLERANCE: dict[str, Any] = {"rtol": 1e-3, "atol": 1e-5}


class Graph(nn.Module, ABC):
    """`forward` takes one dict of tensors: the inputs, and the `tables`. It returns the outputs in order."""

    axes: dict[str, list[str | int]]
    """Each input's shape. A name stands for any size."""
    outputs: list[str]

    @abstractmethod
    def inputs(self, rows: Rows) -> Arrays:
        """Encoded rows, padded."""

    @abstractmethod
    def made_up_rows(self, count: int, random: np.random.Generator) -> Rows:
        """Encoded rows that reach all over the tables, with empty and unknown values among them."""

    @abstractmethod
    def agrees(self, rows: Rows, outputs: Arrays) -> bool:
        """Whether the original model gives these outputs."""

    @abstractmethod
    def spec(self) -> dict[str, Any]:
        """How to turn a row into inputs."""

    def tables(self, scratch: Path) -> Arrays:
        """Weights that may be too large to pass through the exporter. They join the graph after it."""
        return {}


def padded(values: np.ndarray, lengths: np.ndarray, filler: int) -> np.ndarray:
    """[rows, longest], and at least one wide."""
    mask = np.arange(lengths.max(initial=1)) < lengths[:, None]
    result = np.full(mask.shape, filler, np.float32 if values.dtype.kind == "f" else np.int64)
    result[mask] = values
    return result
