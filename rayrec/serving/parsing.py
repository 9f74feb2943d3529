"""Checking the form and the size of a decoded request, before any of its values are encoded."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from rayrec.data.rows import Columns
from rayrec.errors import UserError, did_you_mean
from rayrec.inference.dict_rows import DictReader
from rayrec.serving.limits import Limits
from rayrec.serving.requests import OverLimit, RequestError
from rayrec.tasks.catalogue.recommender import DEFAULT_TOP_K

_PREDICT_KEYS = frozenset(["rows", "columns", "user", "k", "exclude_seen"])
_RECOMMEND_KEYS = frozenset(["user", "items", "exclude", "k", "exclude_seen"])
_ID_TYPES = frozenset([str, int, float, bool, type(None)])
_NO_VALUES: Mapping[str, Any] = {}


class RequestRows(NamedTuple):
    """The rows of one request."""

    num_rows: int
    dicts: list[Any] | None
    """The rows as the caller sent them. If they came as columns, it is None."""
    columns: Mapping[str, Any] = _NO_VALUES
    """Otherwise, a list or an array for each of the model's columns that is given."""
    user: Mapping[str, Any] = _NO_VALUES
    """The values that all the rows share, by the model's columns."""


class Search(NamedTuple):
    """What a request asks of a model that recommends."""

    k: int | None = None
    exclude_seen: bool = False


NO_SEARCH = Search()


class RecommendRequest(NamedTuple):
    """A request for recommendations."""

    user: dict[str, Any]
    """The values for the model and its ranker, the history among them, by their columns."""
    exclude: list[Any]
    k: int
    exclude_seen: bool


class PredictParser:
    """Reads the requests of `Service.predict`."""

    def __init__(self, columns: Columns, recommends: bool, limits: Limits) -> None:
        self._kinds = columns
        self._reader = DictReader(columns, limits.unknown_keys)
        self._recommends = recommends
        self._limits = limits

    def parse(self, request: Any) -> tuple[RequestRows, Search]:
        """Raises RequestError."""
        if type(request) is dict and len(request) == 1 and type(rows := request.get("rows")) is list and len(rows) == 1:
            return RequestRows(1, rows), NO_SEARCH  # the commonest request by far, which cannot be over a limit
        _check_keys(request, _PREDICT_KEYS, '{"rows": [{"column": "value"}]}')
        user = _member(request, "user", dict, "an object of columns") or {}
        rows = _member(request, "rows", list, "a list of objects")
        columns = _member(request, "columns", dict, "an object of lists")
        if (rows is None) == (columns is None):
            raise RequestError('Give either "rows", a list of objects, or "columns", an object of lists.')
        num_rows = _common_length(columns) if rows is None else len(rows)
        if num_rows > self._limits.rows:
            raise OverLimit(f"The request has {num_rows:,} rows, over the limit of {self._limits.rows:,} (--max-rows).")
        search = self._search(request, num_rows)
        if rows is None:
            columns = {name: self._without_numpy(name, values) for name, values in columns.items()}
            if self._reader.flattener or (num_rows == 1 and all(type(values) is list for values in columns.values())):
                rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        if rows and num_rows == 1 and type(rows[0]) is dict and user.keys().isdisjoint(rows[0]):
            return RequestRows(1, [user | rows[0]]), search
        shared = _values(self._reader, user, "user", may_be_foreign=True) if user else _NO_VALUES
        if rows is None:
            return RequestRows(num_rows, None, _values(self._reader, columns, "The request"), shared), search
        return RequestRows(num_rows, rows, user=shared), search

    def _search(self, request: dict[str, Any], num_rows: int) -> Search:
        search = _search_of(request, self._limits)
        if not self._recommends:
            if search != NO_SEARCH:
                raise RequestError("k and exclude_seen are for session and retrieval models.")
        elif num_rows * (search.k or DEFAULT_TOP_K) > self._limits.output_items:
            limit = f"{self._limits.output_items:,} items"
            raise OverLimit(f"The rows times k are over the limit of {limit}. Send fewer rows in a request.")
        return search

    def _without_numpy(self, name: str, values: Any) -> Any:
        """An array as a list. Ids that are float32 keep their type, which says how they were rounded."""
        if type(values) is list or (values.dtype == np.float32 and self._kinds.get(name) == "id"):
            return values
        return values.tolist()


class RecommendParser:
    """Reads the requests of `Service.recommend`."""

    def __init__(self, user_columns: Collection[str], history_column: str | None, limits: Limits) -> None:
        self._history_column = history_column
        self._has_user_columns = bool(user_columns)
        self._reader = DictReader([*user_columns, *filter(None, [history_column])], limits.unknown_keys)
        self._limits = limits

    def parse(self, request: Any) -> RecommendRequest:
        """Raises RequestError."""
        _check_keys(request, _RECOMMEND_KEYS, '{"user": {"column": "value"}, "items": ["7", "8"], "k": 10}')
        k, exclude_seen = _search_of(request, self._limits)
        given = _member(request, "user", dict, "an object of columns") or {}
        user = _values(self._reader, given, "user", may_be_foreign=not self._has_user_columns)
        if items := self._ids(request, "items"):
            if self._history_column is None:
                raise RequestError("This model takes no history, so leave items out.", column="items")
            if self._history_column in user:
                raise RequestError(f"The history is given both as items and as {self._history_column} of user.")
            user[self._history_column] = items
        k = k or min(DEFAULT_TOP_K, self._limits.top_k)
        return RecommendRequest(user, self._ids(request, "exclude"), k, exclude_seen)

    def _ids(self, request: dict[str, Any], key: str) -> list[Any]:
        ids = _member(request, key, list, "a list of item ids") or []
        if len(ids) > self._limits.list_length:
            raise OverLimit(
                f"{key} has {len(ids):,} values, over the limit of {self._limits.list_length:,}.", None, key
            )
        if not _ID_TYPES.issuperset(map(type, ids)):
            raise RequestError(f"{key} should hold item ids, and no lists or objects.", column=key)
        return ids


def _check_keys(request: Any, known: frozenset[str], example: str) -> None:
    if type(request) is not dict:
        raise RequestError(f"The request should be an object, such as {example}.")
    if not known.issuperset(request):
        key = next(key for key in request if key not in known)[:60]
        hint = did_you_mean(key, known) or f" A request looks like {example}."
        raise RequestError(f"The request has the unknown key {key}.{hint}")


def _member(request: dict[str, Any], key: str, kind: type, description: str) -> Any:
    """The value of a key, or None if it is null or left out."""
    value = request.get(key)
    if value is not None and type(value) is not kind:
        raise RequestError(f"{key} should be {description}.")
    return value


def _search_of(request: dict[str, Any], limits: Limits) -> Search:
    k = _member(request, "k", int, "a whole number")
    if k is not None and k < 1:
        raise RequestError("k should be at least 1.")
    if k is not None and k > limits.top_k:
        raise OverLimit(f"k is over the limit of {limits.top_k:,}.")
    return Search(k, bool(_member(request, "exclude_seen", bool, "true or false")))


def _common_length(columns: dict[str, Any]) -> int:
    num_rows = None
    for name, values in columns.items():
        if type(values) is not list and not (isinstance(values, np.ndarray) and values.ndim == 1):
            raise RequestError(f"Column {name} should be a list with a value for each row.", column=name)
        if num_rows not in (None, len(values)):
            raise RequestError(f"Column {name} has {len(values):,} rows, but the first has {num_rows:,}.", column=name)
        num_rows = len(values)
    return num_rows or 0


def _values(reader: DictReader, given: dict[str, Any], place: str, may_be_foreign: bool = False) -> dict[str, Any]:
    try:
        return reader.values(given, place, may_be_foreign)
    except UserError as error:
        raise RequestError.of_unreadable(error) from None
