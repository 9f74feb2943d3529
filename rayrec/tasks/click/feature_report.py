"""What a sample shows of a click model's features: missing values, collisions, unseen ids and leaks."""

from collections.abc import Mapping, Sequence

import numpy as np

from rayrec.data.preparation import FittedState
from rayrec.inspection.report import Report
from rayrec.inspection.wording import listed, percent
from rayrec.tasks.click.drafting.estimates import Diversity, LeakTest, colliding_share
from rayrec.tasks.click.drafting.recipe import table_rows
from rayrec.tasks.click.sampled_rows import SampledRows
from rayrec.tasks.features.fields import Field, Fields

_MANY_COLLIDE = 0.3
_MANY_UNSEEN = 0.5
_MAX_LISTED_NUMBERS = 50  # with more dense columns, only those that have missing values get a line


class TableUse:
    """The ids that training puts in one table, from all its fields and sources."""

    def __init__(self, fields: Sequence[Field], training: Sequence[SampledRows], fitted_state: FittedState) -> None:
        """`fitted_state` has the table's vocabulary, if the samples were whole and it could be fitted."""
        id_mapper = fields[0].id_mapper
        key_parts, row_parts, chunk_parts = [], [], []
        for number, sample in enumerate(training):
            for field in fields:
                ids = sample.ids[field.name]
                key_parts.append(ids.keys)
                row_parts.append(ids.table_rows)
                chunk_parts.append(sample.chunks[ids.rows] * len(training) + number)
        keys = np.concatenate(key_parts)
        self._growth = sum(len(sample) * sample.growth for sample in training) / sum(map(len, training))
        self._diversity = Diversity.of(keys, np.concatenate(chunk_parts))
        self._known_keys, first_places = np.unique(keys, return_index=True)
        self.distinct = self._diversity.distinct(self._growth)
        self.colliding = colliding_share(self.distinct, id_mapper.num_rows)
        if all(sample.is_whole for sample in training) and len(keys):
            ids_per_row = np.unique(np.concatenate(row_parts)[first_places], return_counts=True)[1]
            self.colliding = float(ids_per_row[ids_per_row > 1].sum() / len(first_places))
        if id_mapper.config.ids == "vocabulary" and id_mapper.owner in fitted_state:
            self._known_keys = fitted_state[id_mapper.owner]
            self.distinct = len(self._known_keys)

    def unseen_share(self, keys: np.ndarray) -> float:
        """The share of `keys` that training on all rows is expected to leave unknown."""
        share = 1 - np.isin(keys, self._known_keys).mean() if len(keys) else 0
        return float(self._diversity.still_unseen(share, self._growth))


def report_features(
    fields: Fields,
    tables: Mapping[str, TableUse],
    training: Sequence[SampledRows],
    validation: Mapping[str, SampledRows],
    report: Report,
) -> None:
    """Add a line for each feature, and warn of those that are empty, collide much or are mostly new in validation."""
    title = "Features"
    if not all(sample.is_whole for sample in training):
        title += " (distinct, colliding and unseen are estimates for all rows)"
    report.add(
        title, "", "missing", "distinct", "table rows", "colliding", *(f"unseen in {name}" for name in validation)
    )
    empty = []
    dense_columns = training[0].numbers.keys()
    for name in dense_columns:
        missing = np.isnan(np.concatenate([sample.numbers[name] for sample in training])).mean()
        if missing == 1:
            empty.append(name)
        if missing or len(dense_columns) <= _MAX_LISTED_NUMBERS:
            report.add(title, name, percent(missing), "")
    mostly_unseen: dict[str, list[str]] = {name: [] for name in validation}
    for field in fields.all:
        missing = _missing_share(field, training)
        if missing == 1:
            empty.append(field.name)
        if field.id_mapper.config.ids == "buckets":
            if field.column not in dense_columns:
                report.add(title, field.name, percent(missing), "", f"{field.id_mapper.num_rows:,}", "")
            continue
        table = tables[field.table]
        unseen = {name: table.unseen_share(sample.ids[field.name].keys) for name, sample in validation.items()}
        report.add(title, field.name, percent(missing), *_table_cells(field, table), *map(percent, unseen.values()))
        for name, share in unseen.items():
            if share > _MANY_UNSEEN:
                mostly_unseen[name].append(f"{field.name} ({percent(share)})")
    if empty:
        report.warnings.append(f"Empty in every sampled training row: {listed(dict.fromkeys(empty))}.")
    _warn_of_collisions(fields, tables, report)
    for name, features in mostly_unseen.items():
        if features:
            report.warnings.append(f"Most ids in {name} are new to training: {listed(features)}.")


def _missing_share(field: Field, samples: Sequence[SampledRows]) -> float:
    """The share of rows that have no id in this field."""
    filled = 0
    for sample in samples:
        ids = sample.ids[field.name]
        filled += int(np.count_nonzero(np.bincount(ids.rows[~ids.is_missing])))
    return 1 - filled / sum(map(len, samples))


def _table_cells(field: Field, table: TableUse) -> list[str]:
    """A field's cells under `distinct`, `table rows` and `colliding`."""
    if field.name != field.table:
        return ["", f"of {field.table}", ""]
    kind = field.id_mapper.config.ids
    size = {"vocabulary": "learned", "dynamic": "dynamic"}.get(kind, f"{field.id_mapper.num_rows:,}")
    return [f"{table.distinct:,.0f}", size, percent(table.colliding) if kind == "hashed" else ""]


def _warn_of_collisions(fields: Fields, tables: Mapping[str, TableUse], report: Report) -> None:
    hashed = {field.table for field in fields.all if field.id_mapper.config.ids == "hashed"}
    crowded = [
        f"{name} ({percent(table.colliding)}; {table_rows(table.distinct):,} rows suit it)"
        for name, table in tables.items()
        if name in hashed and table.colliding > _MANY_COLLIDE
    ]
    if crowded:
        report.warnings.append(f"Many ids share a table row with another: {listed(crowded)}.")


def report_leaks(name: str, fields: Fields, sample: SampledRows, report: Report) -> None:
    """Add, for each binary label of the input `name`, the features that give it away by themselves."""
    row_keys = _row_keys(sample)
    for label, positives in sample.positives.items():
        test = LeakTest(positives, row_keys)
        aucs = {column: test.of_numbers(values) for column, values in sample.numbers.items()}
        for field in fields.all:
            ids = sample.ids[field.name]
            column = field.column if field.id_mapper.reads_numbers else field.name
            aucs[column] = aucs.get(column) or test.of_ids(ids.keys, ids.rows)
        leaks = [f"{column} (AUC {auc:.3f})" for column, auc in aucs.items() if auc]
        if leaks:
            report.add("Leaks", name, label, listed(leaks))
            report.warnings.append(
                f"In {name}, {label} follows from one feature alone: {listed(leaks)}. Is it known before the label is?"
            )
        else:
            report.add("Leaks", name, label, "none" if test.is_possible else "too few rows of one label to tell")


def _row_keys(sample: SampledRows) -> np.ndarray:
    """A key for each row, which is equal for rows with the same features."""
    keys = np.zeros(len(sample), np.int64)
    for ids in sample.ids.values():
        np.add.at(keys, ids.rows, ids.keys)
    for number, values in enumerate(sample.numbers.values()):
        keys += values.view(np.int64) * (2 * number + 1)
    return keys
