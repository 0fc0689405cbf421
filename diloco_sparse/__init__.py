"""Train one model across sites, sending only the weight updates that the forward pass can see."""

import importlib
from typing import TYPE_CHECKING, Any

from diloco_sparse.errors import (
    DiLoCoError,
    ExchangeError,
    FormatError,
    MismatchError,
    StoreError,
    WaitTimeoutError,
)

if TYPE_CHECKING:
    from diloco_sparse.compress import Dense, Pulse, TopK, Visible
    from diloco_sparse.optimizer.diloco import SparseDiLoCo
    from diloco_sparse.optimizer.report import RoundReport
    from diloco_sparse.patches import Follower, Publication, Publisher, apply_patch, create_patch
    from diloco_sparse.transport.bucket import Bucket
    from diloco_sparse.transport.manager import address_facing, build_manager

__all__ = [
    "Bucket",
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
    "address_facing",
    "apply_patch",
    "build_manager",
    "create_patch",
]

# Names are imported on first use, because numba keeps some engines' workers from starting.
_MODULES = "patches", "compress", "optimizer.diloco", "transport.manager"


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # Or a type checker would accept any name.

    def __getattr__(name: str) -> Any:
        for path in _MODULES if name in __all__ else ():
            if hasattr(module := importlib.import_module(f"{__name__}.{path}"), name):
                return getattr(module, name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
