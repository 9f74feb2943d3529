"""Train recommendation models on Ray."""

from rayrec.api.configs import CheckFailed, check, init
from rayrec.api.scoring import compare, drift, embed, evaluate, export, index, load, predict
from rayrec.api.training import train, tune
from rayrec.errors import DriftWarning, Interrupted, RunFailed, UserError
from rayrec.version import __version__ as __version__

__all__ = [
    "CheckFailed",
    "DriftWarning",
    "Interrupted",
    "RunFailed",
    "UserError",
    "check",
    "compare",
    "drift",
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
