"""Sampling files about which nothing is known, as columns of text with their labels."""

from dataclasses import dataclass

import pyarrow as pa

from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile
from rayrec.data.formats.base import Chunk, Reader, fold
from rayrec.data.formats.registry import open_reader
from rayrec.data.formats.sample import Sample
from rayrec.data.rows import BadRow
from rayrec.data.selection import Place
from rayrec.errors import UserError
from rayrec.inspection.draft import ReadingSettings
from rayrec.inspection.sampling import Extent, Heads, draw, for_each, with_small_chunks
from rayrec.inspection.wording import one_line
from rayrec.tasks.click.drafting import targets
from rayrec.tasks.click.drafting.columns import Column
from rayrec.tasks.click.drafting.side_tables import Joined, join_side_tables
from rayrec.tasks.click.drafting.targets import Target
from rayrec.tasks.features.labels import ObjectiveName

MAX_COLUMNS = 2000


@dataclass
class Survey:
    """A sample of the data as columns of text, with its labels."""

    head: Sample  # the first rows of the largest file
    files: list[InputFile]
    reading: ReadingSettings
    extent: Extent
    chunk_rows: dict[Place, int]  # the number of rows in each chunk, in the order of the sample
    targets: list[Target]
    columns: list[Column]  # all usable ones but the labels
    joined: Joined
    unusable: dict[str, str]  # the reason for each of the others, by name
    warnings: list[str]


def survey_data(data: DataConfig, label_texts: list[str], objectives: list[ObjectiveName] | None) -> Survey:
    """Sample `data.train`. `label_texts` are the user's labels, and `objectives`, if set, has one for each."""
    heads = Heads.of(data)
    reading = ReadingSettings()
    warnings: list[str] = []
    is_header_open = heads.head.separator and not heads.head.header and data.header is None and not data.columns
    if is_header_open and targets.is_named_in_first_row(heads.head, label_texts):
        reading["header"] = True
        heads = Heads.of(data.model_copy(update=reading))
    head, largest = heads.head, heads.largest
    names = head.table.column_names
    if len(names) > MAX_COLUMNS:
        raise UserError(f"{largest} has {len(names):,} columns, and a config is drafted for at most {MAX_COLUMNS:,}.")
    if any(head.short_rows for head in heads.by_file.values()):
        reading["pad_short_rows"] = True
    if not head.header and not data.columns:
        names = targets.with_labels_named(head, label_texts, warnings)
        reading["columns"] = [name for name in names if name not in head.partitions]
    labels = [targets.find_label(text, names, head, str(largest)) for text in label_texts]
    unusable = _unusable(names, heads) if head.header else {}
    for number, label in enumerate(labels):
        if label.column in unusable:
            raise UserError(f"The label {one_line(label.column)} is {unusable[label.column]}.")
        if label in labels[:number]:
            raise UserError(f"The label {one_line(label.name)} is given twice.")

    wanted = [name for name in names if name not in unusable]
    tables, extent = _draw_tables(heads, wanted, data.model_copy(update=reading), warnings)
    columns = {name: Column.of(name, [table[name] for table in tables.values()]) for name in wanted}
    joined = join_side_tables(data, list(tables.values()))
    warnings += joined.warnings
    unusable |= {
        name: "a type that no feature is made of"
        for name, column in (columns | joined.columns).items()
        if column is None
    }
    found = [
        targets.read_target(label, columns[label.column], objectives[at] if objectives else None, extent, warnings)
        for at, label in enumerate(labels)
    ]
    found = [targets.renamed(target, joined.own_name(target.label.column)) for target in found]
    label_columns = {label.column for label in labels}
    others = [joined.spelled(column) for name, column in columns.items() if column and name not in label_columns]
    others += filter(None, joined.columns.values())
    chunk_rows = {place: len(table) for place, table in tables.items()}
    return Survey(head, heads.files, reading, extent, chunk_rows, found, others, joined, unusable, warnings)


def _draw_tables(
    heads: Heads, names: list[str], data: DataConfig, warnings: list[str]
) -> tuple[dict[Place, pa.Table], Extent]:
    """The named columns of each chunk of a sample, and how much of the input that is. It may add to `warnings`."""
    data = with_small_chunks(data, heads.files)
    chosen = list(heads.by_file)
    readers = for_each(chosen, lambda file: open_reader(file, dict.fromkeys(names, "extra"), data))
    tables: dict[Place, pa.Table] = {}
    unreadable: list[BadRow] = []

    def take(reader: Reader, place: Place, chunk: Chunk) -> pa.Table:
        try:
            if (table := chunk.table()) is None:  # some lines cannot be read
                inspected = chunk.inspect()
                table = inspected.table
                unreadable.extend(inspected.bad_rows)
        except UserError as error:
            raise UserError(f"{reader.name}: {error}") from None
        tables[place] = table
        return table

    extent = draw(readers, chosen, heads.files, take)
    if unreadable:
        warnings.append(f"Sampled lines that cannot be read: {len(unreadable):,}. `rayrec check` names them.")
    return dict(sorted(tables.items())), extent  # they were drawn at random, and the order of rows is evidence


def _unusable(names: list[str], heads: Heads) -> dict[str, str]:
    """The columns that have no name or that some file lacks, each with the reason."""
    unnamed = {name for name in names if not name.strip()}
    if heads.head.format == "text":
        with heads.largest.reading(heads.largest.codec()) as stream:
            start = stream.read(2**18)
        unnamed |= {name for at, name in enumerate(names) if name == f"column{at + 1}" and name.encode() not in start}
    unusable = dict.fromkeys(sorted(unnamed), "without a name in the header, like the index that pandas writes")
    for file, head in heads.by_file.items():
        present = set(map(fold, head.table.column_names))
        for name in names:
            if fold(name) not in present:
                unusable.setdefault(name, f"not in {file}")
    return unusable
