"""The `rayrec` command. Results go to standard output, progress to standard error."""

import os
import sys
from collections.abc import Sequence

from rayrec.errors import Interrupted, RunFailed, UserError
from rayrec.kernels import THREADING_ENVIRONMENT


def main(arguments: Sequence[str] | None = None) -> None:
    os.environ.update(THREADING_ENVIRONMENT | dict(os.environ))
    from rayrec.cli.app import app

    try:
        app(arguments, prog_name="rayrec")
    except (UserError, OSError) as error:
        _exit(f"Error: {error}", 2)
    except Interrupted as stop:
        _exit(str(stop), 130)
    except RunFailed as failure:
        _exit(str(failure), 1)


def _exit(message: str, code: int) -> None:
    print(message, file=sys.stderr)
    sys.exit(code)
