"""Batches drawn from several sources in fixed ratios."""

from collections.abc import Mapping
from dataclasses import replace

from rayrec.data.batches import Batch, Batcher
from rayrec.data.rows import concat_rows


def rows_due(total: int, ratios: Mapping[str, int]) -> dict[str, int]:
    """Each source's share of the first `total` rows. No share ever falls as `total` grows, so no remainder is lost."""
    due, left = {}, sum(ratios.values())
    for name, ratio in sorted(ratios.items()):
        due[name] = total * ratio // left
        total, left = total - due[name], left - ratio
    return due


def mixed_batch(batchers: Mapping[str, Batcher], ratios: Mapping[str, int], main: str, step: int, size: int) -> Batch:
    """The main source says where the epoch is. If it ends within the batch, the others give less in proportion."""
    before, after = rows_due(step * size, ratios), rows_due((step + 1) * size, ratios)
    wanted = {name: after[name] - before[name] for name in ratios}
    lead = batchers[main].take(wanted[main])
    if len(batchers) == 1:
        return lead
    filled = lead.size / wanted[main] if lead.ends_epoch and wanted[main] else 1
    others = {
        name: each.take_on(round(wanted[name] * filled)) for name, each in sorted(batchers.items()) if name != main
    }
    parts = [lead, *(part for parts in others.values() for part in parts)]
    return replace(
        lead,
        rows=concat_rows([part.rows for part in parts]),
        size=sum(part.size for part in parts),
        bad_rows=[row for part in parts for row in part.bad_rows],
        others_after={name: parts[-1].after for name, parts in others.items()},
    )
