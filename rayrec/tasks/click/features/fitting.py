"""One pass over the training rows for the vocabularies and the quantile bounds of a click model."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from rayrec.data.blocks import encode_chunk
from rayrec.data.columns import cells
from rayrec.data.preparation import FittedState, RunWork
from rayrec.data.rejects import Rejects
from rayrec.data.rows import BadRow
from rayrec.data.source import Source, SplitGroup
from rayrec.tasks.click.features.encoder import ClickEncoder
from rayrec.tasks.click.features.fields import IdMapper
from rayrec.tasks.click.features.table_sharing import Role, roles_in_tables

QUANTILE_SAMPLE = 200_000

_Tally = tuple[np.ndarray, np.ndarray]
"""For a vocabulary, keys and their counts. For quantiles, values and random lots: the lowest lots are the sample."""


class _Subject(NamedTuple):
    """What a tally is of. The fields that follow another's lead (see `table_sharing`) are counted apart from it."""

    owner: str
    of_followers: bool


def learn(sources: Iterable[Source], id_mappers: Iterable[IdMapper], rejects: Rejects, run: RunWork) -> FittedState:
    """What a numbering has learned before keeps its rows."""
    by_owner = {each.owner: each for each in id_mappers if each.must_learn}
    held: dict[_Subject, list[_Tally]] = {}
    for tallies, bad_rows in run([partial(_tally, group) for each in sources for group in each.groups(0)]):
        rejects.add(bad_rows)
        for subject, tally in tallies.items():
            parts = held.setdefault(subject, [])
            parts.append(tally)
            if sum(len(part[0]) for part in parts) > 2 * len(parts[0][0]):  # so that merging stays n log n
                held[subject] = [_merged(by_owner[subject.owner], parts)]

    fitted_state = {}
    for owner, id_mapper in by_owner.items():
        own = _merged(id_mapper, held[_Subject(owner, of_followers=False)])
        if id_mapper.config.quantiles:
            fitted_state[owner] = _quantile_bounds(id_mapper, own[0])
        else:
            followers = held.get(_Subject(owner, of_followers=True))
            fitted_state[owner] = _vocabulary(id_mapper, own, _merged(id_mapper, followers) if followers else None)
    return fitted_state


def _tally(group: SplitGroup) -> Iterator[tuple[dict[_Subject, _Tally], list[BadRow]]]:
    encoder = group.encoder
    assert isinstance(encoder, ClickEncoder)
    fields = [field for field in encoder.fields.all if field.id_mapper.must_learn]
    id_mappers = {field.id_mapper.owner: field.id_mapper for field in fields}
    sharing = roles_in_tables(encoder.fields)
    for split in group.splits:
        for number, chunk in enumerate(split.reader.chunks(split.number)):
            encoded = encode_chunk(chunk, split.reader.name, encoder)
            parts: dict[_Subject, list[_Tally]] = {}
            place = (split.input, split.number, number)
            table = encoded.table.filter(pa.array(group.selection.on_its_side(encoded.rows, place)))
            named, random = encoder.column_map.apply(table)[0], np.random.default_rng(place)
            for field in fields:
                values, id_mapper = named[field.column], field.id_mapper
                if field.config.holds != "one":
                    values = encoder.listed_values(field, named)
                if id_mapper.config.quantiles:
                    numbers = cells.numbers(values, field.column)[0]
                    tally = numbers[~np.isnan(numbers)], random.random((~np.isnan(numbers)).sum())
                else:
                    tally = id_mapper.keys(values, field.column), np.ones(len(values))
                counted_apart = sharing[field.name] == Role.FOLLOWER and not id_mapper.config.quantiles
                parts.setdefault(_Subject(id_mapper.owner, counted_apart), []).append(tally)
            yield {each: _merged(id_mappers[each.owner], own) for each, own in parts.items()}, encoded.bad_rows


def _merged(id_mapper: IdMapper, tallies: list[_Tally]) -> _Tally:
    values, amounts = (np.concatenate(arrays) for arrays in zip(*tallies, strict=True))
    if id_mapper.config.quantiles:
        drawn = amounts.argpartition(QUANTILE_SAMPLE)[:QUANTILE_SAMPLE] if len(values) > QUANTILE_SAMPLE else ...
        return values[drawn], amounts[drawn]
    keys, places = np.unique(values, return_inverse=True)
    return keys, np.bincount(places, amounts)


def _quantile_bounds(id_mapper: IdMapper, values: np.ndarray) -> np.ndarray:
    if id_mapper.fitted_state is not None:
        return id_mapper.fitted_state
    assert id_mapper.config.quantiles
    shares = np.arange(1, id_mapper.config.quantiles) / id_mapper.config.quantiles
    return np.unique(np.quantile(values, shares, method="higher")) if len(values) else values


def _vocabulary(id_mapper: IdMapper, leader: _Tally, followers: _Tally | None) -> np.ndarray:
    """The keys from row 1 on: those known before, the leading field's, and then those that only followers have.

    Whether an id of the leading field has a row thus depends on that field's counts alone.
    """
    config = id_mapper.config
    keys = leader[0][:0] if id_mapper.fitted_state is None else id_mapper.fitted_state
    keys = np.concatenate([keys, _frequent_keys(leader, config.min_count, left_out=keys)])
    if followers is not None:
        decided = np.concatenate([keys, leader[0]])
        keys = np.concatenate([keys, _frequent_keys(followers, config.min_count, left_out=decided)])
    return keys[: config.rows - 1] if config.rows else keys


def _frequent_keys(tally: _Tally, min_count: int, left_out: np.ndarray) -> np.ndarray:
    """The most frequent first."""
    keys, counts = tally
    chosen = np.flatnonzero((counts >= min_count) & ~np.isin(keys, left_out))
    return keys[chosen[np.argsort(-counts[chosen], kind="stable")]]
