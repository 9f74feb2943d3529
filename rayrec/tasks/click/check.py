"""What a sample shows of a click model's features: missing values, collisions, unseen ids and leaks."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from rayrec.data.columns import cells
from rayrec.data.ids.hashing import combine_keys
from rayrec.data.ids.spelling import id_text
from rayrec.inspection.inputs import Drawn
from rayrec.inspection.report import Report
from rayrec.inspection.wording import listed, percent
from rayrec.tasks.click.drafting.estimates import Diversity, LeakTest, colliding_share
from rayrec.tasks.click.drafting.recipe import table_rows
from rayrec.tasks.click.features.columns import Named
from rayrec.tasks.click.features.encoder import ClickEncoder
from rayrec.tasks.click.features.fields import Field, Fields, keys_of

_MANY_COLLIDE = 0.3
_MANY_UNSEEN = 0.5
_FEATURES = "Features"


@dataclass
class Side:
    """The sampled rows of training or of validation."""

    growth: float
    is_whole: bool
    labels: dict[str, np.ndarray] = field(default_factory=dict)
    pieces: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    numbers: dict[str, np.ndarray] = field(default_factory=dict)
    ids: dict[str, np.ndarray] = field(default_factory=dict)
    """By field, [4, values]: the row, a key for the id, the id's place in the table, and whether the cell is empty."""

    @classmethod
    def of(cls, drawn: Drawn, held_out: bool = False) -> "Side":
        encoder, selection = drawn.source.encoder, drawn.source.selection
        assert isinstance(encoder, ClickEncoder)
        side, start = cls(drawn.extent.growth, drawn.extent.is_whole), 0
        parts: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)
        for number, (place, piece) in enumerate(drawn.pieces):
            kept = selection.on_its_side(piece.rows, place) != held_out
            named = encoder.column_map.apply(piece.table.filter(pa.array(kept)))[0]
            parts["pieces", ""].append(np.full(kept.sum(), number))
            for at, label in enumerate(encoder.features.labels):
                parts["labels", label.name].append(piece.rows[f"label/{label.name}" if at else "label"][kept] > 0)
            for name in encoder.features.dense.columns:
                parts["numbers", name].append(cells.numbers(named[name], name)[0])
            for each in encoder.fields.all:
                parts["ids", each.name].append(ids := _ids(each, encoder, named))
                ids[0] += start
            start += int(kept.sum())
        for (kind, name), arrays in parts.items():
            if name:
                getattr(side, kind)[name] = np.concatenate(arrays, axis=-1)
            else:
                side.pieces = np.concatenate(arrays)
        return side

    def __len__(self) -> int:
        return len(self.pieces)


def _ids(each: Field, encoder: ClickEncoder, named: Named) -> np.ndarray:
    if parts := each.config.cross:
        by_name = {other.name: other for other in encoder.fields.singles}
        own = [
            _ids(by_name[name], encoder, named)[1]
            if name in by_name
            else keys_of(named[name], name, 0, each.id_mapper.spelling)
            for name in parts
        ]
        keys = np.empty(len(own[0]), np.int64)
        combine_keys(np.array(own), each.id_mapper.seed, 2**63 - 1, keys)
        return np.array([np.arange(len(keys)), keys, keys % each.id_mapper.num_rows, np.zeros_like(keys)])
    values, id_mapper = cells.plain(named[each.column]), each.id_mapper
    rows = np.arange(len(values))
    if each.config.holds != "one":
        read = encoder.id_lists(each, named)
        rows, values = read.row_numbers()[read.is_real], read.stored.filter(read.is_real)
    places = np.zeros(len(values), np.int64 if id_mapper.config.ids == "dynamic" else np.int32)
    if len(values):
        id_mapper.write_ids(values, each.column, places)
    if not id_mapper.reads_numbers:
        keys = keys_of(values, each.column, xxhash.xxh64_intdigest(id_mapper.owner.encode()), id_mapper.spelling)
        is_missing = pc.binary_length(id_text(values, each.column, id_mapper.spelling)).to_numpy() == 0
        return np.array([rows, keys, places, is_missing])
    numbers = cells.numbers(values, each.column)[0]
    if id_mapper.config.quantiles:  # which are not learned yet: two bits of the fraction stand in for them
        places = np.nan_to_num(numbers, nan=np.inf).astype(np.float32).view(np.int32) >> 21
    return np.array([rows, places, places, np.isnan(numbers)])


def report_features(
    fields: Fields, training: dict[str, Side], validation: dict[str, Side], report: Report
) -> dict[str, float]:
    """Returns the distinct ids of each table, as far as the sample tells."""
    whole = all(side.is_whole for side in training.values())
    title = _FEATURES + (" (distinct, colliding and unseen are estimates for all rows)" if not whole else "")
    unseen = (f"unseen in {name}" for name in validation)
    report.add(title, "", "missing", "distinct", "table rows", "colliding", *unseen)
    sides, empty = list(training.values()), []
    for name in sides[0].numbers:
        missing = np.isnan(np.concatenate([side.numbers[name] for side in sides])).mean()
        empty += [name] * int(missing == 1)
        if missing or len(sides[0].numbers) <= 50:
            report.add(title, name, percent(missing), "")
    tables = {name: _Table([each for each in fields.all if each.table == name], sides) for name in fields.table_numbers}
    crowded, strange = {}, defaultdict[str, list[str]](list)
    for each in fields.all:
        table, kind = tables[each.table], each.id_mapper.config.ids
        missing = 1 - sum(_filled_rows(side.ids[each.name]) for side in sides) / sum(map(len, sides))
        empty += [each.name] * (missing == 1)
        if kind == "buckets":
            if each.column not in sides[0].numbers:
                report.add(title, each.name, percent(missing), "", f"{each.id_mapper.num_rows:,}", "")
            continue
        size = {"vocabulary": "learned", "dynamic": "dynamic"}.get(kind, f"{each.id_mapper.num_rows:,}")
        own = [f"{table.distinct:,.0f}", size, percent(table.colliding) if kind == "hashed" else ""]
        shares = {name: table.unseen(side.ids[each.name][1]) for name, side in validation.items()}
        about = own if each.name == each.table else ["", f"of {each.table}", ""]
        report.add(title, each.name, percent(missing), *about, *map(percent, shares.values()))
        if kind == "hashed" and table.colliding > _MANY_COLLIDE:
            crowded[each.table] = (
                f"{each.table} ({percent(table.colliding)}; {table_rows(table.distinct):,} rows suit it)"
            )
        for name, share in shares.items():
            strange[name] += [f"{each.name} ({percent(share)})"] * (share > _MANY_UNSEEN)
    if empty:
        report.warnings.append(f"Empty in every sampled training row: {listed(dict.fromkeys(empty))}.")
    if crowded:
        report.warnings.append(f"Many ids share a table row with another: {listed(crowded.values())}.")
    report.warnings += [
        f"Most ids in {name} are new to training: {listed(own)}." for name, own in strange.items() if own
    ]
    return {name: table.distinct for name, table in tables.items()}


def _filled_rows(ids: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(ids[0][ids[3] == 0])))


class _Table:
    """The ids that training puts in one table, from all its fields and sources."""

    def __init__(self, fields: list[Field], sides: list[Side]) -> None:
        id_mapper = fields[0].id_mapper
        parts = [(at, side, side.ids[each.name]) for at, side in enumerate(sides) for each in fields]
        keys, places = np.concatenate([ids[1:3] for _, _, ids in parts], axis=1)
        pieces = np.concatenate([side.pieces[ids[0]] * len(sides) + at for at, side, ids in parts])
        self.growth = sum(len(side) * side.growth for side in sides) / sum(map(len, sides))
        self.diversity = Diversity.of(keys, pieces)
        self.distinct = self.diversity.distinct(self.growth)
        self.known, first, counts = np.unique(keys, return_index=True, return_counts=True)
        self.colliding = colliding_share(self.distinct, id_mapper.num_rows)
        if all(side.is_whole for side in sides) and len(keys):
            sharers = np.unique(places[first], return_counts=True)[1]
            self.colliding = float(sharers[sharers > 1].sum() / len(first))
            if id_mapper.config.ids == "vocabulary":
                commonest = np.argsort(-counts, kind="stable")[: (counts >= id_mapper.config.min_count).sum()]
                self.known = self.known[commonest[: (id_mapper.config.rows or 2**31) - 1]]
                self.distinct = len(self.known)

    def unseen(self, keys: np.ndarray) -> float:
        share = 1 - np.isin(keys, self.known).mean() if len(keys) else 0
        return float(self.diversity.still_unseen(share, self.growth))


def report_leaks(name: str, fields: Fields, side: Side, report: Report) -> None:
    row_keys = np.zeros(len(side), np.int64)
    for rows, keys, _, _ in side.ids.values():
        np.add.at(row_keys, rows, keys)
    for at, values in enumerate(side.numbers.values()):
        row_keys += values.view(np.int64) * (2 * at + 1)
    for label, labels in side.labels.items():
        test = LeakTest(labels, row_keys)
        found = {column: test.of_numbers(values) for column, values in side.numbers.items()}
        for each in fields.all:
            rows, keys, _, _ = side.ids[each.name]
            column = each.column if each.id_mapper.reads_numbers else each.name
            found[column] = found.get(column) or test.of_ids(keys, rows)
        leaks = [f"{column} (AUC {auc:.3f})" for column, auc in found.items() if auc]
        verdict = listed(leaks) or ("none" if test.is_possible else "too few rows of one label to tell")
        report.add("Leaks", name, label, verdict)
        if leaks:
            report.warnings.append(
                f"In {name}, {label} follows from one feature alone: {listed(leaks)}. Is it known before the label is?"
            )
