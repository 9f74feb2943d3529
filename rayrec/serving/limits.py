"""How much a request may ask of the server, and how much the server takes on at once."""

from dataclasses import dataclass

MIB = 2**20


@dataclass(frozen=True)
class Limits:
    """The limits of one server process. A request past one of them is refused before any of it is scored."""

    body_bytes: int = 8 * MIB
    """The size of a body, both as it is sent and after it is decompressed."""
    rows: int = 10_000
    """The rows of a request."""
    list_length: int = 10_000
    """The values in any other list, such as a history or the items to exclude."""
    unknown_keys: int = 1000
    """The different keys that the model does not read, in those rows of a request that lack one of its columns."""
    depth: int = 16
    """The levels of lists and objects within each other."""
    top_k: int = 1000
    """The items to return for one session or user."""
    output_items: int = 1_000_000
    """A request's rows times its K."""
    header_bytes: int = 64 * 1024
    """The size of a request's line and headers."""
    waiting_requests: int = 1024
    """The requests that may wait to be scored. Further ones are shed."""
    waiting_seconds: float = 2.0
    """How long the oldest request may have waited before new ones are shed."""
    held_bytes: int = 64 * MIB
    """The bodies of all requests under way, together. Further ones are shed."""
    client_seconds: float = 30.0
    """How long a client may take to send its headers, to send its body, or to read its answer."""
