"""What a server prints when it is ready."""

import json
import shlex

from rayrec.serving.service import Service
from rayrec.serving.settings import TOKEN_VARIABLE, ServeSettings

_EXAMPLE_COLUMNS = 4
_EXAMPLE_VALUES = {"number": 1, "id": "7", "ids": ["7", "8"], "list": ["7", "8"], "text": "Some text."}


def announcement(service: Service, settings: ServeSettings) -> str:
    """What is served and where, with a call that works as it is typed."""
    row = {name: _EXAMPLE_VALUES.get(kind) for name, kind in service.inputs[:_EXAMPLE_COLUMNS]}
    path, body = "/predict", {"rows": [row]}
    if service.recommends:
        user = {column.name: row[column.name] for column in service.user_inputs if column.name in row}
        path, body = "/recommend", ({"user": user} if user else {}) | {"items": ["7", "8"], "k": 3}
    authorization = f' -H "Authorization: Bearer ${TOKEN_VARIABLE}"' if settings.token else ""
    call = f"curl {settings.url}{path}{authorization} -d {shlex.quote(json.dumps(body))}"
    served = f"a {service.model.config.task} model" + (" and its ranker" if service.ranker else "")
    everywhere = " (and on all other interfaces)" if settings.host in ("", "0.0.0.0", "::") else ""
    return (
        f"Serving {served}, version {service.version}, at {settings.url}{everywhere}\n"
        f"/openapi.json describes its columns. For example:\n  {call}"
    )
