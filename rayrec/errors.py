"""The exceptions with which a command ends early, and helpers for their messages."""

import errno
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from importlib import import_module
from typing import Any


class UserError(Exception):
    """A mistake in the command, config or data. Its message is all the user sees."""


class Diverged(UserError):
    """The loss stopped being finite."""


class Unavailable(UserError):
    """Input or storage is missing, changed or failing. The same command may succeed later."""


class StorageOutage(Unavailable):
    """An object store kept failing for longer than a request waits. On Ray, the run resumes as after a lost worker."""


class Interrupted(Exception):
    """The run was asked to stop, and saved first."""


class RunFailed(Exception):
    """The run ended for a reason other than the user's input: a bug, or too many lost workers."""


class WorkersLost(RunFailed):
    """The run lost its cluster, or more workers than may be replaced."""


class PeerLost(Exception):
    """Another worker went away. The run resumes on a new set of workers."""


class DriftWarning(UserWarning):
    """A feature that training knew well is now nearly all missing or unseen."""


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and those that were being handled when it was raised, even if `from None` hides them."""
    while error is not None:
        yield error
        error = error.__context__


def is_outage(error: BaseException) -> bool:
    """Whether the error goes back to input or storage. Asking for more memory than there is does not count."""
    return any(
        isinstance(cause, Unavailable) or (isinstance(cause, OSError) and cause.errno != errno.ENOMEM)
        for cause in chain_of(error)
    )


def with_outage_named(error: Exception) -> Exception:
    """The error to send to another process. An outage is known by the errors behind it, which would be left behind."""
    if (type(error) is UserError or isinstance(error, OSError)) and is_outage(error):
        return Unavailable(str(error))
    return error


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that suggests the nearest known name, to append to a message. It is empty if nothing is near."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    nearest = get_close_matches(name.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]}?" if nearest else ""


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or refuse with the command that installs rayrec's `extra`."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"This needs {error.name}. In rayrec's folder, run: pip install '.[{extra}]'") from None
