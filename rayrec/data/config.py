"""The `data` section."""

import os
import re
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field, NonNegativeInt, field_validator

from rayrec.data.reading import ReadingConfig
from rayrec.settings import as_list
from rayrec.storage import absolute

SYNTHETIC = "synthetic:"
_HOLDOUT = "last:"


def absolute_inputs(value: Any) -> list[str]:
    names = [os.fspath(name) if isinstance(name, os.PathLike) else name for name in as_list(value)]
    if not names or not all(isinstance(name, str | int) and name != "" for name in names):
        raise ValueError("expected a file, folder, glob or URI, or a list of them")
    return [name if name.startswith((SYNTHETIC, _HOLDOUT)) else absolute(name) for name in map(str, names)]


Inputs = Annotated[list[str], BeforeValidator(absolute_inputs)]


class Holdout(NamedTuple):
    """The latest part of the training data, as `last:7d` or `last:10%`."""

    days: float
    percent: float

    @classmethod
    def of(cls, inputs: list[str]) -> "Holdout | None":
        if not any(name.startswith(_HOLDOUT) for name in inputs):
            return None
        spec = re.fullmatch(rf"{_HOLDOUT}(\d+\.?\d*)([d%])", " ".join(inputs))
        if not spec or not 0 < float(spec[1]) < (100 if spec[2] == "%" else 10**6):
            raise ValueError("a held-out part should read last:7d or last:10%, and stand alone")
        return cls(float(spec[1]), 0) if spec[2] == "d" else cls(0, float(spec[1]))

    def __str__(self) -> str:
        return f"{_HOLDOUT}{self.days:g}d" if self.days else f"{_HOLDOUT}{self.percent:g}%"


class DataConfig(ReadingConfig):
    train: Inputs | None = None
    """Files, folders, globs or URIs. `synthetic:ROWS[:SEED]` generates clicks."""
    valid: Inputs | None = None
    """Validation rows; null turns validation off. For sessions, `last:7d` or `last:10%` holds out the latest."""
    test: Inputs | None = None
    """Rows that are scored once, with the kept model."""
    max_bad_rows: Annotated[NonNegativeInt, Field(le=100_000)] = 0
    """How many unreadable rows are skipped, and listed in `rejected.jsonl`, before the run stops."""
    shuffle: bool = True
    """False trains in file order."""
    block_mb: Annotated[float, Field(ge=0.01, le=1024)] = 32
    """How much input is shuffled together. A block is drawn from 16 random places."""

    @field_validator("valid")
    @classmethod
    def _check_holdout(cls, value: list[str] | None) -> list[str] | None:
        Holdout.of(value or [])
        return value

    @property
    def holdout(self) -> Holdout | None:
        return Holdout.of(self.valid or [])

    @property
    def block_bytes(self) -> int:
        return int(self.block_mb * 2**20)

    @property
    def chunk_bytes(self) -> int:
        return min(self.block_bytes // 16, 2 * 2**20)
