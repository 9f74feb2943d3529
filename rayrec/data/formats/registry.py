"""The formats by name, and opening a file with the reader of its format.

To add a format, write a `Reader`, name it here, and teach `detect.py` to recognise it.
"""

from collections import ChainMap
from collections.abc import Collection, Hashable, Sequence

import pyarrow as pa

from rayrec import plugins
from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile
from rayrec.data.formats.base import Reader, fold
from rayrec.data.formats.detect import HEAD_BYTES, detect_format
from rayrec.data.formats.file_format import ReaderFactory
from rayrec.data.formats.json_lines import JsonLinesReader
from rayrec.data.formats.parquet import ParquetReader
from rayrec.data.formats.partitions import Constants, PartitionReader, partition_values
from rayrec.data.formats.session_lines import SessionLinesReader, has_column_of_items
from rayrec.data.formats.text import TextReader
from rayrec.data.formats.text_guessing import GuessingReader
from rayrec.data.formats.tfrecord import TFRecordReader
from rayrec.data.frames.layout import frame_name
from rayrec.data.frames.reader import FrameReader
from rayrec.data.rows import Columns
from rayrec.data.where.reader import FilteredReader, names_for
from rayrec.data.where.skipping import may_hold, skipped_row_groups
from rayrec.data.where.syntax import parse
from rayrec.errors import UserError, did_you_mean
from rayrec.upstream.formats.catalog import UPSTREAM_FORMATS

_BUILT_IN: dict[str, ReaderFactory] = {
    "text": TextReader,
    "parquet": ParquetReader,
    "frame": FrameReader,
    "jsonl": JsonLinesReader,
    "tfrecord": TFRecordReader,
    **{name: file_format.reader for name, file_format in UPSTREAM_FORMATS.items()},
}
FORMATS = ChainMap(plugins.registry.readers, _BUILT_IN)


def format_of(file: InputFile, columns: Columns, config: DataConfig) -> str:
    """The name of a file's format: `data.format` if that is set, and otherwise the detected one."""
    if file.table:
        return "parquet"
    if frame_name(file.location):
        return "frame"
    if config.format is None:
        with file.reading(file.codec()) as stream:
            return detect_format(stream.read(HEAD_BYTES), str(file), columns, config)
    if config.format not in FORMATS:
        hint = did_you_mean(config.format, FORMATS) or plugins.HINT
        raise UserError(f"data.format: {config.format} is no known format ({', '.join(FORMATS)}).{hint}")
    return config.format if file.size else "text"  # whose reader finds no rows in it


def open_reader(file: InputFile, columns: Columns, config: DataConfig) -> Reader:
    """A reader of the wanted `columns`, and of the rows that `data.where` keeps."""
    if not config.where:
        return _open_with_partitions(file, columns, config)
    condition = parse(config.where)
    names = names_for(condition, columns)
    extra: Columns = {name: "extra" for name in names.values() if name not in columns}
    config = config.expecting(config.usual_columns or list(columns))
    try:
        reader = _open_with_partitions(file, columns | extra, config)
    except UserError as error:
        if not extra:
            raise
        _open_with_partitions(file, columns, config)  # raises if the filter's columns are not to blame
        note = "\nIt sees only the columns of the rows, and none of data.joins." if config.joins else ""
        raise UserError(f"data.where: {error}{note}") from None
    of_file, constants = (reader.reader, reader.constants) if isinstance(reader, PartitionReader) else (reader, {})
    known = _as_scalars(constants)
    skipped: Collection[int] = ()
    if not may_hold(condition, known):
        skipped = range(len(reader.split_sizes()))
    elif isinstance(of_file, ParquetReader):
        skipped = skipped_row_groups(of_file, condition, known, names)
    return FilteredReader(reader, condition, columns, skipped)


def without_skipped_partitions(files: Sequence[InputFile], config: DataConfig) -> list[InputFile]:
    """The files that `data.where` does not rule out by their partition values. The others are never opened.

    A column in a file takes precedence over a folder of the same name. The first file shows if there is one.
    """
    if not config.where:
        return list(files)
    condition = parse(config.where)

    def kept_unless_in_file(in_file: Collection[str]) -> list[InputFile]:
        verdicts: dict[Hashable, bool] = {}  # the files of a partition share theirs
        kept = []
        for file in files:
            if file.table:
                constants = {fold(name): value for name, value in file.table.partition.items()}
            else:
                constants = _as_scalars(partition_values(file), without=in_file)
            partition = tuple(constants.items())
            if partition not in verdicts:
                verdicts[partition] = may_hold(condition, constants)
            if verdicts[partition]:
                kept.append(file)
        return kept

    kept = kept_unless_in_file(())
    first = next((file for file in [*kept, *files] if file.size and partition_values(file)), None)
    if len(kept) == len(files) or first is None:
        return kept
    return kept_unless_in_file(_columns_in(first, config))


def _as_scalars(constants: Constants, without: Collection[str] = ()) -> dict[str, pa.Scalar]:
    return {fold(key): pa.scalar(value, pa.binary()) for key, value in constants.items() if fold(key) not in without}


def _columns_in(file: InputFile, config: DataConfig) -> set[str]:
    """The folded names of the columns that a file itself has."""
    return set(map(fold, open_for_listing(file, format_of(file, {}, config), config).present))


def _open_with_partitions(file: InputFile, columns: Columns, config: DataConfig) -> Reader:
    """A reader of the wanted `columns`, which may come from the file or from the `key=value` folders above it."""
    partitions = {fold(key): value for key, value in partition_values(file).items()}
    if not any(fold(name) in partitions for name in columns):
        return _open_file(file, columns, config)
    # A column in the file takes precedence over a folder of the same name.
    from_folders = partitions.keys() - _columns_in(file, config)
    constants = {name: partitions[fold(name)] for name in columns if fold(name) in from_folders}
    file_columns = {name: kind for name, kind in columns.items() if name not in constants}
    config = config.expecting([name for name in config.usual_columns if fold(name) not in from_folders])
    reader = _open_file(file, file_columns, config)
    return PartitionReader(reader, constants) if constants else reader


def _open_file(file: InputFile, columns: Columns, config: DataConfig) -> Reader:
    name = format_of(file, columns, config)
    items = next((column for column, kind in columns.items() if kind == "list"), None)
    if name == "text" and items and not has_column_of_items(file, items, config):
        return SessionLinesReader(file, columns, config)
    return FORMATS[name](file, columns, config)


def names_columns(name: str) -> bool:
    """Whether the files of a format other than delimited text name their columns."""
    return name not in UPSTREAM_FORMATS or UPSTREAM_FORMATS[name].names_columns


def open_for_listing(file: InputFile, name: str, config: DataConfig) -> Reader:
    """Open a file of the format `name` without asking for columns, to learn which are `present`."""
    reader = (GuessingReader if name == "text" else FORMATS[name])(file, {}, config)
    if not reader.present and name not in _BUILT_IN:
        raise UserError(f"The reader {name} does not list the columns of {file}: it should set `present` to them.")
    return reader
