"""One pass over the training rows for the vocabularies and the quantile bounds of a click model."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from rayrec.data.blocks import encode_chunk
from rayrec.data.features import cells
from rayrec.data.features.click import ClickEncoder
from rayrec.data.features.fields import Numbering
from rayrec.data.preparing import Learned, Run
from rayrec.data.rejects import Rejects
from rayrec.data.rows import BadRow
from rayrec.data.source import Source, SplitGroup

QUANTILE_SAMPLE = 200_000

_Tally = tuple[np.ndarray, np.ndarray]
"""For a vocabulary, keys and their counts. For quantiles, values and random lots: the lowest lots are the sample."""


def learn(sources: Iterable[Source], numberings: Iterable[Numbering], rejects: Rejects, run: Run) -> Learned:
    """What a numbering has learned before keeps its rows."""
    by_owner = {each.owner: each for each in numberings if each.must_learn}
    held: dict[str, list[_Tally]] = {owner: [] for owner in by_owner}
    for tallies, bad_rows in run([partial(_tally, group) for each in sources for group in each.groups(0)]):
        rejects.add(bad_rows)
        for owner, tally in tallies.items():
            parts = held[owner]
            parts.append(tally)
            if sum(len(part[0]) for part in parts) > 2 * len(parts[0][0]):  # so that merging stays n log n
                held[owner] = [_merged(by_owner[owner], parts)]
    return {owner: _conclude(each, *_merged(each, held[owner])) for owner, each in by_owner.items()}


def _tally(group: SplitGroup) -> Iterator[tuple[dict[str, _Tally], list[BadRow]]]:
    encoder = group.encoder
    assert isinstance(encoder, ClickEncoder)
    fields = [field for field in encoder.fields.all if field.numbering.must_learn]
    for split in group.splits:
        for number, chunk in enumerate(split.reader.chunks(split.number)):
            encoded = encode_chunk(chunk, split.reader.name, encoder)
            parts: dict[Numbering, list[_Tally]] = {}
            place = (split.input, split.number, number)
            table = encoded.table.filter(pa.array(group.selection.on_its_side(encoded.rows, place)))
            named, random = encoder.column_map.apply(table)[0], np.random.default_rng(place)
            for field in fields:
                values, numbering = named[field.column], field.numbering
                if field.config.holds != "one":
                    values = encoder.listed_values(field, named)
                if numbering.config.quantiles:
                    numbers = cells.numbers(values, field.column)[0]
                    tally = numbers[~np.isnan(numbers)], random.random((~np.isnan(numbers)).sum())
                else:
                    tally = numbering.keys(values, field.column), np.ones(len(values))
                parts.setdefault(numbering, []).append(tally)
            yield {each.owner: _merged(each, own) for each, own in parts.items()}, encoded.bad_rows


def _merged(numbering: Numbering, tallies: list[_Tally]) -> _Tally:
    values, amounts = (np.concatenate(arrays) for arrays in zip(*tallies, strict=True))
    if numbering.config.quantiles:
        drawn = amounts.argpartition(QUANTILE_SAMPLE)[:QUANTILE_SAMPLE] if len(values) > QUANTILE_SAMPLE else ...
        return values[drawn], amounts[drawn]
    keys, places = np.unique(values, return_inverse=True)
    return keys, np.bincount(places, amounts)


def _conclude(numbering: Numbering, values: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    config, before = numbering.config, numbering.learned
    if config.quantiles:
        if before is not None:
            return before
        shares = np.arange(1, config.quantiles) / config.quantiles
        return np.unique(np.quantile(values, shares, method="higher")) if len(values) else values
    before = values[:0] if before is None else before
    new = np.flatnonzero((amounts >= config.min_count) & ~np.isin(values, before))
    keys = np.concatenate([before, values[new[np.argsort(-amounts[new], kind="stable")]]])
    return keys[: config.rows - 1] if config.rows else keys
