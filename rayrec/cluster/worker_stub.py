"""The script that a private cluster's raylet runs for each worker. It has the fork server start that worker.

It then stands in for the worker: when either of the two ends, so does the other. It is run by its path and imports only
the standard library, so it starts in milliseconds. If the fork server cannot serve, Ray's own script starts the worker.
"""

import json
import os
import socket
import struct
import sys
from contextlib import suppress

ADDRESS_VARIABLE = "RAYREC_FORK_SERVER"
"""Holds the name of the fork server's socket, in Linux's abstract namespace."""
SETUP_SCRIPT_VARIABLE = "RAYREC_RAY_SETUP_SCRIPT"
"""Holds the path of Ray's own script for starting a worker."""
STANDARD_STREAMS = [0, 1, 2]
_CONTEXT_OPTION = "--serialized-runtime-env-context="


def own_process_at(connection: socket.socket) -> int:
    """The id of the process at the other end. Raises PermissionError if it is another user's."""
    process, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user != os.geteuid():
        raise PermissionError("The other end of the socket belongs to another user.")
    return process


def variables_of(arguments: list[str]) -> dict[str, str] | None:
    """The variables that the worker's runtime environment sets, or None if it asks for more than plain variables."""
    contexts = [
        json.loads(word.removeprefix(_CONTEXT_OPTION)) for word in arguments if word.startswith(_CONTEXT_OPTION)
    ]
    context = contexts[0] if contexts else {}
    variables = context.pop("env_vars", {})
    has_same_python = context.pop("py_executable", sys.executable) == sys.executable
    if not has_same_python or any(context.values()) or any("$" in value for value in variables.values()):
        return None
    return variables


def _run_forked(arguments: list[str], variables: dict[str, str]) -> bool:
    """Have the worker forked, and wait until it has ended. Returns whether it was started."""
    request = {
        "command": [word for word in arguments if not word.startswith((_CONTEXT_OPTION, "--language="))],
        "environment": os.environ | variables,
    }
    has_started = False
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.connect("\0" + os.environ[ADDRESS_VARIABLE])
        own_process_at(connection)  # since the environment may hold secrets
        socket.send_fds(connection, [b"."], STANDARD_STREAMS)
        connection.sendall(json.dumps(request).encode() + b"\n")
        has_started = bool(connection.recv(1))
        connection.recv(1)
    return has_started


def main(arguments: list[str]) -> None:
    variables = variables_of(arguments)
    if variables is None or not _run_forked(arguments, variables):
        os.execv(sys.executable, [sys.executable, os.environ[SETUP_SCRIPT_VARIABLE], *arguments])


if __name__ == "__main__":
    main(sys.argv[1:])
