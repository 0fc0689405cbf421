"""The rule of the PULSE paper (arXiv 2602.03839)."""

from dataclasses import dataclass

import numpy as np

from diloco_sparse.compress.base import StatelessCompressor
from diloco_sparse.compress.chunks import Chunk
from diloco_sparse.compress.delta import Delta
from diloco_sparse.compress.settings import MANTISSA_BITS, PrecisionAware
from diloco_sparse.compress.surplus import Terms
from diloco_sparse.kernels.dispatch import kernels_for
from diloco_sparse.kernels.reference import Pending, Selection
from diloco_sparse.wire.payload import Block

_FP16_SMALLEST_NORMAL = 2.0**-14
_TOO_DENSE = 0.9
"""Past this share of a chunk, listing positions may cost more than sending the zeros."""


@dataclass(frozen=True)
class Pulse(PrecisionAware, StatelessCompressor):
    """Send the surplus, in FP32, wherever `round(anchor) != round(anchor - surplus)`.

    Attributes:
        precision: The format that is rounded to: "bf16", "fp16", "fp8" or "fp32".
        precision_by_name: Other precisions by glob pattern; the first that matches wins.
    """

    def select(self, chunk: Chunk, terms: Terms) -> Pending[Selection | None]:
        # FP8 weights are scaled to fill their range, so of that format only the mantissa counts.
        smallest = _FP16_SMALLEST_NORMAL if chunk.precision == "fp16" else 0.0
        mantissa = MANTISSA_BITS[chunk.precision]
        selection: Pending[Selection | None] = kernels_for(terms.anchor).gate(
            terms.anchor, terms.local, terms.residual, mantissa, smallest, terms.capacity
        )
        return selection

    def to_block(self, chunk: Chunk, selection: Selection) -> Block:
        positions, values = selection.positions.numpy(), selection.values.numpy()
        if len(positions) <= _TOO_DENSE * chunk.size:
            return Block(positions, np.ones_like(positions), values)
        spread = np.zeros(chunk.size, np.float32)
        spread[positions] = values
        return Block(floats=spread)

    def accepts(self, chunk: Chunk, block: Block) -> bool:
        keys, floats = len(block.keys), len(block.floats)
        return keys == floats or (keys == 0 and floats == chunk.size)

    def decode(self, chunk: Chunk, block: Block, slot: int) -> Delta:
        listed = len(block.keys) == len(block.floats)
        return Delta(chunk.to_device(block.keys) if listed else None, chunk.to_device(block.floats))

    def count(self, chunk: Chunk, block: Block) -> int:
        return len(block.keys) or int(np.count_nonzero(block.floats))
