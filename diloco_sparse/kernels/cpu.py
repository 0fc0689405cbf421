"""The kernels of `reference`, fused and vectorised by numba. They give the same bits.

Each makes one pass over memory and releases the GIL, so callers run one chunk on each core.
Selection takes two steps for each group of weights: a branch-free loop, which vectorises, sets a
flag for each weight, and then the flags are read 64 at a time.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy import float32, int32, uint32, uint64
from numpy.typing import NDArray
from torch import Tensor

from diloco_sparse.kernels.jit import bits_float, float_bits, kernel, prefetch, trailing_zeros
from diloco_sparse.kernels.reference import (
    EXPONENT,
    GROUP,
    MAX_LEVEL,
    MAX_VALUE,
    MIXERS,
    STRIDE,
    Descent,
    Found,
    Measure,
    Pending,
)

Floats = NDArray[float32]
Ints = NDArray[int32]

_TURNS = (np.arange(GROUP) * STRIDE << 24).astype(int32)
_inline = partial(kernel, inline="always")
"""For helpers that take arrays in a hot loop: a call would count references to each."""


def quantize(
    anchor: Tensor,
    local: Tensor,
    residual: Tensor,
    phases: Tensor,
    step: float,
    spacing: float,
    room: int,
) -> Pending[Found | None]:
    arrays = anchor.numpy(), local.numpy(), residual.numpy(), phases.numpy()
    return _found(*_quantize(*arrays, float32(step), float32(spacing)))


def dequantize(
    anchor: Tensor, positions: Tensor, levels: Tensor, step: float, spacing: float
) -> Tensor:
    arrays = anchor.numpy(), positions.numpy(), levels.numpy()
    return torch.from_numpy(_dequantize(*arrays, float32(step), float32(spacing)))


def gate(
    anchor: Tensor, local: Tensor, residual: Tensor, mantissa: int, smallest: float, room: int
) -> Pending[Found | None]:
    arrays = anchor.numpy(), local.numpy(), residual.numpy()
    return _found(*_gate(*arrays, 23 - mantissa, float32(smallest)))


def accumulate(total: Tensor, positions: Tensor | None, values: Tensor, scale: float) -> None:
    _accumulate(total.numpy(), _array(positions), values.numpy(), float32(scale))


def carry(anchor: Tensor, local: Tensor, residual: Tensor, decay: float) -> None:
    _carry(anchor.numpy(), local.numpy(), residual.numpy(), float32(decay))


def commit(
    anchor: Tensor,
    local: Tensor,
    residual: Tensor | None,
    velocity: Tensor | None,
    total: Tensor,
    decay: float,
    descent: Descent,
) -> None:
    _commit(
        anchor.numpy(),
        local.numpy(),
        _array(residual),
        _array(velocity),
        total.numpy(),
        float32(decay),
        float32(descent.divisor),
        float32(descent.lr),
        float32(descent.momentum),
        descent.nesterov,
    )


def measure(anchor: Tensor, residual: Tensor | None) -> Pending[Measure]:
    checksum = _checksum(anchor.numpy().view(int32))
    energy = 0.0 if residual is None else float(_energy(residual.numpy()))
    return lambda: Measure(checksum, energy)


def _found(finite: bool, positions: Ints, values: Ints | Floats) -> Pending[Found | None]:
    return lambda: Found(torch.from_numpy(positions), torch.from_numpy(values)) if finite else None


def _array(tensor: Tensor | None) -> NDArray[Any] | None:
    return None if tensor is None else tensor.numpy()


@kernel
def _step(anchor: float32, step: float32, spacing: float32) -> float32:
    floor: float32 = bits_float(int32(float_bits(anchor) & EXPONENT)) * spacing
    return floor if floor > step else step


@_inline
def _fetch_ahead(anchor: Floats, local: Floats, residual: Floats, start: int) -> None:
    """Keep memory busy while the flags are read, whose branches stop the processor running on."""
    for index in range(start + 3 * GROUP, start + 4 * GROUP, 16):
        prefetch(anchor, index)
        prefetch(local, index)
        prefetch(residual, index)


@_inline
def _collect(words: NDArray[np.int64], start: int, positions: Ints, count: int) -> int:
    """Append the positions of a group's set flags, eight to a word. Returns the new count."""
    for block in range(GROUP // 64):
        mask = 0
        for word in range(8):
            # The product gathers the low bits of eight bytes in its top byte.
            mask |= ((words[8 * block + word] * 0x0102040810204080 >> 56) & 0xFF) << 8 * word
        while mask:
            positions[count] = start + 64 * block + trailing_zeros(mask)
            count += 1
            mask &= mask - 1
    return count


@kernel
def _quantize(
    anchor: Floats, local: Floats, residual: Floats, phases: Ints, step: float32, spacing: float32
) -> tuple[bool, Ints, Ints]:
    positions, levels = np.empty(len(anchor), int32), np.empty(len(anchor), int32)
    floors, flags = np.empty(GROUP, float32), np.empty(GROUP, np.uint8)
    words, count, wild = flags.view(np.int64), 0, False
    for start in range(0, len(anchor), GROUP):
        width = min(GROUP, len(anchor) - start)
        _fetch_ahead(anchor, local, residual, start)
        phase = phases[start // GROUP]
        for lane in range(width):
            i = uint64(start + lane)  # Unsigned, or numba would test for a negative index.
            surplus = (anchor[i] - local[i]) + residual[i]
            wild |= not abs(surplus) <= float32(MAX_VALUE)
            offset = float32(int32(uint32(phase + _TURNS[lane]) >> 8)) * float32(2.0**-24)
            floors[lane] = np.floor(surplus / _step(anchor[i], step, spacing) + offset)
            flags[lane] = floors[lane] != 0
        for lane in range(width, GROUP):
            flags[lane] = 0
        before, count = count, _collect(words, start, positions, count)
        for entry in range(before, count):
            levels[entry] = min(max(floors[positions[entry] - start], -MAX_LEVEL), MAX_LEVEL)
    return not wild, positions[:count].copy(), levels[:count].copy()


@kernel
def _dequantize(
    anchor: Floats, positions: Ints, levels: Ints, step: float32, spacing: float32
) -> Floats:
    values = np.empty(len(positions), float32)
    for entry, position in enumerate(positions):
        values[entry] = float32(levels[entry]) * _step(anchor[position], step, spacing)
    return values


@kernel
def _round(value: float32, dropped: int, smallest: float32, shift: float32) -> float32:
    if dropped == 0:
        return value
    bits = float_bits(value)
    bits = int32(bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1))
    normal: float32 = bits_float(int32(bits & -(1 << dropped)))
    return (value + shift) - shift if abs(value) < smallest else normal


@kernel
def _gate(
    anchor: Floats, local: Floats, residual: Floats, dropped: int, smallest: float32
) -> tuple[bool, Ints, Floats]:
    positions, values = np.empty(len(anchor), int32), np.empty(len(anchor), float32)
    surpluses, flags = np.empty(GROUP, float32), np.empty(GROUP, np.uint8)
    shift = float32(1.5 * smallest * (1 << dropped))
    words, count, wild = flags.view(np.int64), 0, False
    for start in range(0, len(anchor), GROUP):
        width = min(GROUP, len(anchor) - start)
        _fetch_ahead(anchor, local, residual, start)
        for lane in range(width):
            i = uint64(start + lane)  # Unsigned, or numba would test for a negative index.
            surpluses[lane] = surplus = (anchor[i] - local[i]) + residual[i]
            wild |= not abs(surplus) <= float32(MAX_VALUE)
            old = _round(anchor[i], dropped, smallest, shift)
            flags[lane] = old != _round(anchor[i] - surplus, dropped, smallest, shift)
        for lane in range(width, GROUP):
            flags[lane] = 0
        before, count = count, _collect(words, start, positions, count)
        for entry in range(before, count):
            values[entry] = surpluses[positions[entry] - start]
    return not wild, positions[:count].copy(), values[:count].copy()


@kernel
def bounded(values: Floats) -> bool:
    """Whether every value is a number within `MAX_VALUE`."""
    wild = False
    for i in range(len(values)):
        wild |= not abs(values[i]) <= float32(MAX_VALUE)
    return not wild


@kernel
def _accumulate(total: Floats, positions: Ints | None, values: Floats, scale: float32) -> None:
    for i in range(len(values)):
        if positions is None:
            total[i] += values[i] * scale
        else:
            total[positions[i]] += values[i] * scale


@kernel
def _carry(anchor: Floats, local: Floats, residual: Floats, decay: float32) -> None:
    for i in range(len(anchor)):
        residual[i] = (anchor[i] - local[i]) + residual[i] * decay


@kernel
def _commit(
    anchor: Floats,
    local: Floats,
    residual: Floats | None,
    velocity: Floats | None,
    total: Floats,
    decay: float32,
    divisor: float32,
    lr: float32,
    momentum: float32,
    nesterov: bool,
) -> None:
    # numba compiles one version for each choice of None, with no test left in the loop.
    for i in range(len(anchor)):
        old = anchor[i]
        if residual is not None:
            residual[i] = (old - local[i]) + residual[i] * decay
        direction = total[i] / divisor
        if velocity is not None:
            velocity[i] = faster = velocity[i] * momentum + direction
            direction = direction + faster * momentum if nesterov else faster
        anchor[i] = local[i] = old - direction * lr
        total[i] = 0


@kernel
def _checksum(bits: Ints) -> int:
    total = 0
    for i in range(len(bits)):
        key = int32(i * MIXERS[0])
        total += bits[i] * np.int64(int32((key ^ key >> 15) * MIXERS[1] | 1))
    return total


@partial(kernel, fastmath={"reassoc"})
def _energy(values: Floats) -> float32:
    total = float32(0)
    for i in range(len(values)):
        total += values[i] * values[i]
    return total
