"""What a server prints when it is ready, and shows at its root."""

import json
import shlex

from rayrec.serving.examples import predict_example, recommend_example
from rayrec.serving.service import Service
from rayrec.serving.settings import TOKEN_VARIABLE, ServeSettings


def announcement(service: Service, settings: ServeSettings) -> str:
    """What is served and where, with a call to try."""
    if service.recommends:
        path, body = "/recommend", recommend_example(service)
    else:
        path, body = "/predict", predict_example(service)
    authorization = f' -H "Authorization: Bearer ${TOKEN_VARIABLE}"' if settings.token else ""
    call = f"curl {settings.url}{path}{authorization} -d {shlex.quote(json.dumps(body))}"
    served = f"a {service.model.config.task} model" + (" and its ranker" if service.ranker else "")
    everywhere = " (and on all other interfaces)" if settings.host in ("", "0.0.0.0", "::") else ""
    return (
        f"Serving {served}, version {service.version}, at {settings.url}{everywhere}\n"
        f"/openapi.json describes its columns. For example:\n  {call}"
    )
