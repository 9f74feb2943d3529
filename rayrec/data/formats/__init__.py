"""One file a format. To add one, write a Reader and name it here."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import pyarrow as pa

from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile
from rayrec.data.formats.base import Reader, fold
from rayrec.data.formats.detect import HEAD_BYTES, detect_format
from rayrec.data.formats.examples import OFRecordReader, TFRecordReader
from rayrec.data.formats.json_lines import JsonLinesReader
from rayrec.data.formats.mindrecord import MindRecordReader
from rayrec.data.formats.onerec import OneRecReader
from rayrec.data.formats.paddle_proto import PaddleProtoReader
from rayrec.data.formats.parquet import ParquetReader
from rayrec.data.formats.partitions import PartitionReader, partition_values, with_constants
from rayrec.data.formats.sample import GuessingReader, first_rows
from rayrec.data.formats.session_lines import SessionLinesReader
from rayrec.data.formats.slots import MultiSlotReader, SlotReader
from rayrec.data.formats.text import TextReader
from rayrec.data.rows import Columns
from rayrec.errors import UserError, did_you_mean

FORMATS: dict[str, Callable[[InputFile, Columns, DataConfig], Reader]] = {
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
            return detect_format(stream.read(HEAD_BYTES), file.location.name, columns, config)
    if config.format not in FORMATS:
        hint = did_you_mean(config.format, FORMATS)
        raise UserError(f"data.format: {config.format} is no known format ({', '.join(FORMATS)}).{hint}")
    return config.format if file.size else "text"  # whose reader finds no rows in it


def open_reader(file: InputFile, columns: Columns, config: DataConfig) -> Reader:
    folders = {fold(key): value for key, value in partition_values(file).items()}
    constants = {name: folders[fold(name)] for name in columns if fold(name) in folders}
    if constants:  # a column that the file has itself comes first
        own = set(map(fold, _own_sample(file, config, 1).table.column_names))
        constants = {name: value for name, value in constants.items() if fold(name) not in own}
        columns = {name: kind for name, kind in columns.items() if name not in constants}
        config = config.expecting([name for name in config.usual_columns if fold(name) not in folders.keys() - own])
    name = format_of(file, columns, config)
    kind = SessionLinesReader if name == "text" and "list" in columns.values() else FORMATS[name]
    reader = kind(file, columns, config)
    return PartitionReader(reader, constants) if constants else reader


def sample_table(file: InputFile, config: DataConfig, max_rows: int) -> Sample:
    """All the columns of a file's first rows, whatever their names. Rows that cannot be read are left out."""
    sample = _own_sample(file, config, max_rows)
    own = set(map(fold, sample.table.column_names))
    constants = {key: value for key, value in partition_values(file).items() if fold(key) not in own}
    return replace(sample, table=with_constants(sample.table, constants), partitions=tuple(constants))


def _own_sample(file: InputFile, config: DataConfig, max_rows: int) -> Sample:
    name = format_of(file, {}, config)
    if name == "text":
        text = GuessingReader(file, {}, config)
        separator = text.layout.separator if text.layout else None
        return Sample(name, first_rows(text, max_rows), separator, text.has_header, short_rows=text.has_short_rows)
    reader = FORMATS[name](file, dict.fromkeys(FORMATS[name](file, {}, config).present, "extra"), config)
    return Sample(name, first_rows(reader, max_rows), header=name not in ("multislot", "paddle_proto"))
