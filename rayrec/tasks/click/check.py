"""A click model's part in `rayrec check`."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

from torch import nn

from rayrec.data.config import DataConfig
from rayrec.data.cutoff import TimeHistogram, cutoff_of, time_text
from rayrec.data.findings import Findings
from rayrec.data.joins.joins import Joins
from rayrec.data.joins.unmatched import Unmatched, describe_share
from rayrec.data.preparation import FittedState, run_here
from rayrec.data.rejects import Rejects
from rayrec.data.rows import TIME
from rayrec.errors import UserError
from rayrec.inspection.inputs import InputSample, SampledSource, report_schemas
from rayrec.inspection.report import Report
from rayrec.inspection.wording import listed, percent
from rayrec.models.click import ClickModelConfig, ClickShape
from rayrec.tasks.checks import SAMPLE_SECTION, SampledInput, TaskChecks
from rayrec.tasks.click.activations import ListSizes, floats_per_row
from rayrec.tasks.click.feature_report import TableUse, report_features, report_leaks
from rayrec.tasks.click.inputs import ClickInputs, open_sources
from rayrec.tasks.click.label_report import report_label_values
from rayrec.tasks.click.objective import Head
from rayrec.tasks.click.sampled_rows import SampledRows

_MANY_UNMATCHED = 0.5


class ClickChecks(TaskChecks):
    """Samples every source of a mix, and reports on labels, features and leaks."""

    inputs: ClickInputs

    def __init__(self, inputs: ClickInputs, heads: Sequence[Head], model: ClickModelConfig, shape: ClickShape) -> None:
        super().__init__(inputs)
        self._fields = inputs.fields
        self._heads = heads
        self._model = model
        self._shape = shape

    def open_inputs(self, data: DataConfig, seed: int, report: Report) -> dict[str, SampledInput]:
        sampled = {}
        sources = open_sources(self.inputs.encoder(), data, seed, SampledSource, self.inputs.weighted_metrics)
        for name, opened in sources.items():
            source = cast(SampledSource, opened)
            report.errors += sorted(source.errors)
            if not source.selection.held_out:  # the sample of training has those rows too
                report_schemas(name, source.chosen, source.config, report)
                sampled[name] = SampledInput(source, source.chosen, source.all_files)
        return sampled

    def report_samples(self, samples: Mapping[str, InputSample], report: Report) -> dict[str, float]:
        samples = {name: _with_cutoff(drawn, report) for name, drawn in samples.items()}
        if self.inputs.joins:
            _report_joins(self.inputs.joins, samples, report)
        training, validation = self._split(samples, report)
        report_label_values(self.inputs.features, samples, report)
        if not training:
            return self._table_sizes({})
        fields = self._fields
        training_rows = list(training.values())
        fitted_state = self._fit_vocabularies([samples[name] for name in training], report)
        tables = {
            name: TableUse([field for field in fields.all if field.table == name], training_rows, fitted_state)
            for name in fields.table_numbers
        }
        report_features(fields, tables, training_rows, validation, report)
        for name, rows in training.items():
            report_leaks(name, fields, rows, report)
        return self._table_sizes(tables)

    def activation_floats(self, model: nn.Module, samples: Mapping[str, InputSample], fused: bool) -> float:
        chunks = [encoded.rows for drawn in samples.values() for _, encoded in drawn.chunks]
        return floats_per_row(self._model, self._shape, model, ListSizes.of(self._fields, chunks), fused)

    def _split(
        self, samples: Mapping[str, InputSample], report: Report
    ) -> tuple[dict[str, SampledRows], dict[str, SampledRows]]:
        """The rows of training and those of validation and test, by input. Reports hold-outs and labels on the way."""
        by_input = {}
        for name, drawn in samples.items():
            if not drawn.extent.rows:
                continue
            by_input[name] = SampledRows.of(drawn, self._heads)
            if holdout := drawn.source.selection.holdout:
                held_out = drawn.source.replace(role="valid").key
                by_input[held_out] = SampledRows.of(drawn, self._heads, held_out=True)
                report.add(SAMPLE_SECTION, held_out, f"{len(by_input[held_out]):,} of those rows, by {holdout}")
                complaints = report.errors if drawn.extent.is_whole else report.warnings
                for side in (name, held_out):
                    if not by_input[side]:
                        complaints.append(f"data.valid={holdout} leaves {side} none of {drawn.extent}.")
        training, validation = {}, {}
        for name, rows in by_input.items():
            if not rows:
                continue
            _report_labels(name, rows, report)
            if name in samples and samples[name].source.role == "train":
                training[name] = rows
            else:
                validation[name] = rows
        return training, validation

    def _fit_vocabularies(self, training: Sequence[InputSample], report: Report) -> FittedState:
        """The vocabularies that a run would fit, if the samples hold all training rows and these can be read."""
        has_vocabulary = any(field.id_mapper.config.ids == "vocabulary" for field in self._fields.all)
        if not has_vocabulary or report.errors or not all(drawn.extent.is_whole for drawn in training):
            return {}
        sources = [drawn.source for drawn in training]
        rejects = Rejects(sources, sys.maxsize)  # bad rows have a section of their own
        return self.inputs.fit(sources, rejects, run_here)

    def _table_sizes(self, tables: Mapping[str, TableUse]) -> dict[str, float]:
        """The expected rows of each table that is a vocabulary, or a part of a dynamic table."""
        sizes = {}
        for field in self._fields.all:
            config = field.id_mapper.config
            distinct = tables[field.table].distinct if tables else 0
            if config.ids == "vocabulary":
                sizes[field.table] = min(1 + distinct, config.rows or 2**31)
            elif config.ids == "dynamic":
                sizes[field.table] = distinct
            elif self._fields.is_dynamic:
                sizes[field.table] = min(distinct, field.id_mapper.num_rows)
        return sizes


def _with_cutoff(drawn: InputSample, report: Report) -> InputSample:
    """The sample, with the cutoff of a `last:` hold-out as its own times give it, or without one that takes all."""
    selection = drawn.source.selection
    if not (selection.holdout and selection.holdout.is_latest and drawn.extent.rows):
        return drawn
    times = (TimeHistogram.of(encoded.rows[TIME]) for _, encoded in drawn.chunks)
    try:
        cutoff = cutoff_of(selection.holdout, times, drawn.source.name)
    except UserError as error:
        if drawn.extent.is_whole:
            report.errors.append(str(error))
        else:
            report.warnings.append(f"In the sample, {error}")
        return replace(drawn, source=drawn.source.replace(selection=replace(selection, holdout=None)))
    source = drawn.source.replace(selection=selection.with_cutoff(cutoff))
    basis = "" if drawn.extent.is_whole else ", as far as the sample shows"
    report.add("Held out", source.replace(role="valid").key, f"the rows from {time_text(cutoff)} (UTC) on{basis}")
    return replace(drawn, source=source)


def _report_joins(joins: Joins, samples: Mapping[str, InputSample], report: Report) -> None:
    """Add each side table's size and the share of each input's rows that it lacks. Warn where that is most."""
    shares = {}
    for name, drawn in samples.items():
        unmatched = Unmatched()
        for _, encoded in drawn.chunks:
            unmatched.add(Unmatched.of(drawn.source.encoder, encoded))
        shares[name] = unmatched.shares
    report.warnings += Findings(unused_joins=joins.unused).notes()
    if joins.tables:
        report.add("Joins", "", "rows", "memory", *(f"unmatched in {name}" for name in shares), "columns")
    for join, table in joins.tables.items():
        unmatched_cells = [percent(by_join[join]) if join in by_join else "" for by_join in shares.values()]
        size = f"{table.nbytes / 2**20:,.1f} MiB"
        report.add("Joins", join, f"{len(table):,}", size, *unmatched_cells, listed(table.description.columns))
        for name, by_join in shares.items():
            if by_join.get(join, 0) > _MANY_UNMATCHED:
                report.warnings.append(describe_share(join, by_join[join], f"the sampled rows of {name}"))


def _report_labels(name: str, rows: SampledRows, report: Report) -> None:
    for label, positives in rows.positives.items():
        report.add("Labels", name, label, f"true in {percent(positives.mean())}")
        if positives.all() or not positives.any():
            report.warnings.append(f"In {name}, {label} is {str(positives[0]).lower()} in every sampled row.")
