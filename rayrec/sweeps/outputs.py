"""What a finished sweep leaves: best.yaml, the best model, trials.csv, report.html and result.json."""

import json
from collections import Counter
from typing import Any

import pyarrow as pa

from rayrec.checkpoints.run_folder import find_model
from rayrec.checkpoints.snapshot import Snapshot
from rayrec.checkpoints.stored_format import FORMAT_VERSION
from rayrec.config.loading import to_yaml
from rayrec.data.preparation import run_here
from rayrec.errors import UserError
from rayrec.inference.evaluate import evaluate_files
from rayrec.inference.model import Model
from rayrec.inference.output import Output
from rayrec.runtime.process import computing
from rayrec.sweeps.preparing import prepare_in_sweep
from rayrec.sweeps.report import sweep_report
from rayrec.sweeps.reruns import summarize_reruns
from rayrec.sweeps.sweep import Sweep
from rayrec.sweeps.trial import Trial
from rayrec.sweeps.trial_table import short_reason
from rayrec.training.plan import Plan
from rayrec.training.profiling import profile_of_run, why_no_profile
from rayrec.training.status import say


def write_outputs(sweep: Sweep, seconds: float) -> dict[str, Any]:
    """Write the outputs of a sweep that took `seconds`, and return the content of its result.json."""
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
    reruns = summarize_reruns(sweep)
    result = {
        "format": FORMAT_VERSION,
        "metric": sweep.metric,
        "metrics": best.metrics,
        "steps": best.steps,
        "best": {"trial": best.name, "values": sweep.space.base_values() | best.values},
        "start": sweep.baseline_metrics(),
        "trials": dict(Counter(trial.status for trial in sweep.finished())),
        "reruns": reruns,
        "timings": {"total": round(seconds, 3)},
        "run_dir": str(root),
    }
    if sweep.base.data.test:
        result["test_metrics"] = evaluate_files(model, sweep.base.data.test, model.config.data)["metrics"]
    (root / "report.html").write(sweep_report(sweep, reruns))
    (root / "result.json").write_json(result)
    return result


def _export_model(sweep: Sweep, best: Trial) -> Snapshot:
    """Copy the winner's model to the sweep's model/, with the profile that trials are spared."""
    model = find_model(sweep.folder_of(best))
    model.check_weights(0, 1)  # before an earlier winner's model is replaced
    model.copy_weights(sweep.folder.model, profile=_profile_of(model, sweep))
    return model


def _profile_of(model: Snapshot, sweep: Sweep) -> bytes | None:
    try:
        plan = prepare_in_sweep(Plan.of(model.config), run_here, sweep.root)  # which finds the trial's work done
    except (UserError, OSError) as error:
        say(why_no_profile(error))
        return None
    with computing():
        return profile_of_run(plan, Model(model).network, say)


def _trials_table(sweep: Sweep) -> pa.Table:
    """The content of trials.csv."""
    trials = sorted(sweep.trials.values(), key=lambda trial: (trial.number, trial.name))
    columns: dict[str, list[Any]] = {
        "trial": [trial.name for trial in trials],
        "status": [trial.status for trial in trials],
    }
    for metric in dict.fromkeys(name for trial in trials for name in trial.metrics):
        columns[metric] = [trial.metrics.get(metric) for trial in trials]
    searched = [sweep.searched_values(trial) for trial in trials]
    for key in sweep.tune.space:
        columns[key] = [values[key] if isinstance(values[key], str) else json.dumps(values[key]) for values in searched]
    for name in ("rerun_seed", "steps", "seconds", "reason"):
        columns[name] = [getattr(trial, name) for trial in trials]
    return pa.table(columns)
