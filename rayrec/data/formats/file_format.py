"""The description of a built-in format: its reader, and the signs by which its files are recognised."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile
from rayrec.data.formats.base import Reader
from rayrec.data.rows import Columns

ReaderFactory = Callable[[InputFile, Columns, DataConfig], Reader]


@dataclass(frozen=True)
class FileFormat:
    """One entry of a table of formats, whose key is the value of `data.format`."""

    reader: ReaderFactory
    opening: re.Pattern[bytes] | None = None
    """Matches the first bytes of a binary file."""
    has_extension: bool = False
    """Whether the format's name is also a file extension, which decides when the first bytes are damaged."""
    matches_lines: Callable[[list[bytes], list[str]], bool] | None = None
    """Recognises a text file, given its first lines and the names of the columns that are expected."""
    names_columns: bool = True
    """False if files give their columns by position only."""
