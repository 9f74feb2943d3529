"""Whether model B is better than model A, judged on the rows that both can read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from rayrec.data.features.fields import keys_of
from rayrec.data.rows import Rows, count_rows
from rayrec.errors import UserError, did_you_mean
from rayrec.inference.jackknife import Groups, paired_differences
from rayrec.inference.observing import GROUP, Observed, observe_files
from rayrec.inference.running import Runner, in_this_process
from rayrec.inference.tallies import ClickTally, SessionTally
from rayrec.tasks.click import ClickTask
from rayrec.training.config_file import flatten
from rayrec.training.snapshot import Snapshot

FEWEST_GROUPS = 5
_LARGEST_SHARE = 0.2
_DECIDING = ("auc", "logloss", "ne", "calibration", "gauc")


def compare_files(
    a: Snapshot,
    b: Snapshot,
    inputs: Sequence[str],
    group: str | None = None,
    metric: str | None = None,
    run_a: Runner = in_this_process,
    run_b: Runner = in_this_process,
) -> dict[str, Any]:
    """Each model reads the files in its own way, one after the other."""
    metric, (task_a, task_b) = metric or a.config.metric, _tasks(a, b)
    of_clicks = isinstance(task_a, ClickTask)
    labels = _common_labels(task_a, task_b) if of_clicks else {}
    known = [name + suffix for suffix in labels for name in _DECIDING] or [
        *task_a.higher_is_better,
        *task_b.higher_is_better,
    ]
    if metric not in known:
        listed = ", ".join(dict.fromkeys(known))
        raise UserError(f"{metric} cannot decide.{did_you_mean(metric, known)} Set --metric to one of {listed}.")

    first = observe_files(a, inputs, a.config.data, run_a, group)
    second = observe_files(b, inputs, b.config.data, run_b, group)
    rejected = _keep_common_rows(first, second)
    keys = first.rows.pop(GROUP, second.rows.pop(GROUP, None))
    if metric.startswith("gauc") and keys is None:
        raise UserError("gauc needs --group COLUMN.")
    groups = _groups(keys, first.origins, of_clicks, group or "features.group")

    metrics: dict[str, dict[str, Any]] = {}
    for own, other in labels.items():
        found = compare_clicks(_of_label(first.rows, own), _of_label(second.rows, other), groups, keys is not None)
        metrics |= {name + own: each for name, each in found.items()}
    if not of_clicks:
        cutoffs = list(dict.fromkeys([*task_a.features.k, *task_b.features.k]))
        of_a, of_b = (SessionTally(each.rows["rank"], cutoffs, groups) for each in (first, second))
        metrics = paired_differences(of_a, of_b, groups)
    if metrics[metric]["low"] is None:
        raise UserError(
            f"{metric} is undefined on these rows, or without one group of them, so there is no verdict. "
            "Choose another with --metric."
        )
    return {
        "verdict": metrics[metric]["verdict"],
        "metric": metric,
        "metrics": metrics,
        "rows": {"compared": count_rows(first.rows), "rejected": rejected},
        "groups": groups.count,
        "models": {name: {"path": str(of.folder), "step": of.state["step"]} for name, of in (("a", a), ("b", b))},
        "config": _config_differences(a, b),
    }


def _groups(keys: np.ndarray | None, origins: np.ndarray, one_example_a_row: bool, column: str) -> Groups:
    """One huge group would make every interval so wide that a gate never closes."""
    if keys is None:
        groups, what = Groups(len(origins), None if one_example_a_row else origins), "rows that both models can read"
    else:
        anonymous = keys == keys_of(pa.array([""]), column, 0)
        keys[anonymous] = origins[anonymous]
        groups, what = Groups(len(origins), keys), f"values of {column}"
    if groups.count < FEWEST_GROUPS:
        raise UserError(f"An interval needs at least {FEWEST_GROUPS} {what}, but there are {groups.count}.")
    if keys is not None and (share := groups.largest / len(origins)) > max(_LARGEST_SHARE, 10 / groups.count):
        raise UserError(
            f"One value of {column} has {share:.0%} of the rows, so no interval would tell the models apart. If it "
            "stands for an unknown one, leave those cells empty; or choose another --group."
        )
    return groups


def compare_clicks(a: Rows, b: Rows, groups: Groups, with_gauc: bool = False) -> dict[str, dict[str, Any]]:
    if not np.array_equal(a["label"], b["label"]):
        raise UserError("The two models have different labels on these rows, so their metrics do not compare.")
    for name, rows in (("A", a), ("B", b)):
        if not np.isfinite(rows["logit"]).all():
            raise UserError(f"Model {name} gives scores that are not numbers.")
    of_a, of_b = (ClickTally(rows["logit"], rows["label"], groups, with_gauc) for rows in (a, b))
    return paired_differences(of_a, of_b, groups)


def _tasks(a: Snapshot, b: Snapshot) -> tuple[Any, Any]:
    kind, other = a.config.task, b.config.task
    if kind != other:
        raise UserError(f"A is a {kind} model and B is a {other} model, so they have no metric in common.")
    if kind not in ("click", "session"):
        raise UserError(f"compare is for click and session models, not {kind}. Run eval on each.")
    return a.config.build_task(), b.config.build_task()


def _common_labels(a: ClickTask, b: ClickTask) -> dict[str, str]:
    """The suffix in A of each label that both predict, to its suffix in B. If no name is shared, the first of each."""
    of_a, of_b = (dict(zip(task.features.labels, task.suffixes, strict=True)) for task in (a, b))
    return {suffix: of_b[label] for label, suffix in of_a.items() if label in of_b} or {"": ""}


def _of_label(rows: Rows, suffix: str) -> Rows:
    return {name: rows[name + suffix] for name in ("logit", "label")}


def _keep_common_rows(first: Observed, second: Observed) -> int:
    """Returns the number of rows that either model rejected."""
    rejected = np.union1d(first.rejected, second.rejected)
    for observed in (first, second):
        if len(rejected) > len(observed.rejected):
            kept = ~np.isin(observed.origins, rejected)
            observed.rows = {name: array[kept] for name, array in observed.rows.items()}
            observed.origins = observed.origins[kept]
    if not np.array_equal(first.origins, second.origins):
        raise UserError(
            "The two models find different rows in these files. Give both the same way to read them with --set."
        )
    return len(rejected)


def _config_differences(a: Snapshot, b: Snapshot) -> dict[str, dict[str, Any]]:
    first, second = (dict(flatten(each.config.as_dict())) for each in (a, b))
    return {
        key: {"a": first.get(key), "b": second.get(key)}
        for key in first | second
        if first.get(key) != second.get(key) and key != "run.dir"
    }
