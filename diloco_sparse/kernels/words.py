"""The kernels of patches: which 16-bit words changed, told in terms of the old ones.

A step of one size changes a small weight far more often than a large one, and by more
representable values. The receiver holds the old weights. So words are put in *classes* by their old
exponent, and a changed word's *key* is its rank by class, then by position.

Arrays of words have a length that is a multiple of 64.
"""

import numpy as np
from numpy import int16, int32, uint16
from numpy.typing import NDArray

from diloco_sparse.kernels.cpu import Ints
from diloco_sparse.kernels.jit import kernel, trailing_zeros
from diloco_sparse.kernels.lanes import CLASSES, LANES, at_most, differing, members, popcount, tally

Words = NDArray[uint16]

_BELOW_BASE = 0.03
"""The share of the changes that the lowest class may lump together."""


@kernel
def diff(old: Words, new: Words) -> Ints:
    """The rising positions at which the bits differ."""
    positions, count = np.empty(len(old) + 4, int32), 0
    for start in range(0, len(old), LANES):
        mask = differing(old, new, start)
        at, count = count, count + popcount(mask)
        while True:  # Writing four blindly spares most blocks a mispredicted branch.
            for _ in range(4):
                positions[at] = start + trailing_zeros(mask)
                at, mask = at + 1, mask & mask - 1
            if not mask:
                break
    return positions[:count].copy()


@kernel
def _ordinal(word: int) -> int:
    """Maps sign and magnitude to a number that rises with the value, and back. -0 is below +0."""
    signed = int16(word)
    return int(signed ^ signed >> 15 & 0x7FFF)


@kernel
def _count(old: Words, shift: int, base: int) -> tuple[NDArray[int32], Ints]:
    """How many words of each class precede each block, and the first key of each class."""
    blocks = len(old) // LANES
    table = np.empty((CLASSES, blocks + 1 + LANES), int32)
    table[:, 0], table[:, blocks + 1 :] = 0, np.iinfo(int32).max
    for start in range(0, len(old), LANES):
        tally(old, start, shift, base, table)
    firsts = np.zeros(CLASSES + 1, int32)
    firsts[1:] = np.cumsum(table[:, blocks])
    return table, firsts


@kernel
def to_keys(old: Words, new: Words, positions: Ints, shift: int) -> tuple[int, Ints, Ints, Ints]:
    """Returns the base exponent, rising keys, their distances, and the count in each class."""
    exponents, histogram = np.empty(len(positions), int32), np.zeros(256, int32)
    for entry, position in enumerate(positions):
        exponents[entry] = (old[position] & 0x7FFF) >> shift
        histogram[exponents[entry]] += 1
    base = int(np.searchsorted(np.cumsum(histogram), _BELOW_BASE * len(positions)))
    counts = np.zeros(CLASSES, int32)
    for exponent in range(256):
        counts[min(max(exponent - base, 0), CLASSES - 1)] += histogram[exponent]

    table, firsts = _count(old, shift, base)
    cursors = np.cumsum(counts) - counts
    keys, distances = np.empty_like(positions), np.empty_like(positions)
    for entry, position in enumerate(positions):
        kind, block = min(max(exponents[entry] - base, 0), CLASSES - 1), position // LANES
        before = members(old, block * LANES, shift, base, kind) & (1 << position % LANES) - 1
        keys[cursors[kind]] = firsts[kind] + table[kind, block] + popcount(before)
        distances[cursors[kind]] = int16(_ordinal(new[position]) - _ordinal(old[position]))
        cursors[kind] += 1
    return base, keys, distances, counts


@kernel
def _nth_bit(mask: int, n: int) -> int:
    """The index of a mask's set bit number `n`, by halving and without a branch."""
    index = 0
    for half in (32, 16, 8, 4, 2, 1):
        low = popcount(mask >> index & (1 << half) - 1)
        beyond = -int(n >= low)
        index, n = index + (half & beyond), n - (low & beyond)
    return index


@kernel
def from_keys(old: Words, keys: Ints, distances: Ints, shift: int, base: int) -> tuple[Ints, Words]:
    """Undo `to_keys`: distinct positions and their new words. Keys rise, below `len(old)`."""
    table, firsts = _count(old, shift, base)
    positions, values = np.empty_like(keys), np.empty(len(keys), uint16)
    # Three short loops, since the processor overlaps their iterations and not those of a long one.
    entry = 0
    for kind in range(CLASSES):
        row, block, first = table[kind], 0, entry
        while entry < len(keys) and keys[entry] < firsts[kind + 1]:
            rank, passed = keys[entry] - firsts[kind], LANES
            while passed == LANES:
                passed = at_most(row, block + 1, rank)
                block += passed
            positions[entry] = block * LANES + rank - row[block]
            entry += 1
        for found in range(first, entry):
            start, nth = positions[found] & -LANES, positions[found] & LANES - 1
            positions[found] = start + _nth_bit(members(old, start, shift, base, kind), nth)
    for entry, position in enumerate(positions):
        values[entry] = _ordinal(_ordinal(old[position]) + distances[entry])
    return positions, values


@kernel
def scatter(words: Words, positions: Ints, values: Words) -> None:
    for entry, position in enumerate(positions):
        words[position] = values[entry]
