"""The model that `rayrec.load` returns."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from rayrec.api.frames import is_dataset
from rayrec.inference.model import Model, Score


class LoadedModel(Model):
    """A trained model whose `predict` and `embed` also take a `ray.data.Dataset`, and then give a lazy one.

    Only a Dataset makes it import Ray.
    """

    def _apply(self, table: Any, score: Score, keep: Sequence[str], id_columns: Sequence[str] = ()) -> Any:
        if not is_dataset(table):
            return self.score_table(table, score, keep, id_columns)
        from rayrec.cluster.dataset_scoring import score_dataset

        return score_dataset(self, table, partial(Model.score_table, score=score, keep=keep, id_columns=id_columns))
