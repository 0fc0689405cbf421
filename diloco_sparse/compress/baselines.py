"""The baselines: dense, PULSE (arXiv 2602.03839) and SparseLoCo (arXiv 2508.15706)."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from diloco_sparse.compress import base
from diloco_sparse.compress.base import Assignment, Blocks, Deltas, Encoded, State
from diloco_sparse.compress.chunks import TILE, Chunk
from diloco_sparse.compress.surplus import Delta, Surplus
from diloco_sparse.errors import require_number
from diloco_sparse.kernels.device import Floats, parallel_map
from diloco_sparse.kernels.reference import Selected, Selection, Terms, gate, selection_to_host
from diloco_sparse.wire.payload import Block

_FP16_SMALLEST_NORMAL = 2.0**-14
_TOO_DENSE = 0.9
"""Past this share of a chunk, listing positions may cost more than sending the zeros."""
_LEVELS = np.array([-2, -1, 1, 2], np.int32)


@dataclass(frozen=True)
class Dense(base.Compressor):
    """Send the whole pseudo-gradient in FP32, as torchft's `DiLoCo` does. No residual is kept."""

    relayed_from: ClassVar[float] = 3

    @property
    def error_decay(self) -> None:
        return None

    def encode(self, surplus: Surplus, assignment: Assignment, state: State) -> Encoded:
        return {chunk: Block(floats=values) for chunk, values in surplus.values().items()}, {}

    def accepts(self, blocks: Blocks) -> bool:
        return all(not len(b.keys) and len(b.floats) == chunk.size for chunk, b in blocks.items())

    def decode(self, blocks: Blocks, slot: int) -> Deltas:
        return {chunk: Delta(None, block.floats) for chunk, block in blocks.items()}

    def count(self, blocks: Iterable[Block]) -> int:
        return sum(len(block.floats) for block in blocks)


@dataclass(frozen=True)
class Pulse(base.PrecisionAware):
    """Send the surplus, in FP32, wherever `round(anchor) != round(anchor - surplus)`.

    Attributes:
        precision: The format that is rounded to: "bf16", "fp16", "fp8" or "fp32".
        precision_by_name: Other precisions by glob pattern; the first that matches wins.
    """

    def encode(self, surplus: Surplus, assignment: Assignment, state: State) -> Encoded:
        return surplus.select(self._select, self._to_block), {}

    def accepts(self, blocks: Blocks) -> bool:
        return all(len(b.floats) == (len(b.keys) or chunk.size) for chunk, b in blocks.items())

    def decode(self, blocks: Blocks, slot: int) -> Deltas:
        return {c: Delta(b.keys if len(b.keys) else None, b.floats) for c, b in blocks.items()}

    def _select(self, chunk: Chunk, terms: Terms) -> Selected:
        # FP8 weights are scaled to fill their range, so of that format only the mantissa counts.
        smallest = _FP16_SMALLEST_NORMAL if chunk.precision == "fp16" else 0.0
        return gate(terms, base.MANTISSA_BITS[chunk.precision], smallest)

    def _to_block(self, chunk: Chunk, selection: Selection) -> Block:
        positions, values = selection.positions.numpy(), selection.values.numpy()
        if len(positions) <= _TOO_DENSE * chunk.size:
            return Block(positions, np.ones_like(positions), values)
        spread = np.zeros(chunk.size, np.float32)
        spread[positions] = values
        return Block(floats=spread)


class _Bins(base.Reader):
    """Reads 2-bit values. Rounds of format version 1 took the plain mean of these."""

    def accepts(self, blocks: Blocks) -> bool:
        return all(np.isin(b.levels, _LEVELS[: len(b.floats)]).all() for b in blocks.values())

    def decode(self, blocks: Blocks, slot: int) -> Deltas:
        return {chunk: Delta(block.keys, _values(block)) for chunk, block in blocks.items()}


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

    def __post_init__(self) -> None:
        require_number("k", self.k, 1, TILE * TILE)
        require_number("decay", self.decay, 0, 1)
        if not isinstance(self.k, int | np.integer):
            raise ValueError(f"k must be a whole number, not {self.k!r}")
        object.__setattr__(self, "k", int(self.k))
        object.__setattr__(self, "decay", float(self.decay))

    @property
    def error_decay(self) -> float:
        return self.decay

    @property
    def version_1(self) -> base.Reader:
        return _Bins()

    def encode(self, surplus: Surplus, assignment: Assignment, state: State) -> Encoded:
        return surplus.select(self._select, self._to_block), {}

    def average(self, updates: Sequence[tuple[Blocks, float]]) -> Deltas:
        terms: dict[Chunk, list[tuple[Block, float]]] = defaultdict(list)
        for blocks, weight in updates:
            for chunk, block in blocks.items():
                terms[chunk].append((block, weight))
        means = parallel_map(lambda chunk: _clipped_mean(terms[chunk], chunk.size), list(terms))
        return dict(zip(terms, means, strict=True))

    def _select(self, chunk: Chunk, terms: Terms) -> Selected:
        surplus = terms.surplus()
        width = chunk.shape[-1] if len(chunk.shape) > 1 else 1
        chosen = self._largest(surplus.abs(), width).sort().values
        return selection_to_host(surplus, chosen, surplus[chosen])

    def _to_block(self, chunk: Chunk, selection: Selection) -> Block:
        moved = selection.values != 0
        positions, values = selection.positions[moved].numpy(), selection.values[moved].numpy()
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


def _clipped_mean(blocks: Sequence[tuple[Block, float]], size: int) -> Delta:
    norms = [_norm(block) for block, _ in blocks]
    median, (sums, weights) = statistics.median_low(norms), np.zeros((2, size))
    for (block, weight), norm in zip(blocks, norms, strict=True):
        clip = median / norm if norm > median else 1.0
        sums[block.keys] += _values(block).astype(np.float64) * (weight * clip)
        weights[block.keys] += weight
    positions = np.flatnonzero(weights).astype(np.int32)
    return Delta(positions, (sums[positions] / weights[positions]).astype(np.float32))


def _values(block: Block) -> Floats:
    return block.floats[np.searchsorted(_LEVELS, block.levels)]


def _norm(block: Block) -> float:
    """The norm of a block's values, by a sum that every machine rounds alike."""
    counts = [np.count_nonzero(block.levels == level) for level in _LEVELS]
    bins = zip(counts, block.floats.tolist(), strict=False)
    return math.sqrt(math.fsum(count * value * value for count, value in bins))
