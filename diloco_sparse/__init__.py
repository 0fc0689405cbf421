"""Train one model across sites, sending only the weight updates that the forward pass can see."""

from diloco_sparse.compress import Dense, Pulse, TopK, Visible
from diloco_sparse.errors import (
    DiLoCoError,
    ExchangeError,
    FormatError,
    MismatchError,
    WaitTimeoutError,
)
from diloco_sparse.exchange.manager import build_manager
from diloco_sparse.optimizer.diloco import SparseDiLoCo
from diloco_sparse.optimizer.report import RoundReport

__all__ = [
    "Dense",
    "DiLoCoError",
    "ExchangeError",
    "FormatError",
    "MismatchError",
    "Pulse",
    "RoundReport",
    "SparseDiLoCo",
    "TopK",
    "Visible",
    "WaitTimeoutError",
    "build_manager",
]
