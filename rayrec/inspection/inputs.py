"""Opening and reading a sample of a config's inputs. What would stop a run is noted, and the rest goes on."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from rayrec.data.blocks import Encoded, encode_chunk
from rayrec.data.config import SYNTHETIC, DataConfig
from rayrec.data.files import InputFile, find_files
from rayrec.data.formats.base import Chunk, Reader, fold
from rayrec.data.formats.registry import open_reader, without_skipped_partitions
from rayrec.data.rows import BadRow, Encoder
from rayrec.data.selection import Place
from rayrec.data.source import OpenedInput, Source
from rayrec.errors import UserError
from rayrec.inspection.report import Report
from rayrec.inspection.sampling import Extent, choose_files, draw, for_each, read_head, with_small_chunks
from rayrec.inspection.wording import counted, listed

_COUNTED_BYTES = 2**26  # to find a line's number, the file is read up to it


class SampledSource(Source):
    """A source over only the `chosen` files. Those that cannot be opened are left out, and listed in `errors`."""

    def __init__(self, inputs: Sequence[str], encoder: Encoder, config: DataConfig, seed: int | None) -> None:
        generated = [name for name in inputs if name.startswith(SYNTHETIC)]
        files = [file for name in inputs if name not in generated for file in find_files(name)]
        self.all_files = without_skipped_partitions(files, config)
        self.chosen = choose_files(self.all_files)
        self.errors: list[str] = []
        config = with_small_chunks(config, self.all_files)

        def examine(file: InputFile) -> OpenedInput | None:
            try:
                return OpenedInput(open_reader(file, encoder.columns, config), [file])
            except UserError as error:
                self.errors.append(str(error))
                return None

        opened: list[str | OpenedInput] = [*generated, *filter(None, for_each(self.chosen, examine))]
        if not opened:
            raise UserError(min(self.errors, default=f"{', '.join(inputs)} holds no rows."))
        super().__init__(opened, encoder, config, seed)


@dataclass
class InputSample:
    """A sample of one of the inputs."""

    source: Source
    extent: Extent
    chunks: list[tuple[Place, Encoded]] = field(default_factory=list)
    """The encoded chunks of the sample, each with its place in the input."""

    @property
    def bad_rows(self) -> list[BadRow]:
        return sorted(row for _, chunk in self.chunks for row in chunk.bad_rows)


def read_sample(source: Source, chosen: Sequence[InputFile], files: Sequence[InputFile], report: Report) -> InputSample:
    """Read and encode a sample of the `chosen` ones of a source's `files`. What cannot be read is reported."""
    chunks = []

    def encode(reader: Reader, place: Place, chunk: Chunk) -> pa.Table:
        encoded = encode_chunk(chunk, reader.name, source.encoder)
        chunks.append((place, encoded))
        return encoded.table

    return InputSample(source, draw(source.readers, chosen, files, encode, report.errors.append), chunks)


def report_bad_rows(samples: Sequence[InputSample], limit: int, report: Report) -> None:
    """List the bad rows by column. More than `limit` in the samples are an error, and fewer a warning."""
    rows = sorted({row for sample in samples for row in sample.bad_rows})
    if not rows:
        report.add("Bad rows", "none in the sample")
        return
    readers = {reader.name: reader for sample in samples for reader in sample.source.readers}
    by_column = defaultdict(list)
    for row in rows:
        by_column[row.column].append(row)
    for column, column_rows in list(by_column.items())[:10]:
        example = column_rows[0]
        report.add("Bad rows", f"{len(column_rows):,}", column, f"as in {_located(example, readers)}: {example.reason}")

    count = counted(len(rows), "bad row")
    expected = max(len(sample.bad_rows) * sample.extent.growth for sample in samples)
    if expected > len(rows):
        count += f" in the sample, so about {expected:,.0f} in all"
    if len(rows) <= limit:
        report.warnings.append(f"{count}; a run skips up to data.max_bad_rows={limit}, and stops at the next.")
        return
    first = rows[0]
    where = _located(first, readers)
    if first.column:
        where += f", column {first.column}"
    report.errors.append(
        f"{where}: {first.reason}. That is one of {count}, and data.max_bad_rows={limit} allows fewer."
    )


def _located(row: BadRow, readers: dict[str, Reader]) -> str:
    """A row's file and line, or its byte where counting the lines would take long."""
    reader = readers[row.file]
    if reader.unit != "row" and row.place > _COUNTED_BYTES:
        return f"{row.file}, byte {row.place}"
    return f"{row.file}, {reader.unit} {reader.line_numbers([row.place])[0]}"


class _Schema(NamedTuple):
    """A file's format, and the name and type of each column in the order of their names."""

    format: str
    columns: tuple[tuple[str, str], ...]


def report_schemas(name: str, files: Sequence[InputFile], data: DataConfig, report: Report) -> None:
    """Warn of files that differ from most of the others in their format or in any column, used or not."""
    if len(files) < 2:
        return
    files_by_schema: dict[_Schema, list[InputFile]] = defaultdict(list)
    for file, schema in zip(files, for_each(files, lambda file: _schema_of(file, data)), strict=True):
        if schema is not None:
            files_by_schema[schema].append(file)
    if len(files_by_schema) < 2:
        return
    usual, *unusual = sorted(files_by_schema, key=lambda schema: -len(files_by_schema[schema]))
    for schema in unusual:
        if differences := _differences(schema, usual):
            example, *alike = files_by_schema[schema]
            subject = f"{example} (like {counted(len(alike), 'other file')})" if alike else str(example)
            report.warnings.append(f"{name}: beside {files_by_schema[usual][0]}, {subject} {'; '.join(differences)}.")


def _schema_of(file: InputFile, data: DataConfig) -> _Schema | None:
    """The schema of a file, or None if it is empty or cannot be read."""
    try:
        head = read_head(file, data)
    except UserError:  # opening the file has already reported what is wrong
        return None
    if not len(head.table):
        return None
    types = {fold(column.name): _type_name(column.type) for column in head.table.schema}
    return _Schema(head.format, tuple(sorted(types.items())))


def _differences(schema: _Schema, usual: _Schema) -> list[str]:
    """How a schema differs from the usual one, in phrases such as `lacks price`."""
    types, usual_types = dict(schema.columns), dict(usual.columns)
    differences = []
    if schema.format != usual.format:
        differences.append(f"is {schema.format}, not {usual.format}")
    if lacking := sorted(usual_types.keys() - types.keys()):
        differences.append(f"lacks {listed(lacking)}")
    if added := sorted(types.keys() - usual_types.keys()):
        differences.append(f"adds {listed(added)}")
    retyped = [
        f"{column} as {kind}, not {usual_types[column]}"
        for column, kind in types.items()
        if usual_types.get(column, kind) != kind and "null" not in (kind, usual_types[column])
    ]
    if retyped and schema.format == usual.format:
        differences.append(f"stores {listed(retyped)}")
    return differences


def _type_name(kind: pa.DataType) -> str:
    """A type in words, the same for all the ways in which Arrow can store it."""
    if pa.types.is_dictionary(kind):
        return _type_name(kind.value_type)
    if hasattr(kind, "value_type"):
        return f"lists of {_type_name(kind.value_type)}"
    return "text" if "string" in str(kind) or "binary" in str(kind) else str(kind)
