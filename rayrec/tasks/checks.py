"""The hook of `check`: how a task's inputs are sampled, and what the task can tell from the samples."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from rayrec.data.config import SYNTHETIC, DataConfig
from rayrec.data.files import InputFile, find_files
from rayrec.data.formats.registry import without_skipped_partitions
from rayrec.data.frames.layout import frame_name
from rayrec.data.source import Source
from rayrec.errors import UserError
from rayrec.inspection.inputs import InputSample
from rayrec.inspection.report import Report
from rayrec.inspection.sampling import choose_files
from rayrec.tasks.inputs import ROLES, TaskInputs

SAMPLE_SECTION = "Sample"


class SampledInput(NamedTuple):
    """An input, opened on the files that were chosen for its sample."""

    source: Source
    chosen: list[InputFile]
    all_files: list[InputFile]


class TaskChecks:
    """A task's part in `check`. As it is, it suits any task whose inputs are plain files."""

    floats_per_item = 0
    """Dense weights for each distinct item, where the number of items is not known before training."""

    def __init__(self, inputs: TaskInputs) -> None:
        self.inputs = inputs

    def open_inputs(self, data: DataConfig, seed: int, report: Report) -> dict[str, SampledInput]:
        """Open some files of each input. An input that cannot be opened is reported and left out."""
        opened: dict[str, SampledInput] = {}
        for role in ROLES:
            names = data.inputs.get(role)
            if not names:
                continue
            files = [file for name in names if not name.startswith(SYNTHETIC) for file in self.find_files(name)]
            files = without_skipped_partitions(files, data)
            # The files of a table or a frame have no names by which they could be opened alone.
            chosen = files if any(file.table or frame_name(file.location) for file in files) else choose_files(files)
            if reason := self.reason_to_skip(chosen, data):
                report.add(SAMPLE_SECTION, role, f"not read: {reason}")
                continue
            to_open = names if len(chosen) == len(files) else list(map(str, chosen))
            try:
                opened[role] = SampledInput(self.inputs.open(to_open, data, role, None), chosen, files)
            except UserError as error:
                report.errors.append(str(error))
        return opened

    def find_files(self, name: str) -> list[InputFile]:
        """The files of an input, among which the sample's are chosen."""
        return find_files(name)

    def reason_to_skip(self, chosen: list[InputFile], data: DataConfig) -> str | None:
        """Why opening these files would take too long for a check, if it would."""
        return None

    def report_samples(self, samples: Mapping[str, InputSample], report: Report) -> dict[str, float]:
        """Add the task's own findings to the report. Returns the expected rows of tables that grow with the data."""
        return {}

    def activation_floats(self, model: nn.Module, samples: Mapping[str, InputSample], fused: bool) -> float | None:
        """The most numbers that a step holds for each row, if that is known. `fused` says whether CPU kernels run."""
        return None
