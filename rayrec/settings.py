"""The base of every config section, and field types that sections share."""

import re
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from rayrec.key_policy import FREE_ON_WARM_START

MAX_COLUMNS = 10_000
"""The most columns in one range."""
MAX_RANGED_COLUMNS = 100_000
"""The most columns in all the ranges of one list."""
VECTOR_RANGE = r"(.+\[)(\d{1,18})\.\.(\d{1,18})(])"
"""Matches a range over the places of a vector, such as `v[0..3]`."""
_NUMBERED = r"(.*?)(\d{1,18})\.\.\1(\d{1,18})()"
_MAX_RANGE_LENGTH = 1000  # characters; matching _NUMBERED can take quadratic time


class Settings(BaseModel):
    """A config section, which is immutable and refuses unknown keys.

    The docstring under a field is its entry in docs/config-reference.md. Markers from `rayrec.key_policy` say when its
    value may change.
    """

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, hide_input_in_errors=True
    )


def as_list(value: Any) -> Any:
    """A list or tuple as it is, and any other value as a list of one."""
    return value if isinstance(value, list | tuple) else [value]


class ColumnRange(NamedTuple):
    """A range of column names: `I1..I3` stands for I1, I2, I3, and `v[0..1]` for v[0], v[1]."""

    prefix: str
    first: str  # as it was written, since leading zeros are kept
    last: str
    suffix: str

    @classmethod
    def parse(cls, text: str) -> "ColumnRange | None":
        """The range that `text` spells, or None if it is an ordinary name."""
        if ".." not in text or len(text) > _MAX_RANGE_LENGTH:
            return None
        match = re.fullmatch(_NUMBERED, text) or re.fullmatch(VECTOR_RANGE, text)
        return cls(*match.groups()) if match else None

    @property
    def size(self) -> int:
        return int(self.last) - int(self.first) + 1

    @property
    def is_allowed(self) -> bool:
        return 0 < self.size <= MAX_COLUMNS

    def names(self) -> list[str]:
        numbers = range(int(self.first), int(self.last) + 1)
        return [f"{self.prefix}{number:0{len(self.first)}}{self.suffix}" for number in numbers]


def expand_ranges(value: Any) -> list[str]:
    """A name or a list of names, with each ColumnRange written out."""
    names: list[str] = []
    num_ranged = 0
    for name in as_list([] if value is None else value):
        if isinstance(name, bool) or not isinstance(name, str | int):
            raise ValueError(f"{name!r:.80} is not a column name; put it in quotes")
        columns = ColumnRange.parse(str(name))
        if columns is None:
            names.append(str(name))
            continue
        if not columns.is_allowed:
            raise ValueError(f"{name} must count upwards, over at most {MAX_COLUMNS:,} columns")
        num_ranged += columns.size
        if num_ranged > MAX_RANGED_COLUMNS:
            raise ValueError(f"its ranges stand for more than {MAX_RANGED_COLUMNS:,} columns")
        names += columns.names()
    return names


Dropout = Annotated[float, Field(ge=0, lt=1), FREE_ON_WARM_START]
ColumnNames = Annotated[list[str], BeforeValidator(expand_ranges)]
