"""Trying a config on a sample of its inputs."""

from typing import NamedTuple, cast

from rayrec.checking.memory import report_memory
from rayrec.config.schema import Config
from rayrec.data.config import SYNTHETIC, DataConfig
from rayrec.data.files import InputFile, find_files
from rayrec.data.formats.registry import format_of
from rayrec.data.overlap import without_scored_files
from rayrec.data.source import Source, file_identity
from rayrec.errors import UserError
from rayrec.inspection.inputs import Drawn, SampledSource, read_sample, report_bad_rows, report_schemas
from rayrec.inspection.report import Report
from rayrec.inspection.sampling import choose_files
from rayrec.inspection.wording import in_bytes, listed, percent
from rayrec.storage import Location
from rayrec.tasks.base import Task
from rayrec.tasks.click.check import Side, report_features, report_leaks
from rayrec.tasks.click.inputs import open_sources
from rayrec.tasks.click.task import ClickTask
from rayrec.tasks.seq2seq.features.config import TextFeatures

_LINED_UP_BYTES = 2**27  # files of sentences are read whole when they are opened
_SAMPLE = "Sample"


def check_config(config: Config) -> Report:
    if not config.data.train and not config.data.sources:
        raise UserError("data.train is not set. Give it a file, folder, glob or URI: data.train=logs/")
    task, report = config.build_task(), Report()
    inputs = _open_clicks(config, task, report) if isinstance(task, ClickTask) else _open(config, task, report)
    inputs = _as_a_run_reads(inputs, config.data, report)
    samples = {name: read_sample(*opened, report) for name, opened in inputs.items()}
    for name, drawn in samples.items():
        report.add(_SAMPLE, name, str(drawn.extent))
        if not drawn.extent.rows and not drawn.bad_rows and not report.errors:
            report.errors.append(f"{drawn.source.name} holds no usable rows.")
    distinct = _check_clicks(task, samples, report) if isinstance(task, ClickTask) else {}
    if samples:
        report_bad_rows(list(samples.values()), config.data.max_bad_rows, report)
    report_memory(config, task, distinct, samples, report)
    if not config.data.has_validation:
        report.warnings.append("data.valid is not set, so nothing will show whether the model is good.")
    return report


class _Opened(NamedTuple):
    """An input, opened on the files that were chosen for its sample."""

    source: Source
    chosen: list[InputFile]
    all_files: list[InputFile]

    def without(self, files: list[InputFile], source: Source) -> "_Opened":
        unwanted = set(files)
        chosen = [file for file in self.chosen if file not in unwanted]
        return _Opened(source, chosen, [file for file in self.all_files if file not in unwanted])


def _open_clicks(config: Config, task: ClickTask, report: Report) -> dict[str, _Opened]:
    inputs = {}
    sources = open_sources(task.inputs.encoder(), config.data, config.seed, SampledSource, task.weighted_metrics)
    for name, opened in sources.items():
        source = cast(SampledSource, opened)
        report.errors += sorted(source.errors)
        if not source.selection.held_out:  # the sample of training has those rows too
            report_schemas(name, source.chosen, source.config, report)
            inputs[name] = _Opened(source, source.chosen, source.all_files)
    return inputs


def _as_a_run_reads(inputs: dict[str, _Opened], data: DataConfig, report: Report) -> dict[str, _Opened]:
    """The inputs with no validation or test file in training, unless the config allows that."""
    training = {name: each for name, each in inputs.items() if name.startswith("train")}
    if data.overlap == "allow":
        trained_on = {file_identity(file) for each in training.values() for file in each.all_files}
        for name in sorted(inputs.keys() - training.keys()):
            if shared := [str(file) for file in inputs[name].all_files if file_identity(file) in trained_on]:
                report.warnings.append(
                    f"{name}: under data.overlap=allow, {min(shared)} is trained on too, so its metrics will flatter."
                )
        return inputs
    try:
        sources, left_out = without_scored_files({name: each.source for name, each in inputs.items()}, data)
    except UserError as error:
        report.errors.append(str(error))
        return inputs
    if left_out:
        report.add(_SAMPLE, f"Left out of training, as validation or test files: {listed(map(str, left_out))}.")
    return inputs | {name: each.without(left_out, sources[name]) for name, each in training.items()}


def _check_clicks(task: ClickTask, samples: dict[str, Drawn], report: Report) -> dict[str, float]:
    sides = {}
    for name, drawn in samples.items():
        if drawn.extent.rows:
            sides[name] = Side.of(drawn)
            if holdout := drawn.source.selection.holdout:
                held = name.replace("train", "valid", 1)
                sides[held] = Side.of(drawn, held_out=True)
                report.add(_SAMPLE, held, f"{len(sides[held]):,} of those rows, by {holdout}")
                for role in filter(lambda role: not sides[role], (name, held)):
                    where = report.errors if drawn.extent.is_whole else report.warnings
                    where.append(f"data.valid={holdout} leaves {role} none of {drawn.extent}.")
    sides = {name: side for name, side in sides.items() if side}
    for name, side in sides.items():
        for label, labels in side.labels.items():
            report.add("Labels", name, label, f"true in {percent(labels.mean())}")
            if labels.all() or not labels.any():
                report.warnings.append(f"In {name}, {label} is {str(labels[0]).lower()} in every sampled row.")
    training = {name: side for name, side in sides.items() if name.startswith("train")}
    if not training:
        return {}
    validation = {name: side for name, side in sides.items() if name not in training}
    distinct = report_features(task.fields, training, validation, report)
    for name, side in training.items():
        report_leaks(name, task.fields, side, report)
    return distinct


def _open(config: Config, task: Task, report: Report) -> dict[str, _Opened]:
    data, opened = config.data, {}
    for role, inputs in data.inputs.items():
        files = [file for name in inputs for file in _files_of(name, config)]
        chosen = choose_files(files)
        size = sum(file.size for file in chosen)
        if isinstance(config.features, TextFeatures) and size > _LINED_UP_BYTES and _are_sentences(chosen[0], config):
            report.add(_SAMPLE, role, f"not read: to line up {in_bytes(size)} of sentences takes a pass over them")
            continue
        try:
            source = task.inputs.open(inputs if len(chosen) == len(files) else list(map(str, chosen)), data, role, None)
        except UserError as error:
            report.errors.append(str(error))
            continue
        opened[role] = _Opened(source, chosen, files)
    return opened


def _files_of(name: str, config: Config) -> list[InputFile]:
    """Of a parallel corpus, the source side, which finds its partner."""
    features = config.features
    if name.startswith(SYNTHETIC):
        return []
    if not isinstance(features, TextFeatures):
        return find_files(name)
    try:
        files = find_files(name if Location.of(name).exists() or "*" in name else f"{name}.{features.source}*")
    except UserError:  # opening it says more
        return []
    return [file for file in files if features.target not in file.location.name.split(".")[1:]] or files


def _are_sentences(file: InputFile, config: Config) -> bool:
    is_table = {"csv", "tsv"} & set(file.location.name.split(".")[1:])
    return not is_table and format_of(file, {}, config.data) == "text"
