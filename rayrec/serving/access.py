"""Who may call the server."""

import hashlib
import hmac
import re
from functools import lru_cache

from rayrec.serving.replies import Refusal
from rayrec.serving.settings import ServeSettings, is_loopback

Headers = dict[bytes, bytes]
"""A request's headers, by their names in lower case."""

_AUTHORITY = re.compile(r"(?:https?://)?(\[[^]]*]|[^:]*)(?::\d+)?")
_REMEDY = "To allow that, give the server a token, or start it with --trusted-network."


class Access:
    """Admits callers who have the token, if there is one. Otherwise it admits programs on this machine.

    A web page in the user's browser can reach loopback too. The browser then names the page in `Origin`, or, if the
    page has pointed its own domain at 127.0.0.1, in `Host`. The content type is no sign, since curl and tritonclient
    send the same ones as a page's form.
    """

    def __init__(self, settings: ServeSettings) -> None:
        self._token_digest = None if settings.token is None else _digest(settings.token.encode())
        self._trusts_network = settings.trusted_network

    def refusal_of(self, headers: Headers) -> Refusal | None:
        """Why a request with these headers is not admitted, or None if it is."""
        if self._token_digest is not None:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            if hmac.compare_digest(_digest(token.strip()), self._token_digest) and scheme.lower() == b"bearer":
                return None
            message = "Send the server's token in the header Authorization: Bearer TOKEN."
            return Refusal(401, message, [(b"www-authenticate", b"Bearer")])
        if self._trusts_network:
            return None
        if b"host" in headers and not _names_this_machine(headers[b"host"]):
            return Refusal(403, f"The Host header names another machine than localhost or 127.0.0.1. {_REMEDY}")
        if b"origin" in headers and not _names_this_machine(headers[b"origin"]):
            return Refusal(403, f"The Origin header shows that a page of another site is calling. {_REMEDY}")
        return None


def _digest(token: bytes) -> bytes:
    """Digests have one length, so the time to compare them does not tell the token's."""
    return hashlib.sha256(token).digest()


@lru_cache(maxsize=16)
def _names_this_machine(host_or_origin: bytes) -> bool:
    match = _AUTHORITY.fullmatch(host_or_origin.decode("latin-1"))
    return match is not None and is_loopback(match[1])
