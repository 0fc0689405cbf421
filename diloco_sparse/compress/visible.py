"""The default: whole numbers of a step that the forward pass can see."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from diloco_sparse import kernels
from diloco_sparse.compress.rule import (
    MANTISSA_BITS,
    Chunk,
    Gated,
    Sample,
    Sent,
    beside,
    require_number,
)
from diloco_sparse.kernels import marks, offsets
from diloco_sparse.kernels.cpu import Floats, Ints
from diloco_sparse.kernels.reference import Found, Grid, Pending
from diloco_sparse.wire.payload import MAX_EXPONENT, MIN_EXPONENT, Block

_TINY = 4096
"""A tensor with fewer weights than this, like any vector, cannot average rounding noise away."""
_NARROWEST, _WIDEST = 64, 60_000
"""Of the rows that take marks. Shorter ones do not repay theirs, and longer ones fill a chunk."""
_IDLE_STEP = 2.0**-20
"""The least first step of a tensor that has not been seen to move."""


@dataclass(frozen=True)
class Visible(Gated):
    """Send `floor(surplus / step + offset) * step`.

    The offset, in [0, 1), is fixed for each weight and island, which makes the rounding unbiased
    from the first round. The step is a power of two for each tensor, near

        max(spacings * spacing(RMS(anchor)), displacements * RMS(anchor - local))

    and for a single weight never below its own spacing. Larger values send fewer bytes and more
    noise. In the few rows and columns with outsized gradients, the step is then halved some times.

    Attributes:
        precision: The format that the forward pass reads: "bf16", "fp16", "fp8" or "fp32".
        precision_by_name: Other precisions by glob pattern; the first that matches wins.
        spacings: The step in spacings of a typical weight. It rules in fine-tuning.
        displacements: The step in typical movements of a round. It rules in pre-training.
        max_bytes: The most that an island sends in a round, to all its peers together. Steps are
            made larger as far as that takes.
    """

    spacings: float = 8.0
    displacements: float = 24.0
    max_bytes: int | None = None
    relayed_from: ClassVar[float] = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("spacings", "displacements"):
            require_number(name, getattr(self, name), 0)
            object.__setattr__(self, name, float(getattr(self, name)))
        if self.max_bytes is not None:
            require_number("max_bytes", self.max_bytes, 1)
            object.__setattr__(self, "max_bytes", int(self.max_bytes))

    @property
    def ceiling(self) -> int | None:
        return self.max_bytes

    def takes_marks(self, shape: torch.Size) -> bool:
        return not _is_small(shape) and _NARROWEST <= shape[-1] <= _WIDEST

    def exponent(self, chunk: Chunk, sample: Sample, held: int | None) -> int:
        size, movement = map(_rms, sample)
        aim = max(self.spacings * _spacing(chunk) * size, self.displacements * movement)
        if _is_small(chunk.shape):
            aim = movement
        if not (0 < movement < math.inf and 0 < aim < math.inf):
            if held is not None:
                return held
            aim = aim if _IDLE_STEP < aim < math.inf else _IDLE_STEP
        # A new step moves every threshold and sets off a burst of sends, so hold the old one.
        if held is not None and abs(math.log2(aim) - held) <= 1:
            return held
        return min(max(round(math.log2(aim)), MIN_EXPONENT), MAX_EXPONENT)

    def select(
        self, chunk: Chunk, local: Tensor, residual: Tensor, exponent: int, slot: int, room: int
    ) -> Pending[Found | None]:
        anchor, phases = chunk.anchor, beside(chunk, _phases(chunk, slot))
        grid = _grid(chunk, exponent, marks.scales(*chunk.marks) if chunk.marks else None)
        found: Pending[Found | None] = kernels.on(anchor).quantize(
            anchor, local, residual, phases, grid, room
        )
        return found

    def block(self, chunk: Chunk, found: Found, exponent: int, slot: int) -> Block:
        positions, levels = found.positions.numpy(), found.values.numpy()
        keys, levels = offsets.to_keys(
            positions, levels, _phases(chunk, slot), chunk.anchor.numel()
        )
        if chunk.marks:
            keys, levels = marks.attach(keys, levels, positions, *chunk.marks)
        return Block(keys, levels, exponent=exponent)

    def fits(self, chunk: Chunk, block: Block) -> bool:
        halvings = block.levels[self.count(chunk, block) :].tolist()
        return len(block.floats) == 0 and all(0 < count <= marks.MOST for count in halvings)

    def expand(self, chunk: Chunk, block: Block, slot: int) -> Sent:
        anchor, size = chunk.anchor, chunk.anchor.numel()
        count, scales = marks.detach(block.keys, block.levels, size, chunk.keys - size)
        keyed = offsets.to_positions(block.keys[:count], _phases(chunk, slot), size)
        positions, levels = beside(chunk, keyed), beside(chunk, block.levels[:count])
        grid = _grid(chunk, block.exponent, scales if count < len(block.keys) else None)
        return Sent(positions, kernels.on(anchor).dequantize(anchor, positions, levels, grid))

    def count(self, chunk: Chunk, block: Block) -> int:
        return int(block.keys.searchsorted(np.int32(chunk.anchor.numel())))


def _grid(chunk: Chunk, exponent: int, scales: Floats | None) -> Grid:
    if scales is None:
        return Grid(2.0**exponent, _spacing(chunk))
    return Grid(2.0**exponent, _spacing(chunk), beside(chunk, scales), chunk.shape[-1])


def _is_small(shape: torch.Size) -> bool:
    return len(shape) < 2 or shape.numel() < _TINY


def _spacing(chunk: Chunk) -> float:
    """The gap between neighbouring values of the chunk's format, for a weight of 1."""
    return 2.0 ** -MANTISSA_BITS["fp32" if _is_small(chunk.shape) else chunk.precision]


def _phases(chunk: Chunk, slot: int) -> Ints:
    # Reversed bits shift slots 0, 1, 2, 3 by 0, 1/2, 1/4, 3/4 of a step. When islands move a weight
    # alike, their thresholds interleave, and the mean is rounded to a fraction of the step.
    shift = int(f"{slot:032b}"[::-1], 2)
    return offsets.phases(chunk.anchor.numel(), chunk.seed, shift)


def _rms(values: Floats) -> float:
    return math.sqrt(np.square(values, dtype=np.float64).sum() / max(values.size, 1))
