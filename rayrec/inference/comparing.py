"""Whether model B is better than model A, judged on the rows that both can read."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rayrec.data.rows import Rows, count_rows
from rayrec.errors import UserError, did_you_mean
from rayrec.inference.files import Runner, in_this_process
from rayrec.inference.jackknife import Groups, paired_differences
from rayrec.inference.observing import GROUP, Observed, observe_files
from rayrec.inference.tallies import ClickTally, SessionTally
from rayrec.training.config_file import flatten
from rayrec.training.snapshot import Snapshot

FEWEST_GROUPS = 5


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
    configs, metric = (a.config, b.config), metric or a.config.metric
    kind = configs[0].task
    if kind != configs[1].task:
        raise UserError(f"A is a {kind} model and B is a {configs[1].task} model, so they have no metric in common.")
    if kind not in ("click", "session"):
        raise UserError(f"compare is for click and session models, not {kind}. Run eval on each.")
    known = [*a.build_task().higher_is_better, *b.build_task().higher_is_better, *["gauc"] * (kind == "click")]
    if metric not in known:
        raise UserError(f"--metric {metric} is none of {', '.join(dict.fromkeys(known))}.{did_you_mean(metric, known)}")

    first, second = (
        observe_files(a, inputs, configs[0].data, run_a, group),
        observe_files(b, inputs, configs[1].data, run_b),
    )
    rejected = _keep_common_rows(first, second)
    keys = first.rows.pop(GROUP, second.rows.pop(GROUP, None))
    if metric == "gauc" and keys is None:
        raise UserError("gauc needs --group COLUMN.")
    groups = Groups(len(first.origins), first.origins if keys is None and kind == "session" else keys)
    if groups.count < FEWEST_GROUPS:
        what = f"values of {group}" if group else "rows that both models can read"
        raise UserError(f"An interval needs at least {FEWEST_GROUPS} {what}, but there are {groups.count}.")

    if kind == "click":
        metrics = compare_clicks(first.rows, second.rows, groups, with_gauc=keys is not None)
    else:
        cutoffs = list(dict.fromkeys(k for config in configs for k in config.as_dict()["features"]["k"]))
        of_a, of_b = (SessionTally(each.rows["rank"], cutoffs, groups) for each in (first, second))
        metrics = paired_differences(of_a, of_b, groups)
    if metrics.get(metric, {}).get("difference") is None:
        raise UserError(f"{metric} is undefined on these rows, so there is no verdict. Choose another with --metric.")
    return {
        "verdict": metrics[metric]["verdict"],
        "metric": metric,
        "metrics": metrics,
        "rows": {"compared": count_rows(first.rows), "rejected": rejected},
        "groups": groups.count,
        "models": {name: {"path": str(of.folder), "step": of.state["step"]} for name, of in (("a", a), ("b", b))},
        "config": _config_differences(a, b),
    }


def compare_clicks(a: Rows, b: Rows, groups: Groups, with_gauc: bool = False) -> dict[str, dict[str, Any]]:
    if not np.array_equal(a["label"], b["label"]):
        raise UserError("The two models have different labels on these rows, so their metrics do not compare.")
    for name, rows in (("A", a), ("B", b)):
        if not np.isfinite(rows["logit"]).all():
            raise UserError(f"Model {name} gives scores that are not numbers.")
    of_a, of_b = (ClickTally(rows["logit"], rows["label"], groups, with_gauc) for rows in (a, b))
    return paired_differences(of_a, of_b, groups)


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
