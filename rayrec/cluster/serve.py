"""Running the serving application on Ray Serve: from `rayrec serve --address`, or from a config of Serve's."""

import io
import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import replace
from typing import Annotated, Any, Literal, Unpack

import ray
from pydantic import BeforeValidator, PositiveFloat, PositiveInt
from ray import serve
from ray.serve.schema import ApplicationStatus
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayrec.cluster import ray_compat
from rayrec.cluster.connection import connected
from rayrec.cluster.nodes import capacity, live_nodes
from rayrec.cluster.serve_proxy import ALL_INTERFACES, LOOPBACK, Proxy
from rayrec.cluster.serve_replica import DESK, ReplicaPlan, Replicas, application
from rayrec.cluster.visibility import check_visible
from rayrec.config.loading import check_section
from rayrec.errors import UserError, WorkersLost
from rayrec.inference.load import open_model
from rayrec.inference.network import check_device
from rayrec.serving.limits import Limits
from rayrec.serving.live import POLL_SECONDS, LiveOptions
from rayrec.serving.service import DEFAULT_CANDIDATES
from rayrec.serving.settings import ServeSettings
from rayrec.settings import Settings, as_list
from rayrec.signals import unwinding_on_signals
from rayrec.storage import absolute
from rayrec.training.monitor import say

APPLICATION = "rayrec-serve"
_LOOK_SECONDS = 0.25
_Texts = Annotated[list[str], BeforeValidator(as_list)]


class BuildArguments(Settings):
    """The `args` of the application in a config of Serve's. They mean what the options of `rayrec serve` do."""

    model: str
    ranker: str | None = None
    replicas: int | str = 1
    threads: PositiveInt = 1
    device: Literal["cpu", "cuda"] = "cpu"
    code: _Texts = []
    set: _Texts = []
    ranker_set: _Texts = []
    candidates: PositiveInt = DEFAULT_CANDIDATES
    ranker_item: str | None = None
    in_place: bool = False
    poll_seconds: PositiveFloat = POLL_SECONDS
    name: str | None = None
    trusted_network: bool = False
    limits: Limits = Limits()


def build(args: Mapping[str, Any]) -> serve.Application:
    """The application for a config of Serve's or a RayService, whose `import_path` is `rayrec.cluster.serve:build`.

    Such a config listens on all interfaces unless it says otherwise, and is not shown to this function. So each replica
    needs a token in its environment, unless `args` say that the network is trusted.
    """
    given = check_section(BuildArguments, args, lambda: list(BuildArguments.model_fields))
    options = LiveOptions(
        code=given.code,
        overrides=given.set,
        ranker_overrides=given.ranker_set,
        candidates=given.candidates,
        ranker_item=given.ranker_item,
        device=given.device,
        in_place=given.in_place,
        poll_seconds=given.poll_seconds,
    )
    settings = ServeSettings(trusted_network=given.trusted_network, name=given.name, limits=given.limits)
    ranker = given.ranker and absolute(given.ranker)
    plan = ReplicaPlan(absolute(given.model), ranker, options, given.threads, settings, ALL_INTERFACES)
    return application(plan, Replicas.parse(given.replicas))


def serve_on_ray(
    model: str,
    ranker: str | None,
    settings: ServeSettings,
    address: str,
    *,
    replicas: str | int = 1,
    threads: int = 1,
    **options: Unpack[LiveOptions],
) -> None:
    """Serve on the cluster at `address` until SIGTERM or Ctrl-C, and then finish the requests under way and stop Serve.

    `replicas` is a number, or a range such as `2..8` to scale in. Each reserves a CPU for each of its `threads`.
    """
    bounds = Replicas.parse(replicas)
    code = options.get("code", ())
    snapshots = [open_model(model, options.get("overrides", ()), code)]
    if ranker:
        snapshots.append(open_model(ranker, options.get("ranker_overrides", ()), code))
    check_device(options.get("device", "cpu"))
    if options.get("device") == "auto":  # a GPU has to be reserved, so it has to be asked for
        options["device"] = "cpu"
    ray_compat.check_private_names("serve")
    with suppress(KeyboardInterrupt), unwinding_on_signals(), ExitStack() as redirections, connected(address):
        check_visible([snapshot.manifest_file() for snapshot in snapshots])
        _check_room(bounds.fewest, threads, options.get("device") == "cuda")
        desk = _open_desk(settings.token)
        _stop_abandoned_serve()
        proxy = Proxy.choose(settings.host, settings.port)
        plan = ReplicaPlan(
            model=absolute(model),
            ranker=ranker and absolute(ranker),
            options=options,
            threads=threads,
            settings=replace(settings, host=LOOPBACK, port=proxy.port, token=None),
            host=settings.host,
            from_command=True,
            folder=os.getcwd(),
            resources=proxy.replica_resources,
        )
        with _running(application(plan, bounds), proxy):
            try:
                with redirect_stdout(sys.stderr):  # Ray prints its warnings to standard output
                    _wait_until_ready(desk)
                _announce(proxy, bounds)
                with redirect_stdout(sys.stderr):
                    _relay_messages(desk)
            finally:  # Ray reports each orderly end of Serve's controller as a failed task
                redirections.enter_context(redirect_stdout(io.StringIO()))


@ray.remote(num_cpus=0)
class _Desk:
    """The command's presence in the cluster, which ends when the command does.

    Replicas fetch the token from it, so that the token is in nothing that Serve stores, and leave their messages.
    """

    def __init__(self) -> None:
        self._messages: list[str] = []
        self._refusal: str | None = None

    def keep_token(self, token: str | None) -> None:
        """Take the token. It is no argument of the constructor, since Ray stores those."""
        self._token = token

    def token(self) -> str | None:
        return self._token

    def tell(self, text: str) -> None:
        self._messages.append(text)

    def refuse(self, reason: str) -> None:
        """Note that a replica cannot start. Serve tries again and again, so one reason is told once."""
        if reason != self._refusal:
            self.tell(f"A replica cannot start: {reason}")
        self._refusal = reason

    def refusal(self) -> str | None:
        return self._refusal

    def take_messages(self) -> list[str]:
        messages, self._messages = self._messages, []
        return messages


def _open_desk(token: str | None) -> Any:
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    try:
        desk = _Desk.options(name=DESK, namespace=DESK, scheduling_strategy=here).remote()  # type: ignore[attr-defined]
    except ValueError:
        raise UserError("Another `rayrec serve` is running on this cluster, and Ray Serve has only one port.") from None
    ray.get(desk.keep_token.remote(token))
    return desk


def _check_room(replicas: int, threads: int, on_gpu: bool) -> None:
    room = capacity(live_nodes(), {"CPU": threads, "GPU": int(on_gpu)})
    if room < replicas and not ray_compat.has_autoscaler():
        needs = f"{threads} CPU and a GPU" if on_gpu else f"{threads} CPU"
        raise UserError(f"The cluster has room for {room} replicas of {needs} each, not {replicas}. Lower --replicas.")


def _stop_abandoned_serve() -> None:
    """Stop a Serve that is idle or that a killed command left. Its host cannot be changed, and might be an open one."""
    status = serve.status()
    if others := [name for name in status.applications if name != APPLICATION]:
        raise UserError(
            f"Ray Serve already runs the application {others[0]} on this cluster. To serve beside it, add one with the "
            "import_path rayrec.cluster.serve:build to its config."
        )
    if status.applications or status.proxies:
        say("Restarting the Ray Serve that was left running on this cluster.")
    serve.shutdown()


@contextmanager
def _running(app: serve.Application, proxy: Proxy) -> Iterator[None]:
    try:
        proxy.start_serve()
        serve.run_many([serve.RunTarget(app, APPLICATION)], wait_for_applications_running=False)
        yield
    finally:
        serve.delete(APPLICATION)  # first, so that the proxy outlasts the requests under way
        if not serve.status().applications:
            serve.shutdown()


def _wait_until_ready(desk: Any) -> None:
    """Wait for the first replicas, for as long as they take to get their resources and to load."""
    shown = ""
    while (app := serve.status().applications[APPLICATION]).status != ApplicationStatus.RUNNING:
        if refusal := ray.get(desk.refusal.remote()):
            raise UserError(refusal)
        message = " ".join([app.message, *(each.message for each in app.deployments.values())]).strip()
        if app.status == ApplicationStatus.DEPLOY_FAILED:
            raise WorkersLost(f"Ray Serve cannot start the replicas. {message}")
        if message and message != shown:
            say(message)
            shown = message
        time.sleep(_LOOK_SECONDS)


def _announce(proxy: Proxy, replicas: Replicas) -> None:
    count = str(replicas.fewest) if replicas.fewest == replicas.most else f"{replicas.fewest} to {replicas.most}"
    place = "" if proxy.only_machine else " of the head node"
    print(f"Serving on Ray Serve at {proxy.url}{place}. Replicas: {count}.", flush=True)
    if not proxy.is_haproxy:
        say("Requests pass through Serve's slower proxy. On Linux, --host 0.0.0.0 lets Serve use HAProxy.")


def _relay_messages(desk: Any) -> None:
    """Show the replicas' swaps and refusals, until the command is stopped."""
    while True:
        try:
            for text in ray.get(desk.take_messages.remote()):
                say(text)
        except ray.exceptions.RayError:
            raise WorkersLost("The Ray cluster has gone away.") from None
        time.sleep(_LOOK_SECONDS)
