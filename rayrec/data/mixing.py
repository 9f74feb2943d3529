"""Batches drawn from several sources in fixed ratios."""

from collections.abc import Mapping
from dataclasses import replace

from rayrec.data.batches import Batch, Batcher
from rayrec.data.rows import concat_rows


def rows_due(total: int, ratios: Mapping[str, int]) -> dict[str, int]:
    """How many of the first `total` rows each source gives. No count falls as `total` grows."""
    due = {}
    rows_left = total
    ratios_left = sum(ratios.values())
    for name, ratio in sorted(ratios.items()):
        due[name] = rows_left * ratio // ratios_left
        rows_left -= due[name]
        ratios_left -= ratio
    return due


def mixed_batch(batchers: Mapping[str, Batcher], ratios: Mapping[str, int], main: str, step: int, size: int) -> Batch:
    """The batch of `step`, with `size` rows drawn from the sources by their ratios.

    The `main` source sets the epoch. If it ends within the batch, the others give fewer rows in proportion.
    """
    due_before = rows_due(step * size, ratios)
    due_after = rows_due((step + 1) * size, ratios)
    wanted = {name: due_after[name] - due_before[name] for name in ratios}
    main_batch = batchers[main].take(wanted[main])
    if len(batchers) == 1:
        return main_batch
    fraction = main_batch.size / wanted[main] if main_batch.ends_epoch and wanted[main] else 1
    parts = [main_batch]
    others_after = {}
    for name in sorted(batchers.keys() - {main}):
        parts += batchers[name].take_across_epochs(round(wanted[name] * fraction))
        others_after[name] = parts[-1].after
    return replace(
        main_batch,
        rows=concat_rows([part.rows for part in parts]),
        size=sum(part.size for part in parts),
        bad_rows=[row for part in parts for row in part.bad_rows],
        others_after=others_after,
    )
