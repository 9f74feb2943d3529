"""Opening a click model's inputs: alone or mixed, each with the rows that it is to give."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import xxhash

from rayrec.data.config import DataConfig
from rayrec.data.preparation import FittedState, Prepared, RunWork
from rayrec.data.rejects import Rejects
from rayrec.data.rows import Purpose
from rayrec.data.selection import Selection
from rayrec.data.source import Source
from rayrec.errors import did_you_mean
from rayrec.storage import Location
from rayrec.tasks.click.features.config import ClickFeatures
from rayrec.tasks.click.features.encoder import ClickEncoder
from rayrec.tasks.click.features.fitting import learn
from rayrec.tasks.click.weights import all_have_weights, find_weights, reads_weights, without_weights
from rayrec.tasks.inputs import TaskInputs, order_seed


class ClickInputs(TaskInputs):
    """Impressions, from one source or from several that are mixed."""

    def __init__(self, features: ClickFeatures, fitted_state: FittedState, weighted_metrics: bool) -> None:
        self.features, self.fitted_state, self.weighted_metrics = features, fitted_state, weighted_metrics
        self.fields = self.encoder().fields
        self.needs_preparing = not fitted_state and any(field.id_mapper.must_learn for field in self.fields.all)

    def encoder(self, purpose: Purpose = "train") -> ClickEncoder:
        return ClickEncoder(self.features, purpose, self.fitted_state)

    def usual_columns(self) -> list[str]:
        return self.encoder().usual_columns

    def check_data(self, data: DataConfig) -> None:
        check_sources(self.features, data)

    def reads_with_own_code(self) -> bool:
        return bool(self.features.transforms)

    def open_all(self, data: DataConfig, seed: int) -> dict[str, Source]:
        return open_sources(self.encoder(), data, seed, weighted_metrics=self.weighted_metrics)

    def prepare(
        self, inputs: Mapping[str, Source], data: DataConfig, folder: Location, rejects: Rejects, run: RunWork
    ) -> Prepared:
        training = [source for name, source in inputs.items() if name.startswith("train")]
        return Prepared(learn(training, (field.id_mapper for field in self.fields.all), rejects, run), [])


def check_sources(features: ClickFeatures, data: DataConfig) -> None:
    for holdout in filter(None, (part.holdout for part in (data, *data.sources.values()))):
        if holdout.is_latest:
            raise ValueError(f"data.valid={holdout} is for session models; clicks take random:10% or after:TIME")
        if holdout.after is not None and not features.time:
            raise ValueError(f"data.valid={holdout} needs features.time, the column that holds the time")
    for name, source in data.sources.items() if not features.transforms else ():
        known = {*ClickEncoder(features).feature_columns(), *(label.column for label in features.labels)}
        known |= {column.partition("[")[0] for column in known}
        known.update(filter(None, (features.weight, features.group, features.time)))
        if unknown := sorted((source.rename | source.constants).keys() - known):
            hint = did_you_mean(unknown[0], known)
            raise ValueError(f"data.sources.{name} renames or sets {unknown[0]}, which no feature reads.{hint}")


@dataclass(frozen=True)
class _Input:
    """The `train`, `valid` or `test` rows of one source, before their files are opened."""

    role: str
    source: str  # its name in a mix, else empty
    names: list[str]
    encoder: ClickEncoder
    data: DataConfig
    seed: int

    @property
    def key(self) -> str:
        return f"{self.role}/{self.source}" if self.source else self.role

    @property
    def is_held_out(self) -> bool:
        return self.role == "valid" and self.data.holdout is not None


def open_sources(
    encoder: ClickEncoder, data: DataConfig, seed: int, kind: type[Source] = Source, weighted_metrics: bool = True
) -> dict[str, Source]:
    """Every input of a run, by its role, or in a mix as `ROLE/SOURCE`."""
    inputs = list(_inputs_of("", encoder, data, seed))
    for name, source in data.sources.items():
        features = encoder.features.model_copy(update={"constants": encoder.features.constants | source.constants})
        own = replace(encoder, features=features, rename=source.rename)
        inputs += _inputs_of(name, own, data.of_source(name), xxhash.xxh64_intdigest(name.encode(), seed))
    weighted_roles = {"train"}
    for role in ("valid", "test"):
        if weighted_metrics and _have_weights([each for each in inputs if each.role == role], encoder.features.weight):
            weighted_roles.add(role)
    drops_negatives = any(part.keep_negatives < 1 for part in (data, *data.sources.values()))
    return {each.key: _open(each, kind, each.role in weighted_roles, drops_negatives) for each in inputs}


def _inputs_of(source: str, encoder: ClickEncoder, data: DataConfig, seed: int) -> Iterator[_Input]:
    holdout, data = data.holdout, data.expecting(encoder.usual_columns)
    roles = {"train": data.train, "valid": data.train if holdout else data.valid, "test": data.test}
    for role, names in roles.items():
        if names:
            own = replace(encoder, purpose="train" if role == "train" else "evaluate")
            if holdout and role != "test":
                own = replace(own, split_by="lot" if holdout.after is None else "time")
            yield _Input(role, source, names, own, data, seed)


def _have_weights(judged_together: Sequence[_Input], column: str | None) -> bool:
    """A source whose weight is a constant goes along with the others. Training files always have weights."""
    presences = [
        {each.names[0]: True} if each.is_held_out else find_weights(each.names, each.encoder, each.data)
        for each in judged_together
        if reads_weights(each.encoder)
    ]
    return not presences or all_have_weights(presences, column)


def _open(opened: _Input, kind: type[Source], with_weights: bool, drops_negatives: bool) -> Source:
    encoder, data = opened.encoder, opened.data
    # The two sides of a split must reject the same rows, so both read the weights. The task may then ignore them.
    if not with_weights and not (opened.is_held_out and reads_weights(encoder)):
        encoder = without_weights(encoder)
    source = kind(opened.names, encoder, data, order_seed(data, opened.role, opened.seed))
    if opened.role == "train":
        source.selection = Selection(
            data.holdout, False, data.sample, data.keep_negatives, drops_negatives, opened.seed
        )
    elif opened.role == "valid":
        source.selection = Selection(data.holdout, opened.is_held_out)
    return source
