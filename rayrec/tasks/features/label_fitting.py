"""A look at the labels of the training rows: it fits each regression's scale, and refuses a constant label.

A scale need not be exact, so a large input is only sampled. The rest is read if the sample shows just one value.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa

from rayrec.data.blocks import Encoded
from rayrec.data.columns import cells
from rayrec.data.config import DataConfig
from rayrec.data.passes import chunks_of
from rayrec.data.preparation import FittedState, RunWork
from rayrec.data.rows import WEIGHT
from rayrec.data.source import Source, SplitGroup
from rayrec.errors import UserError
from rayrec.tasks.features.encoder import ClickEncoder
from rayrec.tasks.features.label_scale import LabelScale, state_key
from rayrec.tasks.features.labels import Label, label_key

SAMPLED_SPLITS = 64
_SHOWN_CELLS = 8


@dataclass(frozen=True)
class LabelSummary:
    """The values of one label in some rows. Two summaries add up to that of all their rows."""

    weight: float = 0
    mean: float = 0
    squared_deviations: float = 0
    lowest: float = np.inf
    highest: float = -np.inf
    common_cells: Counter[str] = field(default_factory=Counter)
    """The most common cells of the column, where a test on it gave one result throughout."""

    @classmethod
    def of(cls, values: np.ndarray, weights: np.ndarray) -> "LabelSummary":
        values, weights = values[weights > 0].astype(np.float64), weights[weights > 0].astype(np.float64)
        if not len(values):
            return cls()
        mean = np.average(values, weights=weights)
        return cls(weights.sum(), mean, weights @ (values - mean) ** 2, values.min(), values.max())

    def __add__(self, other: "LabelSummary") -> "LabelSummary":
        """Chan's update, which keeps a small spread that lies far from zero."""
        if not other.weight:
            return self
        share = other.weight / (self.weight + other.weight)
        gap = other.mean - self.mean
        return LabelSummary(
            self.weight + other.weight,
            self.mean + gap * share,
            self.squared_deviations + other.squared_deviations + gap**2 * self.weight * share,
            min(self.lowest, other.lowest),
            max(self.highest, other.highest),
            Counter(dict((self.common_cells + other.common_cells).most_common(_SHOWN_CELLS))),
        )

    @property
    def varies(self) -> bool:
        return self.lowest < self.highest

    @property
    def scale(self) -> LabelScale:
        return LabelScale(self.mean, (self.squared_deviations / self.weight) ** 0.5)

    def complaint(self, label: Label) -> str:
        """The message for a label that has one value in all training rows."""
        if label.objective == "regression":
            return (
                f"features.label: {label.name} is {self.lowest:g} in every training row, so there is nothing to learn."
            )
        shown = ", ".join(repr(cell)[:60] for cell, _ in self.common_cells.most_common())
        return (
            f"features.label: {label.name} is {'true' if self.lowest else 'false'} in every training row, so there is "
            f"nothing to learn. The most common values of {label.column} are {shown}."
        )


Summaries = dict[Label, LabelSummary]


def labels_to_fit(labels: Sequence[Label]) -> list[Label]:
    """The labels that are looked at before training: regressions, and tests, whose value may be misspelt."""
    return [label for label in labels if label.comparison or label.objective == "regression"]


def check_sampling(labels: Sequence[Label], data: DataConfig) -> None:
    """Raise ValueError if negatives are to be dropped, but the first label, which tells them, is a number."""
    if labels[0].objective == "regression" and any(part.keep_negatives < 1 for part in (data, *data.sources.values())):
        raise ValueError(
            f"data.keep_negatives drops rows whose first label is false, but {labels[0].name} is a regression. "
            "data.sample keeps a share of all rows"
        )


def fit_labels(labels: Sequence[Label], sources: Sequence[Source], inherited: FittedState, run: RunWork) -> FittedState:
    """The scale of each of the `labels_to_fit`. One that is `inherited` stays, as a warm start's weights assume it."""
    keys = {label: state_key(label) for label in labels_to_fit(labels)}
    fitted_state = {key: inherited[key] for key in keys.values() if key in inherited}
    if unfitted := [label for label, key in keys.items() if key not in inherited]:
        for label, summary in _look_at(unfitted, sources, run).items():
            if summary.varies:
                fitted_state[keys[label]] = np.array(summary.scale)
            elif summary.weight:  # an input without rows is refused by whatever reads it next
                raise UserError(summary.complaint(label))
    return fitted_state


def _look_at(labels: Sequence[Label], sources: Sequence[Source], run: RunWork) -> Summaries:
    """Summarise as many rows as it takes. Which ones they are depends neither on the seed nor on the workers."""
    sampled, others = _sampled_and_other_groups(sources)
    has_only_tests = all(label.comparison for label in labels)
    if has_only_tests:  # the first chunk nearly always settles them, which spares starting tasks on a cluster
        for first in islice(_summarise_group(sampled[0]), 1):
            if all(first[label].varies for label in labels):
                return {label: first[label] for label in labels}
    totals = dict.fromkeys(labels, LabelSummary())
    for groups in (sampled, others):
        may_stop_early = has_only_tests or groups is others
        if not groups or all(total.varies for total in totals.values()):
            break
        with closing(run([partial(_summarise_group, group) for group in groups])) as of_chunks:  # type: ignore[type-var]
            for summaries in of_chunks:
                totals = {label: total + summaries[label] for label, total in totals.items()}
                if may_stop_early and all(total.varies for total in totals.values()):
                    break
    return totals


def _sampled_and_other_groups(sources: Iterable[Source]) -> tuple[list[SplitGroup], list[SplitGroup]]:
    """The reading tasks for splits from all over each source, and those for the remaining splits."""
    sampled, others = [], []
    for source in sources:
        groups = source.replace(seed=None).groups(0)
        num_splits = sum(len(group.splits) for group in groups)
        chosen = set(np.linspace(0, num_splits - 1, SAMPLED_SPLITS).round().astype(int).tolist())
        start = 0
        for group in groups:
            numbered = list(enumerate(group.splits, start))
            start += len(numbered)
            sampled.append(replace(group, splits=[split for number, split in numbered if number in chosen]))
            others.append(replace(group, splits=[split for number, split in numbered if number not in chosen]))
    return [group for group in sampled if group.splits], [group for group in others if group.splits]


def _summarise_group(group: SplitGroup) -> Iterator[Summaries]:
    """The summaries of each chunk. Bad rows are passed over, since training meets and counts them."""
    assert isinstance(group.encoder, ClickEncoder)
    for pending in chunks_of(group):
        chunk = pending.encode()
        yield summarise(chunk, group.selection.is_on_side(chunk.rows, chunk.place), group.encoder)


def summarise(chunk: Encoded, kept: np.ndarray, encoder: ClickEncoder) -> Summaries:
    """The summary of each label over the rows of a chunk that the mask `kept` marks."""
    weights = kept * chunk.rows.get(WEIGHT, 1)
    summaries = {}
    for number, label in enumerate(encoder.features.labels):
        summary = LabelSummary.of(chunk.rows[label_key(number, label)], weights)
        if label.comparison and summary.weight and not summary.varies:
            named, _ = encoder.column_map.apply(chunk.table.filter(pa.array(kept)))
            summary = replace(summary, common_cells=_common_cells(named[label.column], label.column))
        summaries[label] = summary
    return summaries


def _common_cells(column: pa.ChunkedArray, name: str) -> Counter[str]:
    values = cells.plain(column)
    texts, codes = cells.distinct_texts(values if cells.is_text(values) else values.cast(pa.string()), name)
    counts = np.bincount(codes)
    return Counter({texts[code]: int(counts[code]) for code in np.argsort(-counts, kind="stable")[:_SHOWN_CELLS]})
