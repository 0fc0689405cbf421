"""The baseline."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from diloco_sparse.compress.rule import Chunk, Compressor, Sent, beside
from diloco_sparse.kernels.reference import Found, Pending, hand_over
from diloco_sparse.wire.payload import Block


@dataclass(frozen=True)
class Dense(Compressor):
    """Send the whole pseudo-gradient in FP32, as torchft's `DiLoCo` does. No residual is kept."""

    relayed_from: ClassVar[float] = 3

    @property
    def retention(self) -> None:
        return None

    def select(
        self, chunk: Chunk, local: Tensor, residual: Tensor, exponent: int, slot: int, room: int
    ) -> Pending[Found | None]:
        moved = chunk.anchor - local
        if len(residual):  # What other islands handed over.
            moved += residual
        return hand_over(moved, moved[:0], moved)

    def block(self, chunk: Chunk, found: Found, exponent: int, slot: int) -> Block:
        return Block(floats=found.values.numpy())

    def fits(self, chunk: Chunk, block: Block) -> bool:
        return len(block.keys) == 0 and len(block.floats) == chunk.anchor.numel()

    def expand(self, chunk: Chunk, block: Block, slot: int) -> Sent:
        return Sent(None, beside(chunk, block.floats))
