"""Train one model across sites, sending only the weight updates that the forward pass can see."""

from diloco_sparse.compress import Dense, Pulse, TopK, Visible
from diloco_sparse.errors import (
    DiLoCoError,
    ExchangeError,
    FormatError,
    MismatchError,
    StoreError,
    WaitTimeoutError,
)
from diloco_sparse.exchange.manager import build_manager
from diloco_sparse.optimizer.diloco import SparseDiLoCo
from diloco_sparse.optimizer.report import RoundReport
from diloco_sparse.patches import Follower, Publication, Publisher, apply_patch, create_patch

__all__ = [
    "Dense",
    "DiLoCoError",
    "ExchangeError",
    "Follower",
    "FormatError",
    "MismatchError",
    "Publication",
    "Publisher",
    "Pulse",
    "RoundReport",
    "SparseDiLoCo",
    "StoreError",
    "TopK",
    "Visible",
    "WaitTimeoutError",
    "apply_patch",
    "build_manager",
    "create_patch",
]
