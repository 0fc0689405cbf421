"""The baselines: dense, PULSE (arXiv 2602.03839) and SparseLoCo (arXiv 2508.15706)."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from diloco_sparse.compress import base
from diloco_sparse.compress.base import Assignment, Encoded, State
from diloco_sparse.compress.chunks import TILE, Chunk, Layout
from diloco_sparse.compress.surplus import Surplus
from diloco_sparse.errors import require_count, require_number
from diloco_sparse.kernels.device import Floats, Ints, parallel_map
from diloco_sparse.kernels.table import Deltas
from diloco_sparse.wire.payload import Block, Blocks

_TOO_DENSE = 0.9
"""Past this share of a chunk, listing positions may cost more than sending the zeros."""
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_LEVELS = np.array([-2, -1, 1, 2], np.int32)


class _Floats(base.Reader):
    """Reads FP32 values. A block that is not empty has one for each key, or else each weight."""

    def accepts(self, blocks: Blocks, layout: Layout) -> bool:
        wanted = np.where(blocks.keys.sizes, blocks.keys.sizes, layout.table.records["size"])
        return np.array_equal(blocks.floats.sizes, wanted * blocks.filled)

    def decode(self, blocks: Blocks, layout: Layout, slot: int) -> Deltas:
        return Deltas(blocks.keys, blocks.floats, np.ones(len(layout.chunks), np.float32))


@dataclass(frozen=True)
class Dense(_Floats, base.Compressor):
    """Send the whole pseudo-gradient in FP32, as torchft's `DiLoCo` does. No residual is kept."""

    relayed_from: ClassVar[float] = 3
    error_decay = None

    def encode(self, surplus: Surplus, assignment: Assignment, state: State) -> Encoded:
        return surplus.blocks(lambda _, values: Block(floats=values.numpy(force=True))), {}

    def accepts(self, blocks: Blocks, layout: Layout) -> bool:
        return not len(blocks.keys.flat) and super().accepts(blocks, layout)

    def count(self, blocks: Blocks) -> int:
        return len(blocks.floats.flat)


@dataclass(frozen=True)
class Pulse(_Floats, base.PrecisionAware):
    """Send the surplus, in FP32, wherever `round(anchor) != round(anchor - surplus)`.

    Attributes:
        precision: The format that is rounded to: "bf16", "fp16", "fp8" or "fp32".
        precision_by_name: Other precisions by glob pattern; the first that matches wins.
    """

    def encode(self, surplus: Surplus, assignment: Assignment, state: State) -> Encoded:
        return surplus.blocks(self._choose), {}

    def _choose(self, chunk: Chunk, values: Tensor) -> Block:
        anchor, precision = chunk.anchor, chunk.param.precision
        changed = _round(anchor, precision) != _round(anchor - values, precision)
        if len(positions := changed.nonzero()[:, 0]) > _TOO_DENSE * chunk.size:
            return Block(floats=values.where(changed, 0).numpy(force=True))
        keys = positions.int().numpy(force=True)
        return Block(keys, np.ones_like(keys), values[positions].numpy(force=True))


class _Bins(base.Reader):
    """Reads 2-bit values. Rounds of format version 1 took the plain mean of these."""

    def accepts(self, blocks: Blocks, layout: Layout) -> bool:
        return all(np.isin(b.levels, _LEVELS[: len(b.floats)]).all() for b in blocks)

    def decode(self, blocks: Blocks, layout: Layout, slot: int) -> Deltas:
        return Deltas.of((block.keys, _values(block)) for block in blocks)


@dataclass(frozen=True)
class TopK(_Bins, base.Compressor):
    """Send the `k` largest surpluses of each 64 x 64 tile as 2-bit values.

    The bits are the sign, and whether the magnitude is above the mean of those chosen. Each of
    the four bins decodes to the mean of its members. A tensor that does not divide into tiles is
    cut into runs of 4,096 weights. The rule is meant for an outer step without momentum.

    A round clips each island's values to the islands' median norm, chunk by chunk. Each weight then
    takes the mean of the islands that sent it, and not of all.

    Attributes:
        k: How many of each 4,096 weights are sent.
        decay: What the residual is multiplied by in each round.
    """

    k: int = 128
    decay: float = 0.95
    version_1 = _Bins()

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", require_count("k", self.k, 1, TILE * TILE))
        object.__setattr__(self, "decay", require_number("decay", self.decay, 0, 1))

    @property
    def error_decay(self) -> float:
        return self.decay

    def encode(self, surplus: Surplus, assignment: Assignment, state: State) -> Encoded:
        return surplus.blocks(self._choose), {}

    def average(self, updates: Sequence[tuple[Blocks, float]], layout: Layout) -> Deltas:
        listed = [(list(blocks), weight) for blocks, weight in updates]

        def mean(chunk: Chunk) -> tuple[Ints, Floats]:
            terms = ((blocks[chunk.number], weight) for blocks, weight in listed)
            return _clipped_mean([term for term in terms if not term[0].is_empty], chunk.size)

        return Deltas.of(parallel_map(mean, layout.chunks))

    def _choose(self, chunk: Chunk, surplus: Tensor) -> Block:
        width = chunk.param.shape[-1] if len(chunk.param.shape) > 1 else 1
        chosen = self._largest(surplus.abs(), width).sort().values
        positions, values = chosen.int().numpy(force=True), surplus[chosen].numpy(force=True)
        positions, values = positions[values != 0], values[values != 0]
        if len(positions) <= len(_LEVELS):  # Each value can have a bin to itself.
            return Block(positions, _LEVELS[: len(positions)], values)
        large = np.abs(values) > np.abs(values).mean()
        bins = np.where(values < 0, 1 - large, 2 + large)
        means = np.bincount(bins, values, 4) / np.bincount(bins, minlength=4).clip(min=1)
        return Block(positions, _LEVELS[bins], means.astype(np.float32))

    def _largest(self, magnitudes: Tensor, width: int) -> Tensor:
        """The positions of the largest `k` of each tile, and of a share of a last, short run."""
        size, area = len(magnitudes), TILE * TILE
        positions = torch.arange(size, device=magnitudes.device)
        if width % TILE == 0:
            tiled = size - size % (TILE * width)
            squares = positions[:tiled].view(-1, TILE, width // TILE, TILE).transpose(1, 2)
            positions = torch.cat([squares.flatten(), positions[tiled:]])
        whole = size - size % area
        chosen = []
        for tiles in positions[:whole].view(-1, area), positions[whole:][None]:
            k = math.ceil(self.k * tiles.shape[1] / area)
            largest = magnitudes[tiles].topk(k, sorted=False).indices
            chosen.append(tiles.gather(1, largest).flatten())
        return torch.cat(chosen)


def _round(values: Tensor, precision: str) -> Tensor:
    """FP8 weights are scaled to fill their range, so of that format only the mantissa counts."""
    if precision != "fp8":
        return values.to(_DTYPES[precision])
    bits, dropped = values.view(torch.int32), 23 - base.MANTISSA_BITS[precision]
    bits = bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)  # To nearest, ties to even.
    return (bits & -(1 << dropped)).view(torch.float32)


def _clipped_mean(blocks: Sequence[tuple[Block, float]], size: int) -> tuple[Ints, Floats]:
    norms = [_norm(block) for block, _ in blocks]
    median, (sums, weights) = statistics.median_low(norms or [0]), np.zeros((2, size))
    for (block, weight), norm in zip(blocks, norms, strict=True):
        clip = median / norm if norm > median else 1.0
        sums[block.keys] += _values(block).astype(np.float64) * (weight * clip)
        weights[block.keys] += weight
    positions = np.flatnonzero(weights).astype(np.int32)
    return positions, (sums[positions] / weights[positions]).astype(np.float32)


def _values(block: Block) -> Floats:
    return block.floats[np.searchsorted(_LEVELS, block.levels)]


def _norm(block: Block) -> float:
    """The norm of a block's values, by a sum that every machine rounds alike."""
    counts = [np.count_nonzero(block.levels == level) for level in _LEVELS]
    bins = zip(counts, block.floats.tolist(), strict=False)
    return math.sqrt(math.fsum(count * value * value for count, value in bins))
