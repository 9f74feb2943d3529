"""The Python calls that look at a sample of the data: one drafts a config, the other checks one."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rayrec.api.inputs import Name, Names, as_inputs
from rayrec.errors import UserError

if TYPE_CHECKING:
    from rayrec.config.loading import ConfigSource, Overrides
    from rayrec.inspection.report import Report


class CheckFailed(UserError):
    """`check` found a reason not to start the run. Its `report` holds all that was found."""

    report: Report


def init(
    data: Names,
    label: str | Sequence[str] | None = None,
    *,
    task: str = "click",
    overrides: Overrides = (),
    out: Name | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Draft a config from a sample of `data`, as a mapping that `check` and `train` take.

    `label` is the column to predict, or a test such as `rating>=4`. With `out`, the config is also written to that
    file, with a comment on each choice; an existing file is replaced only with `force`.
    """
    from rayrec.config.drafting import draft_config

    with as_inputs(data) as names:
        draft = draft_config(names, label, task, overrides, None if out is None else os.fspath(out), force)
    for warning in draft.warnings:
        warnings.warn(warning, stacklevel=2)
    return draft.settings


def check(config: ConfigSource, overrides: Overrides = (), *, strict: bool = False) -> Report:
    """Try a config on a sample of its data, without training, and return the report that `rayrec check` prints.

    Raises CheckFailed if a run would stop or, with `strict`, if there are warnings.
    """
    from rayrec.checking.check import check_config
    from rayrec.config.loading import load_config

    report = check_config(load_config(config, overrides))
    if report.errors or (strict and report.warnings):
        failure = CheckFailed("\n".join(report.error_lines() or report.warnings))
        failure.report = report
        raise failure
    return report
