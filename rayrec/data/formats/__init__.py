"""One file a format. To add one, write a Reader and name it here."""

from collections.abc import Callable

from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile
from rayrec.data.formats.base import Reader
from rayrec.data.formats.parquet import ParquetReader
from rayrec.data.formats.session_lines import SessionLinesReader
from rayrec.data.formats.text import TextReader
from rayrec.data.rows import Columns

FORMATS: dict[str, Callable[[InputFile, Columns, DataConfig], Reader]] = {
    "text": TextReader,
    "parquet": ParquetReader,
}


def open_reader(file: InputFile, columns: Columns, config: DataConfig) -> Reader:
    name = config.format or ("parquet" if file.first_bytes(4) == b"PAR1" else "text")
    if name == "text" and "list" in columns.values():
        return SessionLinesReader(file, columns, config)
    return FORMATS[name](file, columns, config)
