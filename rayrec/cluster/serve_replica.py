"""The serving application as a Ray Serve deployment."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import ray
from ray import serve
from starlette.types import ASGIApp

from rayrec.errors import UserError
from rayrec.runtime.process import computing
from rayrec.serving.app import make_app
from rayrec.serving.live import LiveOptions, LiveService
from rayrec.serving.settings import ServeSettings, read_token
from rayrec.training.monitor import say

DESK = "rayrec-serve-desk"
"""The name of the actor, and of its namespace, through which replicas reach the command that started them."""
_TARGET_REQUESTS = 8  # under way in each replica; fewer would leave its batches too small to be quick
_SHUTDOWN_SECONDS = 30


class Replicas(NamedTuple):
    """How many replicas there may be. Ray Serve scales between the two numbers."""

    fewest: int
    most: int

    @classmethod
    def parse(cls, text: str | int) -> "Replicas":
        match = re.fullmatch(r"(\d{1,6})(?:\.\.(\d{1,6}))?", str(text))
        if not match or not 0 < int(match[1]) <= int(match[2] or match[1]):
            raise UserError(f"The replicas are a number from 1, or a range to scale in such as 2..8, not {text}.")
        return cls(int(match[1]), int(match[2] or match[1]))


@dataclass(frozen=True)
class ReplicaPlan:
    """All that a replica is told. Ray Serve stores it, so it holds no token."""

    model: str
    ranker: str | None
    options: LiveOptions
    threads: int
    settings: ServeSettings
    """Without the token, and so with loopback as its host."""
    host: str
    """Where Serve listens, which decides whether a token is needed."""
    from_command: bool = False
    """Whether `rayrec serve` started the replica, and gives it its token. Otherwise its own environment does."""
    folder: str | None = None
    """Where relative paths in the options count from."""
    resources: dict[str, float] = field(default_factory=dict)


@serve.ingress()
class Replica:
    """One copy of the application, which loads and watches the model by itself."""

    def __init__(self, plan: ReplicaPlan) -> None:
        self._exit_stack = ExitStack()
        desk = ray.get_actor(DESK, DESK) if plan.from_command else None
        self._name = serve.get_replica_context().replica_id.unique_id
        report = _reporter(desk, self._name)
        try:
            token = ray.get(desk.token.remote()) if desk else read_token()
            self._settings = replace(plan.settings, host=plan.host, token=token)
            if plan.folder:
                with suppress(OSError):  # on another machine, only absolute paths and URIs can be meant
                    os.chdir(plan.folder)
            self._exit_stack.enter_context(computing(plan.threads))
            self._live = LiveService(
                plan.model, plan.ranker, limits=plan.settings.limits, report=report, **plan.options
            )
        except UserError as error:
            if desk:
                ray.get(desk.refuse.remote(str(error)))
            raise
        self._exit_stack.callback(self._live.stop)
        self._live.start()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return make_app(self._live, self._settings, {"replica": self._name})

    def __del__(self) -> None:
        self._exit_stack.close()


def _reporter(desk: Any, name: str) -> Callable[[str], None]:
    """What writes a replica's messages to its log and, if there is one, to the command's output."""

    def report(text: str) -> None:
        say(text)
        if desk:
            desk.tell.remote(f"Replica {name}: {text}")

    return report


def application(plan: ReplicaPlan, replicas: Replicas) -> serve.Application:
    """The one deployment. A second one would cost each request a hop, which takes longer than a small model."""
    scaling: dict[str, Any] = {"num_replicas": replicas.fewest}
    if replicas.most > replicas.fewest:
        bounds = {"min_replicas": replicas.fewest, "max_replicas": replicas.most}
        scaling = {"autoscaling_config": bounds | {"target_ongoing_requests": _TARGET_REQUESTS, "upscale_delay_s": 10}}
    on_gpu = plan.options.get("device") == "cuda"
    # The application sheds load by its own limits, so Serve's are set above those.
    most_requests = 2 * plan.settings.limits.waiting_requests
    return serve.deployment(
        Replica,
        name="model",
        ray_actor_options={"num_cpus": plan.threads, "num_gpus": int(on_gpu), "resources": plan.resources},
        max_ongoing_requests=most_requests,
        max_queued_requests=most_requests,
        graceful_shutdown_timeout_s=_SHUTDOWN_SECONDS,
        logging_config={"enable_access_log": False},
        **scaling,
    ).bind(plan)
