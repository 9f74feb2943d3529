"""The labels, numbers and ids of the rows that `check` samples from a click model's input."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from rayrec.data.columns import cells
from rayrec.data.ids.hashing import combine_keys
from rayrec.data.ids.spelling import id_text
from rayrec.inspection.inputs import InputSample
from rayrec.tasks.click.objective import Head
from rayrec.tasks.features.columns import Named
from rayrec.tasks.features.encoder import ClickEncoder
from rayrec.tasks.features.fields import Field, keys_of


class SampledIds(NamedTuple):
    """The ids of one field. Each array has an entry for each id, of which a bag or a history has several in a row."""

    rows: np.ndarray
    keys: np.ndarray
    """What tells ids apart before they are hashed into a table. A vocabulary holds these same keys."""
    table_rows: np.ndarray
    is_missing: np.ndarray


@dataclass
class SampledRows:
    """The sampled rows of training or of validation."""

    growth: float
    """How many times as many rows the whole input has."""
    is_whole: bool
    chunks: np.ndarray
    """For each row, the number of the chunk in which it was read."""
    positives: dict[str, np.ndarray]
    """For each binary label, whether it is true."""
    numbers: dict[str, np.ndarray]
    ids: dict[str, SampledIds]

    @classmethod
    def of(cls, drawn: InputSample, heads: Sequence[Head], held_out: bool = False) -> "SampledRows":
        """The rows of a sample that are trained on or, with `held_out`, those that its hold-out takes."""
        encoder = drawn.source.encoder
        assert isinstance(encoder, ClickEncoder)
        positives, numbers, ids = defaultdict(list), defaultdict(list), defaultdict(list)
        chunk_sizes: list[int] = []
        for place, encoded in drawn.chunks:
            kept = drawn.source.selection.is_on_side(encoded.rows, place) != held_out
            named = encoder.column_map.apply(encoded.table.filter(pa.array(kept)))[0]
            for head in heads:
                if (is_positive := head.objective.positives(encoded.rows[head.label_key][kept])) is not None:
                    positives[head.label.name].append(is_positive)
            for name in encoder.features.dense.columns:
                numbers[name].append(cells.numbers(named[name], name)[0])
            rows_before = sum(chunk_sizes)
            for field in encoder.fields.all:
                in_chunk = _field_ids(field, encoder, named)
                ids[field.name].append(in_chunk._replace(rows=in_chunk.rows + rows_before))
            chunk_sizes.append(int(kept.sum()))
        return cls(
            drawn.extent.growth,
            drawn.extent.is_whole,
            np.repeat(np.arange(len(chunk_sizes)), chunk_sizes),
            {name: np.concatenate(parts) for name, parts in positives.items()},
            {name: np.concatenate(parts) for name, parts in numbers.items()},
            {name: SampledIds(*map(np.concatenate, zip(*parts, strict=True))) for name, parts in ids.items()},
        )

    def __len__(self) -> int:
        return len(self.chunks)


def _field_ids(field: Field, encoder: ClickEncoder, named: Named) -> SampledIds:
    """A field's ids in one chunk, with the keys and table rows that its own id mapper gives them."""
    if field.config.cross:
        return _cross_ids(field, encoder, named)
    id_mapper = field.id_mapper
    values = cells.plain(named[field.column])
    rows = np.arange(len(values))
    if field.config.holds != "one":
        lists = encoder.id_lists(field, named)
        rows = lists.row_numbers()[lists.is_real]
        values = lists.stored.filter(lists.is_real)
    table_rows = np.zeros(len(values), np.int64 if id_mapper.config.ids == "dynamic" else np.int32)
    if len(values):
        id_mapper.write_ids(values, field.column, table_rows)
    if id_mapper.reads_numbers:
        numbers = cells.numbers(values, field.column)[0]
        if id_mapper.config.quantiles:  # which are not fitted yet: the exponent and two bits of the fraction stand in
            table_rows = np.nan_to_num(numbers, nan=np.inf).astype(np.float32).view(np.int32) >> 21
        return SampledIds(rows, table_rows.astype(np.int64), table_rows, np.isnan(numbers))
    keys = id_mapper.keys(values, field.column)
    if id_mapper.prefix:  # such fields have one seed, and only this tells their ids apart
        keys ^= xxhash.xxh32_intdigest(id_mapper.prefix)
    is_missing = pc.binary_length(id_text(values, field.column, id_mapper.spelling)).to_numpy() == 0
    return SampledIds(rows, keys, table_rows, is_missing)


def _cross_ids(field: Field, encoder: ClickEncoder, named: Named) -> SampledIds:
    """The encoder crosses its parts' table rows. Their keys stand in here, as vocabularies are not fitted yet."""
    singles = {single.name: single for single in encoder.fields.singles}
    part_keys = [
        _field_ids(singles[name], encoder, named).keys
        if name in singles
        else keys_of(named[name], name, 0, field.id_mapper.spelling)
        for name in field.config.cross
    ]
    keys = np.empty(len(part_keys[0]), np.int64)
    combine_keys(np.array(part_keys), field.id_mapper.seed, 2**63 - 1, keys)
    return SampledIds(np.arange(len(keys)), keys, keys % field.id_mapper.num_rows, np.zeros(len(keys), bool))
