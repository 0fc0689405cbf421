"""Reads the `visible` updates of format version 1, which stored buckets hold."""

import numpy as np
import torch

from diloco_sparse.compress.base import Reader
from diloco_sparse.compress.chunks import Chunk, seed_of
from diloco_sparse.compress.delta import Delta
from diloco_sparse.compress.settings import MANTISSA_BITS
from diloco_sparse.kernels import dither
from diloco_sparse.kernels.reference import GROUP
from diloco_sparse.wire.payload import Block

_MAX_HALVINGS, _EXPONENT = 4, 0x7F800000


class VisibleReader(Reader):
    """A step is a power of two, raised to its weight's spacing, and halved by row and column."""

    def key_limit(self, chunk: Chunk) -> int:
        """The rows' and the columns' numbers of halvings are entries after the weights'."""
        scaled = not _is_small(chunk) and 64 <= chunk.shape[-1] <= 60_000
        return chunk.size + (chunk.size // chunk.shape[-1] + chunk.shape[-1] if scaled else 0)

    def accepts(self, chunk: Chunk, block: Block) -> bool:
        halvings = block.levels[block.keys >= chunk.size]
        return not len(block.floats) and bool(((halvings > 0) & (halvings <= _MAX_HALVINGS)).all())

    def decode(self, chunk: Chunk, block: Block, slot: int) -> Delta:
        count, groups = np.searchsorted(block.keys, chunk.size), chunk.size // GROUP
        phases = dither.phases(groups, seed_of(chunk.label), dither.shift(slot))
        positions = block.keys[:count].copy()
        grouped = positions < groups * GROUP  # The keys of a last, short group are positions.
        positions[grouped] = dither.to_positions(positions[grouped], phases, 0)

        halvings = np.zeros(self.key_limit(chunk) - chunk.size, np.int32)
        halvings[block.keys[count:] - chunk.size] = block.levels[count:]
        levels = block.levels[:count].astype(np.float32)
        if len(halvings):
            rows, columns = np.divmod(positions, width := chunk.shape[-1])
            levels = np.ldexp(levels, -halvings[rows] - halvings[columns - width])

        found = chunk.to_device(positions)
        leading = (chunk.anchor[found].view(torch.int32) & _EXPONENT).view(torch.float32)
        spacing = 2.0 ** -MANTISSA_BITS["fp32" if _is_small(chunk) else chunk.precision]
        steps = (leading * spacing).clamp(min=2.0**block.exponent)
        return Delta(found, chunk.to_device(levels) * steps)


def _is_small(chunk: Chunk) -> bool:
    return len(chunk.shape) < 2 or chunk.shape.numel() < 4096
