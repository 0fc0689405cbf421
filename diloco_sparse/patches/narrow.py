"""Weights of 8 and 4 bits as 16-bit words, so that the coder of those serves them too.

A value's top bit becomes the word's sign, and its other bits the magnitude.
"""

from typing import NamedTuple

import numpy as np

from diloco_sparse.kernels import patch_cpu as cpu
from diloco_sparse.kernels.device import Ints
from diloco_sparse.kernels.patch_cpu import Words
from diloco_sparse.wire.primitives import Bytes


class Narrow(NamedTuple):
    bits: int
    shift: int
    """The right shift from a value's magnitude to what it is classed by."""

    def count(self, nbytes: int) -> int:
        return 8 * nbytes // self.bits

    def widen(self, data: Bytes) -> Words:
        """The values as words, filled up to a multiple of 64 with words of the top class."""
        if self.bits == 4:
            data = np.stack([data & 15, data >> 4], axis=1).ravel()
        return cpu.widen(data, self.bits)

    def written(self, old: Bytes, positions: Ints, words: Words) -> Bytes:
        """A copy of `old` with new values at these positions."""
        new = old.copy()
        cpu.scatter_narrow(new, positions, words, self.bits)
        return new


# Checkpoints hold packed 4-bit weights as integers, as often as in a dtype of their own.
FORMATS = {
    **dict.fromkeys(("F8_E4M3", "F8_E4M3FNUZ"), Narrow(8, 3)),
    **dict.fromkeys(("F8_E5M2", "F8_E5M2FNUZ"), Narrow(8, 2)),
    "F8_E8M0": Narrow(8, 7),
    **dict.fromkeys(("F4", "U8", "I8", "I32"), Narrow(4, 0)),
}
