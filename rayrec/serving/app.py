"""The one ASGI application, which runs in the command's process or in each replica on Ray Serve."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from time import perf_counter

from starlette.requests import Request
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from rayrec.serving import inference_protocol
from rayrec.serving.access import Access, Headers
from rayrec.serving.announcement import announcement
from rayrec.serving.batching import RequestBatcher, Score
from rayrec.serving.bodies import BodyReader, decode_json
from rayrec.serving.failures import internal_error
from rayrec.serving.live import LiveService
from rayrec.serving.metrics import ServerMetrics
from rayrec.serving.openapi import openapi_document
from rayrec.serving.replies import VERSION_HEADER, Refusal, Reply, error_reply, to_json
from rayrec.serving.requests import Answer, RequestError
from rayrec.serving.service import Service
from rayrec.serving.settings import ServeSettings

_VERSION_HEADER = VERSION_HEADER.encode()
_GET, _POST = ("GET", "HEAD"), ("POST",)


@dataclass(slots=True)
class Call:
    """One HTTP request, with the service that was current when it arrived."""

    service: Service
    headers: Headers
    scope: Scope
    receive: Receive

    async def has_client_left(self) -> bool:
        return await Request(self.scope, self.receive).is_disconnected()


Handler = Callable[[Call], Awaitable[Reply]]


def make_app(live: LiveService, settings: ServeSettings, labels: Mapping[str, str] | None = None) -> ASGIApp:
    """The application that answers with `live.current`. It needs no lifespan events, and the caller starts `live`.

    `labels` are put on every metric, to tell apart the replicas behind one address.
    """
    handlers = Handlers(live, settings, labels or {})
    access = Access(settings)

    def endpoint(name: str, handler: Handler, methods: tuple[str, ...] = _GET) -> Endpoint:
        return Endpoint(name, handler, methods, live, access, handlers.metrics)

    routes = [
        Route("/predict", endpoint("predict", handlers.predict, _POST)),
        Route("/recommend", endpoint("recommend", handlers.recommend, _POST)),
    ]
    for model in ("/v2/models/{name}", "/v2/models/{name}/versions/{version}"):
        routes += [
            Route(f"{model}/infer", endpoint("infer", handlers.infer, _POST)),
            Route(f"{model}/ready", endpoint("metadata", handlers.model_ready)),
            Route(model, endpoint("metadata", handlers.model_metadata)),
        ]
    routes += [
        Route("/v2/health/live", endpoint("health", handlers.live)),
        Route("/v2/health/ready", endpoint("health", handlers.ready)),
        Route("/v2", endpoint("metadata", handlers.server_metadata)),
        Route("/metrics", endpoint("metrics", handlers.prometheus)),
        Route("/openapi.json", endpoint("metadata", handlers.openapi)),
        Route("/", endpoint("metadata", handlers.welcome)),
    ]
    router = Router(routes, redirect_slashes=False, default=endpoint("unknown", handlers.not_found, ()))
    by_fixed_path = {route.path: route.app for route in routes if not route.param_convertors}

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await by_fixed_path.get(scope.get("path", ""), router)(scope, receive, send)

    return app


class Endpoint:
    """What every route does around its handler: it admits, turns errors into replies, names the model and counts.

    It speaks ASGI itself, since Starlette's request, response and middleware would cost as much as scoring a row.
    """

    def __init__(
        self,
        name: str,
        handler: Handler,
        methods: tuple[str, ...],
        live: LiveService,
        access: Access,
        metrics: ServerMetrics,
    ) -> None:
        """`name` is the route's label in the metrics. Without `methods`, the handler gets them all."""
        self._handler = handler
        self._methods = methods
        self._live = live
        self._access = access
        self._count = metrics.request_counter(name)
        self._is_open = name == "health"  # a probe has no token, and learns nothing but that the server is up

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        started = perf_counter()
        version, reply = await self._reply(scope, receive)
        headers = [(b"content-type", reply.content_type), (b"content-length", b"%d" % len(reply.body)), *reply.headers]
        if version:
            headers.append((_VERSION_HEADER, version.encode()))
        self._count(reply.status, perf_counter() - started)
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        await send({"type": "http.response.body", "body": reply.body})

    async def _reply(self, scope: Scope, receive: Receive) -> tuple[str | None, Reply]:
        """The reply, after the model's version if the caller may know it."""
        call = Call(self._live.current, dict(scope["headers"]), scope, receive)
        refusal = self._access.refusal_of(call.headers)
        version = None if refusal else call.service.version
        if refusal and not self._is_open:
            return version, error_reply(refusal)
        try:
            if self._methods and scope["method"] not in self._methods:
                allowed = ", ".join(self._methods)
                raise Refusal(405, f"This path takes {allowed}.", [(b"allow", allowed.encode())])
            return version, await self._handler(call)
        except RequestError as error:
            error.__traceback__ = None  # which would tie the model into a cycle, and so keep it after a swap
            return version, error_reply(error)
        except Exception as error:
            return version, error_reply(internal_error(error))


class Handlers:
    """What each route answers."""

    def __init__(self, live: LiveService, settings: ServeSettings, labels: Mapping[str, str]) -> None:
        self._settings = settings
        self._limits = settings.limits
        self._bodies = BodyReader(settings.limits)
        self.metrics = ServerMetrics(live, labels, lambda: self._batcher.num_waiting)
        self._batcher: RequestBatcher = RequestBatcher(settings.limits, self.metrics.count_batch)

    def predict(self, call: Call) -> Awaitable[Reply]:
        return self._answer_json(call, call.service.predict)

    def recommend(self, call: Call) -> Awaitable[Reply]:
        if not call.service.recommends:
            raise Refusal(404, "/recommend is for session and retrieval models. This model answers /predict.")
        return self._answer_json(call, call.service.recommend)

    async def infer(self, call: Call) -> Reply:
        name = self._model_name(call)
        self._batcher.check_room()
        body = await self._bodies.read(call.headers, call.receive)
        try:
            inference = inference_protocol.Inference(body, call.headers, call.service, self._limits)
            return inference.reply(await self._score(call, call.service.predict, inference.request, len(body)), name)
        finally:
            self._bodies.release(body)

    async def live(self, call: Call) -> Reply:
        return Reply(b'{"live":true}')

    async def ready(self, call: Call) -> Reply:
        """A server listens only once its model is warm, and a swap leaves no gap."""
        return Reply(b'{"ready":true}')

    async def server_metadata(self, call: Call) -> Reply:
        return Reply(to_json(inference_protocol.server_metadata()))

    async def model_metadata(self, call: Call) -> Reply:
        return Reply(to_json(inference_protocol.model_metadata(call.service, self._model_name(call))))

    async def model_ready(self, call: Call) -> Reply:
        return Reply(to_json({"name": self._model_name(call), "ready": True}))

    async def openapi(self, call: Call) -> Reply:
        return Reply(to_json(openapi_document(call.service, self._settings)))

    async def welcome(self, call: Call) -> Reply:
        return Reply(f"{announcement(call.service, self._settings)}\n".encode(), 200, b"text/plain; charset=utf-8")

    async def prometheus(self, call: Call) -> Reply:
        return await asyncio.to_thread(self.metrics.reply)  # the figures of drift take longer than a batch

    async def not_found(self, call: Call) -> Reply:
        raise Refusal(404, "There is no such path. /openapi.json lists them all.")

    async def _answer_json(self, call: Call, score: Score) -> Reply:
        self._batcher.check_room()
        body = await self._bodies.read(call.headers, call.receive)
        try:
            return Reply(to_json(await self._score(call, score, decode_json(body, self._limits.depth), len(body))))
        finally:
            self._bodies.release(body)

    async def _score(self, call: Call, score: Score, request: object, num_bytes: int) -> Answer:
        outcome = await self._batcher.submit(score, request, num_bytes, call.has_client_left)
        if isinstance(outcome, RequestError):
            raise outcome
        return outcome

    def _model_name(self, call: Call) -> str:
        """The name in the path, if it and the version there are those being served."""
        name, version = call.scope["path_params"]["name"], call.scope["path_params"].get("version")
        if self._settings.name not in (None, name):
            raise Refusal(404, f"This server has only the model {self._settings.name}.")
        if version not in (None, call.service.version):
            raise Refusal(404, f"This server has only the version {call.service.version}. Name that one, or none.")
        return name
