"""A run as the driver hands it to the workers: checked, with its inputs listed once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from rayrec.checkpoints.run_folder import warm_start_weights
from rayrec.config.keys import may_change_on_warm_start
from rayrec.config.loading import flatten
from rayrec.config.schema import Config
from rayrec.data.files import InputFile
from rayrec.data.overlap import without_scored_files
from rayrec.data.rejects import check_first_rows
from rayrec.data.rows import BadRow
from rayrec.data.source import Source
from rayrec.errors import UserError
from rayrec.tasks.base import Task
from rayrec.training.events import Event


class Reporter(Protocol):
    """A worker's connection to whoever started the run. Neither call may block."""

    def emit(self, event: Event) -> None: ...

    def stop_requested(self) -> bool: ...


@dataclass(frozen=True)
class Plan:
    """A run's config and task, with its sources opened. `prepare` and `caching` return changed copies."""

    config: Config
    task: Task
    inputs: Mapping[str, Source]
    """The user's files, by `Source.key`."""
    sources: Mapping[str, Source]
    """What the loop reads: the inputs, or what was prepared from them."""
    bytes_per_input_byte: dict[str, float]
    """For each source, about how many bytes of encoded rows a byte of its input makes."""
    bad_rows: Sequence[BadRow] = ()
    """The rows that preparing skipped."""
    left_out: Mapping[str, int] = field(default_factory=dict)
    """Counts of good rows that will not be trained on, by reason."""
    files_left_out: Sequence[InputFile] = ()
    """The files that `data.train` names, but that validate or test."""
    unshuffled: Mapping[str, Source] = field(default_factory=dict)
    """The prepared sources, before any was replaced by a shuffled copy of its encoded rows."""
    is_prepared: bool = False
    makes_profile: bool = True
    """Whether the run's model gets a profile. A sweep makes one for its winner alone."""

    @classmethod
    def of(cls, config: Config) -> "Plan":
        """Open the inputs of `config`, and refuse those whose first rows are unusable."""
        data = config.data
        task = config.build_task()
        task.check_training()
        if not data.train and not data.sources:
            raise UserError("data.train is not set. Give it a file, folder, glob or URI: data.train=logs/")
        inputs, files_left_out = without_scored_files(task.inputs.open_all(data, config.seed), data)
        plan = cls(config, task, inputs, sources={}, bytes_per_input_byte={}, files_left_out=files_left_out)
        plan = plan.reading(inputs)
        return replace(plan, inputs=dict(plan.sources))  # the same objects, so that their files are hashed once

    def reading(self, sources: Mapping[str, Source]) -> "Plan":
        """A copy whose loop reads `sources`. Their first rows are checked."""
        ready = dict(sources)
        for key, source in sources.items():
            if source.role == "train" and source.mix_name == (self.config.data.main or ""):
                ready[key] = source.replace(batch_size=self.config.train.batch_size)
        growth = {key: check_first_rows(source) for key, source in ready.items()}
        return replace(self, sources=ready, bytes_per_input_byte=growth)

    @property
    def main(self) -> str:
        """The key of the training source whose end is the end of an epoch."""
        return self.source_keys("train")[self.config.data.main or ""]

    @property
    def ratios(self) -> dict[str, int]:
        """By the key of each training source, its rows in a batch relative to those of the others."""
        mixed = self.config.data.sources
        return {key: mixed[name].ratio if name else 1 for name, key in self.source_keys("train").items()}

    def source_keys(self, role: str) -> dict[str, str]:
        """The keys of the sources that have `role`, by their names in the mix. Outside a mix, that name is empty."""
        return {source.mix_name: key for key, source in self.sources.items() if source.role == role}

    def files_to_see(self) -> list[InputFile]:
        """The files that every node must be able to read."""
        files = [file for source in self.sources.values() for file in source.files]
        warm_start = warm_start_weights(self.config)
        return [warm_start.manifest_file(), *files] if warm_start else files

    def fingerprints(self) -> dict[str, str]:
        """The fingerprint of each file that a resumed run must find unchanged. Test files may change."""
        joins = self.task.inputs.joins
        fingerprints = joins.fingerprints if joins else {}
        for source in self.inputs.values():
            if source.role != "test":
                fingerprints |= source.fingerprints
        return fingerprints

    def check_warm_start(self) -> None:
        """Refuse a `train.init_from` whose weights mean something else, even if their shapes would fit."""
        if first := warm_start_weights(self.config):
            theirs, ours = dict(flatten(first.config.as_dict())), dict(flatten(self.config.as_dict()))
            for key in ours | theirs:
                if theirs.get(key) != ours.get(key) and not may_change_on_warm_start(self.config, key):
                    raise UserError(f"train.init_from has {key}={theirs.get(key)}, but this run has {ours.get(key)}.")
            self.task.carry_over_from(first.build_task())  # which raises for what the task cannot carry over
