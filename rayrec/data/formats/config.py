"""How a file is read: the keys of the `data` section that belong to the formats."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator

from rayrec.settings import ColumnNames, Settings


class ReadingConfig(Settings):
    format: str | None = None
    """One of the [formats](formats.md). By default each file's first bytes decide."""
    separator: Annotated[str, Field(pattern=r"^[\x01-\x09\x1f-!#-~]$")] | None = None
    """By default a tab, comma, semicolon, bar or space, whichever fits the file."""
    header: bool | None = None
    """By default a line that names the needed columns is the header. With true, an unrecognised one is skipped."""
    columns: ColumnNames | None = None
    """The columns of files that do not name them. By default the label, the dense and then the sparse columns."""
    optional_columns: ColumnNames = []
    """Columns that a whole file may leave out, in formats whose rows name their columns. They are read as empty."""
    quotes: bool = True
    """Whether a cell may be in double quotes."""
    escape: Literal["auto", "quote", "backslash"] = "auto"
    """What stands before a quote inside a quoted cell: a second quote, or a backslash as Spark writes it. By default
    each file's cells show it."""
    pad_short_rows: bool = False
    """Read cells missing from the end of a line as empty."""
    join_sequences: bool = False
    """Make one row of each sequence in Paddle's proto files, not of each sample."""

    _usual_columns: list[str] = PrivateAttr([])

    @property
    def usual_columns(self) -> list[str]:
        """What the model was trained on, if that is not what is being read: scoring asks for no label."""
        return self._usual_columns

    def expecting(self, usual_columns: list[str]) -> Self:
        copy = self.model_copy()
        copy._usual_columns = usual_columns
        return copy

    @field_validator("separator", mode="before")
    @classmethod
    def _spell_tab(cls, value: Any) -> Any:
        return "\t" if value in ("tab", "\\t") else value
