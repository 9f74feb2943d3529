"""The base of every config section, and field types that sections share."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

MAX_COLUMNS = 10_000
PLACES = r"(.+\[)(\d+)\.\.(\d+)(])"


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, hide_input_in_errors=True
    )


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def expand_ranges(value: Any) -> list[str]:
    """`I1..I3` stands for I1, I2, I3, and `v[0..1]` for v[0], v[1]."""
    names: list[str] = []
    for name in as_list([] if value is None else value):
        if isinstance(name, bool) or not isinstance(name, str | int):
            raise ValueError(f"{name!r} is not a column name; put it in quotes")
        if span := re.fullmatch(r"(.*?)(\d+)\.\.\1(\d+)()", str(name)) or re.fullmatch(PLACES, str(name)):
            first, last = int(span[2]), int(span[3])
            if not 0 <= last - first < MAX_COLUMNS:
                raise ValueError(f"{name} must count upwards, over at most {MAX_COLUMNS:,} columns")
            names += [f"{span[1]}{number:0{len(span[2])}}{span[4]}" for number in range(first, last + 1)]
        else:
            names.append(str(name))
    return names


Dropout = Annotated[float, Field(ge=0, lt=1)]
ColumnNames = Annotated[list[str], BeforeValidator(expand_ranges)]
