"""Trying a config on a sample of its inputs. What is particular to a task comes from its `checks` hook."""

from rayrec.checking.memory import report_memory
from rayrec.config.schema import Config
from rayrec.data.config import DataConfig
from rayrec.data.overlap import without_scored_files
from rayrec.data.source import file_identity
from rayrec.errors import UserError
from rayrec.inspection.inputs import read_sample, report_bad_rows
from rayrec.inspection.report import Report
from rayrec.inspection.wording import listed
from rayrec.tasks.checks import SAMPLE_SECTION, SampledInput


def check_config(config: Config) -> Report:
    """What a sample of the inputs shows, with all that would stop a run or deserves a warning."""
    if not config.data.train and not config.data.sources:
        raise UserError("data.train is not set. Give it a file, folder, glob or URI: data.train=logs/")
    task = config.build_task()
    checks = task.checks()
    report = Report()
    inputs = checks.open_inputs(config.data, config.seed, report)
    if config.data.overlap == "allow":
        _warn_of_overlap(inputs, report)
    else:
        inputs = _without_overlap(inputs, config.data, report)
    samples = {name: read_sample(*opened, report) for name, opened in inputs.items()}
    for name, drawn in samples.items():
        report.add(SAMPLE_SECTION, name, str(drawn.extent))
        if not drawn.extent.rows and not drawn.bad_rows and not report.errors:
            report.errors.append(f"{drawn.source.name} holds no usable rows.")
    expected_rows = checks.report_samples(samples, report)
    if samples:
        report_bad_rows(list(samples.values()), config.data.max_bad_rows, report)
    report_memory(config, task, checks, expected_rows, samples, report)
    if not config.data.has_validation:
        report.warnings.append("data.valid is not set, so nothing will show whether the model is good.")
    return report


def _training_inputs(inputs: dict[str, SampledInput]) -> dict[str, SampledInput]:
    return {name: opened for name, opened in inputs.items() if opened.source.role == "train"}


def _warn_of_overlap(inputs: dict[str, SampledInput], report: Report) -> None:
    training = _training_inputs(inputs)
    trained_on = {file_identity(file) for opened in training.values() for file in opened.all_files}
    for name in sorted(inputs.keys() - training.keys()):
        if shared := [str(file) for file in inputs[name].all_files if file_identity(file) in trained_on]:
            report.warnings.append(
                f"{name}: under data.overlap=allow, {min(shared)} is trained on too, so its metrics will flatter."
            )


def _without_overlap(inputs: dict[str, SampledInput], data: DataConfig, report: Report) -> dict[str, SampledInput]:
    """The inputs as a run reads them, with no validation or test file in training."""
    try:
        sources, left_out = without_scored_files({name: opened.source for name, opened in inputs.items()}, data)
    except UserError as error:
        report.errors.append(str(error))
        return inputs
    if left_out:
        report.add(SAMPLE_SECTION, f"Left out of training, as validation or test files: {listed(map(str, left_out))}.")
    unwanted = set(left_out)
    remaining = dict(inputs)
    for name, opened in _training_inputs(inputs).items():
        chosen = [file for file in opened.chosen if file not in unwanted]
        all_files = [file for file in opened.all_files if file not in unwanted]
        remaining[name] = SampledInput(sources[name], chosen, all_files)
    return remaining
