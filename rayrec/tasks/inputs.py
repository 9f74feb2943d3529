"""The input contract: how a task's files become the arrays that it trains on and scores. None of it needs torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from rayrec.data.config import DataConfig, Holdout
from rayrec.data.preparation import Prepared, RunWork
from rayrec.data.rejects import Rejects
from rayrec.data.rows import Columns, Encoder, Purpose
from rayrec.data.source import Source
from rayrec.storage import Location


def order_seed(data: DataConfig, role: str, seed: int) -> int | None:
    return seed if role == "train" and data.shuffle else None


class TaskInputs(ABC):
    """A task whose rows are plain files needs to define only `encoder`."""

    needs_preparing = False
    """True until the task is built again with the state that `prepare` fitted."""

    @abstractmethod
    def encoder(self, purpose: Purpose = "train") -> Encoder: ...

    def usual_columns(self) -> list[str]:
        """Those of the training files, if they have no header."""
        return list(self.encoder().columns)

    def check_data(self, data: DataConfig) -> None:
        """Raises ValueError for settings that this task cannot follow."""
        if data.sources or data.sample < 1 or data.keep_negatives < 1:
            raise ValueError("data.sources, data.sample and data.keep_negatives are for click models")
        if data.holdout and not self.can_hold_out(data.holdout):
            raise ValueError(f"data.valid={data.holdout} is not for this task. Give it files to validate on")

    def can_hold_out(self, holdout: Holdout) -> bool:
        return False

    def reads_with_own_code(self) -> bool:
        return False

    def open_all(self, data: DataConfig, seed: int) -> dict[str, Source]:
        """The user's inputs, as Plan.inputs."""
        return {name: self.open(each, data, name, order_seed(data, name, seed)) for name, each in data.inputs.items()}

    def open(self, inputs: Sequence[str], data: DataConfig, name: str, seed: int | None) -> Source:
        """The user's `train`, `valid` or `test` input."""
        return self.source(inputs, self.encoder("train" if name == "train" else "evaluate"), data, seed)

    def source(
        self,
        inputs: Sequence[str],
        encoder: Encoder,
        data: DataConfig,
        seed: int | None = None,
        columns: Columns | None = None,
    ) -> Source:
        """Any of the user's inputs, for training or scoring. A task whose inputs are not plain files opens them."""
        return Source(inputs, encoder, data, seed, columns)

    def prepare(
        self, inputs: Mapping[str, Source], data: DataConfig, folder: Location, rejects: Rejects, run: RunWork
    ) -> Prepared:
        """`fitted_state` is that of the warm start, if there is one. Its numbers must be kept."""
        raise NotImplementedError

    def open_prepared(self, data: DataConfig, seed: int, folders: Mapping[str, Location]) -> dict[str, Source]:
        """What the loop reads after `prepare`. The sources in `folders` were rewritten into those."""
        return self.open_all(data, seed)

    def regroup(
        self, inputs: Sequence[str], data: DataConfig, scratch: Location, limit: int | None
    ) -> tuple[list[str], list[str]]:
        """Inputs to score whose rows suit the encoder, and the columns that name those rows."""
        return list(inputs), []
