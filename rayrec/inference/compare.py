"""Whether model B is better than model A, judged on the rows that both can read."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.config.loading import flatten
from rayrec.data.rows import Rows, count_rows
from rayrec.errors import UserError
from rayrec.inference.evaluation_pass import GROUP, Observed, observe_files
from rayrec.inference.gate import choose_checks, decide
from rayrec.inference.runner import Runner, in_this_process
from rayrec.tasks.click.comparison import ClickTally, SessionTally
from rayrec.tasks.click.metrics import CLICK_METRICS, Weights, missing_group
from rayrec.tasks.click.task import ClickTask
from rayrec.tasks.jackknife import Difference, Groups, paired_differences

FEWEST_GROUPS = 5
_LARGEST_SHARE = 0.2


def compare_files(
    a: Snapshot,
    b: Snapshot,
    inputs: Sequence[str],
    group: str | None = None,
    metrics: Sequence[str] = (),
    run_a: Runner = in_this_process,
    run_b: Runner = in_this_process,
    weight: str | None = None,
) -> dict[str, Any]:
    """Each model reads the files in its own way, one after the other. The `metrics` give the verdict."""
    task_a, task_b = _tasks(a, b)
    of_clicks = isinstance(task_a, ClickTask)
    if of_clicks:
        labels = _common_labels(task_a, task_b)
        known = [name + suffix for suffix in labels for name in (*CLICK_METRICS, "gauc")]
    else:
        known = list({**task_a.higher_is_better, **task_b.higher_is_better})
    checks = choose_checks(metrics, a.config.metric, known)

    first = observe_files(a, inputs, a.config.data, run_a, group, weight=weight)
    second = observe_files(b, inputs, b.config.data, run_b, group, weight=weight)
    rejected = _keep_common_rows(first, second)
    keys = first.rows.pop(GROUP, second.rows.pop(GROUP, None))
    if keys is None and any(check.required and check.metric.startswith("gauc") for check in checks):
        raise UserError("gauc needs --group COLUMN.")
    groups = _groups(keys, first.origins, of_clicks, group or "features.group")

    differences: dict[str, Difference] = {}
    if of_clicks:
        weights = _common_weights(first, second)
        for own, other in labels.items():
            rows_a, rows_b = _of_label(first.rows, own), _of_label(second.rows, other)
            found = compare_clicks(rows_a, rows_b, groups, keys is not None, weights)
            differences |= {name + own: each for name, each in found.items()}
    else:
        cutoffs = list(dict.fromkeys([*task_a.features.k, *task_b.features.k]))
        of_a, of_b = (SessionTally(each.rows["rank"], cutoffs, groups) for each in (first, second))
        differences = paired_differences(of_a, of_b, groups)
    decision = decide(checks, differences)
    return {
        "verdict": decision.verdict,
        "metric": decision.metric,
        "gate": decision.as_json(),
        "metrics": {name: each.as_json() for name, each in differences.items()},
        "weight": first.weight_column or second.weight_column,
        "rows": {"compared": count_rows(first.rows), "rejected": rejected},
        "groups": groups.count,
        "models": {name: {"path": str(of.folder), "step": of.state["step"]} for name, of in (("a", a), ("b", b))},
        "config": _config_differences(a, b),
    }


def _common_weights(first: Observed, second: Observed) -> Weights:
    """The weights by which both models are judged: those that either of them found in the files."""
    of_a, of_b = first.rows.get("weight"), second.rows.get("weight")
    if of_a is not None and of_b is not None and not np.array_equal(of_a, of_b):
        raise UserError(
            f"A weighs the rows by column {first.weight_column} and B by column {second.weight_column}, and these "
            "weights differ. Name the column for both with --weight, or count each row once with "
            "--set eval.weighted=false."
        )
    return of_b if of_a is None else of_a


def _groups(keys: np.ndarray | None, origins: np.ndarray, one_example_a_row: bool, column: str) -> Groups:
    """One huge group would make every interval so wide that a gate never closes."""
    if keys is None:
        groups, what = Groups(len(origins), None if one_example_a_row else origins), "rows that both models can read"
    else:
        anonymous = keys == missing_group()  # each stands alone, and so counts for no gauc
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


def compare_clicks(
    a: Rows, b: Rows, groups: Groups, with_gauc: bool = False, weights: Weights = None
) -> dict[str, Difference]:
    if not np.array_equal(a["label"], b["label"]):
        raise UserError("The two models have different labels on these rows, so their metrics do not compare.")
    for name, rows in (("A", a), ("B", b)):
        if not np.isfinite(rows["logit"]).all():
            raise UserError(f"Model {name} gives scores that are not numbers.")
    of_a, of_b = (ClickTally(rows["logit"], rows["label"], weights, groups, with_gauc) for rows in (a, b))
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
