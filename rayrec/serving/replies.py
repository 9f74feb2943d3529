"""What the application sends back: answers, and refusals with their status."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from rayrec.serving.requests import OverLimit, RequestError

Header = tuple[bytes, bytes]
JSON = b"application/json"
VERSION_HEADER = "rayrec-model-version"
"""The header that names the model behind an answer."""

to_json = msgspec.json.Encoder(enc_hook=np.ndarray.tolist).encode
"""JSON in which integers of any size and floats are exact, and NaN and the infinities are null."""


@dataclass(slots=True)
class Reply:
    """One HTTP response."""

    body: bytes
    status: int = 200
    content_type: bytes = JSON
    headers: Sequence[Header] = ()


class Refusal(RequestError):
    """A request that is refused with a status of its own, before the model sees it."""

    def __init__(self, status: int, message: str, headers: Sequence[Header] = ()) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers


class Overloaded(Refusal):
    """The server has more work than it can do in time, so another replica or a later try should take the request."""

    def __init__(self) -> None:
        super().__init__(503, "The server is overloaded. Try again shortly.", [(b"retry-after", b"1")])


class ClientGone(Refusal):
    """The client left before its answer. Only the metrics see this status, which is nginx's."""

    def __init__(self) -> None:
        super().__init__(499, "The client closed the connection.")


def error_reply(error: RequestError) -> Reply:
    """An error in the form of the Open Inference Protocol, with the row and column at fault where there are any."""
    fields: dict[str, Any] = {"error": error.message}
    if error.row is not None:
        fields["row"] = error.row
    if error.column is not None:
        fields["column"] = error.column
    if isinstance(error, Refusal):
        return Reply(to_json(fields), error.status, JSON, error.headers)
    return Reply(to_json(fields), 413 if isinstance(error, OverLimit) else 400)
