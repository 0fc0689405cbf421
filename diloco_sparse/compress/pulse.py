"""The rule of the PULSE paper (arXiv 2602.03839)."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from diloco_sparse import kernels
from diloco_sparse.compress.rule import MANTISSA_BITS, Chunk, Gated, Sent, beside
from diloco_sparse.kernels.reference import Found, Pending
from diloco_sparse.wire.payload import Block

_FP16_SMALLEST_NORMAL = 2.0**-14
_TOO_DENSE = 0.9
"""Past this share of a chunk, listing positions may cost more than sending the zeros."""


@dataclass(frozen=True)
class Pulse(Gated):
    """Send the surplus, in FP32, wherever `round(anchor) != round(anchor - surplus)`.

    Attributes:
        precision: The format that is rounded to: "bf16", "fp16", "fp8" or "fp32".
        precision_by_name: Other precisions by glob pattern; the first that matches wins.
    """

    def select(
        self, chunk: Chunk, local: Tensor, residual: Tensor, exponent: int, slot: int, room: int
    ) -> Pending[Found | None]:
        anchor = chunk.anchor
        # FP8 weights are scaled to fill their range, so of that format only the mantissa counts.
        smallest = _FP16_SMALLEST_NORMAL if chunk.precision == "fp16" else 0.0
        found: Pending[Found | None] = kernels.on(anchor).gate(
            anchor, local, residual, MANTISSA_BITS[chunk.precision], smallest, room
        )
        return found

    def block(self, chunk: Chunk, found: Found, exponent: int, slot: int) -> Block:
        positions, values = found.positions.numpy(), found.values.numpy()
        if len(positions) <= _TOO_DENSE * chunk.anchor.numel():
            return Block(positions, np.ones_like(positions), values)
        spread = np.zeros(chunk.anchor.numel(), np.float32)
        spread[positions] = values
        return Block(floats=spread)

    def fits(self, chunk: Chunk, block: Block) -> bool:
        shape = len(block.keys), len(block.floats)
        return shape[0] == shape[1] or shape == (0, chunk.anchor.numel())

    def expand(self, chunk: Chunk, block: Block, slot: int) -> Sent:
        listed = len(block.keys) == len(block.floats)
        return Sent(beside(chunk, block.keys) if listed else None, beside(chunk, block.floats))

    def count(self, chunk: Chunk, block: Block) -> int:
        return len(block.keys) or int(np.count_nonzero(block.floats))
