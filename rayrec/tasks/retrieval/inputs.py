"""Opening a retrieval model's inputs: logs of interactions, which are grouped by user, and rows of users."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from rayrec.data import findings
from rayrec.data.config import DataConfig, Holdout, Role
from rayrec.data.findings import Findings
from rayrec.data.formats.base import fold
from rayrec.data.joins import joins
from rayrec.data.joins.names import check_is_unambiguous, columns_in
from rayrec.data.preparation import FittedState, Prepared, RunWork, as_record, run_here
from rayrec.data.rejects import Rejects
from rayrec.data.rows import Columns, Encoder, Purpose, Rows, as_plain_arrays, from_plain_arrays, slice_rows
from rayrec.data.source import Source
from rayrec.data.time_reading import reading_of
from rayrec.errors import UserError
from rayrec.storage import Location
from rayrec.tasks.features.encoder import ClickEncoder
from rayrec.tasks.features.fitting import fit_id_mappers
from rayrec.tasks.features.joined_columns import JoinedColumnMap
from rayrec.tasks.inputs import ROLES, ScoringInput, TaskInputs, order_seed
from rayrec.tasks.retrieval.config import RetrievalFeatures
from rayrec.tasks.retrieval.known import Items, Users
from rayrec.tasks.retrieval.log import InteractionEncoder, TowerEncoders, read_log
from rayrec.tasks.retrieval.preparing import listed_items, relisted, split_log, with_cutoff
from rayrec.tasks.retrieval.queries import ItemEncoder, UserEncoder, open_queries, queries_to_evaluate, write_queries
from rayrec.tasks.retrieval.towers import TOWERS, Tower, feature_columns, part_of, state_prefix, tower_encoder, under
from rayrec.tasks.retrieval.watched import watched_features
from rayrec.tasks.watched import Watched

_NO_QUERIES = "no_queries"  # in the fitted state: the arrays of the prepared queries, without rows


class RetrievalInputs(TaskInputs):
    """Logs with a user and an item in each row. Before training they are rewritten with a query in each row."""

    def __init__(self, features: RetrievalFeatures, fitted_state: FittedState) -> None:
        self.features = features
        self.needs_preparing = not fitted_state
        self.users = Users.from_state(fitted_state)
        self.items = Items.from_state(fitted_state)
        self._state = fitted_state

    @cached_property
    def optional_columns(self) -> Sequence[str]:  # type: ignore[override]
        """The history, unless a feature is made of it too."""
        history = self.features.history
        return () if fold(history) in map(fold, feature_columns(self.features)) else (history,)

    def use_data(self, data: DataConfig, is_fitted: bool) -> None:
        # A model is joined as it was trained, whatever has been set since.
        if joins.STATE_KEY in self._state or (data.joins and not is_fitted):
            self.joins = self._joins_of(data)

    def reread_joins(self, data: DataConfig, names: Collection[str]) -> FittedState:
        """A fresh table of items also gives the catalogue its features and its items that were not trained on."""
        if self.joins is None:
            return {}
        fresh = self._joins_of(data, reread=data.joins.keys() & names)
        towers = self._towers(TOWERS, self._state, fresh)
        used = {tower: encoder.side_features.keys() & names for tower, encoder in towers.items()}  # refuses bad cells
        if not used.get("item"):
            return fresh.as_fitted_state()
        listed = listed_items(self.features, towers["item"])
        if not listed or not listed[0].is_complete:
            raise UserError(
                f"data.joins.{min(used['item'])} cannot be read again, since the items' features also depend on "
                "columns of the training rows. Start a run from this model with train.init_from."
            )
        return fresh.as_fitted_state() | relisted(self.items, listed).to_state()

    def _joins_of(self, data: DataConfig, reread: Collection[str] = ()) -> joins.Joins:
        features = self.features
        wanted = partial(feature_columns, features)
        return joins.Joins(data.joins, wanted, features.spelling, self._state, (features.user, features.item), reread)

    def encoder(self, purpose: Purpose = "train") -> InteractionEncoder | UserEncoder:
        """For `predict` a row is a user. Otherwise it is an interaction, and evaluation ignores the item's features."""
        if purpose == "predict":
            return UserEncoder(self.features, self._towers(["user"], self._state, self.joins), self.users, self.items)
        towers = TOWERS if purpose == "train" else TOWERS[:1]
        return InteractionEncoder(self.features, self._towers(towers, self._state, self.joins))

    def item_encoder(self) -> ItemEncoder | None:
        """The encoder of rows that describe items, for `RetrievalTask.item_vectors`. None without features."""
        towers = self._towers(["item"], self._state, self.joins)
        return ItemEncoder(self.features, towers, self.items) if towers else None

    def _towers(
        self, towers: Sequence[Tower], state: FittedState, side_tables: joins.Joins | None
    ) -> dict[Tower, ClickEncoder]:
        encoders = {tower: tower_encoder(self.features, tower, state, side_tables) for tower in towers}
        return {tower: encoder for tower, encoder in encoders.items() if encoder}

    def watched(self, purpose: Purpose = "predict") -> list[Watched]:
        encoder = self.encoder("predict")
        assert isinstance(encoder, UserEncoder)
        return watched_features(encoder)

    def purpose_for_drift(self, inputs: Sequence[str], data: DataConfig) -> Purpose:
        """A log is grouped by user, as that of training was, and so its items are compared too."""
        columns = columns_in(inputs, data.expecting(self.usual_columns()))
        return "evaluate" if fold(self.features.item) in map(fold, columns) else "predict"

    def usual_columns(self) -> list[str]:
        return list(InteractionEncoder(self.features, self.encoder().towers, with_time=True).columns)

    def uses_plugin_code(self) -> bool:
        transforms = self.features.user_features.transforms + self.features.item_features.transforms
        return bool(transforms or (self.joins and self.joins.uses_plugin_reader))

    def check_data(self, data: DataConfig) -> None:
        super().check_data(data.model_copy(update={"joins": {}}))
        holdout = data.holdout
        if holdout and (holdout.is_latest or holdout.after is not None) and not self.features.time:
            raise ValueError(f"data.valid={holdout} needs features.time, the column that holds the time")

    def _open_files(
        self, inputs: Sequence[str], encoder: Encoder, data: DataConfig, columns: Columns | None = None
    ) -> Source:
        assert isinstance(encoder, TowerEncoders)
        return super()._open_files(inputs, encoder.loaded(), data, columns)

    def _can_hold_out(self, holdout: Holdout) -> bool:
        return True

    def open(self, inputs: Sequence[str], data: DataConfig, role: Role, seed: int | None) -> Source:
        """Open the user's files as `prepare` reads them: in file order, with an interaction in each row."""
        encoder = self.encoder("train" if role == "train" else "evaluate")
        if role == "train":
            _check_towers(self.features, encoder.towers)
            encoder = InteractionEncoder(self.features, encoder.towers, with_time=True)
        source = self._open_files(inputs, encoder, data.expecting(self.usual_columns()))
        for tower in encoder.towers.values():
            if isinstance(tower.column_map, JoinedColumnMap):
                check_is_unambiguous(tower.column_map.origins, source)
        return source.replace(role=role)

    def open_all(
        self, data: DataConfig, seed: int, prepared: Mapping[str, Location] | None = None
    ) -> dict[str, Source]:
        if not prepared:
            return super().open_all(data, seed)
        sources: dict[str, Source] = {}
        like = from_plain_arrays(part_of(_NO_QUERIES, self._state))
        for role in (role for role in ROLES if role in prepared):
            sources[role] = open_queries(prepared[role], like, data, order_seed(data, role, seed)).replace(role=role)
        return sources

    def prepare(
        self, inputs: Mapping[str, Source], data: DataConfig, folder: Location, rejects: Rejects, run: RunWork
    ) -> Prepared:
        """Fit the fields, number the users and the items, and write the queries of each role."""
        given = inputs["train"].encoder
        assert isinstance(given, InteractionEncoder)
        state = _fit_fields(inputs["train"], self._towers(TOWERS, self._state, None), rejects, run)
        # These are the tables that were read for this run. In a warm start, `self.joins` has the earlier model's.
        side_tables = next((tower.joins for tower in given.towers.values()), None)
        found = Findings(unused_joins=side_tables.unused if side_tables else list(data.joins))
        if side_tables and side_tables.descriptions:
            found.add_unmatched(source for source in inputs.values() if source.role != "test")
            state |= side_tables.as_fitted_state()
            side_tables.encoded.clear()  # which was done before the fields were fitted

        def fitted(source: Source) -> Source:
            assert isinstance(source.encoder, InteractionEncoder)
            towers = self._towers(list(source.encoder.towers), state, side_tables)
            return Source(source.opened, replace(source.encoder, towers=towers).loaded(), source.config)

        training, holdout = _with_time_reading(fitted(inputs["train"]), data.holdout)
        log = read_log(training, rejects, run)
        holdout = with_cutoff(holdout, log, inputs["train"].name)
        if holdout and holdout.is_latest and holdout.after is not None:
            found.cutoffs["valid"] = holdout.after
        listed = listed_items(self.features, tower_encoder(self.features, "item", state, side_tables))
        split = split_log(log, holdout, self.users, self.items, listed)
        queries: dict[str, Rows] = {"train": split.training}
        if split.held_out:
            queries["valid"] = split.held_out
        for role in inputs.keys() - {"train"}:
            queries[role], _ = queries_to_evaluate(read_log(fitted(inputs[role]), rejects, run), *split[:2])
        for role, rows in queries.items():
            write_queries(folder / role, rows)

        state |= split.users.to_state() | split.items.to_state()
        state |= under(_NO_QUERIES, as_plain_arrays(slice_rows(split.training, 0, 0)))
        if found != Findings():
            state[findings.STATE_KEY] = as_record(found)
        return Prepared({name: np.ascontiguousarray(array) for name, array in state.items()}, sorted(queries))

    def open_for_scoring(
        self, inputs: Sequence[str], data: DataConfig, purpose: Purpose, extra_columns: Sequence[str], scratch: Location
    ) -> ScoringInput:
        """Open rows of users as they are. A log to evaluate on is grouped by user in `scratch` first."""
        if purpose == "predict":
            data = data.model_copy(update={"optional_columns": [*data.optional_columns, *self.optional_columns]})
            return super().open_for_scoring(inputs, data, purpose, extra_columns, scratch)
        opened = super().open_for_scoring(inputs, data, purpose, extra_columns, scratch)
        shown = list(dict.fromkeys(opened.columns.values()))
        rejects = Rejects([opened.source], data.max_bad_rows)
        log = read_log(opened.source, rejects, run_here, shown)
        queries, of_first_rows = queries_to_evaluate(log, self.users, self.items)
        # The user's own names may look like members of a struct, or clash in a file.
        names = {name: f"shown{place}" for place, name in enumerate(shown)}
        write_queries(scratch, queries, of_first_rows.rename_columns(list(names.values())))
        source = open_queries(scratch, queries, data, None, names.values())
        columns = {asked: names[name] for asked, name in opened.columns.items()}
        return ScoringInput(source, opened.files, columns, regrouped=[self.features.user], skipped=rejects.places())


def _fit_fields(source: Source, earlier: Mapping[Tower, ClickEncoder], rejects: Rejects, run: RunWork) -> FittedState:
    """The vocabularies and quantiles of both towers. What the `earlier` encoders have fitted keeps its rows."""
    assert isinstance(source.encoder, InteractionEncoder)
    state: FittedState = {}
    for tower, encoder in source.encoder.towers.items():
        mappers = [field.id_mapper for field in earlier[tower].fields.all]
        if any(mapper.needs_fitting for mapper in mappers):
            of_tower = Source(source.opened, encoder, source.config)
            state |= under(state_prefix(tower), fit_id_mappers([of_tower], mappers, rejects, run))
    return state


def _with_time_reading(source: Source, holdout: Holdout | None) -> tuple[Source, Holdout | None]:
    """A log and its hold-out, with one reading for the numbers in all its times and in the cutoff."""
    encoder = source.encoder
    assert isinstance(encoder, InteractionEncoder)
    if not (holdout and encoder.with_time and (name := encoder.features.time)):
        return source, holdout
    reading = reading_of(source, lambda table: table[name])
    return source.replace(encoder=replace(encoder, time_reading=reading)), holdout.for_reading(reading)


def _check_towers(features: RetrievalFeatures, towers: Mapping[Tower, ClickEncoder]) -> None:
    """Refuse a tower that sees the other's id, by itself or through a side table. Training would give it the answer."""
    used: dict[str, Tower] = {}
    for tower, encoder in towers.items():
        other, column = ("item", features.item) if tower == "user" else ("user", features.user)
        if fold(column) in map(fold, encoder.columns):
            raise UserError(
                f"features.{tower}_features depend on the column {column}, which names the {other}. Move what "
                f"describes the {other} to features.{other}_features."
            )
        for name in encoder.side_features:
            if used.setdefault(name, tower) != tower:
                raise UserError(f"Both towers use the side table {name}. Join it twice, under a name for each.")
