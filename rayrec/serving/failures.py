"""Reporting an unexpected exception without the values that it may quote."""

import logging
import traceback

from rayrec.errors import chain_of
from rayrec.serving.replies import Refusal

_log = logging.getLogger(__name__)


def internal_error(error: BaseException) -> Refusal:
    """Log where a request failed, and return its 500. Messages often quote values, so only types and lines are told."""
    parts = [
        "".join(traceback.format_tb(cause.__traceback__)) + type(cause).__qualname__
        for cause in reversed(list(chain_of(error)))
    ]
    _log.error("A request failed. Its values and the error's message are left out.\n%s", "\n".join(parts))
    return Refusal(500, f"The server failed with {type(error).__qualname__}. Its log says where.")
