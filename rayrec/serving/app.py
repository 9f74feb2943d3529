"""The one ASGI application, which runs in the command's process or in each replica on Ray Serve."""

from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route, Router
from starlette.types import ASGIApp

from rayrec.serving.settings import ServeSettings


def make_app(live: Any, settings: ServeSettings) -> ASGIApp:
    """The application that answers with `live.current`. It needs no lifespan events, and the caller starts `live`."""

    async def ready(request: Request) -> JSONResponse:
        return JSONResponse({"ready": True}, headers={"rayrec-model-version": live.current.version})

    return Router([Route("/v2/health/live", ready), Route("/v2/health/ready", ready)])
