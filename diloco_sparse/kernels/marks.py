"""A chunk's marks: how often the step is halved in each of its rows, and in each column.

They travel as entries past the end of the chunk: mark `m` has the key `size + m`, rows first, and
its level is the number of halvings. Only those go that an entry needs.
"""

import numpy as np
from numpy import float32, int32, uint8, uint32
from numpy.typing import NDArray

from diloco_sparse.kernels.cpu import Floats, Ints
from diloco_sparse.kernels.jit import kernel

Marks = NDArray[uint8]
MOST = 4
"""Halvings in one mark."""


@kernel
def _factor(halvings: int) -> float32:
    return float32(1) / float32(1 << halvings)


@kernel
def scales(rows: Marks, columns: Marks) -> Floats:
    """What the step is multiplied by in each row, and then in each column."""
    halvings = np.concatenate((rows, columns))
    factors = np.empty(len(halvings), float32)
    for mark in range(len(halvings)):
        factors[mark] = _factor(halvings[mark])
    return factors


@kernel
def attach(
    keys: Ints, levels: Ints, positions: Ints, rows: Marks, columns: Marks
) -> tuple[Ints, Ints]:
    """Append the marks of the rows and columns that `positions` lie in."""
    needed = np.zeros(len(rows) + len(columns), int32)
    for position in positions:
        row = uint32(position) // uint32(len(columns))
        column = position - row * len(columns)
        needed[row], needed[len(rows) + column] = rows[row], columns[column]
    (marks,) = np.nonzero(needed)
    beyond = (len(rows) * len(columns) + marks).astype(int32)
    return np.concatenate((keys, beyond)), np.concatenate((levels, needed[marks]))


@kernel
def detach(keys: Ints, levels: Ints, size: int, count: int) -> tuple[int, Floats]:
    """How many entries are weights', and the scales of the chunk's `count` rows and columns."""
    entries, factors = np.searchsorted(keys, size), np.ones(count, float32)
    for entry in range(entries, len(keys)):
        factors[keys[entry] - size] = _factor(levels[entry])
    return int(entries), factors
