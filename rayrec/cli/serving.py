"""The command that answers requests over HTTP."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from rayrec.cli.options import Code, Sets
from rayrec.cli.waiting import working_on
from rayrec.errors import UserError, import_extra
from rayrec.serving.limits import MIB, Limits

if TYPE_CHECKING:
    from rayrec.serving.settings import ServeSettings

_EXTRA_MODULES = ("httptools", "msgspec", "prometheus_client", "starlette", "uvicorn", "uvloop")
_DEFAULT_BODY_MB = Limits.body_bytes // MIB


def serve(
    model: Annotated[
        str, Argument(metavar="MODEL", help="A run folder, a link to one or a URI. It is watched for a new model.")
    ],
    ranker: Annotated[
        str | None, Option(metavar="MODEL", help="A click model that orders the items which MODEL retrieves.")
    ] = None,
    candidates: Annotated[
        int | None, Option(min=1, metavar="N", help="The items to retrieve for the ranker. Default: 500.")
    ] = None,
    ranker_item: Annotated[
        str | None, Option(metavar="COLUMN", help="The ranker's column of item ids, if MODEL calls it otherwise.")
    ] = None,
    host: Annotated[str, Option("--host", metavar="HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, Option("--port", min=0, max=65535, metavar="PORT", help="The port; 0 takes any free one.")
    ] = 8000,
    token_file: Annotated[
        str | None, Option(metavar="FILE", help="Holds the token that callers must send, as RAYREC_SERVE_TOKEN can.")
    ] = None,
    trusted_network: Annotated[
        bool, Option("--trusted-network", help="Let everyone who can reach the port call it without a token.")
    ] = False,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The only model name that /v2/models/NAME answers to.")
    ] = None,
    address: Annotated[
        str | None, Option(metavar="ADDR", help="Run on Ray Serve on this cluster, given as HOST:6379.")
    ] = None,
    replicas: Annotated[
        str | None, Option(metavar="N|MIN..MAX", help="The replicas on Ray Serve, or a range to autoscale in.")
    ] = None,
    threads: Annotated[int, Option(min=1, metavar="N", help="The threads that score, in each replica.")] = 1,
    device: Annotated[str, Option(metavar="auto|cpu|cuda", help="Where to score.")] = "cpu",
    poll_seconds: Annotated[float, Option(metavar="SECONDS", help="How often to look for a new model.")] = 1.0,
    in_place: Annotated[
        bool, Option("--in-place", help="Map large tables from the model's own files, not from a copy.")
    ] = False,
    max_body_mb: Annotated[int, Option(min=1, metavar="N", help="The largest body, in MiB.")] = _DEFAULT_BODY_MB,
    max_rows: Annotated[int, Option(min=1, metavar="N", help="The most rows in a request.")] = Limits.rows,
    max_list: Annotated[int, Option(min=1, metavar="N", help="The most values in a list.")] = Limits.list_length,
    max_k: Annotated[int, Option(min=1, metavar="K", help="The most items for one user.")] = Limits.top_k,
    max_queue: Annotated[
        int, Option(min=1, metavar="N", help="Answer 503 when this many requests wait.")
    ] = Limits.waiting_requests,
    max_wait: Annotated[
        float, Option(min=0.001, metavar="SECONDS", help="Answer 503 when requests wait this long.")
    ] = Limits.waiting_seconds,
    sets: Sets = None,
    ranker_sets: Annotated[
        list[str] | None, Option("--ranker-set", metavar="KEY=VALUE", help="Change a setting of the ranker.")
    ] = None,
    code: Code = None,
) -> None:
    """Answer requests for scores and recommendations over HTTP.

    The server takes raw values and gives the results of predict. It runs until Ctrl-C or SIGTERM, and swaps in a new
    model when MODEL comes to hold one. Any host but loopback needs a token, or --trusted-network.

    Examples:
      rayrec serve runs/clicks
      rayrec serve runs/towers --ranker runs/clicks --port 8080
      rayrec serve production --host 0.0.0.0 --token-file token.txt
    """
    from rayrec.serving.settings import ServeSettings, read_token

    if replicas and not address:
        raise UserError("--replicas is for Ray Serve. Name the cluster with --address.")
    if not ranker and (candidates or ranker_item or ranker_sets):
        raise UserError("--candidates, --ranker-item and --ranker-set are for a ranker. Name one with --ranker.")
    if name is not None and (not name or "/" in name):
        raise UserError("--name becomes a part of a path, so it cannot be empty or hold a slash.")
    limits = Limits(
        body_bytes=max_body_mb * MIB,
        rows=max_rows,
        list_length=max_list,
        top_k=max_k,
        waiting_requests=max_queue,
        waiting_seconds=max_wait,
    )
    settings = ServeSettings(host, port, read_token(token_file), trusted_network, name, limits)
    for module in _EXTRA_MODULES:
        import_extra(module, "serve")
    options: dict[str, Any] = {
        "code": code or (),
        "overrides": sets or (),
        "ranker_overrides": ranker_sets or (),
        "ranker_item": ranker_item,
        "device": device,
        "in_place": in_place,
        "poll_seconds": poll_seconds,
    }
    if candidates:
        options["candidates"] = candidates
    if address:
        from rayrec.cluster.serve import serve_on_ray

        serve_on_ray(model, ranker, settings, address, replicas=replicas or "1", threads=threads, **options)
    else:
        _serve_here(model, ranker, settings, threads, options)


def _serve_here(model: str, ranker: str | None, settings: ServeSettings, threads: int, options: dict[str, Any]) -> None:
    """Serve in this process. `options` are those of `LiveService`."""
    from rayrec.serving.server import bound_socket, run_server

    with bound_socket(settings.host, settings.port) as bound, ExitStack() as stack:
        settings = replace(settings, port=bound.getsockname()[1])
        with working_on("Loading the model"):
            from rayrec.runtime.process import computing
            from rayrec.serving.announcement import announcement
            from rayrec.serving.app import make_app
            from rayrec.serving.live import LiveService

            stack.enter_context(computing(threads))
            live = LiveService(model, ranker, limits=settings.limits, **options)
            stack.callback(live.stop)
        live.start()
        app = make_app(live, settings)
        run_server(app, bound, settings.limits, lambda: print(announcement(live.current, settings), flush=True))
