"""The kernels of `reference`, fused and vectorised by numba. They give the same bits.

Each makes one pass over memory and releases the GIL, so callers run one chunk on each core.
Selection takes two steps for each tile of weights: a branch-free loop, which vectorises, sets a
flag for each weight, and then the flags are read 64 at a time.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import float32, float64, int32, uint32, uint64
from numpy.typing import NDArray
from torch import Tensor

from diloco_sparse.kernels import reference
from diloco_sparse.kernels.device import Floats, Ints, kernel
from diloco_sparse.kernels.reference import GROUP, MAX_VALUE, Pending, Selected, SgdParams, Terms

_Arrays = tuple[Floats, Floats, Floats]
"""The anchor, the local weights and the residual."""

_MIXERS, _MAX_LEVEL = reference.MIXERS, reference.MAX_LEVEL
_TILE = 2**16
"""How many flags are set before any is read. Reading them stalls the stream from memory."""
_DITHER_STRIDES = (np.arange(GROUP) * reference.STRIDE << 24).astype(int32)


def quantize(terms: Terms, phases: Tensor, lead: int, step: float) -> Selected:
    return _selection(*_quantize(_arrays(terms), phases.numpy(), lead, float32(1 / step)))


def accumulate(total: Tensor, positions: Tensor | None, values: Tensor, scale: float) -> None:
    _accumulate(total.numpy(), _array(positions), values.numpy(), float32(scale))


def carry(terms: Terms) -> None:
    _carry(*_arrays(terms), float32(terms.decay))


def commit(terms: Terms, momentum: Tensor | None, total: Tensor, sgd: SgdParams) -> Pending[int]:
    anchor, local, residual = _arrays(terms)
    optional = residual if len(residual) else None, _array(momentum)
    numbers = float32(terms.decay), float32(sgd.divisor), float32(sgd.lr), float32(sgd.momentum)
    summed = _commit(anchor, local, *optional, total.numpy(), *numbers, sgd.nesterov)
    return lambda: summed


def checksum(anchor: Tensor) -> Pending[int]:
    total = _checksum(anchor.numpy())
    return lambda: total


def sum_of_squares(values: Tensor) -> Pending[float]:
    total = float(_sum_of_squares(values.numpy()))
    return lambda: total


def _selection(finite: bool, positions: Ints, values: Ints | Floats) -> Selected:
    selection = reference.Selection(torch.from_numpy(positions), torch.from_numpy(values))
    return lambda: selection if finite else None


def _arrays(terms: Terms) -> _Arrays:
    return terms.anchor.numpy(), terms.local.numpy(), terms.residual.numpy()


def _array(tensor: Tensor | None) -> NDArray[Any] | None:
    return None if tensor is None else tensor.numpy()


@kernel
def _dither(fraction: int) -> float32:
    return float32(int32(uint32(fraction) >> 8)) * float32(2.0**-24)


@kernel
def _new_flags(size: int) -> NDArray[np.uint8]:
    """Flags for one tile of a chunk of this size, in whole blocks of 64."""
    return np.zeros(min(size + -size % 64, _TILE), np.uint8)


@kernel
def _collect(flags: NDArray[np.uint8], start: int, positions: Ints, count: int) -> int:
    """Append the positions of a tile's set flags, and clear them. Returns the new count."""
    words = flags.view(np.int64)
    for block in range(len(flags) // 64):
        mask = 0
        for word in range(8):
            mask |= words[8 * block + word]
        if mask:
            mask = 0
            for word in range(8):
                # The product gathers the low bits of eight bytes in its top byte.
                mask |= ((words[8 * block + word] * 0x0102040810204080 >> 56) & 0xFF) << 8 * word
                words[8 * block + word] = 0
            while mask:
                positions[count] = start + 64 * block + trailing_zeros(mask)
                count += 1
                mask &= mask - 1
    return count


@kernel
def _flag_senders(
    terms: _Arrays, phases: Ints, lead: int, inverse: float32, tile: int, flags: NDArray[np.uint8]
) -> None:
    """Flag the weights of a tile whose level is not zero, or whose surplus is not finite."""
    anchor, local, residual = terms
    start, end = tile, min(tile + _TILE, len(anchor))
    while start < end:
        group, lane = divmod(start + lead, GROUP)
        run, phase = min(GROUP - lane, end - start), phases[group]
        for k in range(run):
            i = uint64(start + k)  # Unsigned, or numba would test for a negative index.
            steps = ((anchor[i] - local[i]) + residual[i]) * inverse
            steps += _dither(phase + _DITHER_STRIDES[uint64(lane + k)])
            flags[uint64(start - tile + k)] = not (steps >= 0) & (steps < 1)
        start += run


@kernel
def _quantize(terms: _Arrays, phases: Ints, lead: int, inverse: float32) -> tuple[bool, Ints, Ints]:
    anchor, local, residual = terms
    positions, levels = np.empty(len(anchor), int32), np.empty(len(anchor), int32)
    flags, count, nonfinite = _new_flags(len(anchor)), 0, False
    for tile in range(0, len(anchor), _TILE):
        _flag_senders(terms, phases, lead, inverse, tile, flags)
        before, count = count, _collect(flags, tile, positions, count)
        for entry in range(before, count):
            i = uint64(positions[entry])
            group, lane = divmod(uint32(positions[entry] + lead), uint32(GROUP))
            surplus = (anchor[i] - local[i]) + residual[i]
            nonfinite |= not abs(surplus) <= float32(MAX_VALUE)
            level = np.floor(surplus * inverse + _dither(phases[group] + _DITHER_STRIDES[lane]))
            levels[entry] = min(max(level, -_MAX_LEVEL), _MAX_LEVEL)
    return not nonfinite, positions[:count].copy(), levels[:count].copy()


@kernel
def bounded(values: Floats) -> bool:
    """Whether every value is a number within `MAX_VALUE`."""
    nonfinite = False
    for i in range(len(values)):
        nonfinite |= not abs(values[i]) <= float32(MAX_VALUE)
    return not nonfinite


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
    momentum_buffer: Floats | None,
    total: Floats,
    decay: float32,
    divisor: float32,
    lr: float32,
    momentum: float32,
    nesterov: bool,
) -> int:
    checksum = int32(0)
    # numba compiles one version for each choice of None, with no test left in the loop.
    for i in range(len(anchor)):
        old = anchor[i]
        if residual is not None:
            residual[i] = (old - local[i]) + residual[i] * decay
        direction = total[i] / divisor
        if momentum_buffer is not None:
            momentum_buffer[i] = velocity = momentum_buffer[i] * momentum + direction
            direction = direction + velocity * momentum if nesterov else velocity
        anchor[i] = local[i] = new = old - direction * lr
        total[i] = 0
        checksum = _add_to_checksum(checksum, new, i)
    return int(checksum)


@kernel
def _add_to_checksum(total: int32, weight: float32, position: int) -> int32:
    x = int32(float32(weight).view(int32) + position * _MIXERS[0])
    x = int32(int32(x ^ uint32(x) >> 16) * _MIXERS[1])
    x = int32(int32(x ^ uint32(x) >> 15) * _MIXERS[0])
    return int32(total + (x ^ uint32(x) >> 16))


@kernel
def _checksum(anchor: Floats) -> int:
    total = int32(0)
    for i in range(len(anchor)):
        total = _add_to_checksum(total, anchor[i], i)
    return int(total)


@partial(kernel, fastmath={"reassoc"})
def _sum_of_squares(values: Floats) -> float32:
    total = float32(0)
    for i in range(len(values)):
        total += values[i] * values[i]
    return total


# These sample a tensor and sum over the sample. Each call stands for many of numpy's.


@kernel
def gather(anchor: Floats, local: Floats, run: int, stride: int) -> tuple[Floats, Floats]:
    """The anchor and `anchor - local`, in runs of this length that start `stride` apart."""
    count = (len(anchor) - run) // stride + 1
    anchors, movements = np.empty(count * run, float32), np.empty(count * run, float32)
    for nth in range(count):
        for k in range(run):
            source, target = np.uint64(nth * stride + k), np.uint64(nth * run + k)
            anchors[target], movements[target] = anchor[source], anchor[source] - local[source]
    return anchors, movements


@kernel
def products(anchor: Floats, movement: Floats) -> tuple[float, float, float]:
    """The anchor's dot product with itself, the movement's with itself, and that of the two."""
    anchors = movements = mixed = 0.0
    for i in range(len(anchor)):
        anchors += float64(anchor[i]) ** 2
        movements += float64(movement[i]) ** 2
        mixed += float64(anchor[i]) * float64(movement[i])
    return anchors, movements, mixed


@kernel
def fold(values: Floats, sums: NDArray[float64]) -> None:
    """Cut `values` into rows as long as `sums`, and add the whole ones to it."""
    for start in range(0, len(values) - len(sums) + 1, len(sums)):
        for k in range(len(sums)):
            sums[k] += values[np.uint64(start + k)]
