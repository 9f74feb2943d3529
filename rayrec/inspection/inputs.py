"""Opening and reading a sample of a config's inputs. What would stop a run is noted, and the rest goes on."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import pyarrow as pa

from rayrec.data.blocks import Encoded, encode_chunk
from rayrec.data.config import SYNTHETIC, DataConfig
from rayrec.data.files import InputFile, find_files
from rayrec.data.formats.base import Chunk, Reader, fold
from rayrec.data.formats.registry import Sample, open_reader
from rayrec.data.rows import BadRow, Encoder
from rayrec.data.selection import Place
from rayrec.data.source import OpenedInput, Source
from rayrec.errors import UserError
from rayrec.inspection.report import Report
from rayrec.inspection.sampling import Extent, choose_files, draw, for_each, with_small_chunks
from rayrec.inspection.wording import counted, listed
from rayrec.tasks.click.drafting.survey import first_look

_COUNTED_BYTES = 2**26  # to find a line's number, the file is read up to it


class SampledSource(Source):
    """Some of the files, less those that cannot be opened."""

    def __init__(self, inputs: Sequence[str], encoder: Encoder, config: DataConfig, seed: int | None) -> None:
        generated = [name for name in inputs if name.startswith(SYNTHETIC)]
        self.all_files = [file for name in inputs if name not in generated for file in find_files(name)]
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
class Drawn:
    """A sample of one of the inputs."""

    source: Source
    extent: Extent
    pieces: list[tuple[Place, Encoded]] = field(default_factory=list)

    @property
    def bad_rows(self) -> list[BadRow]:
        return sorted(row for _, piece in self.pieces for row in piece.bad_rows)


def read_sample(source: Source, chosen: Sequence[InputFile], files: Sequence[InputFile], report: Report) -> Drawn:
    pieces = []

    def take(reader: Reader, place: Place, chunk: Chunk) -> pa.Table:
        pieces.append((place, piece := encode_chunk(chunk, reader.name, source.encoder)))
        return piece.table

    return Drawn(source, draw(source.readers, chosen, files, take, report.errors.append), pieces)


def report_bad_rows(samples: Sequence[Drawn], limit: int, report: Report) -> None:
    readers = {reader.name: reader for each in samples for reader in each.source.readers}
    rows = sorted({row for each in samples for row in each.bad_rows})
    by_column = defaultdict(list)
    for row in rows:
        by_column[row.column].append(row)
    if not rows:
        return report.add("Bad rows", "none in the sample")
    for column, own in list(by_column.items())[:10]:
        report.add("Bad rows", f"{len(own):,}", column, f"as in {_located(own[0], readers)}: {own[0].reason}")
    expected = max(len(rows), *(len(each.bad_rows) * each.extent.growth for each in samples))
    found = counted(len(rows), "bad row") + f" in the sample, so about {expected:,.0f} in all" * (expected > len(rows))
    if len(rows) > limit:
        first = f"{_located(rows[0], readers)}{rows[0].column and f', column {rows[0].column}'}: {rows[0].reason}"
        report.errors.append(f"{first}. That is one of {found}, and data.max_bad_rows={limit} allows fewer.")
    else:
        report.warnings.append(f"{found}; a run skips up to data.max_bad_rows={limit}, and stops at the next.")


def _located(row: BadRow, readers: dict[str, Reader]) -> str:
    reader = readers[row.file]
    if reader.unit != "row" and row.place > _COUNTED_BYTES:
        return f"{row.file}, byte {row.place}"
    return f"{row.file}, {reader.unit} {reader.line_numbers([row.place])[0]}"


def report_schemas(name: str, files: Sequence[InputFile], data: DataConfig, report: Report) -> None:
    """How the files differ from most of them, in any column, used or not."""

    def look(file: InputFile) -> Sample | None:
        with suppress(UserError):  # opening it has said what is wrong
            return first_look(file, data)
        return None

    groups: dict[tuple, list[InputFile]] = defaultdict(list)
    for file, head in zip(files, for_each(files, look), strict=True) if len(files) > 1 else ():
        if head and len(head.table):
            types = {fold(each.name): _type_name(each.type) for each in head.table.schema}
            groups[head.format, tuple(sorted(types.items()))].append(file)
    if len(groups) < 2:
        return
    (usual_format, usual), *others = sorted(groups, key=lambda schema: -len(groups[schema]))
    model, usual_types = groups[usual_format, usual][0], dict(usual)
    for format_name, schema in others:
        types, own = dict(schema), groups[format_name, schema]
        retyped = [
            f"{column} as {kind}, not {usual_types[column]}"
            for column, kind in schema
            if format_name == usual_format
            and usual_types.get(column, kind) != kind
            and "null" not in (kind, usual_types[column])
        ]
        differences = {
            "is": [f"{format_name}, not {usual_format}"] * (format_name != usual_format),
            "lacks": sorted(usual_types.keys() - types.keys()),
            "adds": sorted(types.keys() - usual_types.keys()),
            "stores": retyped,
        }
        if text := "; ".join(f"{verb} {listed(items)}" for verb, items in differences.items() if items):
            alike = f" (like {counted(len(own) - 1, 'other file')})" * (len(own) > 1)
            report.warnings.append(f"{name}: beside {model}, {own[0]}{alike} {text}.")


def _type_name(kind: pa.DataType) -> str:
    if pa.types.is_dictionary(kind):
        return _type_name(kind.value_type)
    if hasattr(kind, "value_type"):
        return f"lists of {_type_name(kind.value_type)}"
    return "text" if "string" in str(kind) or "binary" in str(kind) else str(kind)
