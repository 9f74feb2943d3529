"""Opening, grouping and splitting the inputs of a session model."""

from collections.abc import Collection, Mapping, Sequence
from uuid import uuid4

import numpy as np

from rayrec.data.config import DataConfig, Holdout, Role
from rayrec.data.files import find_files
from rayrec.data.formats.base import fold
from rayrec.data.formats.session_lines import LAST_ONLY
from rayrec.data.joins.joins import Joins
from rayrec.data.preparation import FittedState, Prepared, RunWork, run_here
from rayrec.data.rejects import Rejects, check_first_rows
from rayrec.data.rows import Columns, Purpose
from rayrec.data.source import Source
from rayrec.errors import UserError
from rayrec.storage import Location
from rayrec.tasks.catalogue.vocabulary import Vocabulary
from rayrec.tasks.inputs import ROLES, ScoringInput, TaskInputs, order_seed, purpose_of
from rayrec.tasks.session.features.attributes import Attributes
from rayrec.tasks.session.features.config import SessionFeatures
from rayrec.tasks.session.features.encoder import SessionEncoder
from rayrec.tasks.session.features.grouping import SESSION, write_sessions
from rayrec.tasks.session.features.layouts import EventRows, open_input
from rayrec.tasks.session.features.splitting import split_sessions
from rayrec.tasks.session.watched import watched_features
from rayrec.tasks.watched import ProfiledSources, Watched, rarest_share

# Encoded bytes for a byte of input. The prefixes of long sessions take far more, so their blocks shrink.
_MOST_GROWTH = 4
_RARE_SHARE = "rare_share"  # in the fitted state, if a log had items that were too rare to keep


class SessionInputs(TaskInputs):
    """Event logs and files of sessions, which are rewritten as Parquet before training."""

    encodes_again_for_profile = True

    def __init__(self, features: SessionFeatures, fitted_state: FittedState, causal: bool, graphs: bool) -> None:
        """`causal` and `graphs` say which examples the model takes. See SessionEncoder."""
        self.features = features
        self._causal = causal
        self._graphs = graphs
        self.needs_preparing = not fitted_state
        self.vocabulary = Vocabulary.from_arrays(fitted_state) if fitted_state else Vocabulary.empty()
        self.attributes = Attributes.from_arrays(fitted_state)
        self._rare_share = float(fitted_state[_RARE_SHARE][0]) if _RARE_SHARE in fitted_state else 0.0

    def use_data(self, data: DataConfig, is_fitted: bool) -> None:
        if data.joins and not is_fitted:  # a trained model has its items' attributes, and needs no side table
            self.joins = self._joins_of(data)

    def check_data(self, data: DataConfig) -> None:
        if data.joins and not self.features.item_features:
            raise ValueError("a session model takes only features.item_features from data.joins. Name those columns")
        if self.features.item_features and not data.joins:
            raise ValueError("features.item_features needs a side table of items in data.joins")
        super().check_data(data.model_copy(update={"joins": {}}))

    def reread_joins(self, data: DataConfig, names: Collection[str]) -> FittedState:
        if not self.features.item_features:
            return {}
        return self._joined_attributes(self.vocabulary, data, grow=False)

    def encoder(self, purpose: Purpose = "train") -> SessionEncoder:
        return SessionEncoder(self.features, self.vocabulary, purpose, self._causal, self._graphs)

    def open(self, inputs: Sequence[str], data: DataConfig, role: Role, seed: int | None) -> Source:
        """Open the user's files as `prepare` reads them: in file order, and with rows that are only checked."""
        return open_input(inputs, self.features, data).replace(role=role)

    def open_all(
        self, data: DataConfig, seed: int, prepared: Mapping[str, Location] | None = None
    ) -> dict[str, Source]:
        if not prepared:
            return super().open_all(data, seed)
        roles = [role for role in ROLES if role in prepared or role in data.inputs]
        return {role: self._open_sessions(data, seed, role, prepared.get(role)) for role in roles}

    def prepare(
        self, inputs: Mapping[str, Source], data: DataConfig, folder: Location, rejects: Rejects, run: RunWork
    ) -> Prepared:
        """Filter and split the training sessions, number their items, and group any other log into sessions."""
        if isinstance(log := inputs["train"].encoder, EventRows):
            for name, join in data.joins.items():
                if fold(join.key) != fold(log.item):
                    raise UserError(
                        f"data.joins.{name}.key is {join.key}, but a session model joins only by {log.item}."
                    )
        scratch = folder / f".parts-{uuid4().hex[:8]}"
        items = self.features.items
        try:
            parts = write_sessions(inputs["train"], items, scratch / "train", rejects, run)
            split = split_sessions(parts, self.features, data.holdout, self.vocabulary, folder, run)
            written = ["train", "valid"] if split.has_holdout else ["train"]
            for source in inputs.values():
                if source.role != "train" and isinstance(source.encoder, EventRows):
                    for file in write_sessions(source, items, scratch / source.role, rejects, run).files:
                        (folder / source.role / file.name).write(file.read())
                    written.append(source.role)
        finally:
            scratch.delete()
        state = split.vocabulary.to_arrays()
        if self.features.item_features:
            state |= self._joined_attributes(split.vocabulary, data, grow=True)
        if split.rare_share:
            state[_RARE_SHARE] = np.array([split.rare_share])
        return Prepared(state, written)

    def watched(self, purpose: Purpose = "predict") -> list[Watched]:
        new_share = max(self._rare_share, rarest_share(self.vocabulary.clicks))
        return watched_features(self.features, purpose, len(self.vocabulary), new_share)

    def profiled_sources(self, sources: Mapping[Role, Source], data: DataConfig) -> ProfiledSources:
        """Whole sessions. Those of a hold-out have lost their unknown items, and so are not like fresh ones."""
        encoder = self.encoder("predict")
        held_out = sources["valid"].replace(encoder=encoder) if "valid" in data.inputs else None
        return ProfiledSources(sources["train"].replace(encoder=encoder), held_out)

    def open_for_scoring(
        self, inputs: Sequence[str], data: DataConfig, purpose: Purpose, extra_columns: Sequence[str], scratch: Location
    ) -> ScoringInput:
        """Open files of sessions as they are, and group a log of clicks into sessions in `scratch` first."""
        log = open_input(inputs, self.features, data)
        if not isinstance(log.encoder, EventRows):
            return super().open_for_scoring(inputs, data, purpose, extra_columns, scratch)
        rejects = Rejects([log], None if purpose == "predict" else data.max_bad_rows)
        parts = write_sessions(log, self.features.items, scratch, rejects, run_here)
        names = {name: self._column_of_sessions(name) for name in extra_columns}
        encoder = self.encoder(purpose)
        columns: Columns = encoder.columns
        columns.setdefault(SESSION, "extra")
        as_parquet = data.model_copy(update={"format": None, "where": None})
        source = Source(list(map(str, parts.files)), encoder, as_parquet, columns=columns)
        files = [file for name in inputs for file in find_files(name)]
        return ScoringInput(source, files, names, regrouped=[SESSION], skipped=rejects.places())

    def _can_hold_out(self, holdout: Holdout) -> bool:
        return holdout.is_latest or holdout.leaves_one_out

    def _joins_of(self, data: DataConfig) -> Joins:
        return Joins(data.joins, self._joined_columns, self.features.spelling)

    def _joined_columns(self) -> Columns:
        return dict.fromkeys(self.features.item_features, "ids")

    def _joined_attributes(self, vocabulary: Vocabulary, data: DataConfig, grow: bool) -> FittedState:
        features, joins = self.features, self._joins_of(data)
        return self.attributes.joined(
            vocabulary.items, features.item_features, joins, features.spelling, grow
        ).to_arrays()

    def _open_sessions(self, data: DataConfig, seed: int, role: Role, folder: Location | None) -> Source:
        """Open the sessions that were prepared in `folder`, or else the user's own, to be encoded as examples."""
        encoder = self.encoder(purpose_of(role))
        columns = dict(encoder.columns)
        if folder is None:
            inputs = data.inputs[role]
        else:
            data = data.model_copy(update={"where": None})  # it has been applied to the clicks
            inputs = [str(folder)]
            columns[LAST_ONLY] = "extra"

        def open_in_blocks(block_mb: float) -> Source:
            config = data.model_copy(update={"format": None, "block_mb": block_mb})
            return Source(inputs, encoder, config, order_seed(data, role, seed), columns).replace(role=role)

        source = open_in_blocks(data.block_mb)
        growth = check_first_rows(source)
        if growth > _MOST_GROWTH:
            return open_in_blocks(max(0.01, data.block_mb * _MOST_GROWTH / growth))
        return source

    def _column_of_sessions(self, name: str) -> str:
        """What a log's column is called once its clicks are grouped. Only the session's id outlives that."""
        if fold(name).replace("_", "") in (SESSION, f"{SESSION}id") or name == self.features.events.session:
            return SESSION
        raise UserError(
            f"Column {name} belongs to a click, not to its session. A session has only the column {SESSION}."
        )
