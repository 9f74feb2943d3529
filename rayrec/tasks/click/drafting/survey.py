"""Sampling files about which nothing is known, and finding the label among their columns."""

import re
import shlex
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import pyarrow as pa

from rayrec.data.columns import cells
from rayrec.data.config import DataConfig
from rayrec.data.files import InputFile, find_files
from rayrec.data.formats.base import Chunk, Reader, find_columns, fold
from rayrec.data.formats.registry import open_reader
from rayrec.data.formats.sample import Sample
from rayrec.data.rows import BadRow, Problem
from rayrec.data.selection import Place
from rayrec.errors import UserError
from rayrec.inspection.sampling import Extent, choose_files, draw, for_each, read_head, with_small_chunks
from rayrec.inspection.wording import as_column, listed, one_line, percent
from rayrec.tasks.click.drafting.columns import Column
from rayrec.tasks.click.features.labels import Label, encode_label

MAX_COLUMNS = 2000


class ReadingSettings(TypedDict, total=False):
    """The keys of `data` without which the files could not be read."""

    pad_short_rows: bool
    columns: list[str]


@dataclass
class Survey:
    """A sample of the data as columns of text, with its labels."""

    head: Sample  # the first rows of the largest file
    reading: ReadingSettings
    extent: Extent
    chunk_rows: dict[Place, int]  # the number of rows in each chunk, in the order of the sample
    label: str  # as `features.label` spells it
    labels: np.ndarray
    columns: list[Column]  # all usable ones but the label
    unusable: dict[str, str]  # the reason for each of the others, by name
    warnings: list[str]


def survey_data(data: DataConfig, label_text: str) -> Survey:
    """Sample `data.train`. `label_text` is the user's `--label`."""
    files = [file for name in data.train or [] for file in find_files(name)]
    chosen = choose_files(files)
    heads = dict(zip(chosen, for_each(chosen, lambda file: read_head(file, data)), strict=True))
    heads = {file: head for file, head in heads.items() if len(head.table)}
    if not heads:
        raise UserError(f"{', '.join(data.train or [])} holds no rows.")
    largest = max(heads, key=lambda file: file.size)
    head = heads[largest]
    names = head.table.column_names
    if len(names) > MAX_COLUMNS:
        raise UserError(f"{largest} has {len(names):,} columns, and a config is drafted for at most {MAX_COLUMNS:,}.")
    reading = ReadingSettings()
    if any(head.short_rows for head in heads.values()):
        reading["pad_short_rows"] = True
    if not head.header and not data.columns:
        names = _with_the_label_named(head, label_text)
        reading["columns"] = [name for name in names if name not in head.partitions]
    label = _find_label(label_text, names, head, largest)
    unusable = _unusable(names, heads, largest) if head.header else {}
    if label.column in unusable:
        raise UserError(f"The label {one_line(label.column)} is {unusable[label.column]}.")

    data = with_small_chunks(data.model_copy(update=reading), files)
    wanted = [name for name in names if name not in unusable]
    readers = for_each(list(heads), lambda file: open_reader(file, dict.fromkeys(wanted, "extra"), data))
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

    extent = draw(readers, list(heads), [file for file in files if file in heads or file not in chosen], take)
    columns = {name: Column.of(name, [table[name] for table in tables.values()]) for name in wanted}
    unusable |= {name: "a type that no feature is made of" for name, column in columns.items() if column is None}
    warnings = []
    if unreadable:
        warnings.append(f"Sampled lines that cannot be read: {len(unreadable):,}. `rayrec check` names them.")
    labels = _labels(label, columns, extent, warnings)
    others = [column for name, column in columns.items() if column and name != label.column]
    chunk_rows = {place: len(table) for place, table in tables.items()}
    return Survey(head, reading, extent, chunk_rows, label.name, labels, others, unusable, warnings)


def _with_the_label_named(head: Sample, label_text: str) -> list[str]:
    """The column names of a file without a header, with the user's name for the label on the column that could be it.

    If several could, the first column is taken, unless it is not among them or the last one is.
    """
    names = head.table.column_names
    label = Label.of(label_text)
    if fold(label.column) in map(fold, names) or re.fullmatch(r"(column|slot)\d+", fold(label.column)):
        return names
    if label.column.isdigit() and 1 <= int(label.column) <= len(names):
        candidates = [int(label.column) - 1]
    elif label.comparison:
        candidates = []
    else:
        candidates = [names.index(name) for name in _binary_columns(head.table)]
    is_ambiguous = len(candidates) > 1 and (candidates[0] != 0 or candidates[-1] == len(names) - 1)
    if not candidates or is_ambiguous:
        return names
    return [label.column if at == candidates[0] else name for at, name in enumerate(names)]


def _binary_columns(table: pa.Table) -> list[str]:
    """The columns that could be a label: they hold only binary values, and not only true ones."""
    names = []
    for name in table.column_names:
        column = Column.of(name, [table[name]])
        if column is not None and column.lengths is None:
            labels, problems = cells.labels(column.values, name)
            if not problems and not labels.all():
                names.append(name)
    return names


def _find_label(text: str, names: list[str], head: Sample, file: InputFile) -> Label:
    """The label that `text` means, spelled as the file spells its column. Raises UserError if there is none."""
    label = Label(text, text, None, 0) if fold(text) in map(fold, names) else Label.of(text)
    try:
        name = names[find_columns([label.column], names, str(file))[label.column]]
    except UserError as error:
        binary = _binary_columns(head.table)
        advice = f"These look like labels: {listed(binary)}." if binary else "A label can be a test: 'rating>=4'."
        if head.separator and not head.header:
            advice += " If line 1 is a header, add --set data.header=true."
        raise UserError(f"{one_line(str(error))}\n{one_line(advice)}") from None
    written = name + text.removeprefix(label.column).strip() if label.comparison else as_column(name)
    return label._replace(name=written, column=name)


def _unusable(names: list[str], heads: dict[InputFile, Sample], largest: InputFile) -> dict[str, str]:
    """The columns that have no name or that some file lacks, each with the reason."""
    unnamed = {name for name in names if not name.strip()}
    if heads[largest].format == "text":
        with largest.reading(largest.codec()) as stream:
            start = stream.read(2**18)
        unnamed |= {name for at, name in enumerate(names) if name == f"column{at + 1}" and name.encode() not in start}
    unusable = dict.fromkeys(sorted(unnamed), "without a name in the header, like the index that pandas writes")
    for file, head in heads.items():
        present = set(map(fold, head.table.column_names))
        for name in names:
            if fold(name) not in present:
                unusable.setdefault(name, f"not in {file}")
    return unusable


def _labels(label: Label, columns: dict[str, Column | None], extent: Extent, warnings: list[str]) -> np.ndarray:
    """The label of each sampled row. Raises UserError if the column cannot be a label, and may add to `warnings`."""
    column = columns[label.column]
    shown = one_line(label.column)
    if column is None or column.lengths is not None:
        raise UserError(f"Column {shown} does not hold one value in each row, so it cannot be the label.")
    problems: list[Problem] = []
    labels = encode_label(column.values, label, problems).astype(bool)
    if len(problems) > len(labels) / 20:
        advice = "A label is 0 or 1, -1 or 1, or false or true."
        if not label.comparison and column.numeric_fraction == 1 and column.num_distinct > 1:
            values = np.unique(column.known_numbers)
            threshold = np.format_float_positional(max(values[1], np.median(column.known_numbers)).round(4), trim="-")
            advice = f"Give it a threshold, as in --label {shlex.quote(f'{shown}>={threshold}')}."
        raise UserError(f"Column {shown} cannot be the label: {one_line(problems[0].reason)}. {advice}")
    if problems:
        share = percent(len(problems) / len(labels))
        warnings.append(f"{share} of the sampled rows are bad rows, since in {shown} {problems[0].reason}.")
    if labels.all() or not labels.any():
        sameness = f"{one_line(label.name)} is {str(labels[0]).lower()} in {extent}"
        if extent.is_whole and len(labels) >= 20:
            raise UserError(f"{sameness}, so there is nothing to learn.")
        warnings.append(f"{sameness}.")
    return labels
