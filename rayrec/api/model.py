"""The model that `rayrec.load` returns."""

from functools import partial
from typing import Any

from rayrec.api.frames import is_dataset
from rayrec.inference.model import Model, TableScoring


class LoadedModel(Model):
    """A trained model whose `predict` and `embed` also take a `ray.data.Dataset`, and then give a lazy one.

    Only a Dataset makes it import Ray.
    """

    def _apply(self, table: Any, scoring: TableScoring) -> Any:
        if not is_dataset(table):
            return self.score_table(table, scoring)
        from rayrec.cluster.dataset_scoring import score_dataset

        return score_dataset(self, table, partial(Model.score_table, scoring=scoring))
