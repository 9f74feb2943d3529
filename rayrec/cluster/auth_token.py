"""The token that guards a private cluster."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path


def provide_token() -> dict[str, str]:
    """Give the user a token if they have none, and return the environment variables with which Ray finds it.

    Ray would make the same file, but announces that from C++, straight onto the terminal and into the progress bar.
    Where the home folder cannot be written, the token lasts for one cluster.
    """
    file = Path.home() / ".ray" / "auth_token"
    if {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"} & os.environ.keys() or os.path.exists(file):
        return {}
    token = secrets.token_hex(32)
    try:
        file.parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft:  # which only its owner can read
            draft.write(token)
            draft.flush()
            with suppress(FileExistsError):  # another run was quicker, and may be using its token already
                os.link(draft.name, file)
    except OSError:
        return {"RAY_AUTH_TOKEN": token}
    return {}
