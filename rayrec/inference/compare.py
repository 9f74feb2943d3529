"""Whether model B is better than model A, judged on the rows that both can read."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from rayrec.checkpoints.snapshot import Snapshot
from rayrec.config.loading import flatten
from rayrec.data.rows import WEIGHT, count_rows
from rayrec.data.where.syntax import all_of
from rayrec.errors import UserError
from rayrec.inference.evaluation_pass import Observed, observe_files
from rayrec.inference.gate import DecisionJson, choose_checks, decide
from rayrec.inference.runner import Runner, in_this_process
from rayrec.tasks.evaluation import GROUP, missing_group
from rayrec.tasks.jackknife import DifferenceJson, Groups

MIN_GROUPS = 5
_MAX_GROUP_SHARE = 0.2


class ComparedRows(TypedDict):
    compared: int
    rejected: int


class ComparedModel(TypedDict):
    path: str
    step: int


class DifferingSetting(TypedDict):
    a: object
    b: object


class ComparisonResult(TypedDict):
    """What `compare --json` prints, and `rayrec.compare` returns."""

    verdict: str
    metric: str
    gate: DecisionJson
    metrics: dict[str, DifferenceJson]
    weight: str | None
    rows: ComparedRows
    groups: int
    models: dict[str, ComparedModel]
    config: dict[str, DifferingSetting]


def compare_files(
    a: Snapshot,
    b: Snapshot,
    inputs: Sequence[str],
    group: str | None = None,
    metrics: Sequence[str] = (),
    run_a: Runner = in_this_process,
    run_b: Runner = in_this_process,
    weight: str | None = None,
    device: str = "auto",
) -> ComparisonResult:
    """Compare two models on `inputs`, which each reads in its own way. The `metrics` give the verdict."""
    if a.config.task != b.config.task:
        raise UserError(
            f"A is a {a.config.task} model and B is a {b.config.task} model, so they have no metric in common."
        )
    comparison = a.build_task().comparison(b.build_task())
    checks = choose_checks(metrics, a.config.metric, comparison.metrics)

    where = all_of(a.config.data.where, b.config.data.where)
    data_a, data_b = (model.config.data.model_copy(update={"where": where}) for model in (a, b))
    observed_a = observe_files(a, inputs, data_a, run_a, group, weight=weight, device=device)
    observed_b = observe_files(b, inputs, data_b, run_b, group, weight=weight, device=device)
    num_rejected = _keep_common_rows(observed_a, observed_b)
    _share(GROUP, observed_a, observed_b)
    if GROUP not in observed_a.rows:
        required = {check.metric for check in checks if check.required}
        for metric in comparison.metrics:
            if metric.needs_groups and metric.name in required:
                raise UserError(f"{metric.name} needs --group COLUMN.")
    groups = _groups(observed_a, group or "features.group")
    _check_same_weights(observed_a, observed_b)
    _share(WEIGHT, observed_a, observed_b)

    differences = comparison.differences(observed_a.rows, observed_b.rows, groups)
    decision = decide(checks, differences)
    return ComparisonResult(
        verdict=decision.verdict,
        metric=decision.metric,
        gate=decision.as_json(),
        metrics={name: difference.as_json() for name, difference in differences.items()},
        weight=observed_a.weight_column or observed_b.weight_column,
        rows=ComparedRows(compared=count_rows(observed_a.rows), rejected=num_rejected),
        groups=groups.count,
        models={
            name: ComparedModel(path=str(model.folder), step=model.state["step"])
            for name, model in (("a", a), ("b", b))
        },
        config=_config_differences(a, b),
    )


def _keep_common_rows(a: Observed, b: Observed) -> int:
    """Drop from both the rows that either model rejected, and return their number."""
    if of_one := a.skipped ^ b.skipped:  # they are grouped by now, and cannot be taken from the other model
        raise UserError(
            f"Only one of the two models can read some rows of {min(of_one)[0]}, so they would be judged on different "
            "items. To find those rows, run eval with --set data.max_bad_rows=0."
        )
    rejected = np.union1d(a.rejected, b.rejected)
    for observed in (a, b):
        if len(rejected) > len(observed.rejected):
            kept = ~np.isin(observed.origins, rejected)
            observed.rows = {name: array[kept] for name, array in observed.rows.items()}
            observed.origins = observed.origins[kept]
    if not np.array_equal(a.origins, b.origins):
        raise UserError(
            "The two models find different rows in these files. Give both the same way to read them with --set."
        )
    return len(rejected) + len(a.skipped)


def _share(name: str, a: Observed, b: Observed) -> None:
    """Give both models the array `name` of A or, if only B read it, of B."""
    array = a.rows.get(name, b.rows.get(name))
    if array is not None:
        a.rows[name] = b.rows[name] = array


def _check_same_weights(a: Observed, b: Observed) -> None:
    if WEIGHT in a.rows and WEIGHT in b.rows and not np.array_equal(a.rows[WEIGHT], b.rows[WEIGHT]):
        raise UserError(
            f"A weighs the rows by column {a.weight_column} and B by column {b.weight_column}, and these "
            "weights differ. Name the column for both with --weight, or count each row once with "
            "--set eval.weighted=false."
        )


def _groups(observed: Observed, column: str) -> Groups:
    """The groups that the jackknife leaves out: by the group column, or else the examples of each input row."""
    origins = observed.origins
    keys = observed.rows.get(GROUP)
    if keys is None:
        groups = Groups(len(origins), origins if observed.expands_rows else None)
        counted = "rows that both models can read"
    else:
        anonymous = keys == missing_group()  # each stands alone, and so counts for no metric within groups
        keys[anonymous] = origins[anonymous]
        groups = Groups(len(origins), keys)
        counted = f"values of {column}"
    if groups.count < MIN_GROUPS:
        raise UserError(f"An interval needs at least {MIN_GROUPS} {counted}, but there are {groups.count}.")
    # One huge group would make every interval so wide that a gate never closes.
    if keys is not None and (share := groups.largest / len(origins)) > max(_MAX_GROUP_SHARE, 10 / groups.count):
        raise UserError(
            f"One value of {column} has {share:.0%} of the rows, so no interval would tell the models apart. If it "
            "stands for an unknown one, leave those cells empty; or choose another --group."
        )
    return groups


def _config_differences(a: Snapshot, b: Snapshot) -> dict[str, DifferingSetting]:
    of_a, of_b = (dict(flatten(model.config.as_dict())) for model in (a, b))
    return {
        key: DifferingSetting(a=of_a.get(key), b=of_b.get(key))
        for key in of_a | of_b
        if of_a.get(key) != of_b.get(key) and key != "run.dir"
    }
