"""Decoded updates of one chunk, and their weighted sums."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from diloco_sparse.compress.chunks import kernels_for


class Delta(NamedTuple):
    """The FP32 values that an island sent for a chunk. They approximate `anchor - local`."""

    positions: Tensor | None
    """Distinct int32 positions, in any order. None means every weight of the chunk."""
    values: Tensor

    def map(self, move: Callable[[Tensor], Tensor]) -> "Delta":
        return Delta(None if self.positions is None else move(self.positions), move(self.values))


WeightedDeltas = list[tuple[Delta, float]]


def add(total: Tensor, deltas: WeightedDeltas) -> Tensor:
    """Add each delta times its weight to `total`, in place and in order."""
    for delta, weight in deltas:
        kernels_for(total).accumulate(total, delta.positions, delta.values, weight)
    return total


def subtract(total: Tensor, deltas: WeightedDeltas) -> Tensor:
    """Subtract each delta times its weight from `total`, in place and in order."""
    return add(total, [(delta, -weight) for delta, weight in deltas])
