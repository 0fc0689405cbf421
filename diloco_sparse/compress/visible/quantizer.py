"""Quantizes one chunk with a given step size, and decodes the result."""

from functools import cache
from typing import NamedTuple

import torch

from diloco_sparse.compress.chunks import Chunk
from diloco_sparse.compress.delta import Delta
from diloco_sparse.compress.settings import MANTISSA_BITS
from diloco_sparse.compress.surplus import Terms
from diloco_sparse.kernels import dither, scales
from diloco_sparse.kernels.arrays import Floats, Ints
from diloco_sparse.kernels.dispatch import kernels_for
from diloco_sparse.kernels.reference import Grid, Pending, Selection
from diloco_sparse.kernels.scales import Halvings
from diloco_sparse.wire.payload import Block

_SMALL = 4096
_NARROWEST, _WIDEST = 64, 60_000
"""The widths that take scales. Shorter rows do not repay theirs, and longer ones fill a chunk."""

RowsAndColumns = tuple[Halvings, Halvings]
"""How many times the step is halved in each of a chunk's rows, and in each column."""


class Options(NamedTuple):
    """How one island quantizes one chunk."""

    exponent: int
    """The base-2 logarithm of the step size."""
    halvings: RowsAndColumns | None
    slot: int


def is_small(shape: torch.Size) -> bool:
    """Whether a tensor has too few weights to average rounding noise away. Any vector has."""
    return len(shape) < 2 or shape.numel() < _SMALL


def has_scales(shape: torch.Size) -> bool:
    """Whether a tensor's step size may differ by row and column."""
    return not is_small(shape) and _NARROWEST <= shape[-1] <= _WIDEST


def scale_count(chunk: Chunk) -> int:
    """The number of a chunk's rows and columns, if they take scales."""
    return chunk.size // chunk.shape[-1] + chunk.shape[-1] if has_scales(chunk.shape) else 0


def spacing(chunk: Chunk) -> float:
    """The gap between neighbouring values of the chunk's format, for a weight of 1."""
    return 2.0 ** -MANTISSA_BITS["fp32" if is_small(chunk.shape) else chunk.precision]


def dither_phases(chunk: Chunk, slot: int) -> Ints:
    """The phases of the dither that the island in `slot` adds to a chunk."""
    return dither.phases(chunk.size, chunk.seed, _shift(slot))


@cache
def _shift(slot: int) -> int:
    """Reversed bits shift slots 0, 1, 2, 3 by 0, 1/2, 1/4, 3/4 of a step.

    When islands move a weight alike, their thresholds interleave, and the mean is rounded to a
    fraction of the step.
    """
    return int(f"{slot:032b}"[::-1], 2)


def quantize(chunk: Chunk, terms: Terms, options: Options) -> Pending[Selection | None]:
    """Find the non-zero levels of a chunk's surplus."""
    exponent, halvings, slot = options
    factors = None if halvings is None else scales.to_factors(*halvings)
    phases, grid = chunk.to_device(dither_phases(chunk, slot)), _grid(chunk, exponent, factors)
    selection: Pending[Selection | None] = kernels_for(terms.anchor).quantize(
        terms.anchor, terms.local, terms.residual, phases, grid, terms.capacity, terms.decay
    )
    return selection


def to_block(chunk: Chunk, selection: Selection, options: Options) -> Block:
    """Order the levels by their dither, and append the scales that they need."""
    exponent, halvings, slot = options
    positions, levels = selection.positions.numpy(), selection.values.numpy()
    keys, levels = dither.to_keys(positions, levels, dither_phases(chunk, slot), chunk.size)
    if halvings is not None:
        keys, levels = scales.attach(keys, levels, positions, *halvings)
    return Block(keys, levels, exponent=exponent)


def decode(chunk: Chunk, block: Block, slot: int) -> Delta:
    """The values that a block stands for. They depend on the anchor, through each one's spacing."""
    count, factors = scales.detach(block.keys, block.levels, chunk.size, scale_count(chunk))
    found = dither.to_positions(block.keys[:count], dither_phases(chunk, slot), chunk.size)
    positions, levels = chunk.to_device(found), chunk.to_device(block.levels[:count])
    grid = _grid(chunk, block.exponent, factors if count < len(block.keys) else None)
    values = kernels_for(chunk.anchor).dequantize(chunk.anchor, positions, levels, grid)
    return Delta(positions, values)


def _grid(chunk: Chunk, exponent: int, factors: Floats | None) -> Grid:
    if factors is None:
        return Grid(2.0**exponent, spacing(chunk))
    return Grid(2.0**exponent, spacing(chunk), chunk.to_device(factors), chunk.shape[-1])
