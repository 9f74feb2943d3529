"""One pass over the training rows, to fit the vocabularies and the quantile bounds of a click model."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rayrec.data.columns import cells
from rayrec.data.ids.vocabulary import COUNT, ID, Accumulator, IdVocabulary, count_ids, merge_counts
from rayrec.data.passes import EncodedChunk, map_chunks
from rayrec.data.preparation import FittedState, RunWork
from rayrec.data.rejects import Rejects
from rayrec.data.source import Source
from rayrec.tasks.features.encoder import ClickEncoder
from rayrec.tasks.features.fields import IdMapper
from rayrec.tasks.features.table_sharing import Role, roles_in_tables

QUANTILE_SAMPLE = 200_000
_VALUE, _DRAW = 0, 1  # the columns of a sample; the values with the lowest random draws stay in it


class _Counted(NamedTuple):
    """Whose ids are counted. A table's followers (see `table_sharing`) are counted apart from its leader."""

    owner: str
    of_followers: bool


class _ChunkSummary(NamedTuple):
    """What one chunk adds to the fit, field by field."""

    counts: list[tuple[_Counted, pa.Table]]
    samples: list[tuple[str, np.ndarray]]


def fit_id_mappers(
    sources: Iterable[Source], id_mappers: Iterable[IdMapper], rejects: Rejects, run: RunWork
) -> FittedState:
    """The state of each mapper that needs one, by its owner. What a mapper has already fitted keeps its rows."""
    counts: dict[_Counted, Accumulator[pa.Table]] = defaultdict(partial(Accumulator, merge_counts))
    samples: dict[str, Accumulator[np.ndarray]] = defaultdict(partial(Accumulator, _merge_samples))
    for summary in map_chunks(_summarise, sources, rejects, run):
        for counted, table in summary.counts:
            counts[counted].add(table)
        for owner, sample in summary.samples:
            samples[owner].add(sample)

    fitted_state = {}
    for owner, id_mapper in {id_mapper.owner: id_mapper for id_mapper in id_mappers if id_mapper.needs_fitting}.items():
        if id_mapper.config.quantiles:
            fitted_state[owner] = _quantile_bounds(id_mapper, samples[owner].total()[:, _VALUE])
        else:
            leader = counts[_Counted(owner, of_followers=False)]
            followers = counts.get(_Counted(owner, of_followers=True))
            fitted_state[owner] = _vocabulary_keys(id_mapper, leader.total(), followers.total() if followers else None)
    return fitted_state


def _summarise(chunk: EncodedChunk) -> _ChunkSummary:
    """Count the ids and sample the numbers of those rows of a chunk that are not held out."""
    encoder = chunk.group.encoder
    assert isinstance(encoder, ClickEncoder)
    is_trained_on = chunk.group.selection.is_on_side(chunk.rows, chunk.place)
    named, _ = encoder.column_map.apply(chunk.table.filter(pa.array(is_trained_on)))
    roles = roles_in_tables(encoder.fields)
    random = np.random.default_rng(chunk.place)
    summary = _ChunkSummary([], [])
    for field in encoder.fields.all:
        id_mapper = field.id_mapper
        if not id_mapper.needs_fitting:
            continue
        values = named[field.column] if field.config.holds == "one" else encoder.listed_values(field, named)
        if id_mapper.config.quantiles:
            numbers, _ = cells.numbers(values, field.column)
            numbers = numbers[~np.isnan(numbers)]
            sample = np.column_stack([numbers, random.random(len(numbers))])
            summary.samples.append((id_mapper.owner, _merge_samples([sample])))
        else:
            counted = _Counted(id_mapper.owner, of_followers=roles[field.name] == Role.FOLLOWER)
            summary.counts.append((counted, count_ids(id_mapper.keys(values, field.column))))
    return summary


def _merge_samples(samples: Sequence[np.ndarray]) -> np.ndarray:
    merged = np.concatenate(samples)
    if len(merged) <= QUANTILE_SAMPLE:
        return merged
    return merged[merged[:, _DRAW].argpartition(QUANTILE_SAMPLE)[:QUANTILE_SAMPLE]]


def _quantile_bounds(id_mapper: IdMapper, values: np.ndarray) -> np.ndarray:
    if id_mapper.fitted_state is not None:
        return id_mapper.fitted_state
    if not len(values):
        return np.zeros(0)
    assert id_mapper.config.quantiles
    levels = np.arange(1, id_mapper.config.quantiles) / id_mapper.config.quantiles
    return np.unique(np.quantile(values, levels, method="higher"))


def _vocabulary_keys(id_mapper: IdMapper, leader: pa.Table, followers: pa.Table | None) -> np.ndarray:
    """The keys from row 1 on: those known before, the leading field's, and then those that only followers have.

    Whether an id of the leading field has a row thus depends on that field's counts alone.
    """
    config = id_mapper.config
    vocabulary = id_mapper.vocabulary.extended(_frequent_keys(leader, config.min_count))
    if followers is not None:
        keys = _frequent_keys(followers, config.min_count)
        vocabulary = vocabulary.extended(keys[~IdVocabulary(leader[ID].to_numpy()).contains(keys)])
    return vocabulary.ids[: config.rows - 1] if config.rows else vocabulary.ids


def _frequent_keys(counts: pa.Table, min_count: int) -> np.ndarray:
    """The keys that occur at least `min_count` times: the most frequent first, and equally frequent ones by value."""
    occurrences = counts[COUNT].to_numpy()
    frequent = np.flatnonzero(occurrences >= min_count)
    return counts[ID].to_numpy()[frequent[np.argsort(-occurrences[frequent], kind="stable")]]
