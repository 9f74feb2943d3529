import re

from rayrec.reports.run import run_report
from rayrec.sweeps.report import _place_on_axis

RESULT = {
    "steps": 20,
    "model_step": 20,
    "metrics": {"auc": 0.75},
    "rows": {"trained": 2000, "rejected": 0},
    "workers": 1,
    "device": "cpu",
    "resumed_from": None,
    "timings": {"training": 4.0, "phases": {"forward": 1.0, "data": 3.0, "exchange": 0.0}},
}
LOSSES = [{"step": step, "loss": 0.5, "lr": 0.1, "rows_per_second": 1000 + step} for step in (10, 20)]


def page(lines, **changes):
    return run_report("<run>", RESULT | changes, lines, {}, "a: <b>").decode()


def test_a_metric_is_charted_from_its_second_validation_on():
    validations = [{"step": 10, "auc": 0.7}, {"step": 20, "auc": 0.75}]
    once, twice = (re.findall("<figcaption>(.*)<", page(LOSSES + lines)) for lines in (validations[1:], validations))
    assert (once, twice) == (["Loss", "Rows a second", "Learning rate"], [*once, "auc"])


def test_a_metric_that_never_changes_is_not_charted():
    assert "<figcaption>auc<" not in page(LOSSES + [{"step": step, "auc": 0.75} for step in (10, 20)])


def test_a_steady_speed_is_drawn_from_zero():
    chart = page(LOSSES).split("<figcaption>")[2]
    assert re.findall(r'"end">(.*)<', chart)[0] == "0"


def test_the_time_is_split_by_phase_longest_first():
    cells = re.findall("<td>(.*?)</td>", page(LOSSES))
    assert cells == ["Waiting for data", "3.0", "75%", "Forward pass", "1.0", "25%"]
    assert "Where the time went" not in page(LOSSES, timings={"training": 4.0, "phases": {"other": 0.0}})


def test_names_and_configs_stay_text():
    assert re.findall("<run>|<b>", page(LOSSES)) == []


def test_choices_lie_on_an_axis_in_their_natural_order():
    choices = [0.01, None, 0.0005, [128, 64], 2, [512]]
    assert sorted(choices, key=_place_on_axis) == [0.0005, 0.01, 2, None, [512], [128, 64]]
