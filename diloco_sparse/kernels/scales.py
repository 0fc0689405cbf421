"""A chunk's row and column scales, and how they travel beside its entries.

A scale is a power of two, given as the number of times that it halves the step. Scales are sent as
entries past the end of the chunk: scale `i` has the key `size + i`, rows first, and its level is
the number of halvings. Only the scales that some entry needs are sent.
"""

import numpy as np
from numpy import float32, int32, uint8, uint32
from numpy.typing import NDArray

from diloco_sparse.kernels.arrays import Floats, Ints
from diloco_sparse.kernels.jit import kernel

Halvings = NDArray[uint8]
MAX_HALVINGS = 4


@kernel
def _factor(halvings: int) -> float32:
    return float32(1) / float32(1 << halvings)


@kernel
def to_factors(rows: Halvings, columns: Halvings) -> Floats:
    """What the step is multiplied by in each row, and then in each column."""
    halvings = np.concatenate((rows, columns))
    factors = np.empty(len(halvings), float32)
    for index in range(len(halvings)):
        factors[index] = _factor(halvings[index])
    return factors


@kernel
def attach(
    keys: Ints, levels: Ints, positions: Ints, rows: Halvings, columns: Halvings
) -> tuple[Ints, Ints]:
    """Append the scales of the rows and columns that `positions` lie in."""
    needed = np.zeros(len(rows) + len(columns), int32)
    for position in positions:
        row = uint32(position) // uint32(len(columns))
        column = position - row * len(columns)
        needed[row], needed[len(rows) + column] = rows[row], columns[column]
    (indices,) = np.nonzero(needed)
    scale_keys = (len(rows) * len(columns) + indices).astype(int32)
    return np.concatenate((keys, scale_keys)), np.concatenate((levels, needed[indices]))


@kernel
def detach(keys: Ints, levels: Ints, size: int, count: int) -> tuple[int, Floats]:
    """The number of entries that are weights, and the factors of the `count` rows and columns."""
    entries, factors = np.searchsorted(keys, size), np.ones(count, float32)
    for entry in range(entries, len(keys)):
        factors[keys[entry] - size] = _factor(levels[entry])
    return int(entries), factors
