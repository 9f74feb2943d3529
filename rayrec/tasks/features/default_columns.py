"""Explaining an error about columns that the user never named, because they are the defaults of `features`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from rayrec.data.formats.base import optional_advice
from rayrec.errors import UserError
from rayrec.tasks.features.config import ClickFeatures, DenseFeatures, SparseFeatures


@contextmanager
def explaining_default_columns(features: ClickFeatures) -> Iterator[None]:
    """Add to an error that misses Criteo's columns the keys that ask for them."""
    try:
        yield
    except UserError as error:
        columns_by_section = {
            "dense": (features.dense.columns, DenseFeatures().columns),
            "sparse": (features.sparse.columns, SparseFeatures().columns),
        }
        unset = {key: usual for key, (given, usual) in columns_by_section.items() if given == usual}
        message = str(error)
        firsts = [columns[0] for columns in unset.values()]
        if any(re.search(rf"(has no column|header that names) (.*, )?{first}\b", message) for first in firsts):
            for first in firsts:
                message = message.replace(f" {optional_advice(first)}", "")
            defaults = " and ".join(
                f"features.{key}.columns is {names[0]}..{names[-1]}" for key, names in unset.items()
            )
            error.args = (
                f"{message}\nBy default {defaults}, as in Criteo's log. Name this file's own columns there, or [] for "
                "none; `rayrec init` drafts them from the file.",
            )
        raise
