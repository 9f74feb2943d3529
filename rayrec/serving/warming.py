"""Made-up requests, which make a service compile its kernels and build its indexes before a caller has to wait."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from rayrec.errors import UserError
from rayrec.serving.requests import Answer, InputColumn, RequestError

if TYPE_CHECKING:
    from rayrec.serving.service import Service
    from rayrec.tasks.catalogue.recommender import Recommender

_IDS = ("0", 0, " 0.0", 0.0)  # each is read by other kernels
_MANY_ROWS = 256  # enough for the products of large batches


def warm_predict(service: "Service") -> None:
    """Raises UserError if the model's scores are not finite. A row that the model refuses is no fault of its own."""
    rows = _sample_rows(service.inputs)
    requests: list[dict[str, Any]] = [{"rows": [row]} for row in rows]
    answers = [answer for request in requests for answer in service.predict([request])]
    answers += service.predict(requests)
    if all(pa.types.is_floating(column.type) for column in service.outputs):
        for row in rows[:3]:
            answers += service.predict([{"rows": [row] * _MANY_ROWS}, {"user": row, "rows": [{}, {}]}])
    _check_scores(answers)


def warm_recommend(service: "Service", recommender: "Recommender", ranker_item: str) -> None:
    """Raises UserError if the model or its ranker gives no finite scores for a history that the model knows.

    It also does if the ranker refuses the retrieved items, in its column `ranker_item`, as no caller could mend that.
    """
    known = recommender.item_ids(np.arange(min(2, recommender.num_items))).to_pylist()
    history = {"items": known[:1]} if recommender.history_column else {}
    requests = [{"user": user, **history} for user in _sample_rows(service.user_inputs)]
    answers = [answer for request in requests for answer in service.recommend([request])]
    for answer in answers:
        if isinstance(answer, RequestError) and answer.column == ranker_item:
            raise UserError(f"The ranker cannot read the ids of the items that the model retrieves. {answer.message}")
    if recommender.num_items > 1 and any(isinstance(answer, dict) and not answer["items"] for answer in answers):
        raise UserError("The model finds no items, since its scores are not finite numbers.")
    filtered = [request | {"exclude": known[1:], "exclude_seen": True} for request in [*requests[:3], {}]]
    _check_scores(answers + service.recommend([*requests, *filtered, {}]))


def _sample_rows(columns: Sequence[InputColumn]) -> list[dict[str, Any]]:
    """A row of missing values, rows with a value in each column, and rows with only the single values."""
    rows: list[dict[str, Any]] = [{}]
    for value in _IDS:
        by_kind = {"number": 0, "id": value, "text": "a", "numbers": [0.0], "ids": [value], "list": [value]}
        rows.append({name: by_kind.get(kind) for name, kind in columns})
        rows.append({name: by_kind[kind] for name, kind in columns if kind in ("number", "id")})
    return [row for at, row in enumerate(rows) if repr(row) not in map(repr, rows[:at])]


def _check_scores(answers: Iterable[Answer | RequestError]) -> None:
    for answer in answers:
        for values in [] if isinstance(answer, RequestError) else answer.values():
            if not _is_finite(values):
                raise UserError("The model gives scores that are not finite numbers.")


def _is_finite(values: Any) -> bool:
    if isinstance(values, list):
        return all(map(_is_finite, values))
    return not isinstance(values, float | np.ndarray) or bool(np.isfinite(values).all())
