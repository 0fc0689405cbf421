"""The dither that `quantize` adds, and the order that it puts a chunk's weights in.

A weight whose dither is near 0 or 1 needs only a small surplus to send a step. So such weights send
far more often than the rest, and with a predictable sign. The receiver knows the dither. Listing
the entries by dither, not by position, turns that knowledge into short gaps and runs of one sign.

A weight's *key* is its rank by the top byte of its dither, then by position. The weights of a
last, partial group keep their positions as keys.
"""

import numpy as np
from numpy import int32, uint32

from diloco_sparse.kernels.arrays import Ints
from diloco_sparse.kernels.jit import kernel
from diloco_sparse.kernels.reference import GROUP, STRIDE

_INVERSE_STRIDE = pow(STRIDE, -1, GROUP)


@kernel
def phases(size: int, seed: int, shift: int) -> Ints:
    """The dither of each group's first weight, in 2^-32: MurmurHash3's finaliser, plus `shift`."""
    hashes = np.empty(-(-size // GROUP), int32)
    for group in range(len(hashes)):
        x = uint32(seed + group)
        x = uint32((x ^ x >> 16) * 0x85EBCA6B)
        x = uint32((x ^ x >> 13) * 0xC2B2AE35)
        hashes[group] = (x ^ x >> 16) + shift
    return hashes


@kernel
def to_keys(positions: Ints, levels: Ints, phases: Ints, size: int) -> tuple[Ints, Ints]:
    """Counting-sort entries from rising positions into rising keys."""
    groups = size // GROUP
    bands = np.empty(len(positions), np.int16)
    cursors = np.zeros(GROUP + 2, int32)
    for entry, position in enumerate(positions):
        band = ((phases[position // GROUP] >> 24) + position * STRIDE) % GROUP
        bands[entry] = band if position < groups * GROUP else GROUP
        cursors[bands[entry] + 1] += 1
    for band in range(GROUP):
        cursors[band + 1] += cursors[band]
    keys, ordered = np.empty_like(positions), np.empty_like(levels)
    for entry, position in enumerate(positions):
        band = bands[entry]
        keys[cursors[band]] = band * groups + position // GROUP if band < GROUP else position
        ordered[cursors[band]] = levels[entry]
        cursors[band] += 1
    return keys, ordered


@kernel
def to_positions(keys: Ints, phases: Ints, size: int) -> Ints:
    """The position that each key stands for."""
    groups = size // GROUP
    positions = keys.copy()
    for entry, key in enumerate(keys):
        if key < groups * GROUP:
            band = uint32(key) // uint32(groups)
            group = key - band * groups
            lane = (band - (phases[group] >> 24)) * _INVERSE_STRIDE % GROUP
            positions[entry] = group * GROUP + lane
    return positions
