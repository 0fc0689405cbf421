"""The settings that several compressors have, and their checks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from numbers import Real

from diloco_sparse.compress.base import Compressor

MANTISSA_BITS = {"bf16": 7, "fp16": 10, "fp8": 3, "fp32": 23}


@dataclass(frozen=True)
class PrecisionAware(Compressor):
    """A compressor that knows the format in which the forward pass reads each tensor."""

    precision: str = "bf16"
    precision_by_name: Mapping[str, str] | Sequence[tuple[str, str]] = ()

    def __post_init__(self) -> None:
        # Pairs, unlike a dict, keep the settings frozen and hashable.
        by_name = dict(self.precision_by_name)
        object.__setattr__(self, "precision_by_name", tuple(by_name.items()))
        for precision in (self.precision, *by_name.values()):
            if precision not in MANTISSA_BITS:
                raise ValueError(
                    f"precision must be one of {', '.join(MANTISSA_BITS)}, not {precision!r}"
                )

    def precisions(self, tensors: Sequence[Sequence[str]]) -> list[str]:
        chosen: dict[int, str] = {}
        for pattern, precision in dict(self.precision_by_name).items():
            matches = [
                index
                for index, names in enumerate(tensors)
                if any(fnmatchcase(name, pattern) for name in names)
            ]
            if not matches:
                raise ValueError(f"precision_by_name: {pattern!r} matches no trainable parameter")
            chosen = dict.fromkeys(matches, precision) | chosen
        return [chosen.get(index, self.precision) for index in range(len(tensors))]


def require_number(name: str, value: object, low: float, high: float = math.inf) -> None:
    """Refuse anything but a finite number from `low` to `high`."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not (low <= float(value) <= high and math.isfinite(value))
    ):
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be a finite number {bounds}, not {value!r}")
