"""How this package reports trouble: its errors, its checks of arguments, and its logger."""

import logging
import math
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


def require_number(name: str, value: object, low: float, high: float = math.inf) -> float:
    """Refuse anything but a finite number from `low` to `high`."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not (low <= float(value) <= high and math.isfinite(value))
    ):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be a finite number {bounds}, not {value!r}")
    return float(value)


def require_count(name: str, value: Any, low: int, high: int = 2**40) -> int:
    if not isinstance(value, Integral) or not low <= int(value) <= high:
        raise ValueError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}")
    return int(value)
