"""Joining the side tables of `data.joins` to a sample, so that their columns are drafted as the rows' own are."""

from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from rayrec.data.config import OWN_ROWS, DataConfig
from rayrec.data.formats.base import find_columns, fold
from rayrec.data.joins.index import UNMATCHED
from rayrec.data.joins.names import has_column, resolve
from rayrec.data.joins.reading import SideFiles
from rayrec.data.joins.table import Description, SideTable
from rayrec.inspection.wording import percent
from rayrec.tasks.click.drafting.columns import Column

_MANY_UNMATCHED = 0.05


@dataclass
class Joined:
    """What the side tables add to a sample. Columns are named as the features must name them."""

    columns: dict[str, Column | None] = field(default_factory=dict)
    """None for a column of a type that no feature is made of."""
    keys: set[str] = field(default_factory=set)
    """The columns of the rows that the tables are joined by."""
    shadowed: set[str] = field(default_factory=set)
    """The columns of the rows whose name would be taken for that of a side table's column."""
    warnings: list[str] = field(default_factory=list)

    def spelled(self, column: Column) -> Column:
        """One of the rows' own columns, under the name by which the features find it."""
        return replace(column, name=self.own_name(column.name))

    def own_name(self, name: str) -> str:
        return f"{OWN_ROWS}.{name}" if name in self.shadowed else name


def join_side_tables(data: DataConfig, chunks: list[pa.Table]) -> Joined:
    """Look the keys of the sampled `chunks` up in each side table. It is read whole, and refused as a run would."""
    files = {name: SideFiles(name, config) for name, config in data.joins.items()}
    present = {name: side.present() for name, side in files.items()}
    own = chunks[0].column_names
    joined = Joined(shadowed=_shadowed(own, data, present))
    own_names = set(map(fold, own))
    tables_with = Counter(fold(column) for columns in present.values() for column in columns)
    for name, config in data.joins.items():
        key = own[find_columns([config.key], own, f"data.joins.{name}.key: the training data")[config.key]]
        wanted = [column for column in present[name] if fold(column) != fold(config.key_in_table)]
        description = Description(key=key, side_key=config.key_in_table, columns=dict.fromkeys(wanted, "extra"))
        table = SideTable.read(files[name], description, "canonical")
        matches = [table.match(chunk[key], key, problems=[]) for chunk in chunks]
        joined.keys.add(key)
        if (unmatched := float(np.mean(np.concatenate(matches) == UNMATCHED))) > _MANY_UNMATCHED:
            joined.warnings.append(
                f"The side table {name} has no row for the {key} of {percent(unmatched)} of the rows."
            )
        for column in wanted:
            spelled = f"{name}.{column}"
            if fold(spelled) in own_names:  # the rows have a struct of the table's name
                if has_column(own_names, column) or tables_with[fold(column)] > 1:
                    joined.warnings.append(f"The rows have {spelled} too. Rename the join to use the side table's.")
                    continue
                spelled = column
            parts = [pa.chunked_array([table.take(column, rows)]) for rows in matches]
            joined.columns[spelled] = Column.of(spelled, parts)
    return joined


def _shadowed(own: list[str], data: DataConfig, present: dict[str, list[str]]) -> set[str]:
    """Those of the rows' `own` columns that must be written `rows.NAME`. It also checks that each table has its key."""
    origins = resolve([f"{OWN_ROWS}.{name}" for name in own], data.joins, present)
    keys = {fold(config.key) for config in data.joins.values()}
    return {origin.column for origin in origins.values() if fold(origin.column) not in keys}
