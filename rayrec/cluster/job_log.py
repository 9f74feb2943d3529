"""Following the log of a submitted job to its end, through dropped connections."""

import asyncio
import json
import sys
import time
from collections.abc import Sequence

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient

from rayrec.errors import RunFailed

RECONNECT_PAUSES: Sequence[float] = (1, 2, 4, 8, 15, 30, 30, 30)
"""Seconds before each further attempt to reach the cluster, two minutes in all."""

_SHORTEST_POLL_SECONDS = 0.2
_POLL_SHARE = 0.01  # of the time so far, so that a long job is asked after rarely

# Ray's client raises RuntimeError for a broken socket and for any HTTP error, such as a proxy's 502.
_CONNECTION_ERRORS = (OSError, RuntimeError, aiohttp.ClientError, AuthenticationError)


def follow(client: JobSubmissionClient, job: str, stdout_mark: str | None = None) -> int:
    """Print the job's log until it ends, and return its exit code. Raises RunFailed if the cluster stays away.

    The log goes to standard error, but the text of the JSON string after each `stdout_mark` to standard output.
    """
    log = _LogPrinter(client, job, stdout_mark)
    try:
        details = _print_until_end(client, job, log)
    finally:
        print(log.unfinished_line, end="", file=sys.stderr)
    if details.status == JobStatus.SUCCEEDED:
        return 0
    print(f"Job {job}: {details.status}. {'' if details.driver_exit_code else details.message}", file=sys.stderr)
    return details.driver_exit_code if 0 < (details.driver_exit_code or 0) < 256 else 1


def _print_until_end(client: JobSubmissionClient, job: str, log: "_LogPrinter") -> JobDetails:
    pauses = iter(RECONNECT_PAUSES)
    while True:
        try:
            asyncio.run(log.print_new_text())
            details = client.get_job_info(job)
        except _CONNECTION_ERRORS as error:
            if log.has_connected:  # a proxy may cut a quiet connection any number of times
                pauses = iter(RECONNECT_PAUSES)
            if (pause := next(pauses, None)) is None:
                raise RunFailed(
                    f"Lost the connection to job {job}, which may still be running ({error}).\n"
                    f"Follow it: ray job logs --follow --address {client.get_address()} {job}"
                ) from None
            time.sleep(pause)
        else:
            if details.status.is_terminal():
                return details
            time.sleep(1)  # the connection was closed politely, but early


class _LogPrinter:
    """Prints each part of a job's log once, though Ray sends it from the start on every connection."""

    def __init__(self, client: JobSubmissionClient, job: str, stdout_mark: str | None) -> None:
        self._client = client
        self._job = job
        self._stdout_mark = stdout_mark
        self.unfinished_line = ""  # held back, since it may turn out to have the mark
        self._printed = 0  # characters
        self.has_connected = False  # in the last attempt

    async def print_new_text(self) -> None:
        """Connect, and print what has not been printed yet until the job or the connection ends.

        Ray closes the connection only about four seconds after a job has ended, so the job's status is polled too.
        """
        self.has_connected = False
        started = time.monotonic()
        tailing = asyncio.create_task(self._print_stream())
        while True:
            pause = _SHORTEST_POLL_SECONDS + _POLL_SHARE * (time.monotonic() - started)
            await asyncio.wait([tailing], timeout=pause)
            if tailing.done():
                return tailing.result()
            if self._client.get_job_status(self._job).is_terminal():
                tailing.cancel()
                return self._print_unseen(self._client.get_job_logs(self._job), 0)

    async def _print_stream(self) -> None:
        received = 0
        async for text in self._client.tail_job_logs(self._job):
            self.has_connected = True
            self._print_unseen(text, received)
            received += len(text)

    def _print_unseen(self, text: str, start: int) -> None:
        """Print what is new of `text`, which begins at the log's character `start`."""
        self._print(text[self._printed - start :])
        self._printed = max(self._printed, start + len(text))

    def _print(self, text: str) -> None:
        if not self._stdout_mark:
            print(text, end="", file=sys.stderr, flush=True)
            return
        *lines, self.unfinished_line = (self.unfinished_line + text).split("\n")
        for line in lines:
            logged, mark, output = line.partition(self._stdout_mark)
            print(logged, end="" if mark else "\n", file=sys.stderr, flush=True)
            if mark:
                print(json.loads(output), end="", flush=True)
