"""Opening a click model's inputs: alone or mixed, each with the rows that it is to give."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import xxhash

from rayrec.data.config import DataConfig, Role
from rayrec.data.preparation import FittedState, Prepared, RunWork
from rayrec.data.rejects import Rejects
from rayrec.data.rows import LABEL, Purpose
from rayrec.data.selection import Selection
from rayrec.data.source import Source
from rayrec.errors import UserError, did_you_mean
from rayrec.storage import Location
from rayrec.tasks.click.features.config import ClickFeatures
from rayrec.tasks.click.features.encoder import ClickEncoder
from rayrec.tasks.click.features.fitting import fit_id_mappers
from rayrec.tasks.click.weights import all_have_weights, find_weights, reads_weights, without_weights
from rayrec.tasks.inputs import ROLES, TaskInputs, order_seed, purpose_of


class ClickInputs(TaskInputs):
    """Impressions, from one source or from several that are mixed."""

    def __init__(self, features: ClickFeatures, fitted_state: FittedState, weighted_metrics: bool) -> None:
        self.features = features
        self.fitted_state = fitted_state
        self.weighted_metrics = weighted_metrics
        self.fields = self.encoder().fields
        self.needs_preparing = not fitted_state and any(field.id_mapper.needs_fitting for field in self.fields.all)

    def encoder(self, purpose: Purpose = "train") -> ClickEncoder:
        return ClickEncoder(self.features, purpose, self.fitted_state)

    def standalone_encoder(self, full_precision: bool) -> ClickEncoder:
        for field in self.fields.all:
            if field.id_mapper.needs_fitting:
                raise UserError(
                    f"encode cannot number {field.name}: vocabularies and quantiles depend on the training data."
                )
        return ClickEncoder(self.features, exact_dense=full_precision)

    def usual_columns(self) -> list[str]:
        return self.encoder().usual_columns

    def check_data(self, data: DataConfig) -> None:
        check_sources(self.features, data)

    def uses_plugin_code(self) -> bool:
        return bool(self.features.transforms)

    def open_all(
        self, data: DataConfig, seed: int, prepared: Mapping[str, Location] | None = None
    ) -> dict[str, Source]:
        return open_sources(self.encoder(), data, seed, weighted_metrics=self.weighted_metrics)

    def prepare(
        self, inputs: Mapping[str, Source], data: DataConfig, folder: Location, rejects: Rejects, run: RunWork
    ) -> Prepared:
        training = [source for source in inputs.values() if source.role == "train"]
        id_mappers = [field.id_mapper for field in self.fields.all]
        return Prepared(fit_id_mappers(training, id_mappers, rejects, run), folders=[])


def check_sources(features: ClickFeatures, data: DataConfig) -> None:
    """Raise ValueError for a hold-out that clicks cannot have, or a source that renames or sets an unread column."""
    for holdout in filter(None, (part.holdout for part in (data, *data.sources.values()))):
        if holdout.is_latest:
            raise ValueError(f"data.valid={holdout} is for session models; clicks take random:10% or after:TIME")
        if holdout.after is not None and not features.time:
            raise ValueError(f"data.valid={holdout} needs features.time, the column that holds the time")
    if not data.sources or features.transforms:  # a transform may read any column
        return
    known = {*ClickEncoder(features).feature_columns(), *(label.column for label in features.labels)}
    known |= {column.partition("[")[0] for column in known}
    known.update(filter(None, (features.weight, features.group, features.time)))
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
                role_encoder = replace(role_encoder, split_by="random" if holdout.after is None else "time")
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
    source = kind(given.names, encoder, given.data, order_seed(given.data, given.role, given.seed))
    return source.replace(role=given.role, mix_name=given.mix_name, selection=_selection(given, drops_negatives))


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
