"""Recognising secrets in a URI, which must not reach a run folder or a log."""

import re
from urllib.parse import unquote

_PASSWORD_BEFORE_HOST = re.compile(r"^[\w+.-]+://[^/?]*:([^?]*|(?!\d+[/?]).*)@")
_NAME_BEFORE_HOST = re.compile(r"^(?P<scheme>[a-z0-9]+)[\w+.-]*://(?P<name>[^/?]*)@", re.IGNORECASE)
# In these, a name without a password is a container or a user. In any other, it may be a token.
_SCHEMES_WITH_NAMES = ("abfs", "abfss", "wasb", "wasbs", "hdfs", "viewfs", "postgresql", "mysql", "mariadb", "mssql")
_SECRET_OPTION = re.compile(
    r"[?&][^=]*(key|secret|token|sig|pass|pwd|credential|bearer|jwt)[^=]*="
    r"|[?&;](auth|authorization|sas)="
    r"|[;=][\s+]*\w*(pwd|passwd|password|secret|token|accountkey)[\s+]*=",  # within a connection string
    re.IGNORECASE,
)


def holds_credentials(uri: str) -> bool:
    """Whether `uri` has a password, token or key in it, before its host or among its options."""
    if _PASSWORD_BEFORE_HOST.search(uri) or _SECRET_OPTION.search(unquote(uri)):
        return True
    named = _NAME_BEFORE_HOST.search(uri)
    return named is not None and named["scheme"].lower() not in _SCHEMES_WITH_NAMES and named["name"] != "anonymous"
