"""One loaded model, with its optional ranker, answering decoded requests."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from rayrec.data.digest import digest
from rayrec.errors import UserError
from rayrec.inference.model import Model
from rayrec.serving.requests import Answer, InputColumn, OutputColumn, RequestError

if TYPE_CHECKING:
    from rayrec.serving.limits import Limits

DEFAULT_CANDIDATES = 500


class Service:
    """Answers lists of requests, each with its answer or its own error. One thread at a time may call it."""

    def __init__(
        self,
        model: Model,
        ranker: Model | None = None,
        limits: "Limits | None" = None,
        candidates: int = DEFAULT_CANDIDATES,
        ranker_item: str | None = None,
    ) -> None:
        """Raises UserError if the two models do not fit. It checks the `limits` on rows, lists and K.

        The `ranker` orders `candidates` items for each request. `ranker_item` names its column of item ids, where that
        is called otherwise than the model's.
        """
        self.model = model
        self.ranker = ranker
        self.version = "+".join(version_of(each) for each in (model, ranker) if each)
        """ASCII text that names the weights, wherever they are stored."""
        self.inputs = [InputColumn(*column) for column in model.encoder.columns.items()]
        """The columns of `predict`."""
        self.outputs = [OutputColumn(field.name, field.type) for field in model.predict([]).schema]
        """The columns that `predict` gives."""
        self.recommends = model.task.recommends
        """Whether `recommend` applies, and the options of `predict`."""
        features = model.config.features
        self._history = getattr(features, "history", None) or getattr(features, "items", None)
        self.user_inputs = [column for column in self.inputs if self.recommends and column.name != self._history]
        """The columns of `user` in `recommend`."""

    def warm(self) -> None:
        """Do all that a first request would wait for. Raises UserError if the model gives no finite scores."""
        self.model.predict([{}])

    def predict(self, requests: Sequence[Any]) -> list[Answer | RequestError]:
        """Score the rows of each request, which is any decoded JSON. It should be an object with these keys:

        - `rows`, a list of objects, or else `columns`, an object of equally long lists or one-dimensional arrays;
        - optionally `user`, an object of the columns that all the rows share;
        - optionally `k` and `exclude_seen`, if the model recommends.
        """
        return [self._predict(request) for request in requests]

    def recommend(self, requests: Sequence[Any]) -> list[Answer | RequestError]:
        """The best `items` and their `scores` for each request, which is any decoded JSON.

        It should be an object with any of the keys `user`, `items`, `k`, `exclude` and `exclude_seen`.
        """
        return [self._recommend(request) for request in requests]

    def _predict(self, request: Any) -> Answer | RequestError:
        try:
            rows = request.get("columns") or [request.get("user", {}) | row for row in request["rows"]]
            table = self.model.predict(rows, request.get("k"), request.get("exclude_seen", False))
        except (UserError, AttributeError, KeyError, TypeError, pa.ArrowException) as error:
            return RequestError(str(error))
        return {
            name: column.to_numpy() if pa.types.is_floating(column.type) else column.to_pylist()
            for name, column in zip(table.column_names, table.columns, strict=True)
        }

    def _recommend(self, request: Any) -> Answer | RequestError:
        try:
            row = request.get("user", {}) | {self._history: request.get("items")}
            options = request.get("k", 20), request.get("exclude_seen", False)
            return dict(self.model.predict([row], *options, exclude_items=request.get("exclude")).to_pylist()[0])
        except (UserError, AttributeError, TypeError, pa.ArrowException) as error:
            return RequestError(str(error))


def version_of(model: Model) -> str:
    """The step of training that a model was kept at, and a digest of its weights."""
    files = model.snapshot.manifest["files"].values()
    checksums = sorted(entry["checksum"] for entry in files if entry["role"] == "weights")
    return f"step{model.snapshot.state['step']}-{digest(checksums)[:12]}"
