"""How this package reports trouble: its errors, its checks of arguments, and its logger."""

import logging
from math import inf
from numbers import Integral, Real
from typing import Any

logger = logging.getLogger("diloco_sparse")


class DiLoCoError(Exception):
    """The base class of this package's errors."""


class FormatError(DiLoCoError):
    """Bytes from a peer or a file are damaged, forged, meant for elsewhere or too large."""


class MismatchError(DiLoCoError):
    """Two sides disagree on a shape, a setting, a format version or the key."""


class ExchangeError(DiLoCoError):
    """Bytes could not be moved between islands."""


class WaitTimeoutError(DiLoCoError):
    """A round did not commit or was not published in time. The state can still be saved."""


class StoreError(DiLoCoError):
    """A folder or a bucket could not be read or written."""


class InputError(ValueError):
    """A command was given a setting, a file or a folder that it cannot use."""


def require_number(name: str, value: Any, low: float, high: float = inf, kind: Any = Real) -> float:
    """Refuse anything but a finite number from `low` to `high`."""
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    if not (is_number and low <= value <= high and abs(value) < inf):
        bounds = f"of at least {low}" if high == inf else f"from {low} to {high}"
        noun = "finite number" if kind is Real else "whole number"
        raise ValueError(f"{name} must be a {noun} {bounds}, not {value!r}")
    return float(value)


def require_count(name: str, value: Any, low: int, high: float = inf) -> int:
    return int(require_number(name, value, low, high, Integral))
