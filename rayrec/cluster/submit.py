"""Sending a command to a cluster through the Ray Jobs API."""

import json
import logging
import os
import re
import secrets
import shlex
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ray.exceptions import AuthenticationError
from ray.job_submission import JobSubmissionClient

from rayrec.cluster.connection import is_listening
from rayrec.cluster.environment import environment_variables
from rayrec.cluster.job_log import follow
from rayrec.config.loading import SHIPPED, parse_yaml
from rayrec.errors import UserError

DEFAULT_ADDRESS = "http://127.0.0.1:8265"
_COMMAND_FILE = "command.json"
# These tell of each package, upload and connection.
_CHATTY_LOGGERS = (
    "ray._private.runtime_env.packaging",
    "ray.dashboard.modules.dashboard_sdk",
    "ray.dashboard.modules.job.sdk",
)
_STOP_WAIT_SECONDS = "3600"  # `ray job stop` would kill after 3. A save that stands still ends by itself sooner


class Job(NamedTuple):
    """A rayrec command, with all that is shipped for it beside rayrec itself."""

    arguments: list[str]
    files: Mapping[str, str]
    """Texts to put in the job's working folder, by name."""
    code: Sequence[Path]
    prints_result: bool
    """Whether its standard output is what the caller wants, so that ours must hold nothing else."""


def submit(job: Job, address: str | None, runtime_env: str | None = None, wait: bool = True) -> int:
    """Run a command as a Ray job. Returns the exit code, which is the job's own if `wait`."""
    # Ray keeps one log of both streams. A mark that no data can hold by chance tells them apart.
    mark = f"[stdout {secrets.token_hex(4)}] " if wait and job.prints_result else None
    environment = _read_runtime_env(runtime_env)
    client = _connect(address)
    with tempfile.TemporaryDirectory() as scratch:
        package = Path(scratch, "rayrec")
        working_dir = Path(scratch, "job")
        shutil.copytree(Path(__file__).parents[1], package, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copytree(SHIPPED, package / "configs", dirs_exist_ok=True)
        working_dir.mkdir()
        for path in job.code:
            _copy_code(path, working_dir / path.resolve().name)
        for name, text in job.files.items():
            (working_dir / name).write_text(text)
        # In a file, the arguments meet neither the shell that starts a job nor its limit on their length.
        (working_dir / _COMMAND_FILE).write_text(json.dumps({"arguments": job.arguments, "stdout_mark": mark}))
        environment["working_dir"] = str(working_dir)
        environment["py_modules"] = [str(package), *environment.get("py_modules", [])]
        environment["env_vars"] = {"RAY_JOB_STOP_WAIT_TIME_S": _STOP_WAIT_SECONDS} | environment.get("env_vars", {})
        entrypoint = shlex.join(["python", "-m", "rayrec.cli.job", job.arguments[0], f"@{_COMMAND_FILE}"])
        try:
            job_id = client.submit_job(entrypoint=entrypoint, runtime_env=environment)
        except (RuntimeError, ValueError, TypeError) as error:
            raise UserError(f"The cluster refused the job: {str(error).strip().splitlines()[-1]}") from None
    print(job_id, file=sys.stderr if mark else sys.stdout, flush=True)
    where = f"--address {client.get_address()} {job_id}"
    print(f"Follow it: ray job logs --follow {where}\nStop it:   ray job stop {where}", file=sys.stderr)
    return follow(client, job_id, mark) if wait else 0


def _jobs_api_url(address: str | None) -> str:
    """The URL of the Jobs API, from a URL, a HOST:PORT, the cluster's own address, or Ray's environment variables."""
    address = address or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS")
    if address is None or address == "auto":
        return DEFAULT_ADDRESS
    if "://" in address:
        return address
    if address.endswith(":6379"):
        return f"http://{address.removesuffix(':6379')}:8265"
    return f"http://{address}"


def _connect(address: str | None) -> JobSubmissionClient:
    for name in _CHATTY_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING)
    address = _jobs_api_url(address)
    no_server = UserError(
        f"No Ray Jobs API answers at {address}. Start one with `ray start --head`, or give --address."
    )
    url = urlsplit(address)
    if re.search(r":\d+$", url.netloc) and not is_listening(url.netloc):
        raise no_server
    try:
        with environment_variables({"RAY_API_SERVER_ADDRESS": address}):  # the client prefers this to its argument
            return JobSubmissionClient(address)
    except AuthenticationError:
        raise UserError(f"The cluster at {address} wants its token. Set RAY_AUTH_TOKEN to it.") from None
    except (OSError, RuntimeError, ValueError):
        raise no_server from None


def _read_runtime_env(source: str | None) -> dict[str, Any]:
    """Parse `--runtime-env`, which is a JSON object or the name of a YAML file."""
    if source is None:
        return {}
    if not source.lstrip().startswith("{") and not os.path.isfile(source):
        raise UserError(f"--runtime-env: {source} is neither a file nor a JSON object.")
    environment = parse_yaml(Path(source).read_bytes() if os.path.isfile(source) else source, "--runtime-env")
    if not isinstance(environment, dict) or "working_dir" in environment:
        raise UserError("--runtime-env should be a mapping without working_dir; ship your code with --code.")
    environment = {key: value for key, value in environment.items() if value is not None}
    for key, kind, wording in (("env_vars", dict, "a mapping"), ("py_modules", list, "a list")):
        if not isinstance(environment.get(key, kind()), kind):
            raise UserError(f"--runtime-env: {key} should be {wording}.")
    return environment


def _copy_code(source: Path, target: Path) -> None:
    """Copy the Python files at `source` and nothing else, so that data beside them is not uploaded."""
    files = [file for file in ([source] if source.is_file() else source.rglob("*")) if file.suffix == ".py"]
    files = [file for file in files if not any(part.startswith(".") for part in file.relative_to(source).parts)]
    if not files:
        raise UserError(f"{source} holds no Python files.")
    for file in files:
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
