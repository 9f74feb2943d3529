"""What `rayrec check` says about regressions, and about labels that would stop a run."""

from collections.abc import Mapping

from rayrec.inspection.inputs import InputSample
from rayrec.inspection.report import Report
from rayrec.tasks.features.config import ClickFeatures
from rayrec.tasks.features.encoder import ClickEncoder
from rayrec.tasks.features.label_fitting import LabelSummary, labels_to_fit, summarise


def report_label_values(features: ClickFeatures, samples: Mapping[str, InputSample], report: Report) -> None:
    """Describe each regression in each input, and report a label that has one value in all training rows."""
    labels = labels_to_fit(features.labels)
    if not labels:
        return
    in_training = dict.fromkeys(labels, LabelSummary())
    for name, drawn in samples.items():
        source = drawn.source
        assert isinstance(source.encoder, ClickEncoder)
        of_chunks = [
            summarise(chunk, source.selection.is_on_side(chunk.rows, place), source.encoder)
            for place, chunk in drawn.chunks
        ]
        for label in labels:
            summary = sum((summaries[label] for summaries in of_chunks), LabelSummary())
            if source.role == "train":
                in_training[label] += summary
            if label.objective == "regression" and summary.weight:
                report.add("Labels", name, label.name, _described(summary))
    is_whole = all(drawn.extent.is_whole for drawn in samples.values() if drawn.source.role == "train")
    for label, summary in in_training.items():
        if summary.varies or not summary.weight:
            continue
        if is_whole:
            report.errors.append(summary.complaint(label))
        elif label.objective == "regression":  # a binary label has a warning of its own
            report.warnings.append(f"{label.name} is {summary.lowest:g} in every sampled row of training.")


def _described(summary: LabelSummary) -> str:
    mean, deviation = summary.scale
    return f"{summary.lowest:.10g} to {summary.highest:.10g}, mean {mean:.6g}, standard deviation {deviation:.4g}"
