"""The model that `rayrec.load` returns."""

from typing import Any

from rayrec.api.frames import is_dataset
from rayrec.inference.kept_columns import Keep, column_names
from rayrec.inference.model import Model, checked_options


class LoadedModel(Model):
    """A trained model that scores Ray Datasets as well as rows in memory. Only a Dataset makes it import Ray."""

    def predict(self, table: Any, top_k: int | None = None, exclude_seen: bool = False, *, keep: Keep = ()) -> Any:
        """One row of predictions for each row of `table`, in order, after the input columns that `keep` names.

        An Arrow table, a pandas or Polars frame, a dict of columns or a list of dicts gives an Arrow table. A
        `ray.data.Dataset` gives a lazy Dataset. `keep="*"` keeps all columns. A session model gives the `top_k` (20)
        items, with `exclude_seen` only ones that the session lacks.
        """
        if not is_dataset(table):
            return super().predict(table, top_k, exclude_seen, keep=keep)
        from rayrec.cluster.dataset_scoring import predict_dataset

        return predict_dataset(self, table, checked_options(self.task, top_k, exclude_seen), column_names(keep))
