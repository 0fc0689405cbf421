"""The kernels of `reference` in Triton. They give the same bits, and none waits for the GPU.

A selection is compacted on the device, into a list of a size that the caller guesses. Each program
reserves its part of the list with one atomic add, so the host sorts what arrives.
"""

from typing import Any, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from diloco_sparse.kernels import device, reference
from diloco_sparse.kernels.reference import Pending, Selected, Selection, SgdParams, Terms

Value: TypeAlias = tl.tensor
"""In a kernel: a number, a pointer, or a block of either."""

_BLOCK = tl.constexpr(2048)
_HEADER = tl.constexpr(2)
"""A list begins with the number of entries and the number of surpluses that are not finite."""
_GROUP, _STRIDE = tl.constexpr(reference.GROUP), tl.constexpr(reference.STRIDE)
_MAX_LEVEL, _MAX_VALUE = tl.constexpr(reference.MAX_LEVEL), tl.constexpr(reference.MAX_VALUE)
_FIRST_MIXER, _SECOND_MIXER = map(tl.constexpr, reference.MIXERS)


def quantize(terms: Terms, phases: Tensor, lead: int, step: float) -> Selected:
    found = terms.anchor.new_zeros(_HEADER.value + terms.capacity, dtype=torch.int64)
    _launch(_quantize, *terms[:3], phases, lead, 1 / step, found, terms.capacity)
    return _read_later(found, torch.int32)


def accumulate(total: Tensor, positions: Tensor | None, values: Tensor, scale: float) -> None:
    _launch(_accumulate, values, total, positions, float(scale))


def carry(terms: Terms) -> None:
    _launch(_carry, *terms[:3], float(terms.decay))


def commit(terms: Terms, momentum: Tensor | None, total: Tensor, sgd: SgdParams) -> Pending[int]:
    anchor, local, residual, decay, _ = terms
    numbers = map(float, (decay, sgd.divisor, sgd.lr, sgd.momentum))
    optional = residual if len(residual) else None, momentum
    _launch(_commit, anchor, local, *optional, total, *numbers, sgd.nesterov)
    return checksum(anchor)


def checksum(anchor: Tensor) -> Pending[int]:
    total = anchor.new_zeros(1, dtype=torch.int64)
    _launch(_checksum, anchor, total)
    return reference.later(total.int())


def sum_of_squares(values: Tensor) -> Pending[float]:
    return reference.later(torch.linalg.vector_norm(values).square())


def _launch(kernel: Any, first: Tensor, *others: object) -> None:
    """Launch a kernel over the elements of `first`."""
    if size := len(first):
        with torch.cuda.device_of(first):
            grid = (triton.cdiv(size, _BLOCK.value),)
            kernel[grid](size, first, *others, num_warps=8, enable_fp_fusion=False)


def _read_later(found: Tensor, dtype: torch.dtype) -> Selected:
    found = device.download(found)

    def read() -> Selection | None:
        (count, nonfinite), entries = np.split(found.numpy(), [_HEADER.value])
        if nonfinite:
            return None
        entries = np.sort(entries[:count])
        positions, values = (torch.from_numpy(half).int() for half in (entries >> 32, entries))
        return Selection(positions, values.view(dtype), int(count) - len(entries))

    return read


@triton.jit
def _indices(size: Value) -> tuple[Value, Value]:
    i = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    return i, i < size


@triton.jit
def _surplus(
    anchor: Value, local: Value, residual: Value, i: Value, inside: Value
) -> tuple[Value, Value]:
    """Load the anchor and the surplus. Both are zero past the end, so nothing is chosen there."""
    old = tl.load(anchor + i, inside, 0.0)
    movement = old - tl.load(local + i, inside, 0.0)
    return old, movement + tl.load(residual + i, inside, 0.0)


@triton.jit
def _append(
    found: Value, capacity: Value, i: Value, bits: Value, chosen: Value, surplus: Value
) -> None:
    """Append the chosen elements to the list, each as an int64 of its position and its 32 bits."""
    flags = chosen.to(tl.int32)
    start = tl.atomic_add(found, tl.sum(flags, 0).to(tl.int64), sem="relaxed")
    at = start + tl.cumsum(flags, 0) - 1
    entries = (i << 32) | (bits.to(tl.int64) & 0xFFFFFFFF)
    tl.store(found + _HEADER + at, entries, chosen & (at < capacity))
    nonfinite = tl.sum(tl.where(tl.abs(surplus) <= _MAX_VALUE, 0, 1), 0)
    tl.atomic_add(found + 1, nonfinite.to(tl.int64), nonfinite > 0, sem="relaxed")


@triton.jit
def _divide(dividend: Value, divisor: Value) -> Value:
    """The FP32 quotient, rounded as on a CPU.

    Triton's `/` is approximate in FP32, and before Triton 3.6 `tl.div_rn` flushes subnormals. FP64
    has more than twice the digits, so rounding its quotient again gives the same bits.
    """
    return (dividend.to(tl.float64) / tl.cast(divisor, tl.float32).to(tl.float64)).to(tl.float32)


@triton.jit(do_not_specialize=["lead", "capacity"])
def _quantize(
    size: Value,
    anchor: Value,
    local: Value,
    residual: Value,
    phases: Value,
    lead: Value,
    inverse: Value,
    found: Value,
    capacity: Value,
) -> None:
    i, inside = _indices(size)
    _, surplus = _surplus(anchor, local, residual, i, inside)
    at = i + lead
    fraction = (tl.load(phases + at // _GROUP, inside, 0) + ((at * _STRIDE) << 24)) & 0xFFFFFFFF
    dither = (fraction >> 8).to(tl.int32).to(tl.float32) * 2.0**-24
    steps = surplus * tl.cast(inverse, tl.float32) + dither
    steps = tl.where(steps < _MAX_LEVEL, steps, _MAX_LEVEL)
    steps = tl.where(steps > -_MAX_LEVEL, steps, -_MAX_LEVEL)
    # tl.floor would flush a negative subnormal to zero.
    levels = steps.to(tl.int32)
    levels -= (levels.to(tl.float32) > steps).to(tl.int32)
    _append(found, capacity, i, levels, levels != 0, surplus)


@triton.jit
def _accumulate(size: Value, values: Value, total: Value, positions: Value, scale: Value) -> None:
    i, inside = _indices(size)
    at = total + i if positions is None else total + tl.load(positions + i, inside, 0)
    tl.store(at, tl.load(at, inside) + tl.load(values + i, inside) * scale, inside)


@triton.jit
def _carry(size: Value, anchor: Value, local: Value, residual: Value, decay: Value) -> None:
    i, inside = _indices(size)
    moved = tl.load(anchor + i, inside) - tl.load(local + i, inside)
    tl.store(residual + i, moved + tl.load(residual + i, inside) * decay, inside)


@triton.jit
def _commit(
    size: Value,
    anchor: Value,
    local: Value,
    residual: Value,
    momentum_buffer: Value,
    total: Value,
    decay: Value,
    divisor: Value,
    lr: Value,
    momentum: Value,
    nesterov: tl.constexpr,
) -> None:
    i, inside = _indices(size)
    old = tl.load(anchor + i, inside)
    if residual is not None:
        moved = old - tl.load(local + i, inside)
        tl.store(residual + i, moved + tl.load(residual + i, inside) * decay, inside)
    direction = _divide(tl.load(total + i, inside), divisor)
    if momentum_buffer is not None:
        velocity = tl.load(momentum_buffer + i, inside) * momentum + direction
        tl.store(momentum_buffer + i, velocity, inside)
        direction = direction + velocity * momentum if nesterov else velocity
    new = old - direction * lr
    # Where the tensors are aligned differently, one thread may load what another stores.
    tl.debug_barrier()
    tl.store(anchor + i, new, inside)
    tl.store(local + i, new, inside)
    tl.store(total + i, 0.0, inside)


@triton.jit
def _checksum(size: Value, anchor: Value, total: Value) -> None:
    i, inside = _indices(size)
    x = tl.load(anchor + i, inside).to(tl.int32, bitcast=True) + i.to(tl.int32) * _FIRST_MIXER
    x = (x ^ ((x >> 16) & 0xFFFF)) * _SECOND_MIXER
    x = (x ^ ((x >> 15) & 0x1FFFF)) * _FIRST_MIXER
    x ^= (x >> 16) & 0xFFFF
    tl.atomic_add(total, tl.sum(tl.where(inside, x, 0).to(tl.int64), 0), sem="relaxed")
