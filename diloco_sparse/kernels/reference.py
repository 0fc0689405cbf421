"""The kernels in plain torch, for any device. This file is their specification.

Every tensor is flat and contiguous: FP32 for weights, int32 for positions, levels and phases.
Each multiply and add is an operation of its own, never fused, so that islands on different
hardware round alike.

The *surplus* of a weight is `(anchor - local) + residual`: how far the island moved it, plus
what the island held back before.
"""

from typing import NamedTuple

import torch
from torch import Tensor

GROUP = 256
"""Consecutive weights that share a phase. Their rounding offsets are spread evenly over [0, 1)."""
STRIDE = 157
"""How many 256ths apart the offsets of neighbours are. Odd, and near the golden ratio."""
MAX_LEVEL = 2**15 - 1
"""The most steps that one weight sends in one round. The rest waits in the residual."""
MAX_VALUE = 2.0**60
"""A surplus past this counts as non-finite, so that no sum of accepted updates can overflow."""
EXPONENT = 0x7F800000


class Descent(NamedTuple):
    """One step of SGD with momentum on the gradient `total / divisor`."""

    divisor: float
    lr: float
    momentum: float
    nesterov: bool


def quantize(
    anchor: Tensor, local: Tensor, residual: Tensor, phases: Tensor, step: float, spacing: float
) -> tuple[Tensor, Tensor] | None:
    """Find the non-zero `floor(surplus / step + offset)`, as rising positions and their levels.

    A weight's step is at least `spacing` times its leading power of two. Returns None if a
    surplus is not finite.
    """
    surplus = (anchor - local) + residual
    if not bounded(surplus):
        return None
    lanes = torch.arange(GROUP, device=anchor.device)
    turns = (phases[:, None].long() + (lanes * STRIDE << 24)) & 0xFFFFFFFF
    offsets = (turns >> 8).flatten()[: len(anchor)].float() * 2.0**-24
    levels = (surplus / _steps(anchor, step, spacing) + offsets).floor()
    positions = levels.nonzero()[:, 0]
    return positions.int(), levels[positions].clamp(-MAX_LEVEL, MAX_LEVEL).int()


def dequantize(
    anchor: Tensor, positions: Tensor, levels: Tensor, step: float, spacing: float
) -> Tensor:
    """Turn what `quantize` found into values."""
    return levels.float() * _steps(anchor[positions], step, spacing)


def gate(
    anchor: Tensor, local: Tensor, residual: Tensor, mantissa: int, smallest: float
) -> tuple[Tensor, Tensor] | None:
    """Find the surpluses that change their anchor when it is rounded to `mantissa` bits.

    `smallest` is the format's smallest normal number, or 0 if it has the range of FP32. Returns
    rising positions and their surpluses, or None if a surplus is not finite.
    """
    surplus = (anchor - local) + residual
    if not bounded(surplus):
        return None
    changed = _round(anchor, mantissa, smallest) != _round(anchor - surplus, mantissa, smallest)
    positions = changed.nonzero()[:, 0]
    return positions.int(), surplus[positions]


def bounded(values: Tensor) -> bool:
    """Whether every value is a number within `MAX_VALUE`."""
    return bool((values.abs() <= MAX_VALUE).all())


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


def energy(values: Tensor) -> float:
    """The sum of squares, for reports. The one kernel whose last bits depend on the device."""
    return float(values.square().sum())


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
