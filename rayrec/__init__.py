"""Train recommendation models on Ray."""

from rayrec.api.configs import CheckFailed, check, init
from rayrec.api.scoring import compare, evaluate, export, load, predict
from rayrec.api.training import train, tune
from rayrec.errors import Interrupted, RunFailed, UserError

__all__ = [
    "CheckFailed",
    "Interrupted",
    "RunFailed",
    "UserError",
    "check",
    "compare",
    "evaluate",
    "export",
    "init",
    "load",
    "predict",
    "train",
    "tune",
]
