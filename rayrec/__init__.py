"""Train recommendation models on Ray."""

from rayrec.api.scoring import compare, load
from rayrec.api.training import train, tune
from rayrec.errors import Interrupted, RunFailed, UserError

__all__ = ["Interrupted", "RunFailed", "UserError", "compare", "load", "train", "tune"]
