"""Encoding the rows of several requests, so that each gets what it would get alone: its arrays, or its error."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from rayrec.data.raw_rows import RawRows, TooLargeToRepeat
from rayrec.data.rows import Rows
from rayrec.errors import UserError
from rayrec.inference.dict_rows import DictReader
from rayrec.inference.model import Model
from rayrec.serving.cells import CellConverter
from rayrec.serving.limits import MIB, Limits
from rayrec.serving.parsing import RequestRows
from rayrec.serving.requests import OverLimit, RequestError

_BAD_VALUES = (UserError, pa.ArrowException)


class EncodedRequests(NamedTuple):
    """Some requests after encoding. They are named by their places among those that were given."""

    parts: list[Rows]
    order: list[int]
    """The requests whose rows the parts hold, one after another."""
    errors: dict[int, RequestError]


class RequestEncoder:
    """Encodes requests for one model.

    Requests of one row are encoded together, since a call costs far more than a row. If that fails, they are halved
    until each fault is alone. A request of several rows is encoded by itself, as some checks look at all its rows.
    """

    def __init__(self, model: Model, limits: Limits) -> None:
        self._model = model
        self._columns = model.encoder.columns
        self._reader = DictReader(self._columns, limits.unknown_keys)
        recommender = model.task.recommender()
        self._converter = CellConverter(self._columns, limits, recommender.times_column if recommender else None)
        self._most_repeated_bytes = 2 * limits.body_bytes

    def encode(self, requests: Sequence[RequestRows]) -> EncodedRequests:
        encoded = EncodedRequests([], [], {})
        lone_rows = []
        for place, request in enumerate(requests):
            if request.num_rows == 1 and request.dicts and not request.user:
                lone_rows.append(place)
            else:
                self._add(encoded, requests, [place])
        if lone_rows:
            self._add(encoded, requests, lone_rows)
        return encoded

    def _add(self, encoded: EncodedRequests, requests: Sequence[RequestRows], places: list[int]) -> None:
        if len(places) == 1:
            try:
                rows = self._encode_alone(requests[places[0]])
            except RequestError as error:
                encoded.errors[places[0]] = error.detached()
                return
        elif together := self._encode_together([requests[place].dicts[0] for place in places]):  # type: ignore[index]
            rows = together
        else:
            self._add(encoded, requests, places[: len(places) // 2])
            self._add(encoded, requests, places[len(places) // 2 :])
            return
        encoded.parts.append(rows)
        encoded.order.extend(places)

    def _encode_together(self, dicts: list[Any]) -> Rows | None:
        """The arrays of rows from different requests, or None if they must be encoded apart."""
        try:
            columns = self._reader.columns(dicts)
            raw = RawRows(len(dicts), columns, {}, self._converter.of_several_requests)
            rows, problems = self._model.encode_raw(raw)
        except (RequestError, *_BAD_VALUES):
            return None
        return None if problems else rows

    def _encode_alone(self, request: RequestRows) -> Rows:
        try:
            columns = request.columns if request.dicts is None else self._reader.columns(request.dicts)
        except UserError as error:
            raise RequestError.of_unreadable(error) from None
        if not request.user.keys().isdisjoint(columns):
            columns = _without_shared(columns, request.user)
        raw = RawRows(
            request.num_rows, columns, request.user, self._converter.of_one_request, self._most_repeated_bytes
        )
        try:
            rows, problems = self._model.encode_raw(raw)
        except OverLimit as error:
            raise _at_cell(OverLimit, raw, error.row, error.column, error.message) from None
        except TooLargeToRepeat as error:
            limit = f"{self._most_repeated_bytes / MIB:g} MiB, which is twice --max-body-mb"
            reason = f"repeated for {raw.num_rows:,} rows, it is over the limit of {limit}"
            raise _at_cell(OverLimit, raw, None, error.column, reason) from None
        except _BAD_VALUES as error:
            raise self._located(raw, str(error)) from None
        if problems:
            raise _at_cell(RequestError, raw, *min(problems))
        return rows

    def _located(self, raw: RawRows, message: str) -> RequestError:
        """The error for a refusal that names no row. Its row is found by halving, if one row is enough to cause it."""
        start, stop = 0, raw.num_rows
        while stop - start > 1:
            middle = (start + stop) // 2
            if refusal := self._refusal_of(raw, start, middle):
                stop, message = middle, refusal
            elif refusal := self._refusal_of(raw, middle, stop):
                start, message = middle, refusal
            else:
                break
        named = [name for name in self._columns if re.search(rf"[Cc]olumn {re.escape(name)}[ :\[]", message)]
        column = max(named, key=len, default=None)
        if stop - start != 1:
            return RequestError(message, column=column)
        if column in raw.shared:
            return RequestError(f"user: {message}", column=column)
        return RequestError(f"Row {start} (from 0): {message}", start, column)

    def _refusal_of(self, raw: RawRows, start: int, stop: int) -> str | None:
        columns = {name: values[start:stop] for name, values in raw.columns.items()}
        try:
            self._model.encode_raw(raw._replace(num_rows=stop - start, columns=columns))
        except (RequestError, *_BAD_VALUES) as error:
            return str(error)
        return None


def _without_shared(columns: Mapping[str, Any], user: Mapping[str, Any]) -> dict[str, Any]:
    """The columns without those of `user`, for which no row may have a value of its own."""
    for name in user:
        for row, value in enumerate(columns.get(name, ())):
            if value is not None:
                raise RequestError(f"Row {row} (from 0), column {name}: user gives this column too.", row, name)
    return {name: values for name, values in columns.items() if name not in user}


def _at_cell(kind: type[RequestError], raw: RawRows, row: int | None, column: str | None, reason: str) -> RequestError:
    if column in raw.shared or row is None:
        return kind(f"user, column {column}: {reason}.", None, column)
    return kind(f"Row {row} (from 0), column {column}: {reason}.", row, column)
