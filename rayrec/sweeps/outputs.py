"""What a finished sweep leaves: best.yaml, the best model, trials.csv, report.html and result.json."""

import json
import statistics
from collections import Counter
from typing import Any

import pyarrow as pa

from rayrec.checkpoints.run_folder import find_model
from rayrec.checkpoints.snapshot import Snapshot
from rayrec.checkpoints.stored_format import FORMAT_VERSION
from rayrec.config.loading import to_yaml
from rayrec.errors import UserError
from rayrec.inference.evaluate import evaluate_files
from rayrec.inference.output import Output
from rayrec.reports.charts import Axis, Chart, Series
from rayrec.reports.page import Section, as_text, render
from rayrec.sweeps.board import in_order, short_reason, table_rows, values_of
from rayrec.sweeps.sweep import Sweep
from rayrec.sweeps.trial import Trial

# Student's t for a two-sided 95% interval, by degrees of freedom; the last serves, cautiously, for more.
_T_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26, 2.23)


def write_outputs(sweep: Sweep, seconds: float) -> dict[str, Any]:
    root = sweep.root
    Output(str(root / "trials.csv"), []).write([_trials_table(sweep)])
    if not sweep.ranking():
        raise UserError(
            f"No trial completed; see {root / 'trials.csv'}. The first: {short_reason(sweep.trials['000'])}"
        )
    best = sweep.ranking()[0]
    model = sweep.exported_model(best) or _export_model(sweep, best)
    settings = sweep.config_of(best).as_dict()
    del settings["run"]["dir"]
    (root / "best.yaml").write(to_yaml(settings).encode())
    result = {
        "format": FORMAT_VERSION,
        "metric": sweep.metric,
        "metrics": best.metrics,
        "steps": best.steps,
        "best": {"trial": best.name, "values": sweep.space.own_values() | best.values},
        "start": sweep.trials["000"].metrics if sweep.trials["000"].status == "completed" else None,
        "trials": dict(Counter(trial.status for trial in sweep.finished())),
        "reruns": _reruns(sweep),
        "timings": {"total": round(seconds, 3)},
        "run_dir": str(root),
    }
    if sweep.base.data.test:
        result["test_metrics"] = evaluate_files(model, sweep.base.data.test, model.config.data)["metrics"]
    (root / "report.html").write(_report(sweep, best, result))
    (root / "result.json").write_json(result)
    return result


def _export_model(sweep: Sweep, best: Trial) -> Snapshot:
    model = find_model(sweep.folder_of(best))
    model.check_weights(0, 1)  # before an earlier winner's model is replaced
    model.copy_weights(sweep.folder.model)
    return model


def _trials_table(sweep: Sweep) -> pa.Table:
    trials = sorted(sweep.trials.values(), key=lambda trial: (trial.number, trial.name))
    columns: dict[str, list[Any]] = {name: [getattr(each, name) for each in trials] for name in ("name", "status")}
    for metric in dict.fromkeys(name for trial in trials for name in trial.metrics):
        columns[metric] = [trial.metrics.get(metric) for trial in trials]
    for key, values in zip(
        sweep.tune.space, zip(*(values_of(sweep, each) for each in trials), strict=True), strict=True
    ):
        columns[key] = [value if isinstance(value, str) else json.dumps(value) for value in values]
    columns |= {name: [getattr(each, name) for each in trials] for name in ("rerun_seed", "steps", "seconds", "reason")}
    return pa.table({"trial": columns.pop("name")} | columns)


def _reruns(sweep: Sweep) -> dict[str, Any] | None:
    """Each of the top trials on fresh seeds, and whether the winner's lead holds there."""
    by_seed: dict[str, dict[int, float]] = {}
    for top in sweep.ranking()[: sweep.tune.rerun_top]:
        again = [each for each in sweep.trials.values() if each.number == top.number and each.status == "completed"]
        by_seed[top.name] = {each.rerun_seed: each.metrics[sweep.metric] or 0 for each in again if each.rerun_seed}
    by_seed = {name: scores for name, scores in by_seed.items() if len(scores) > 1}
    if not by_seed:
        return None
    trials = {
        name: {
            "mean": statistics.mean(scores.values()),
            "stdev": statistics.stdev(scores.values()),
            "seeds": len(scores),
        }
        for name, scores in by_seed.items()
    }
    winner = sweep.ranking()[0].name
    rivals = [name for name in by_seed if name != winner]
    if winner not in by_seed:
        verdict = f"Trial {winner} did not complete on fresh seeds."
    elif not rivals:
        verdict = f"Only trial {winner} was rerun, so there is nothing to compare it with."
    elif close := [name for name in rivals if not _leads(by_seed[winner], by_seed[name], sweep.sign)]:
        verdict = (
            f"On fresh seeds, trial {winner} is not clearly better than {', '.join(close)}: its lead may be noise."
        )
    else:
        verdict = f"On fresh seeds, trial {winner} stays ahead of {', '.join(rivals)} (paired 95% intervals)."
    return {"trials": trials, "verdict": verdict}


def _leads(ours: dict[int, float], theirs: dict[int, float], sign: int) -> bool:
    leads = [sign * (ours[seed] - theirs[seed]) for seed in ours.keys() & theirs.keys()]
    if len(leads) < 2:
        return False
    return (
        statistics.mean(leads)
        > _T_95[min(len(leads) - 1, len(_T_95)) - 1] * statistics.stdev(leads) / len(leads) ** 0.5
    )


def _report(sweep: Sweep, best: Trial, result: dict[str, Any]) -> bytes:
    def drawn(trial: Trial, points: list[tuple[float, float]], line: bool) -> Series:
        plain = "main" if trial.status == "completed" else "faint"
        style: Any = "best" if trial is best else "start" if trial.number == 0 else plain
        return Series(points, style, line, f"trial {trial.name}")

    def against(at: int, key: str) -> Chart:
        values: list[Any] = [values_of(sweep, trial)[at] for trial in scored]
        dimension, categories = sweep.tune.space[key], []
        if not (dimension.uniform or dimension.log_uniform or dimension.integer) or None in values:
            categories = sorted(set(map(as_text, values)), key=lambda name: (len(name), name))
            values = [categories.index(as_text(value)) for value in values]
        scores = [trial.metrics[sweep.metric] or 0 for trial in scored]
        series = [drawn(trial, [(x, y)], False) for trial, x, y in zip(scored, values, scores, strict=True)]
        log = bool(dimension.log_uniform) and not categories and min(values) > 0
        return Chart(key, Axis("", log, categories), Axis(""), series)

    # From worst to best, so that the best is drawn on top.
    scored = [
        trial for trial in reversed(in_order(sweep)) if trial.rerun_seed is None and sweep.gain(trial) is not None
    ]
    curves = [drawn(trial, [(100 * done, score) for done, score in trial.curve], True) for trial in scored]
    in_turn = [drawn(trial, [(trial.number, trial.metrics[sweep.metric] or 0)], False) for trial in scored]
    facts = {f"best {sweep.metric}": as_text(best.metrics[sweep.metric]), "best trial": best.name}
    facts |= {f"the config's own {sweep.metric}": as_text((result["start"] or {}).get(sweep.metric))}
    facts |= {status: str(count) for status, count in result["trials"].items()}
    header, *rows = table_rows(sweep, in_order(sweep))
    reruns = result["reruns"] or {"trials": {}, "verdict": ""}
    again = [
        [name, f"{each['mean']:.4f}", f"{each['stdev']:.4f}", each["seeds"]] for name, each in reruns["trials"].items()
    ]
    sections = [
        Section(
            f"Validation {sweep.metric} against each parameter",
            "Orange is the winner, green the config's own values, blue a completed trial, grey one stopped early.",
            [against(at, key) for at, key in enumerate(sweep.tune.space)],
        ),
        Section(
            "Progress",
            charts=[
                Chart("Learning curves", Axis("% of the trial"), Axis(""), curves),
                Chart("In the order tried", Axis("trial"), Axis(""), in_turn),
            ],
        ),
        Section("Fresh seeds", reruns["verdict"], table=again and [["trial", "mean", "deviation", "seeds"], *again]),
        Section("Trials", table=[[*header, ""], *([*row, short_reason(sweep.trials[row[0]])] for row in rows)]),
    ]
    subtitle = f"A {sweep.tune.search} search. Every score is on the validation rows."
    return render(sweep.root.name, subtitle, facts, sections, to_yaml(sweep.as_dict()))
