"""The input contract: how a task's files become the arrays that it trains on and scores. None of it needs torch."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from rayrec.data.config import DataConfig, Holdout, Role
from rayrec.data.files import InputFile
from rayrec.data.formats.base import fold
from rayrec.data.joins.joins import Joins
from rayrec.data.preparation import FittedState, Prepared, RunWork
from rayrec.data.rejects import Rejects
from rayrec.data.rows import Columns, Encoder, Purpose
from rayrec.data.source import Source
from rayrec.storage import Location
from rayrec.tasks.watched import ProfiledSources, Watched

ROLES: tuple[Role, ...] = ("train", "valid", "test")


def purpose_of(role: Role) -> Purpose:
    return "train" if role == "train" else "evaluate"


def order_seed(data: DataConfig, role: Role, seed: int) -> int | None:
    """The seed that shuffles a source, or None if it is read in file order."""
    return seed if role == "train" and data.shuffle else None


@dataclass(frozen=True)
class ScoringInput:
    """Files that were opened for a trained model to evaluate or to predict."""

    source: Source
    files: list[InputFile]
    """The user's files. The source reads these, unless they were regrouped."""
    columns: dict[str, str]
    """For each extra column that was asked for, its name in the tables that the source gives."""
    regrouped: list[str]
    """If the rows were regrouped into local files, as clicks are into sessions, the columns that name the new rows."""
    skipped: frozenset[tuple[str, int]] = frozenset()
    """The file and the place of each bad row that regrouping has left out."""


class TaskInputs(ABC):
    """How a task reads its data. A task whose rows are plain files defines only `encoder`.

    A run calls `open_all`. If `needs_preparing`, it then calls `prepare`, builds the task again with the state that
    was fitted, and calls `open_all` on that task. `eval` and `predict` call `open_for_scoring`.
    """

    needs_preparing = False
    """True until the task is built again with the state that `prepare` fitted."""
    prepares_files = True
    """Whether `prepare` may write files for the run to read. If not, a resumed run needs only its checkpoint."""
    encodes_again_for_profile = False
    """Whether `profiled_sources` changes a source's encoder, and so cannot use a shuffled copy of encoded rows."""
    joins: Joins | None = None
    """The side tables, for a task that takes them and a config that has some."""
    optional_columns: Sequence[str] = ()
    """Columns of the encoder for `predict` that a caller's rows may leave out."""

    def use_data(self, data: DataConfig, is_fitted: bool) -> None:
        """Called as the task is built, for inputs that depend on the `data` section. It must read no file.

        A task that `is_fitted` has been prepared or trained, even if its fitted state is empty.
        """
        return

    def reread_joins(self, data: DataConfig, names: Collection[str]) -> FittedState:
        """For a trained model: the part of its fitted state that changes when these side tables are read again."""
        return {}

    @abstractmethod
    def encoder(self, purpose: Purpose = "train") -> Encoder:
        """What turns this task's columns into arrays. Its rows are cached only if it is a CacheableEncoder."""

    def item_encoder(self) -> Encoder | None:
        """For `embed --items DATA`: the encoder of rows that describe items. None if an item is nothing but its id."""
        return None

    def standalone_encoder(self, full_precision: bool) -> Encoder | None:
        """The encoder for `rayrec encode`, which has seen no training data. None if the task has no such encoder."""
        return None

    def usual_columns(self) -> list[str]:
        """The columns that a training file is taken to have if it has no header."""
        return list(self.encoder().columns)

    def uses_plugin_code(self) -> bool:
        """Whether the user's code shapes the rows. No key shows when that code changes, so they are not cached."""
        return False

    def check_data(self, data: DataConfig) -> None:
        """Raise ValueError for settings that this task cannot follow."""
        if data.sources or data.sample < 1 or data.keep_negatives < 1:
            raise ValueError("data.sources, data.sample and data.keep_negatives are for click models")
        if data.joins:
            raise ValueError(f"data.joins.{next(iter(data.joins))}: side tables are for click models")
        if data.holdout and not self._can_hold_out(data.holdout):
            raise ValueError(f"data.valid={data.holdout} is not for this task. Give it files to validate on")

    def open(self, inputs: Sequence[str], data: DataConfig, role: Role, seed: int | None) -> Source:
        """Open the user's files for one role. Without a seed they are read in file order."""
        return self._open_files(inputs, self.encoder(purpose_of(role)), data).replace(role=role, seed=seed)

    def open_all(
        self, data: DataConfig, seed: int, prepared: Mapping[str, Location] | None = None
    ) -> dict[str, Source]:
        """Open every source of a run, by `Source.key`. `prepared` has the folders that `prepare` wrote, by role."""
        given = data.inputs
        return {
            role: self.open(given[role], data, role, order_seed(data, role, seed)) for role in ROLES if role in given
        }

    def prepare(
        self, inputs: Mapping[str, Source], data: DataConfig, folder: Location, rejects: Rejects, run: RunWork
    ) -> Prepared:
        """Pass over the data to fit state, such as a vocabulary, and write any rewritten inputs into `folder`.

        In a warm start the task was built with the state of the earlier model, whose ids must keep their numbers.
        """
        raise NotImplementedError

    def open_for_scoring(
        self, inputs: Sequence[str], data: DataConfig, purpose: Purpose, extra_columns: Sequence[str], scratch: Location
    ) -> ScoringInput:
        """Open files for a trained model, with `extra_columns` beside the encoder's. `scratch` is a local folder."""
        return self._open_with_extras(inputs, self.encoder(purpose), data, extra_columns)

    def watched(self, purpose: Purpose = "predict") -> list[Watched]:
        """The features to check for drift, in the rows of `open_for_scoring`. Without any, a model has no profile."""
        return []

    def profiled_sources(self, sources: Mapping[Role, Source], data: DataConfig) -> ProfiledSources:
        """The rows that a run's profile is made of, given the `sources` that its loop reads, by role."""
        return ProfiledSources(sources["train"], sources.get("valid"))

    def purpose_for_drift(self, inputs: Sequence[str], data: DataConfig) -> Purpose:
        """What `drift` opens these files for. `Task.predict` must take the rows that this gives."""
        return "predict"

    def open_items(self, inputs: Sequence[str], data: DataConfig, extra_columns: Sequence[str]) -> ScoringInput:
        """As `open_for_scoring`, for files that `item_encoder` reads."""
        encoder = self.item_encoder()
        assert encoder
        return self._open_with_extras(inputs, encoder, data.expecting(list(encoder.columns)), extra_columns)

    def _open_with_extras(
        self, inputs: Sequence[str], encoder: Encoder, data: DataConfig, extra_columns: Sequence[str]
    ) -> ScoringInput:
        spellings = {fold(name): name for name in encoder.columns}
        names = {name: spellings.setdefault(fold(name), name) for name in extra_columns}
        extra: Columns = {name: "extra" for name in names.values() if name not in encoder.columns}
        if not data.usual_columns:
            data = data.expecting(self.usual_columns())
        source = self._open_files(inputs, encoder, data, encoder.columns | extra)
        return ScoringInput(source, source.files, names, regrouped=[])

    def _open_files(
        self, inputs: Sequence[str], encoder: Encoder, data: DataConfig, columns: Columns | None = None
    ) -> Source:
        """For a subclass whose inputs are not plain files. Both `open` and `open_for_scoring` go through it."""
        return Source(inputs, encoder, data, columns=columns)

    def _can_hold_out(self, holdout: Holdout) -> bool:
        """For a subclass that can validate on a part of its training data."""
        return False
