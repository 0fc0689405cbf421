"""The baseline: no compression."""

from dataclasses import dataclass
from typing import ClassVar

from diloco_sparse.compress.base import StatelessCompressor
from diloco_sparse.compress.chunks import Chunk
from diloco_sparse.compress.delta import Delta
from diloco_sparse.kernels.reference import Selection
from diloco_sparse.wire.payload import Block


@dataclass(frozen=True)
class Dense(StatelessCompressor):
    """Send the whole pseudo-gradient in FP32, as torchft's `DiLoCo` does. No residual is kept."""

    relayed_from: ClassVar[float] = 3

    @property
    def error_decay(self) -> None:
        return None

    def to_block(self, chunk: Chunk, selection: Selection) -> Block:
        return Block(floats=selection.values.numpy())

    def accepts(self, chunk: Chunk, block: Block) -> bool:
        return len(block.keys) == 0 and len(block.floats) == chunk.size

    def decode(self, chunk: Chunk, block: Block, slot: int) -> Delta:
        return Delta(None, chunk.to_device(block.floats))
