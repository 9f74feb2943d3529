"""Where a server listens, and who may call it."""

import ipaddress
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from rayrec.errors import UserError
from rayrec.serving.limits import Limits

TOKEN_VARIABLE = "RAYREC_SERVE_TOKEN"
TOKEN_FILE_VARIABLE = "RAYREC_SERVE_TOKEN_FILE"
_MAX_TOKEN_LENGTH = 4096


@dataclass(frozen=True)
class ServeSettings:
    """The settings of the application, in this process or in a replica. An unguarded open host is refused."""

    host: str = "127.0.0.1"
    port: int = 8000
    token: str | None = field(default=None, repr=False)
    """What callers must send as `Authorization: Bearer TOKEN`."""
    trusted_network: bool = False
    """Whether everyone who can reach the port may call it without a token."""
    name: str | None = None
    """The model's name in the paths of the Open Inference Protocol. Without one, it answers to any name."""
    limits: Limits = field(default_factory=Limits)

    def __post_init__(self) -> None:
        if self.token is None and not self.trusted_network and not is_loopback(self.host):
            raise UserError(
                f"Other machines could call a server on {self.host or 'all interfaces'}, so it needs a token. Put one "
                f"in {TOKEN_VARIABLE}, or in a file that --token-file names. If everyone who can reach the port may "
                "call it, give --trusted-network."
            )

    @property
    def url(self) -> str:
        """Where a program on the same machine reaches the server."""
        host = {"": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"


def is_loopback(host: str) -> bool:
    """Whether a host name or address can only mean this machine."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def read_token(file: str | None = None) -> str | None:
    """The token in `file`, or else the one that the environment gives. None if there is neither."""
    if file := file or os.environ.get(TOKEN_FILE_VARIABLE):
        try:
            with Path(file).expanduser().open(encoding="utf-8-sig", errors="replace") as opened:
                return _checked(opened.read(2 * _MAX_TOKEN_LENGTH), f"The token file {file}")
        except OSError as error:
            raise UserError(f"Cannot read the token file {file}: {error.strerror}.") from None
    if TOKEN_VARIABLE in os.environ:
        return _checked(os.environ[TOKEN_VARIABLE], TOKEN_VARIABLE)
    return None


def _checked(text: str, place: str) -> str:
    """The token without the white space around it. An empty one must not pass for "no token"."""
    token = text.strip()
    if not re.fullmatch(rf"[!-~]{{1,{_MAX_TOKEN_LENGTH}}}", token):
        raise UserError(f"{place} should hold a token: one word of ASCII, such as `openssl rand -hex 32` prints.")
    return token
