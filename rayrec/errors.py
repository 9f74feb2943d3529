"""The ways a command ends early."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from typing import Any


class UserError(Exception):
    """A mistake in the command, config or data. Its message is all the user sees."""


class Diverged(UserError):
    """The loss stopped being finite."""


class Interrupted(Exception):
    """The run was asked to stop, and saved first."""


class RunFailed(Exception):
    """The run ended for a reason other than the user's input: a bug, or too many lost workers."""


class PeerLost(Exception):
    """Another worker went away. This is the only failure that is retried."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message about an unknown name; empty if nothing is near."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    nearest = get_close_matches(name.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]}?" if nearest else ""


def import_extra(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(f"This needs {error.name}. In rayrec's folder, run: pip install '.[{extra}]'") from None
