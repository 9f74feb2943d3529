"""Commands that start a run."""

import json

from rayrec.api import training
from rayrec.cli.options import Address, AsJson, ConfigName, Local, Overrides


def train(
    config: ConfigName,
    overrides: Overrides = None,
    local: Local = False,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Train a model, or resume a run.

    The model, a report and the whole config are written to the folder run.dir, which is a new one under runs/ unless
    you set it. Ctrl-C saves and stops. The same command with the same run.dir goes on from there.

    Examples:
      rayrec train demo --local
      rayrec train clicks.yaml train.epochs=2 run.dir=runs/first
    """
    result = training.train(config, overrides or [], local=local, address=address)
    if as_json:
        print(json.dumps(result))
        return
    from rayrec.training.monitor import format_metrics

    rows = result["rows"]
    seconds = result["timings"]["total"]
    print(f"trained     {result['steps']:,} steps, {rows['trained']:,} rows, {seconds:,.1f} s")
    if rows["rejected"]:
        print(f"rejected    {rows['rejected']:,} rows, listed in {result['run_dir']}/rejected.jsonl")
    for title, metrics in (("validation", result["metrics"]), ("test", result.get("test_metrics"))):
        if metrics:
            print(f"{title:<12}{format_metrics(metrics)}")
    print(f"model       {result['run_dir']} (step {result['model_step']:,})")
    print(f"report      {result['run_dir']}/report.html")


def tune(
    config: ConfigName,
    overrides: Overrides = None,
    local: Local = False,
    address: Address = None,
    as_json: AsJson = False,
) -> None:
    """Search for better settings, or resume such a sweep.

    The config's tune section says which values to try. The best settings are written to best.yaml in the folder
    run.dir, beside their model. The same command with the same run.dir goes on where it stopped.

    Examples:
      rayrec tune criteo-sweep data.train=logs/train data.valid=logs/valid
      rayrec tune sweep.yaml tune.trials=8 run.dir=runs/sweep --local
    """
    result = training.tune(config, overrides or [], local=local, address=address)
    if as_json:
        print(json.dumps(result))
        return
    from rayrec.reports.page import as_text
    from rayrec.training.monitor import format_metrics

    counts = ", ".join(f"{count} {status}" for status, count in result["trials"].items())
    values = "  ".join(f"{key}={as_text(value)}" for key, value in result["best"]["values"].items())
    print(f"trials      {counts}, {result['timings']['total']:,.1f} s")
    print(f"best        trial {result['best']['trial']}: {values}")
    for title, key in (("validation", "metrics"), ("at first", "start"), ("test", "test_metrics")):
        if result.get(key):
            print(f"{title:<12}{format_metrics(result[key])}")
    if result["reruns"]:
        print(f"reruns      {result['reruns']['verdict']}")
    print(f"config      {result['run_dir']}/best.yaml")
    print(f"report      {result['run_dir']}/report.html")
