"""Comparing two click models, label by label."""

from collections.abc import Sequence

import numpy as np

from rayrec.data.rows import Rows
from rayrec.errors import UserError
from rayrec.tasks.click import own_code
from rayrec.tasks.click.objective import Head, Objective, Outcomes
from rayrec.tasks.comparison import ComparedMetric, Comparison
from rayrec.tasks.jackknife import Difference, Groups, block_differences


class ClickComparison(Comparison):
    """Compares the labels that both models predict or, if they share no name, the first of each."""

    def __init__(self, heads_a: Sequence[Head], heads_b: Sequence[Head], own_metrics: Sequence[str] = ()) -> None:
        """`own_metrics` are those of the user's that either model names. Each is measured on both."""
        self._own_metrics = own_metrics
        by_label = {head.label: head for head in heads_b}
        shared = [(head, by_label[head.label]) for head in heads_a if head.label in by_label]
        self._pairs = shared or [(heads_a[0], heads_b[0])]
        self.metrics = []
        for a, b in self._pairs:
            if type(a.objective) is not type(b.objective):
                raise UserError(f"A and B have different objectives for {a.label.name}, so no metric in common.")
            self.metrics += [metric._replace(name=metric.name + a.suffix) for metric in a.objective.compared_metrics]
            own = own_code.metric_directions(own_metrics, a)
            self.metrics += [ComparedMetric(name + a.suffix, by_default=False) for name in own]

    def differences(self, a: Rows, b: Rows, groups: Groups) -> dict[str, Difference]:
        differences: dict[str, Difference] = {}
        for head_a, head_b in self._pairs:
            of_a, of_b = head_a.outcomes(a), head_b.outcomes(b)
            of_label = compare_outcomes(head_a.objective, of_a, of_b, groups)
            of_label |= self._own_differences(head_a, of_a, of_b, groups)
            differences |= {name + head_a.suffix: difference for name, difference in of_label.items()}
        return differences

    def _own_differences(self, head: Head, a: Outcomes, b: Outcomes, groups: Groups) -> dict[str, Difference]:
        directions = own_code.metric_directions(self._own_metrics, head)

        def measure(outcomes: Outcomes, rows: np.ndarray) -> dict[str, float | None]:
            taken = Outcomes._make(None if array is None else array[rows] for array in outcomes)
            return {name: own_code.measure(name, head, taken) for name in directions}

        if not directions:
            return {}
        return block_differences(lambda rows: (measure(a, rows), measure(b, rows)), directions, groups)


def compare_outcomes(objective: Objective, a: Outcomes, b: Outcomes, groups: Groups) -> dict[str, Difference]:
    """How B differs from A in each metric of one label."""
    if not np.array_equal(a.labels, b.labels):
        raise UserError("The two models have different labels on these rows, so their metrics do not compare.")
    for name, outcomes in (("A", a), ("B", b)):
        if not np.isfinite(outcomes.outputs).all():
            raise UserError(f"Model {name} gives scores that are not numbers.")
    return objective.differences(a, b, groups)
