"""What a caller may ask of a `Service`, and what comes back."""

from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import pyarrow as pa

from rayrec.data.rows import Kind
from rayrec.errors import UserError
from rayrec.inference.dict_rows import TooManyKeys, UnreadableRow

Answer: TypeAlias = dict[str, np.ndarray | list[Any]]
"""Output columns by name. A column of numbers is a contiguous NumPy array, and any other is a list of JSON values."""


class RequestError(Exception):
    """Why one request cannot be answered. Its message may quote the request, so it is for the caller and no log."""

    def __init__(self, message: str, row: int | None = None, column: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.row = row
        """The place of the row within its request, from 0, if one row is at fault."""
        self.column = column

    @staticmethod
    def of_unreadable(error: UserError) -> "RequestError":
        """The error for keys that are not those of the model's columns."""
        message = str(error).replace("give it as None", "give it as null").replace("as a dict", "as an object")
        if isinstance(error, TooManyKeys):
            return OverLimit(message)
        if isinstance(error, UnreadableRow):
            return RequestError(message, error.row, error.column)
        return RequestError(message)

    def detached(self) -> Self:
        """Itself without its traceback and cause, whose frames would keep a model in memory after a swap."""
        self.__context__ = None
        return self.with_traceback(None)


class OverLimit(RequestError):
    """A request asks for more than one of the `Limits` allows."""


class InputColumn(NamedTuple):
    """A column that a request may give. With dots in its name, it may also be a member of nested objects."""

    name: str
    kind: Kind


class OutputColumn(NamedTuple):
    """A column of the answers, with the type of one row's value."""

    name: str
    type: pa.DataType
