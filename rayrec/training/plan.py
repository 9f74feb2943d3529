"""A run as the driver hands it to the workers: checked, with its inputs listed once."""

from dataclasses import dataclass
from typing import Any, Protocol

from rayrec.data.files import InputFile
from rayrec.data.rejects import check_first_rows
from rayrec.data.source import Source
from rayrec.errors import UserError
from rayrec.training.config import Config
from rayrec.training.config_file import flatten
from rayrec.training.run_folder import RunFolder, find_model

Event = dict[str, Any]
"""Has `kind`: `note` with `text`; `progress`; or `line`, a line of metrics.jsonl."""

_DEFINE_THE_WEIGHTS = ("task", "features.", "model.", "embeddings.dim")
_LEAVE_THE_WEIGHTS = ("features.label", "model.dropout")


class Link(Protocol):
    """Between a worker and whoever started the run. Neither call may block."""

    def emit(self, event: Event) -> None: ...

    def stop_requested(self) -> bool: ...


@dataclass(frozen=True)
class Plan:
    config: Config
    sources: dict[str, Source]  # `train`, and `valid` and `test` where they are set
    encoded_share: dict[str, float]  # for each source, encoded bytes for a byte of input

    @classmethod
    def of(cls, config: Config) -> "Plan":
        data, encoder = config.data, config.build_task().encoder()
        if not data.train:
            raise UserError("data.train is not set. Give it a file, folder, glob or URI: data.train=logs/")
        sources = {"train": Source(data.train, encoder, data, config.seed if data.shuffle else None)}
        for name, inputs in (("valid", data.valid), ("test", data.test)):
            if inputs:
                sources[name] = Source(inputs, encoder, data)
        return cls(config, sources, {name: check_first_rows(source) for name, source in sources.items()})

    def files_to_see(self) -> list[InputFile]:
        """What every node must be able to read."""
        files = [file for source in self.sources.values() for file in source.files]
        first_weights = self.config.train.init_from
        resuming = self.config.run.dir and RunFolder.of(self.config).checkpoint_steps()
        return [find_model(first_weights).manifest_file(), *files] if first_weights and not resuming else files

    def fingerprints(self) -> dict[str, str]:
        """Of the files that shape the run. The test set does not."""
        shaping = [source for name, source in self.sources.items() if name != "test"]
        return {file: mark for source in shaping for file, mark in source.fingerprints.items()}

    def check_first_weights(self) -> None:
        """Weights that were trained on other features or another shape would be wrong, even where they fit."""
        if self.config.train.init_from:
            theirs = dict(flatten(find_model(self.config.train.init_from).config.as_dict()))
            for key, value in flatten(self.config.as_dict()):
                if key.startswith(_DEFINE_THE_WEIGHTS) and key not in _LEAVE_THE_WEIGHTS and theirs.get(key) != value:
                    raise UserError(f"train.init_from has {key}={theirs.get(key)}, but this run has {value}.")
