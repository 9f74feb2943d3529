"""Train recommendation models on Ray."""

from rayrec.api import load, train, tune
from rayrec.errors import Interrupted, RunFailed, UserError

__all__ = ["Interrupted", "RunFailed", "UserError", "load", "train", "tune"]
