"""The baseline."""

from dataclasses import dataclass

from torch import Tensor

from diloco_sparse import kernels
from diloco_sparse.compress.rule import Chunk, Compressor, Sent, beside
from diloco_sparse.wire.payload import Block


@dataclass(frozen=True)
class Dense(Compressor):
    """Send the whole pseudo-gradient in FP32, as torchft's `DiLoCo` does. No residual is kept."""

    @property
    def retention(self) -> None:
        return None

    def select(
        self, chunk: Chunk, local: Tensor, residual: Tensor, exponent: int, slot: int
    ) -> Block | None:
        moved = chunk.anchor - local
        return Block(floats=moved.numpy(force=True)) if kernels.on(moved).bounded(moved) else None

    def fits(self, chunk: Chunk, block: Block) -> bool:
        return len(block.keys) == 0 and len(block.floats) == chunk.anchor.numel()

    def expand(self, chunk: Chunk, block: Block, slot: int) -> Sent:
        return Sent(None, beside(chunk, block.floats))
