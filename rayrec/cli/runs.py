"""Commands that start a run."""

import json
from collections.abc import Mapping

from rayrec.api import training
from rayrec.cli.options import Address, AsJson, ConfigName, Local, Overrides
from rayrec.cli.tables import print_entry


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
    from rayrec.inspection.wording import counted

    rows = result["rows"]
    seconds = result["timings"]["total"]
    print_entry("trained", f"{counted(result['steps'], 'step')}, {counted(rows['trained'], 'row')}, {seconds:,.1f} s")
    if rows["rejected"]:
        print(f"rejected    {rows['rejected']:,} rows, listed in {result['run_dir']}/rejected.jsonl")
    _print_metrics({"validation": result["metrics"], "test": result.get("test_metrics")})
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
    from rayrec.training.summary import assignment

    counts = ", ".join(f"{count} {status}" for status, count in result["trials"].items())
    values = "  ".join(
        assignment(key, f"{value:.4g}" if isinstance(value, float) else value)
        for key, value in result["best"]["values"].items()
    )
    print_entry("trials", f"{counts}, {result['timings']['total']:,.1f} s")
    print_entry("best", f"trial {result['best']['trial']}: {values}")
    _print_metrics({"validation": result["metrics"], "untuned": result["start"], "test": result.get("test_metrics")})
    if result["reruns"]:
        print_entry("reruns", result["reruns"]["verdict"])
    print(f"config      {result['run_dir']}/best.yaml")
    print(f"report      {result['run_dir']}/report.html")


def _print_metrics(by_title: Mapping[str, Mapping[str, float | None] | None]) -> None:
    from rayrec.training.monitor import format_metrics

    for title, metrics in by_title.items():
        if metrics:
            print_entry(title, format_metrics(metrics))
