"""The report of one run."""

from collections.abc import Mapping, Sequence
from typing import Any

from rayrec.reports.charts import Axis, Chart, Series
from rayrec.reports.page import Section, as_text, render


def run_report(
    name: str, result: Mapping[str, Any], lines: Sequence[Mapping[str, Any]], curves: Any, config: str
) -> bytes:
    """The report.html of a finished run.

    `lines` are those of metrics.jsonl. `curves` are the task's own for the kept model, such as a ROC curve, by title.
    """

    def over_steps(title: str, key: str, mark_kept: bool = False) -> Chart:
        points = [(line["step"], line[key]) for line in lines if line.get(key) is not None]
        kept = [point for point in points if mark_kept and point[0] == result["model_step"]]
        return Chart(title, Axis("step"), Axis(""), [Series(points), Series(kept, "best", line=False, title="kept")])

    def against_ideal(title: str, curve: Mapping[str, Any]) -> Chart:
        points = list(zip(curve["x"], curve["y"], strict=True))
        low, high = min(map(min, points)), max(map(max, points))
        if curve.get("ideal") == "zero":
            guide = [(min(curve["x"]), 0), (max(curve["x"]), 0)]
        else:
            guide = [(low, low), (high, high)]
        series = [Series(guide, "guide"), Series(points)]
        return Chart(title, Axis(curve["x_label"]), Axis(curve["y_label"]), series)

    facts = {name: as_text(value) for name, value in result["metrics"].items()}
    facts |= {f"test {name}": as_text(value) for name, value in result.get("test_metrics", {}).items()}
    facts |= {"steps": f"{result['steps']:,}", "rows trained": f"{result['rows']['trained']:,}"}
    facts |= {
        "rows rejected": f"{result['rows']['rejected']:,}",
        "training time": f"{result['timings']['training']:,.1f} s",
    }
    training = {"Loss": "loss", "Rows a second": "rows_per_second", "Learning rate": "lr"}
    sections = [
        Section("Training", charts=[over_steps(title, key) for title, key in training.items()]),
        Section(
            "Validation",
            "Orange is the kept model.",
            [over_steps(key, key, mark_kept=True) for key in result["metrics"]],
        ),
        Section(
            "The kept model on the validation rows",
            charts=[against_ideal(title, curve) for title, curve in curves.items()],
        ),
    ]
    where = f"{result['workers']} worker{'' if result['workers'] == 1 else 's'} on {result['device']}"
    return render(name, f"{where}. The model of step {result['model_step']:,} is kept.", facts, sections, config)
