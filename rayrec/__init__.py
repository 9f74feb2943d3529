"""Train recommendation models on Ray."""

from rayrec.api import compare, load, train, tune
from rayrec.errors import Interrupted, RunFailed, UserError

__all__ = ["Interrupted", "RunFailed", "UserError", "compare", "load", "train", "tune"]
