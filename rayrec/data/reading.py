"""How a file is read: the keys of the `data` section that belong to the formats."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from rayrec.settings import ColumnNames, Settings


class ReadingConfig(Settings):
    format: Literal["text", "parquet"] | None = None
    """By default each file's first bytes decide."""
    separator: Annotated[str, Field(pattern=r"^[\x01-\x09\x1f-!#-~]$")] | None = None
    """By default a tab, comma, semicolon, bar or space, whichever fits the file."""
    header: bool | None = None
    """By default a line that names the needed columns is the header. With true, an unrecognised one is skipped."""
    columns: ColumnNames | None = None
    """The columns of files without a header. By default the label, the dense and then the sparse columns."""
    quotes: bool = True
    """Whether a cell may be in double quotes."""
    pad_short_rows: bool = False
    """Read cells missing from the end of a line as empty."""

    @field_validator("separator", mode="before")
    @classmethod
    def _spell_tab(cls, value: Any) -> Any:
        return "\t" if value in ("tab", "\\t") else value
