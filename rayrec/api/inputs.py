"""The data that a Python call is given, as names that the rest of rayrec can open."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from rayrec.errors import UserError

Name = str | os.PathLike[str]
Names = Name | Sequence[Name]


@contextmanager
def as_inputs(data: Names) -> Iterator[list[str]]:
    """The names of the inputs that `data` stands for. They can be read until the block ends."""
    from rayrec.settings import as_list

    if not (names := as_list(data)) or not all(isinstance(name, str | os.PathLike) for name in names):
        raise UserError("Give the data as a file, folder, glob or URI, or a list of them.")
    yield list(map(os.fspath, names))
