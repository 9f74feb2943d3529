"""Following a job's log through dropped connections, with Ray's own client and a small stand-in for its server."""

import asyncio
import threading
import time
from types import SimpleNamespace

import pytest
import ray
from aiohttp import web
from ray.job_submission import JobSubmissionClient

from rayrec.cluster import job_log
from rayrec.errors import RunFailed
from tests.helpers import free_port

LOG = "".join(f"line {number}\n" for number in range(30))


@pytest.fixture
def serve(monkeypatch):
    """Start a Jobs API whose log connections go as `script` says: (characters to send, how to end) for each."""
    monkeypatch.setattr(job_log, "time", SimpleNamespace(sleep=lambda seconds: None, monotonic=time.monotonic))
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    runners = []

    def start(script):
        async def version(request):
            return web.json_response({"version": "4", "ray_version": ray.__version__, "ray_commit": ""})

        async def details(request):
            status = "RUNNING" if script else "FAILED"
            return web.json_response({"type": "SUBMISSION", "entrypoint": "", "status": status, "driver_exit_code": 2})

        async def tail(request):
            length, ending = script.pop(0) if script else (0, "refuse")
            if ending == "refuse":
                return web.Response(status=502)
            socket = web.WebSocketResponse()
            await socket.prepare(request)
            piece = 7 + len(script)  # the log is cut differently each time
            for first in range(0, length, piece):
                await socket.send_str(LOG[first : min(first + piece, length)])
            if ending == "drop":
                request.transport.close()
            if ending == "hold":
                await socket.receive()  # until the client leaves
            return socket

        async def whole_log(request):
            return web.json_response({"logs": LOG})

        app = web.Application()
        app.router.add_get("/api/version", version)
        app.router.add_get("/api/jobs/job7", details)
        app.router.add_get("/api/jobs/job7/logs/tail", tail)
        app.router.add_get("/api/jobs/job7/logs", whole_log)
        runners.append(web.AppRunner(app))
        port = free_port()
        asyncio.run_coroutine_threadsafe(runners[0].setup(), loop).result()
        asyncio.run_coroutine_threadsafe(web.TCPSite(runners[0], "127.0.0.1", port).start(), loop).result()
        monkeypatch.setenv("RAY_API_SERVER_ADDRESS", f"http://127.0.0.1:{port}")
        # Given a header, the client does not load a token, which it would keep for all later tests.
        return JobSubmissionClient(f"http://127.0.0.1:{port}", headers={"Authorization": "Bearer none"})

    yield start
    for runner in runners:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def test_the_log_is_printed_once_and_whole(serve, capsys):
    quiet_spell = [(50, "drop")] * (len(job_log.RECONNECT_PAUSES) + 1)
    script = [(20, "drop"), (0, "refuse"), *quiet_spell, (30, "drop"), (101, "close"), (len(LOG), "close")]
    assert job_log.follow(serve(script), "job7") == 2
    assert capsys.readouterr().err == LOG + "Job job7: FAILED. \n"


def test_the_end_of_the_job_is_seen_while_the_connection_stays_open(serve, capsys):
    assert job_log.follow(serve([(20, "drop"), (45, "hold")]), "job7") == 2
    assert capsys.readouterr().err == LOG + "Job job7: FAILED. \n"


def test_a_cluster_that_stays_away_ends_with_the_jobs_id(serve):
    with pytest.raises(RunFailed, match=r"job job7, which may still be running.*\n.*ray job logs --follow .* job7$"):
        job_log.follow(serve([(20, "drop")]), "job7")
