"""The report of one run."""

from collections.abc import Mapping, Sequence
from typing import Any

from rayrec.reports.charts import Axis, Chart, Series
from rayrec.reports.numbers import metric_text
from rayrec.reports.page import Section, render

_PHASES = {
    "data": "Waiting for data",
    "forward": "Forward pass",
    "backward": "Backward pass",
    "exchange": "Exchanges between workers",
    "update": "Updating the weights",
    "evaluation": "Validation and test",
    "checkpoint": "Checkpoints",
}


def run_report(
    name: str, result: Mapping[str, Any], lines: Sequence[Mapping[str, Any]], curves: Any, config: str
) -> bytes:
    """The report.html of a finished run.

    `lines` are those of metrics.jsonl. `curves` are the task's own for the kept model, such as a ROC curve, by title.
    """
    facts = {name: metric_text(value) for name, value in result["metrics"].items()}
    facts |= {f"test {name}": metric_text(value) for name, value in result.get("test_metrics", {}).items()}
    facts |= {"steps": f"{result['steps']:,}", "rows trained": f"{result['rows']['trained']:,}"}
    if rejected := result["rows"]["rejected"]:
        facts["rows rejected"] = f"{rejected:,}"
    facts["training time"] = f"{result['timings']['training']:,.1f} s"
    training = [
        _over_steps("Loss", lines, "loss"),
        _over_steps("Rows a second", lines, "rows_per_second", from_zero=True),
        _over_steps("Learning rate", lines, "lr", from_zero=True),
    ]
    validation = [_over_steps(key, lines, key, kept_step=result["model_step"]) for key in result["metrics"]]
    sections = [
        Section("Training", charts=training),
        # The chart of a single value would only repeat the figure at the top.
        Section("Validation", "Orange is the kept model.", [chart for chart in validation if _is_a_curve(chart)]),
        Section(
            "The kept model on the validation rows",
            charts=[_against_ideal(title, curve) for title, curve in curves.items()],
        ),
        _time_section(result),
    ]
    return render(name, _subtitle(result), facts, sections, config)


def _subtitle(result: Mapping[str, Any]) -> str:
    workers = "1 worker" if result["workers"] == 1 else f"{result['workers']} workers"
    text = f"Trained by {workers} on {result['device']}. The model of step {result['model_step']:,} is kept"
    return f"{text}, and these are its metrics on the validation rows." if result["metrics"] else f"{text}."


def _over_steps(
    title: str, lines: Sequence[Mapping[str, Any]], key: str, kept_step: int | None = None, from_zero: bool = False
) -> Chart:
    points = [(line["step"], line[key]) for line in lines if line.get(key) is not None]
    kept = Series([point for point in points if point[0] == kept_step], "best", line=False, title="kept")
    return Chart(title, Axis("step"), Axis("", from_zero=from_zero), [Series(points), kept])


def _is_a_curve(chart: Chart) -> bool:
    """Whether the metric ever changed. That of a baseline does not."""
    return len({y for _, y in chart.series[0].points}) > 1


def _against_ideal(title: str, curve: Mapping[str, Any]) -> Chart:
    points = list(zip(curve["x"], curve["y"], strict=True))
    low, high = min(map(min, points)), max(map(max, points))
    guide = [(low, low), (high, high)]
    if curve.get("ideal") == "zero":
        guide = [(min(curve["x"]), 0), (max(curve["x"]), 0)]
    series = [Series(guide, "guide"), Series(points)]
    return Chart(title, Axis(curve["x_label"]), Axis(curve["y_label"]), series)


def _time_section(result: Mapping[str, Any]) -> Section:
    """Where the first worker spent its time, longest first."""
    phases: dict[str, float] = result["timings"]["phases"]
    total = sum(phases.values())
    rows = [
        [_PHASES.get(name, name.capitalize()), f"{seconds:,.1f}", f"{seconds / total:.0%}"]
        for name, seconds in sorted(phases.items(), key=lambda phase: -phase[1])
        if seconds
    ]
    text = "This is the time of the first worker"
    if result["resumed_from"]:
        text += f", since the run was resumed after step {result['resumed_from']:,}"
    text += "."
    if result["device"] != "cpu":
        text += " A GPU works behind the host, so use rayrec time to split a step exactly."
    return Section("Where the time went", text, table=[["phase", "seconds", "share"], *rows] if rows else [])
