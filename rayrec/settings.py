"""The base of every config section, and field types that sections share."""

import re
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

MAX_COLUMNS = 10_000
"""In one range."""
MAX_RANGED_COLUMNS = 100_000
"""In all the ranges of one list."""
PLACES = r"(.+\[)(\d{1,18})\.\.(\d{1,18})(])"
_NUMBERED = r"(.*?)(\d{1,18})\.\.\1(\d{1,18})()"
_MAX_RANGE_LENGTH = 1000  # characters; matching _NUMBERED can take quadratic time


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, hide_input_in_errors=True
    )


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


class ColumnRange(NamedTuple):
    """`I1..I3` stands for I1, I2, I3, and `v[0..1]` for v[0], v[1]."""

    prefix: str
    first: str  # as it was written, since leading zeros are kept
    last: str
    suffix: str

    @classmethod
    def parse(cls, text: str) -> "ColumnRange | None":
        if ".." not in text or len(text) > _MAX_RANGE_LENGTH:
            return None
        found = re.fullmatch(_NUMBERED, text) or re.fullmatch(PLACES, text)
        return cls(*found.groups()) if found else None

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


Dropout = Annotated[float, Field(ge=0, lt=1)]
ColumnNames = Annotated[list[str], BeforeValidator(expand_ranges)]
