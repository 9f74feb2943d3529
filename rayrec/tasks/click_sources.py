"""Opening a click model's inputs: alone or mixed, each with the rows that it is to give."""

from collections.abc import Iterator
from dataclasses import replace

import xxhash

from rayrec.data.config import DataConfig
from rayrec.data.features.click import ClickEncoder
from rayrec.data.features.config import ClickFeatures
from rayrec.data.selection import Selection
from rayrec.data.source import Source
from rayrec.errors import did_you_mean
from rayrec.tasks.base import order_seed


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


def open_sources(encoder: ClickEncoder, data: DataConfig, seed: int, kind: type[Source] = Source) -> dict[str, Source]:
    weighted = any(part.keep_negatives < 1 for part in (data, *data.sources.values()))
    opened = dict(_open(encoder, data, seed, weighted, kind))
    for name, source in data.sources.items():
        features = encoder.features.model_copy(update={"constants": encoder.features.constants | source.constants})
        own, own_seed = (
            replace(encoder, features=features, rename=source.rename),
            xxhash.xxh64_intdigest(name.encode(), seed),
        )
        opened |= {f"{role}/{name}": each for role, each in _open(own, data.of_source(name), own_seed, weighted, kind)}
    return opened


def _open(
    encoder: ClickEncoder, data: DataConfig, seed: int, weighted: bool, kind: type[Source]
) -> Iterator[tuple[str, Source]]:
    holdout, data = data.holdout, data.expecting(encoder.usual_columns)
    if holdout:
        split = replace(encoder, split_by="lot" if holdout.after is None else "time")
    for role, inputs in {
        "train": data.train,
        "valid": data.train if holdout else data.valid,
        "test": data.test,
    }.items():
        if inputs:
            own = replace(
                split if holdout and role != "test" else encoder, purpose="train" if role == "train" else "evaluate"
            )
            source = kind(inputs, own, data, order_seed(data, role, seed))
            if role == "train":
                source.selection = Selection(holdout, False, data.sample, data.keep_negatives, weighted, seed)
            elif role == "valid":
                source.selection = Selection(holdout, holdout is not None)
            yield role, source
