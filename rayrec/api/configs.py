"""The Python calls that look at a sample of the data: one drafts a config, the other checks one."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rayrec.api.inputs import Data, Name, as_config, as_inputs, with_frames_stored
from rayrec.errors import UserError

if TYPE_CHECKING:
    from rayrec.config.loading import ConfigSource, Overrides
    from rayrec.inspection.report import Report


class CheckFailed(UserError):
    """`check` found a reason not to start the run. Its `report` holds all that was found."""

    report: Report


def init(
    data: Data,
    label: str | Sequence[str] | None = None,
    *,
    task: str = "click",
    overrides: Overrides = (),
    out: Name | None = None,
    force: bool = False,
) -> dict[str, Any]:
    """Draft a config from a sample of `data`, as a mapping that `check` and `train` take.

    `label` is the column to predict, or a test such as `rating>=4`. With `out`, the config is also written to that
    file, with a comment on each choice; an existing file is replaced only with `force`. A frame stays in the
    mapping, and is null in the file.
    """
    from rayrec.api.frames import is_frame
    from rayrec.config.drafting import draft_config
    from rayrec.config.loading import flatten, merge, read_settings
    from rayrec.inspection.wording import as_yaml
    from rayrec.settings import as_list
    from rayrec.storage import Location

    given = dict(flatten(read_settings({}, overrides)))
    with as_inputs(data) as names, with_frames_stored(given) as stored:
        draft = draft_config(names, label, task, stored, None if out is None else os.fspath(out), force)
    for warning in draft.warnings:
        warnings.warn(warning, stacklevel=2)

    # The draft names the copies of the frames, which are gone by now.
    originals = {"data.train": data} | given
    with_frames = {key: value for key, value in originals.items() if any(map(is_frame, as_list(value)))}
    if out is not None and with_frames:
        text = draft.text
        for key in with_frames:
            copies = list(as_list(names if key == "data.train" else stored[key]))
            text = text.replace(as_yaml(copies), "null").replace(as_yaml(copies[0]), "null")
        Location.of(out).write(text.encode())
    return merge(draft.settings, with_frames)


def check(config: ConfigSource, overrides: Overrides = (), *, strict: bool = False) -> Report:
    """Try a config on a sample of its data, without training, and return the report that `rayrec check` prints.

    Raises CheckFailed if a run would stop or, with `strict`, if there are warnings.
    """
    from rayrec.checking.check import check_config
    from rayrec.config.loading import validate

    with as_config(config, overrides) as settings:
        report = check_config(validate(settings))
    if report.errors or (strict and report.warnings):
        failure = CheckFailed("\n".join(report.error_lines() or report.warnings))
        failure.report = report
        raise failure
    return report
