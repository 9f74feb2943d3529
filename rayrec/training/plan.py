"""A run as the driver hands it to the workers: checked, with its inputs listed once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from rayrec.checkpoints.run_folder import warm_start_weights
from rayrec.config.loading import flatten
from rayrec.config.schema import Config
from rayrec.data.files import InputFile
from rayrec.data.overlap import without_scored_files
from rayrec.data.rejects import check_first_rows
from rayrec.data.rows import BadRow
from rayrec.data.source import Source
from rayrec.errors import UserError
from rayrec.tasks.base import Task

Event = dict[str, Any]
"""Has `kind`: `note` with `text`; `progress`; or `line`, a line of metrics.jsonl."""

_DEFINE_THE_WEIGHTS = ("task", "features.", "model.", "embeddings.dim")


class Reporter(Protocol):
    """Between a worker and whoever started the run. Neither call may block."""

    def emit(self, event: Event) -> None: ...

    def stop_requested(self) -> bool: ...


@dataclass(frozen=True)
class Plan:
    config: Config
    task: Task
    inputs: dict[str, Source]  # the user's `train`, `valid` and `test` where they are set; `train/NAME` in a mix
    sources: dict[str, Source]  # what the loop reads: the inputs, unless the task has prepared others
    encoded_share: dict[str, float]  # for each source, encoded bytes for a byte of input
    bad_rows: Sequence[BadRow] = ()  # that preparing skipped
    left_out: Mapping[str, int] = field(default_factory=dict)  # see Prepared
    files_left_out: Sequence[InputFile] = ()  # that `train` names, but that validate or test
    is_prepared: bool = False

    def __post_init__(self) -> None:
        self.sources[self.main].batch_size = self.config.train.batch_size

    @classmethod
    def of(cls, config: Config) -> "Plan":
        data, task = config.data, config.build_task()
        if not data.train and not data.sources:
            raise UserError("data.train is not set. Give it a file, folder, glob or URI: data.train=logs/")
        inputs, files_left_out = without_scored_files(task.inputs.open_all(data, config.seed), data)
        shares = {name: check_first_rows(source) for name, source in inputs.items()}
        return cls(config, task, inputs, inputs, shares, files_left_out=files_left_out)

    @property
    def main(self) -> str:
        """The source with which an epoch ends."""
        return self.parts("train")[self.config.data.main or ""]

    @property
    def ratios(self) -> dict[str, int]:
        mixed = self.config.data.sources
        return {key: mixed[name].ratio if name else 1 for name, key in self.parts("train").items()}

    def parts(self, role: str) -> dict[str, str]:
        """The keys of the `train`, `valid` or `test` sources, by their names in the mix. Outside it, by no name."""
        return {key.partition("/")[2]: key for key in self.sources if key.partition("/")[0] == role}

    def files_to_see(self) -> list[InputFile]:
        """What every node must be able to read."""
        files = [file for source in self.sources.values() for file in source.files]
        first = warm_start_weights(self.config)
        return [first.manifest_file(), *files] if first else files

    def fingerprints(self) -> dict[str, str]:
        """Of the files that shape the run. The test set does not."""
        shaping = [source for name, source in self.inputs.items() if not name.startswith("test")]
        return {file: mark for source in shaping for file, mark in source.fingerprints.items()}

    def check_warm_start(self) -> None:
        """Weights that were trained on other features or another shape would be wrong, even where they fit."""
        if first := warm_start_weights(self.config):
            theirs, ours = dict(flatten(first.config.as_dict())), dict(flatten(self.config.as_dict()))
            with_state = self.config.train.init_optimizers
            for key in ours | theirs:
                if (
                    (key.startswith(_DEFINE_THE_WEIGHTS) or (with_state and key.endswith("optimizer.name")))
                    and not key.startswith(self.task.keys_beside_weights)
                    and theirs.get(key) != ours.get(key)
                ):
                    raise UserError(f"train.init_from has {key}={theirs.get(key)}, but this run has {ours.get(key)}.")
