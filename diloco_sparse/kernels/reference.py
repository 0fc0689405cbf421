"""The kernels in plain torch, for any device. This file is their specification.

Every tensor is flat and contiguous: FP32 for weights, int32 for positions, levels and phases.
Each multiply and add is an operation of its own, never fused, so that islands on different
hardware round alike.

The *surplus* of a weight is `(anchor - local) + residual`: how far the island moved it, plus
what the island held back before.

What the host needs of a kernel is `Pending`, so that a GPU is waited for once a pass.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from diloco_sparse.kernels import device

T = TypeVar("T")
Pending = Callable[[], T]
"""A result on its way to the host. Call it after `device.wait`."""

GROUP = 256
"""Consecutive weights that share a phase. Their rounding offsets are spread evenly over [0, 1)."""
STRIDE = 157
"""How many 256ths apart the offsets of neighbours are. Odd, and near the golden ratio."""
MAX_LEVEL = 2**15 - 1
"""The most steps that one weight sends in one round. The rest waits in the residual."""
MAX_VALUE = 2.0**60
"""A surplus past this counts as non-finite, so that no sum of accepted updates can overflow."""
EXPONENT = 0x7F800000
MIXERS = 0x2C1B3C6D, 0x297A2D39
"""Odd multipliers that turn a position into its key in the checksum."""


class Found(NamedTuple):
    """Rising positions and their values, on the host."""

    positions: Tensor
    values: Tensor
    missed: int = 0
    """How many more there were than `room` for. Only a GPU's lists have a limit."""


class Measure(NamedTuple):
    checksum: int
    """Of the anchor, in 64 bits."""
    energy: float
    """The residual's sum of squares, for reports. Only its last bits depend on the device."""


class Descent(NamedTuple):
    """One step of SGD with momentum on the gradient `total / divisor`."""

    divisor: float
    lr: float
    momentum: float
    nesterov: bool


def quantize(
    anchor: Tensor,
    local: Tensor,
    residual: Tensor,
    phases: Tensor,
    step: float,
    spacing: float,
    room: int,
) -> Pending[Found | None]:
    """Find the non-zero levels, `floor(surplus / step + offset)`.

    A weight's step is at least `spacing` times its leading power of two. Finds None if a
    surplus is not finite.
    """
    surplus = (anchor - local) + residual
    lanes = torch.arange(GROUP, device=anchor.device)
    turns = (phases[:, None].long() + (lanes * STRIDE << 24)) & 0xFFFFFFFF
    offsets = (turns >> 8).flatten()[: len(anchor)].float() * 2.0**-24
    levels = (surplus / _steps(anchor, step, spacing) + offsets).floor()
    positions = levels.nonzero()[:, 0]
    return hand_over(surplus, positions, levels[positions].clamp(-MAX_LEVEL, MAX_LEVEL).int())


def dequantize(
    anchor: Tensor, positions: Tensor, levels: Tensor, step: float, spacing: float
) -> Tensor:
    """Turn what `quantize` found into values."""
    return levels.float() * _steps(anchor[positions], step, spacing)


def gate(
    anchor: Tensor, local: Tensor, residual: Tensor, mantissa: int, smallest: float, room: int
) -> Pending[Found | None]:
    """Find the surpluses that change their anchor when it is rounded to `mantissa` bits.

    `smallest` is the format's smallest normal number, or 0 if it has the range of FP32. Finds
    None if a surplus is not finite.
    """
    surplus = (anchor - local) + residual
    changed = _round(anchor, mantissa, smallest) != _round(anchor - surplus, mantissa, smallest)
    positions = changed.nonzero()[:, 0]
    return hand_over(surplus, positions, surplus[positions])


def hand_over(surplus: Tensor, positions: Tensor, values: Tensor) -> Pending[Found | None]:
    """Send a selection to the host. It stands if every surplus is a number within `MAX_VALUE`."""
    extremes = torch.stack(surplus.aminmax()) if len(surplus) else surplus
    extremes, positions, values = map(device.download, (extremes, positions.int(), values))
    return lambda: Found(positions, values) if (extremes.abs() <= MAX_VALUE).all() else None


def accumulate(total: Tensor, positions: Tensor | None, values: Tensor, scale: float) -> None:
    """Add `scale * values` to `total`, at distinct positions or everywhere."""
    if positions is None:
        total += values * scale
    else:
        total[positions] += values * scale


def carry(anchor: Tensor, local: Tensor, residual: Tensor, decay: float) -> None:
    """Add the island's displacement to its decayed residual."""
    residual.copy_((anchor - local) + residual * decay)


def commit(
    anchor: Tensor,
    local: Tensor,
    residual: Tensor | None,
    velocity: Tensor | None,
    total: Tensor,
    decay: float,
    descent: Descent,
) -> None:
    """`carry`, take the outer step, restart `local` from the new anchor, and clear `total`."""
    if residual is not None:
        carry(anchor, local, residual, decay)
    # Dividing by a Python number would let CUDA multiply by its reciprocal.
    direction = total / total.new_tensor(descent.divisor)
    if velocity is not None:
        velocity.copy_(velocity * descent.momentum + direction)
        direction = direction + velocity * descent.momentum if descent.nesterov else velocity
    anchor -= direction * descent.lr
    local.copy_(anchor)
    total.zero_()


def measure(anchor: Tensor, residual: Tensor | None) -> Pending[Measure]:
    """The checksum is the sum of each weight's bits times an odd hash of its position.

    Unlike a running hash, a sum can be taken in any order, so the anchor need not leave its GPU.
    One changed weight always changes it.
    """
    keys = torch.arange(len(anchor), dtype=torch.int32, device=anchor.device) * MIXERS[0]
    keys = (keys ^ keys >> 15) * MIXERS[1] | 1
    checksum = device.download((anchor.view(torch.int32).long() * keys).sum())
    energy = 0.0 if residual is None else device.download(residual.square().sum())
    return lambda: Measure(int(checksum), float(energy))


def _steps(anchor: Tensor, step: float, spacing: float) -> Tensor:
    leading = (anchor.view(torch.int32) & EXPONENT).view(torch.float32)
    return (leading * spacing).clamp(min=step)


def _round(values: Tensor, mantissa: int, smallest: float) -> Tensor:
    """Round to nearest, ties to even, on the bits: a compiler may drop a cast there and back."""
    dropped = 23 - mantissa
    if dropped == 0:
        return values
    bits = values.view(torch.int32)
    bits = bits + ((1 << dropped - 1) - 1) + ((bits >> dropped) & 1)
    normal = (bits & -(1 << dropped)).view(torch.float32)
    # Subnormals are evenly spaced, as are the FP32 numbers around this shift.
    shift = 1.5 * smallest * 2**dropped
    return torch.where(values.abs() < smallest, (values + shift) - shift, normal)
