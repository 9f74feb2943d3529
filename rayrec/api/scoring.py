"""The Python calls that use a trained model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rayrec.api.inputs import Name, Names, as_inputs

if TYPE_CHECKING:
    from rayrec.config.loading import Overrides
    from rayrec.inference.compare import ComparisonResult
    from rayrec.inference.model import Model


def load(
    model: Name, device: str = "auto", *, code: Names = (), overrides: Overrides = (), mmap: bool | None = None
) -> Model:
    """Open a run folder, its `model/` or one of its checkpoints for scoring.

    `device` is `cpu`, `cuda`, or `auto` for a GPU if there is one. `code` names the files or modules of your own that
    the model needs. `mmap` says whether tables stay in their files. By default they do, where they are large and on a
    local disk.
    """
    from rayrec.inference.load import open_model
    from rayrec.inference.model import Model

    return Model(open_model(model, overrides, code), device, mmap)


def compare(
    a: Name,
    b: Name,
    data: Names,
    *,
    group: str | None = None,
    metric: str | Sequence[str] | None = None,
    weight: str | None = None,
    device: str = "auto",
    code: Names = (),
    overrides: Overrides = (),
) -> ComparisonResult:
    """Judge model `b` against `a` on the files of `data`, and return what `rayrec compare --json` prints.

    Its `verdict` is `worse` where `--gate` would stop `b`. `metric` names the metrics that give it; by default they
    are those of the ranking and of the probabilities. `weight` names a column in place of `features.weight`.
    `device` is as for `load`.
    """
    from rayrec.inference.compare import compare_files
    from rayrec.inference.load import open_model
    from rayrec.settings import as_list

    first, second = (open_model(name, overrides, code) for name in (a, b))
    metrics = list(map(str, as_list(metric or ())))
    with as_inputs(data) as names:
        return compare_files(first, second, names, group, metrics, weight=weight, device=device)
