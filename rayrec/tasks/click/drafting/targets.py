"""Finding the labels that the user named among a file's columns, and deciding the objective of each."""

import re
import shlex
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rayrec.data.columns import cells
from rayrec.data.formats.base import find_columns, fold
from rayrec.data.formats.sample import Sample
from rayrec.data.rows import Problem
from rayrec.errors import UserError
from rayrec.inspection.sampling import Extent
from rayrec.inspection.wording import listed, one_line, percent
from rayrec.tasks.click.drafting.columns import MOSTLY, Column
from rayrec.tasks.click.drafting.names import hint_of
from rayrec.tasks.click.drafting.numbers import formatting_of
from rayrec.tasks.features.labels import Label, ObjectiveName, encode_label

_FEW_VALUES = 20  # as ratings and kinds of events have


@dataclass(frozen=True)
class Target:
    """A label with its sampled values."""

    label: Label
    values: np.ndarray
    """For each row 0 or 1, or the number of a regression. NaN in a bad row."""

    @property
    def name(self) -> str:
        return self.label.name

    @property
    def is_binary(self) -> bool:
        return self.label.objective == "binary"

    def __str__(self) -> str:
        if self.is_binary:
            return f"true in {percent(float(np.nanmean(self.values)))} of the rows"
        low, mean, high = (measure(self.values) for measure in (np.nanmin, np.nanmean, np.nanmax))
        return f"a number from {low:.7g} to {high:.7g}, with a mean of {mean:.4g}"


def is_named_in_first_row(head: Sample, texts: list[str]) -> bool:
    """Whether the first row of a file that seemed to have no header holds the labels' names, and so is one."""
    names = {fold(name) for text in texts for name in (text, Label.of(text).column) if not name.isdigit()}
    for column in _single_valued(head.table):
        if fold(column.text(0)) in names and (column.codes == column.codes[0]).sum() == 1:
            return True
    return False


def with_labels_named(head: Sample, texts: list[str], warnings: list[str]) -> list[str]:
    """The column names of a file without a header, with the user's name for each label on the column that could be it.

    It adds to `warnings` where the column of a test had to be guessed.
    """
    numbered = head.table.column_names
    names = list(numbered)
    for label in map(Label.of, texts):
        if fold(label.column) in map(fold, names) or re.fullmatch(r"(column|slot)\d+", fold(label.column)):
            continue
        if label.column.isdigit() and 1 <= int(label.column) <= len(names):
            names[int(label.column) - 1] = label.column
            continue
        fitting = [column for column in _single_valued(head.table) if column.name in names and _could_be(label, column)]
        if (name := _likeliest(label, fitting, numbered)) is None:
            continue
        names[numbered.index(name)] = label.column
        if label.comparison:
            warnings.append(f"The file has no header. The draft takes {name} for {label.column}: see data.columns.")
    return names


def _likeliest(label: Label, fitting: list[Column], names: list[str]) -> str | None:
    """Which of the columns that could be a label is it, or None if that is unclear.

    For a test it is the one with the fewest values. Otherwise it is the file's first, unless the last fits too.
    """
    if label.comparison:
        fewest = min((column.num_distinct for column in fitting), default=0)
        fitting = [column for column in fitting if column.num_distinct == fewest]
    elif len(fitting) > 1 and fitting[0].name == names[0] and fitting[-1].name != names[-1]:
        fitting = fitting[:1]
    return fitting[0].name if len(fitting) == 1 else None


def find_label(text: str, names: list[str], head: Sample, source: str) -> Label:
    """The label that `text` means, spelled as the file spells its column. Raises UserError if there is none."""
    label = Label(text, text) if fold(text) in map(fold, names) else Label.of(text)
    try:
        name = names[find_columns([label.column], names, source)[label.column]]
    except UserError as error:
        raise UserError(f"{one_line(str(error))}\n{label_advice(head)}") from None
    return _on_column(label, name)


def renamed(target: Target, column: str) -> Target:
    """The target with another name for its column."""
    return Target(_on_column(target.label, column), target.values)


def _on_column(label: Label, column: str) -> Label:
    test = ""
    if label.comparison:
        column_end = label.name.index(label.column) + len(label.column)
        test = label.name[label.name.index(label.comparison, column_end) :]
    return Label.of(_as_label_column(column) + test, label.objective)


def label_advice(head: Sample) -> str:
    """Which columns of this file could be a label, and how to name them."""
    columns = _single_valued(head.table)
    binary = [column.name for column in columns if _is_binary(column)]
    graded = [column for column in columns if _is_graded(column)]
    advice = []
    if head.format == "id_slot":
        advice.append("Its tokens are read as PaddleRec's id:slot, so each column is named by the number of its slot.")
    if binary:
        advice.append(f"These look like labels: {listed(binary)}.")
    elif graded:
        advice.append(f"A label can be a test, as in {_test_on(min(graded, key=lambda column: column.num_distinct))}.")
    if head.separator and not head.header and not head.short_rows:
        advice.append(
            "The file seems to have no header: name its columns with --set data.columns=[NAME,...], or add "
            "--set data.header=true if line 1 is one."
        )
    return one_line(" ".join(advice))


def read_target(
    label: Label, column: Column | None, objective: ObjectiveName | None, extent: Extent, warnings: list[str]
) -> Target:
    """The sampled values of a label. Without an `objective` from the user, its values decide that.

    Raises UserError if the column cannot be a label, and may add to `warnings`.
    """
    shown = one_line(label.column)
    if column is None or column.lengths is not None:
        raise UserError(f"Column {shown} does not hold one value in each row, so it cannot be the label.")
    if objective is None and not label.comparison and _is_a_quantity(column):
        objective = "regression"
        warnings.append(f"{shown} is drafted as a number to predict. For a yes or no, use {_test_on(column)}.")
    label = label._replace(objective=objective or "binary")
    problems: list[Problem] = []
    values = encode_label(pa.chunked_array([column.values]), label, problems).astype(np.float64)
    values[[problem.row for problem in problems]] = np.nan
    if len(problems) > len(values) / 20:
        reason = f"Column {shown} cannot be the label: {problems[0].reason}. {_advice_on(column, label)}"
        raise UserError(one_line(reason.strip()))
    if problems:
        share = percent(len(problems) / len(values))
        warnings.append(f"{share} of the sampled rows are bad rows, since in {shown} {problems[0].reason}.")
    if (only := np.nanmin(values)) == np.nanmax(values):
        value = str(bool(only)).lower() if label.objective == "binary" else f"{only:.7g}"
        sameness = f"{one_line(label.name)} is {value} in {extent}"
        if extent.is_whole and len(values) >= 20:
            raise UserError(f"{sameness}, so there is nothing to learn. {_values_of(column, label)}".strip())
        warnings.append(f"{sameness}. {_values_of(column, label)}".strip())
    return Target(label, values)


def _as_label_column(name: str) -> str:
    """A column's name as a label must spell it, so that no part of it is read as a test."""
    return f"`{name}`" if re.search(r"[<>=]", name) and "`" not in name else name


def _single_valued(table: pa.Table) -> list[Column]:
    columns = (Column.of(name, [table[name]]) for name in table.column_names)
    return [column for column in columns if column is not None and column.lengths is None]


def _is_binary(column: Column) -> bool:
    """Whether the column holds only binary values, and not only true ones."""
    labels, problems = cells.labels(pa.chunked_array([column.values]), column.name)
    return not problems and not labels.all()


def _is_graded(column: Column) -> bool:
    """Whether the column has a few values, as ratings have, and is not sorted, as the first few users are."""
    is_sorted = (np.diff(column.codes) >= 0).all()
    return 1 < column.num_distinct <= _FEW_VALUES and not is_sorted and hint_of(column.name) != "id"


def _could_be(label: Label, column: Column) -> bool:
    if not label.comparison:
        return _is_binary(column)
    problems: list[Problem] = []
    values = encode_label(pa.chunked_array([column.values]), label, problems)
    return _is_graded(column) and not problems and 0 < values.mean() < 1


def _is_a_quantity(column: Column) -> bool:
    """Whether the column holds amounts. With one or two values beside 0 and 1, it may be a flag with faults."""
    other_values = np.setdiff1d(column.known_numbers, [-1, 0, 1])
    has_fractions = (other_values % 1 != 0).any()
    is_a_code = hint_of(column.name) == "id" and not has_fractions
    return column.numeric_fraction >= MOSTLY and len(other_values) >= 3 and not is_a_code


def _test_on(column: Column) -> str:
    """An option `--label` with a test that suits the values of the column."""
    name = _as_label_column(column.name)
    if column.numeric_fraction >= MOSTLY:
        threshold = max(np.unique(column.known_numbers)[:2].max(), np.median(column.known_numbers))
        test = (
            f"{name}>={np.format_float_positional(threshold, precision=4, fractional=bool(threshold >= 1), trim='-')}"
        )
    else:
        counts = np.bincount(column.codes[column.filled])
        second_commonest = np.argsort(-counts, kind="stable")[:2][-1]
        test = f"{name}=={column.text(int(np.argmax(column.codes == second_commonest)))}"
    return f"--label {shlex.quote(test)}"


def _advice_on(column: Column, label: Label) -> str:
    """What to do about a column that cannot be read as this label."""
    if formatting := formatting_of(column, decimal_commas=False):
        return f"Save it as plain numbers, without {formatting}."
    missing = 1 - column.filled.mean()
    if missing > 1 - MOSTLY:
        return f"It is empty in {percent(missing)} of the rows: fill those in, or leave them out with data.where."
    if column.numeric_fraction < MOSTLY:
        return f"Name the value that counts as true, as in {_test_on(column)}."
    if label.objective == "binary" and not label.comparison:
        return f"Give it a threshold, as in {_test_on(column)}, or add --set features.objective=regression."
    return ""


def _values_of(column: Column, label: Label) -> str:
    """A sentence on the values that a test could name, if the label is one."""
    if not label.comparison:
        return ""
    if column.numeric_fraction >= MOSTLY:
        return f"Its values run from {column.known_numbers.min():.7g} to {column.known_numbers.max():.7g}."
    values = (cell.decode(errors="replace")[:30] for cell in column.distinct[:1000].to_pylist())
    return one_line(f"Its values are {listed(values)}.")
