"""The dither that `quantize` adds, and the order that it puts a chunk's weights in.

A weight whose dither is near 0 or 1 needs only a small surplus to send a step. So such weights send
far more often than the rest, and with a predictable sign. The receiver knows the dither. Listing
the entries by dither, not by position, turns that knowledge into short gaps and runs of one sign.

Dither belongs to the whole tensor, so a chunk may begin `lead` weights into a group, and end
within one. A weight's *key* is its rank by the top byte of its dither and then by position, among
all weights of the groups that its chunk touches.
"""

from functools import cache

import numpy as np
from numpy import int32, uint32

from diloco_sparse.kernels.device import Ints, kernel
from diloco_sparse.kernels.reference import GROUP, STRIDE

_INVERSE_STRIDE = pow(STRIDE, -1, GROUP)


@cache
def shift(slot: int) -> int:
    """Reversed bits shift the dither of slots 0, 1, 2, 3 by 0, 1/2, 1/4, 3/4 of a step.

    When islands move a weight alike, their thresholds interleave, and the mean is rounded to a
    fraction of the step.
    """
    return int(f"{slot:032b}"[::-1], 2)


@kernel
def phases(groups: int, seed: int, shift: int) -> Ints:
    """The dither of each group's first weight, in 2^-32: MurmurHash3's finaliser, plus `shift`."""
    hashes = np.empty(groups, int32)
    for group in range(groups):
        x = uint32(seed + group)
        x = uint32((x ^ x >> 16) * 0x85EBCA6B)
        x = uint32((x ^ x >> 13) * 0xC2B2AE35)
        hashes[group] = (x ^ x >> 16) + shift
    return hashes


@kernel
def to_keys(positions: Ints, levels: Ints, phases: Ints, lead: int) -> tuple[Ints, Ints]:
    """Counting-sort entries from rising positions into rising keys."""
    bands = np.empty(len(positions), np.uint8)
    cursors = np.zeros(GROUP + 1, int32)
    for entry in range(len(positions)):
        place = uint32(positions[entry] + lead)
        bands[entry] = (phases[place // GROUP] >> 24) + place * STRIDE
        cursors[bands[entry] + 1] += 1
    for band in range(GROUP):
        cursors[band + 1] += cursors[band]
    keys, ordered = np.empty_like(positions), np.empty_like(levels)
    for entry in range(len(positions)):
        band = bands[entry]
        at = uint32(cursors[band])
        keys[at] = band * len(phases) + uint32(positions[entry] + lead) // GROUP
        ordered[at] = levels[entry]
        cursors[band] += 1
    return keys, ordered


@kernel
def to_positions(keys: Ints, phases: Ints, lead: int) -> Ints:
    """The position that each key stands for. A damaged key's may lie outside the chunk."""
    positions = np.empty_like(keys)
    for entry, key in enumerate(keys):
        band, group = divmod(uint32(key), uint32(len(phases)))
        lane = (band - (phases[group] >> 24)) * _INVERSE_STRIDE % GROUP
        positions[entry] = group * GROUP + lane - lead
    return positions
