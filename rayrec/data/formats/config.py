"""How a file is read: the keys of the `data` section that belong to the formats."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator

from rayrec.data.formats.base import fold
from rayrec.settings import ColumnNames, Settings

_SPELT_SEPARATORS = {"tab": "\t", r"\t": "\t", r"\x01": "\x01", r"\001": "\x01", r"\u0001": "\x01", "^A": "\x01"}


class ReadingConfig(Settings):
    """The settings that a reader is given."""

    format: str | None = None
    """One of the [formats](formats.md). By default each file's first bytes decide."""
    separator: Annotated[str, Field(pattern=r"^[\x01-\x09\x1f-!#-~]{1,8}$")] | None = None
    """The separator between the cells of a text file, of up to eight characters. By default it is a tab, comma,
    semicolon, bar, space, `::` or Hive's `\\x01`, whichever fits the file."""
    header: bool | None = None
    """Whether text files start with a header. By default a line that names the needed columns is one. With true, an
    unrecognised first line is skipped."""
    columns: ColumnNames | None = None
    """The columns of files that do not name them. By default they are the label, the dense and then the sparse
    columns."""
    optional_columns: ColumnNames = []
    """Columns that a whole file may leave out, such as one that was added on a later day. They are read as empty. Files
    that do not name their columns may leave out only the last of `data.columns`."""
    quotes: bool = True
    """Whether a cell may be in double quotes."""
    escape: Literal["auto", "quote", "backslash"] = "auto"
    """How a quote is escaped inside a quoted cell: by a second quote, or by a backslash as Spark writes it. By default
    rayrec tells which from each file's cells."""
    pad_short_rows: bool = False
    """Whether cells that are missing from the end of a line are read as empty."""
    join_sequences: bool = False
    """Whether each sequence in Paddle's proto files makes one row. Otherwise each sample does."""

    _usual_columns: list[str] = PrivateAttr([])
    _has_binary_label: bool = PrivateAttr(True)

    @property
    def has_binary_label(self) -> bool:
        """Whether the label's cells are flags such as 0 and 1, by which its column is known in a file without names."""
        return self._has_binary_label

    @property
    def usual_columns(self) -> list[str]:
        """The columns that the model was trained on, where fewer are being read, as when scoring needs no label."""
        return self._usual_columns

    def first_columns(self, count: int) -> list[str] | None:
        """The first `count` of `columns`, if there are more and a file may leave out all the others."""
        names = self.columns or []
        optional = set(map(fold, self.optional_columns))
        if 0 < count < len(names) and optional.issuperset(map(fold, names[count:])):
            return names[:count]
        return None

    def expecting(self, usual_columns: list[str]) -> Self:
        """A copy with these `usual_columns`."""
        copy = self.model_copy()
        copy._usual_columns = usual_columns
        return copy

    def expecting_any_label(self) -> Self:
        """A copy for a model whose label is read from any numbers or texts."""
        copy = self.model_copy()
        copy._has_binary_label = False
        return copy

    @field_validator("separator", mode="before")
    @classmethod
    def _spell_out(cls, value: Any) -> Any:
        return _SPELT_SEPARATORS.get(value, value) if isinstance(value, str) else value
