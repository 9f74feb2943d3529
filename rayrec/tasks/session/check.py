"""A session model's part in `check`."""

from collections.abc import Mapping, Sequence

from rayrec.embeddings.spec import TableSpec
from rayrec.inspection.inputs import InputSample
from rayrec.inspection.report import Report
from rayrec.optim.row_optimizer import RowOptimizer
from rayrec.tasks.checks import TaskChecks
from rayrec.tasks.session.features.attributes import side_table_of
from rayrec.tasks.session.inputs import SessionInputs


class SessionChecks(TaskChecks):
    """Says what an item costs, since a sample cannot tell how many there are, and reads the side tables."""

    inputs: SessionInputs

    def __init__(self, inputs: SessionInputs, tables: Sequence[TableSpec], dim: int) -> None:
        super().__init__(inputs)
        self._table = tables[0] if tables else None
        self.floats_per_item = 0 if tables else dim

    def report_samples(self, samples: Mapping[str, InputSample], report: Report) -> dict[str, float]:
        if table := self._table:
            floats = table.dim + sum(RowOptimizer(table.optimizer, lazy=True).state_widths(table.dim).values())
            report.add("Items", "table", f"{4 * floats:,} bytes for each distinct item, divided among the workers")
        if joins := self.inputs.joins:
            for feature in self.inputs.features.item_features:
                side_table = side_table_of(feature, joins)
                report.add("Items", feature, f"from the {len(side_table):,} rows of the side table {side_table.name}")
        return {}
