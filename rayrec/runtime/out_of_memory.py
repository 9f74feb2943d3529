"""Turning a failed allocation into a short message that names the settings to change."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from rayrec.distributed.process_group import ALLOCATION_FAILURES
from rayrec.errors import UserError

_SIZE = re.compile(r"allocate (?:(?P<bytes>\d+) bytes|(?P<worded>[\d.]+ [KMGTPE]iB))")


class Activity(NamedTuple):
    """What the process was doing when memory ran out, and what the user can do about it."""

    description: str
    remedy: str


BUILDING = Activity(
    "building the model",
    "Narrow the layers under `model` or lower embeddings.dim. `rayrec check` shows what a config needs.",
)
STEPPING = Activity(
    "in a training step",
    "Lower train.batch_size, the layer widths under `model` or embeddings.dim, or add cluster.workers on further "
    "machines. For a text model, raise train.accumulate. `rayrec check` shows what a config needs.",
)
LOADING = Activity(
    "loading the model", "Large tables stay in their files only on a local disk, and unless mmap is switched off."
)
SCORING = Activity("scoring", "Lower eval.batch_size.")
COMPUTING = Activity(
    "reading, validating or saving", "Lower eval.batch_size or data.block_mb. `rayrec check` shows what a config needs."
)


@contextmanager
def explaining_lack_of_memory(activity: Activity) -> Iterator[None]:
    """Raise a UserError in place of any library's failure to allocate. Of nested uses, the innermost explains."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if not _is_lack_of_memory(error):
            raise
        raise UserError(f"Out of memory {activity.description}{_describe_request(error)}. {activity.remedy}") from None


def _is_lack_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return any(words in str(error) for words in ALLOCATION_FAILURES)


def _describe_request(error: Exception) -> str:
    """A clause with the size that could not be allocated, or nothing if the error does not give it."""
    size = _SIZE.search(str(error))
    if size is None:
        return ""
    if size["worded"]:
        return f": no room for {size['worded']} more"
    return f": no room for {int(size['bytes']) / 2**20:,.0f} MiB more"
