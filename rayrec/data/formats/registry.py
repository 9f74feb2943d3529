"""One file a format. To add one, write a Reader and name it here."""

from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass

import pyarrow as pa

from rayrec import plugins
from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile
from rayrec.data.formats.base import Reader, fold
from rayrec.data.formats.detect import HEAD_BYTES, detect_format
from rayrec.data.formats.examples import OFRecordReader, TFRecordReader
from rayrec.data.formats.json_lines import JsonLinesReader
from rayrec.data.formats.parquet import ParquetReader
from rayrec.data.formats.partitions import PartitionReader, partition_values, with_constants
from rayrec.data.formats.sample import GuessingReader, first_rows
from rayrec.data.formats.session_lines import SessionLinesReader, has_column_of_items
from rayrec.data.formats.text import TextReader
from rayrec.data.rows import Columns
from rayrec.errors import UserError, did_you_mean
from rayrec.upstream.formats.mindrecord import MindRecordReader
from rayrec.upstream.formats.onerec import OneRecReader
from rayrec.upstream.formats.paddle_proto import PaddleProtoReader
from rayrec.upstream.formats.slots import MultiSlotReader, SlotReader

_BUILT_IN: dict[str, Callable[[InputFile, Columns, DataConfig], Reader]] = {
    "text": TextReader,
    "parquet": ParquetReader,
    "jsonl": JsonLinesReader,
    "tfrecord": TFRecordReader,
    "ofrecord": OFRecordReader,
    "onerec": OneRecReader,
    "mindrecord": MindRecordReader,
    "slot": SlotReader,
    "multislot": MultiSlotReader,
    "paddle_proto": PaddleProtoReader,
}
FORMATS = ChainMap(plugins.registry.readers, _BUILT_IN)


@dataclass(frozen=True)
class Sample:
    format: str
    table: pa.Table
    """Values from text are binary. A column with several values in a row is a list."""
    separator: str | None = None
    """Of delimited text."""
    header: bool = True
    """False if the file does not name its columns: they are then `data.columns`, or numbered."""
    partitions: tuple[str, ...] = ()
    """The table's last columns, which come from the names of folders."""
    short_rows: bool = False
    """Whether many lines lack their last cells, so that the file needs `data.pad_short_rows`."""


def format_of(file: InputFile, columns: Columns, config: DataConfig) -> str:
    if config.format is None:
        with file.reading(file.codec()) as stream:
            return detect_format(stream.read(HEAD_BYTES), str(file), columns, config)
    if config.format not in FORMATS:
        hint = did_you_mean(config.format, FORMATS) or plugins.HINT
        raise UserError(f"data.format: {config.format} is no known format ({', '.join(FORMATS)}).{hint}")
    return config.format if file.size else "text"  # whose reader finds no rows in it


def open_reader(file: InputFile, columns: Columns, config: DataConfig) -> Reader:
    folders = {fold(key): value for key, value in partition_values(file).items()}
    constants = {name: folders[fold(name)] for name in columns if fold(name) in folders}
    if constants:  # a column that the file has itself comes first
        own = set(map(fold, _examined(file, format_of(file, {}, config), config).present))
        constants = {name: value for name, value in constants.items() if fold(name) not in own}
        columns = {name: kind for name, kind in columns.items() if name not in constants}
        config = config.expecting([name for name in config.usual_columns if fold(name) not in folders.keys() - own])
    name = format_of(file, columns, config)
    items = next((column for column, kind in columns.items() if kind == "list"), None)
    if name == "text" and items and not has_column_of_items(file, items, config):
        reader: Reader = SessionLinesReader(file, columns, config)
    else:
        reader = FORMATS[name](file, columns, config)
    return PartitionReader(reader, constants) if constants else reader


def sample_table(file: InputFile, config: DataConfig, max_rows: int) -> Sample:
    """All the columns of a file's first rows, whatever their names. Rows that cannot be read are left out."""
    name = format_of(file, {}, config)
    reader = _examined(file, name, config)
    own = set(map(fold, reader.present))
    constants = {key: value for key, value in partition_values(file).items() if fold(key) not in own}
    if isinstance(reader, GuessingReader):
        separator, header, short_rows = reader.separator, reader.has_header, reader.has_short_rows
    else:
        separator, header, short_rows = None, name not in ("multislot", "paddle_proto"), False
        reader = FORMATS[name](file, dict.fromkeys(reader.present, "extra"), config)
    table = with_constants(first_rows(reader, max_rows), constants)
    return Sample(name, table, separator, header, tuple(constants), short_rows)


def _examined(file: InputFile, name: str, config: DataConfig) -> Reader:
    """A reader that knows which columns are `present`."""
    reader = (GuessingReader if name == "text" else FORMATS[name])(file, {}, config)
    if not reader.present and name not in _BUILT_IN:
        raise UserError(f"The reader {name} does not list the columns of {file}: it should set `present` to them.")
    return reader
