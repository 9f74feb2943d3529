"""Opening a click model's inputs: alone or mixed, each with the rows that it is to give."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import xxhash

from rayrec.data import findings
from rayrec.data.config import DataConfig, Role
from rayrec.data.cutoff import find_cutoff
from rayrec.data.findings import Findings
from rayrec.data.formats.base import fold
from rayrec.data.joins import joins
from rayrec.data.joins.names import check_is_unambiguous, columns_in
from rayrec.data.preparation import FittedState, Prepared, RunWork, as_record
from rayrec.data.rejects import Rejects
from rayrec.data.rows import LABEL, Columns, Purpose
from rayrec.data.selection import Selection
from rayrec.data.source import Source
from rayrec.data.time_reading import reading_of
from rayrec.errors import UserError, did_you_mean
from rayrec.storage import Location
from rayrec.tasks.click.weights import all_have_weights, find_weights, reads_weights, without_weights
from rayrec.tasks.features.config import ClickFeatures
from rayrec.tasks.features.default_columns import explaining_default_columns
from rayrec.tasks.features.encoder import ClickEncoder
from rayrec.tasks.features.fitting import fit_id_mappers
from rayrec.tasks.features.joined_columns import JoinedColumnMap
from rayrec.tasks.features.label_fitting import check_sampling, fit_labels, labels_to_fit
from rayrec.tasks.features.watched import watched_features
from rayrec.tasks.inputs import ROLES, ScoringInput, TaskInputs, order_seed, purpose_of
from rayrec.tasks.watched import Watched

_ABOUT_DATA = (joins.STATE_KEY, findings.STATE_KEY)


class ClickInputs(TaskInputs):
    """Impressions, from one source or from several that are mixed."""

    prepares_files = False

    def __init__(self, features: ClickFeatures, fitted_state: FittedState, weighted_metrics: bool) -> None:
        self.features = features
        self._whole_state = fitted_state
        # Encoders get only what shapes their rows, since all that they hold is a part of the cache key.
        self.fitted_state = {key: array for key, array in fitted_state.items() if not key.startswith(_ABOUT_DATA)}
        self.weighted_metrics = weighted_metrics
        self.fields = self.encoder().fields
        self._needs_fitting = any(field.id_mapper.needs_fitting for field in self.fields.all)
        self.needs_preparing = not fitted_state and (self._needs_fitting or bool(labels_to_fit(features.labels)))

    def use_data(self, data: DataConfig, is_fitted: bool) -> None:
        has_cutoff = any(part.holdout and part.holdout.is_latest for part in (data, *data.sources.values()))
        if not is_fitted and (data.joins or has_cutoff):
            self.needs_preparing = True
        # A model is joined as it was trained, whatever has been set since.
        if joins.STATE_KEY in self._whole_state or (data.joins and not is_fitted):
            self.joins = self._joins_of(data)

    def reread_joins(self, data: DataConfig, names: Collection[str]) -> FittedState:
        if self.joins is None:
            return {}
        fresh = self._joins_of(data, reread=data.joins.keys() & names)
        replace(self.encoder("evaluate"), joins=fresh).loaded()  # refuses bad cells while their lines are known
        return fresh.as_fitted_state()

    def _joins_of(self, data: DataConfig, reread: Collection[str] = ()) -> joins.Joins:
        labels = [label.column for label in self.features.labels]
        wanted = partial(_all_columns, self.features)
        return joins.Joins(data.joins, wanted, self.features.spelling, self._whole_state, labels, reread)

    def encoder(self, purpose: Purpose = "train") -> ClickEncoder:
        return ClickEncoder(self.features, purpose, self.fitted_state, joins=self.joins)

    def standalone_encoder(self, full_precision: bool) -> ClickEncoder:
        for field in self.fields.all:
            if field.id_mapper.needs_fitting:
                raise UserError(
                    f"encode cannot number {field.name}: vocabularies and quantiles depend on the training data."
                )
        return ClickEncoder(self.features, exact_dense=full_precision, joins=self.joins).loaded()

    def watched(self, purpose: Purpose = "predict") -> list[Watched]:
        return watched_features(self.encoder(purpose))

    def usual_columns(self) -> list[str]:
        return self.encoder().usual_columns

    def check_data(self, data: DataConfig) -> None:
        check_sources(self.features, data)
        check_sampling(self.features.labels, data)

    def uses_plugin_code(self) -> bool:
        return bool(self.features.transforms or (self.joins and self.joins.uses_plugin_reader))

    def open_all(
        self, data: DataConfig, seed: int, prepared: Mapping[str, Location] | None = None
    ) -> dict[str, Source]:
        sources = open_sources(self.encoder(), data, seed, weighted_metrics=self.weighted_metrics)
        return _with_cutoffs(sources, Findings.of(self._whole_state).cutoffs)

    def prepare(
        self, inputs: Mapping[str, Source], data: DataConfig, folder: Location, rejects: Rejects, run: RunWork
    ) -> Prepared:
        found = Findings()
        for source in inputs.values():
            if source.selection.held_out and source.selection.holdout and source.selection.holdout.is_latest:
                found.cutoffs[source.key] = find_cutoff(source, rejects, run)
        sources = _with_cutoffs(inputs, found.cutoffs).values()
        training = [source for source in sources if source.role == "train"]
        state = fit_labels(self.features.labels, training, self.fitted_state, run) | self.fit(training, rejects, run)
        # These are the tables that were read for this run. In a warm start, `self.joins` has the earlier model's.
        if side_tables := cast(ClickEncoder, training[0].encoder).joins:
            state |= side_tables.as_fitted_state()
            found.unused_joins = side_tables.unused
            found.add_unmatched(source for source in sources if source.role != "test" and side_tables.descriptions)
        if found != Findings():
            state[findings.STATE_KEY] = as_record(found)
        return Prepared(state, folders=[])

    def fit(self, training: Sequence[Source], rejects: Rejects, run: RunWork) -> FittedState:
        """The state that the encoder needs, from the training rows of these sources."""
        if not self._needs_fitting:
            return {}
        return fit_id_mappers(training, [field.id_mapper for field in self.fields.all], rejects, run)

    def open_for_scoring(
        self, inputs: Sequence[str], data: DataConfig, purpose: Purpose, extra_columns: Sequence[str], scratch: Location
    ) -> ScoringInput:
        """An extra column that the rows lack may be one of a side table."""
        if any(label.comparison or label.objective != "binary" for label in self.features.labels):
            data = data.expecting_any_label()
        if self.joins is None:
            return super().open_for_scoring(inputs, data, purpose, extra_columns, scratch)
        encoder = self.encoder(purpose)
        shown = [name for name in extra_columns if self.joins.origin_of(name).table in encoder.side_features]
        if shown:
            own = set(map(fold, columns_in(inputs, data)))
            shown = [name for name in shown if fold(name) not in own]
        own_columns = [name for name in extra_columns if name not in shown]
        opened = self._open_with_extras(inputs, replace(encoder, shown=tuple(shown)).loaded(), data, own_columns)
        return replace(opened, columns={name: opened.columns.get(name, name) for name in extra_columns})


def _all_columns(features: ClickFeatures) -> Columns:
    """The columns that are read for any purpose, if no table is joined."""
    return ClickEncoder(features, split_by="time").columns


def _with_cutoffs(sources: Mapping[str, Source], cutoffs: Mapping[str, float]) -> dict[str, Source]:
    """The sources, with both sides of each `last:` hold-out told its cutoff. `cutoffs` are by validation source."""
    told = dict(sources)
    for key, source in sources.items():
        cutoff = cutoffs.get(source.replace(role="valid").key)
        if cutoff is not None:
            told[key] = source.replace(selection=source.selection.with_cutoff(cutoff))
    return told


def check_sources(features: ClickFeatures, data: DataConfig) -> None:
    """Raise ValueError for a hold-out that lacks its time, or a source that renames or sets an unread column."""
    for holdout in filter(None, (part.holdout for part in (data, *data.sources.values()))):
        if holdout.leaves_one_out:
            raise ValueError(f"data.valid={holdout} is for session models; clicks take random:10% or last:1d")
        if holdout.is_by_time and not features.time:
            raise ValueError(f"data.valid={holdout} needs features.time, the column that holds the time")
    if not data.sources or features.transforms:  # a transform may read any column
        return
    known = {*ClickEncoder(features).feature_columns(), *(label.column for label in features.labels)}
    known |= {column.partition("[")[0] for column in known}
    known.update(filter(None, (features.weight, features.group, features.time)))
    known.update(join.key for join in data.joins.values())
    for name, source in data.sources.items():
        if unknown := sorted((source.rename | source.constants).keys() - known):
            hint = did_you_mean(unknown[0], known)
            raise ValueError(f"data.sources.{name} renames or sets {unknown[0]}, which no feature reads.{hint}")


@dataclass(frozen=True)
class _Input:
    """The rows that one source gives for one role, before their files are opened."""

    role: Role
    mix_name: str
    names: list[str]
    encoder: ClickEncoder
    data: DataConfig
    seed: int

    @property
    def is_held_out(self) -> bool:
        return self.role == "valid" and self.data.holdout is not None


def open_sources(
    encoder: ClickEncoder, data: DataConfig, seed: int, kind: type[Source] = Source, weighted_metrics: bool = True
) -> dict[str, Source]:
    """Open every input of a run, by `Source.key`. `kind` may be a subclass that opens only some of the files."""
    inputs = list(_inputs_of("", encoder, data, seed))
    for name, source in data.sources.items():
        features = encoder.features.model_copy(update={"constants": encoder.features.constants | source.constants})
        source_encoder = replace(encoder, features=features, rename=source.rename)
        inputs += _inputs_of(name, source_encoder, data.of_source(name), xxhash.xxh64_intdigest(name.encode(), seed))
    weighted_roles = {"train"}
    for role in ("valid", "test"):
        judged_together = [given for given in inputs if given.role == role]
        if weighted_metrics and _have_weights(judged_together, encoder.features.weight):
            weighted_roles.add(role)
    drops_negatives = any(part.keep_negatives < 1 for part in (data, *data.sources.values()))
    with explaining_default_columns(encoder.features):
        sources = [_open(given, kind, given.role in weighted_roles, drops_negatives) for given in inputs]
    return {source.key: source for source in sources}


def _inputs_of(mix_name: str, encoder: ClickEncoder, data: DataConfig, seed: int) -> Iterator[_Input]:
    """One source's inputs, role by role. With a hold-out, training and validation read the same files."""
    holdout = data.holdout
    data = data.expecting(encoder.usual_columns)
    names_by_role = {"train": data.train, "valid": data.train if holdout else data.valid, "test": data.test}
    for role in ROLES:
        if names := names_by_role[role]:
            role_encoder = replace(encoder, purpose=purpose_of(role))
            if holdout and role != "test":
                role_encoder = replace(role_encoder, split_by="time" if holdout.is_by_time else "random")
            yield _Input(role, mix_name, names, role_encoder, data, seed)


def _have_weights(judged_together: Sequence[_Input], column: str | None) -> bool:
    """Whether these inputs have the weight column.

    A source whose weight is a constant goes along with the others, and training files always have weights.
    """
    presences = [
        {given.names[0]: True} if given.is_held_out else find_weights(given.names, given.encoder, given.data)
        for given in judged_together
        if reads_weights(given.encoder)
    ]
    return not presences or all_have_weights(presences, column)


def _open(given: _Input, kind: type[Source], with_weights: bool, drops_negatives: bool) -> Source:
    encoder = given.encoder
    # The two sides of a split must reject the same rows, so both read the weights. The task may then ignore them.
    if not with_weights and not (given.is_held_out and reads_weights(encoder)):
        encoder = without_weights(encoder)
    source = kind(given.names, encoder.loaded(), given.data, order_seed(given.data, given.role, given.seed))
    if isinstance(encoder.column_map, JoinedColumnMap):
        check_is_unambiguous(encoder.column_map.origins, source)
    source = source.replace(role=given.role, mix_name=given.mix_name, selection=_selection(given, drops_negatives))
    return _with_time_reading(source, encoder) if encoder.split_by == "time" else source


def _with_time_reading(source: Source, encoder: ClickEncoder) -> Source:
    """One side of a hold-out by time, with one reading for the numbers in all its rows and in its cutoff."""
    name, holdout = encoder.features.time, source.selection.holdout
    assert name and holdout
    reading = reading_of(source, lambda table: encoder.column_map.apply(table)[0][name])
    return source.replace(
        encoder=replace(encoder, time_reading=reading).loaded(),
        selection=replace(source.selection, holdout=holdout.for_reading(reading)),
    )


def _selection(given: _Input, drops_negatives: bool) -> Selection:
    data = given.data
    if given.role == "train":
        return Selection(
            data.holdout,
            sample=data.sample,
            keep_negatives=data.keep_negatives,
            label=LABEL,
            weighted=drops_negatives,
            seed=given.seed,
        )
    if given.is_held_out:
        return Selection(data.holdout, held_out=True)
    return Selection()
