"""Train recommendation models on Ray."""

from rayrec.api.configs import CheckFailed, check, init
from rayrec.api.scoring import compare, embed, evaluate, export, index, load, predict
from rayrec.api.training import train, tune
from rayrec.errors import Interrupted, RunFailed, UserError

__version__ = "0.3.0"

__all__ = [
    "CheckFailed",
    "Interrupted",
    "RunFailed",
    "UserError",
    "check",
    "compare",
    "embed",
    "evaluate",
    "export",
    "index",
    "init",
    "load",
    "predict",
    "train",
    "tune",
]
