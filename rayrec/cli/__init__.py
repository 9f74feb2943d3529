"""The `rayrec` command. Results go to standard output, progress to standard error."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from rayrec.errors import Interrupted, RunFailed, UserError
from rayrec.kernels import THREADING_ENVIRONMENT
from rayrec.signals import unwinding_on_signals

_STOPPED = 130


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command, and exit: with 2 for a user's error, 1 for a failed run and 130 after a signal."""
    os.environ.update(THREADING_ENVIRONMENT | dict(os.environ))
    atexit.register(gc.freeze)  # or Python would search all of torch's objects for garbage, for a second, as it ends
    with unwinding_on_signals():
        code = _run(arguments)
        if code == _STOPPED:
            gc.collect()  # a generator that was left suspended cleans up only when it is collected
    sys.exit(code)


def _run(arguments: Sequence[str] | None) -> int | str | None:
    """Run the command and return its exit code, so that no traceback keeps the command's frames alive."""
    try:
        from rayrec.cli.app import app

        app(arguments, prog_name="rayrec")
    except SystemExit as end:
        return end.code
    except KeyboardInterrupt:
        return _STOPPED
    except (UserError, OSError) as error:
        return _explain(_fitted(f"Error: {error}"), 2)
    except Interrupted as stop:
        return _explain(str(stop), _STOPPED)
    except RunFailed as failure:
        return _explain(str(failure), 1)
    return 0


def _fitted(error: str) -> str:
    """An error broken between its words to fit a terminal, unless it has a layout of its own."""
    from rayrec.training.status import folded

    return error if "\n" in error or "  " in error else folded(error, sys.stderr, indent=len("Error: "))


def _explain(message: str, code: int) -> int:
    with suppress(OSError):  # after SIGHUP there is no terminal
        print(message, file=sys.stderr)
    return code
