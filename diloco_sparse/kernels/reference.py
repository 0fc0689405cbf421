"""The kernels in plain torch, for any device. This file is their specification.

Every tensor is flat and contiguous: FP32 for weights, int32 for positions, levels and phases.
Each multiply and add is an operation of its own, never fused, so that islands on different
hardware round alike.

The *surplus* of a weight is `(anchor - local) + residual`: how far the island moved it, plus
what the island held back before.

Results for the host are returned as `Pending`, so that one wait for a GPU serves many kernels.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from diloco_sparse import rule
from diloco_sparse.kernels import device

T = TypeVar("T")
Pending = Callable[[], T]
"""A result on its way to the host. Call it after `device.wait`."""

GROUP = 256
"""How many consecutive weights share a random phase. Their dithers spread evenly over [0, 1)."""
STRIDE = 157
"""The gap between neighbours' dithers, in 256ths. It is odd, and near the golden ratio."""
MAX_LEVEL = 2**15 - 1
"""The most steps that one weight sends in one round. The rest waits in the residual."""
MAX_VALUE = 2.0**60
"""A surplus past this counts as non-finite, so that no sum of accepted updates can overflow."""
MIXERS = 0x2C1B3C6D, 0x297A2D39
"""The odd multipliers of the checksum."""


class Selection(NamedTuple):
    """The positions that a kernel selected, in rising order, and their values, on the host."""

    positions: Tensor
    values: Tensor
    missed: int = 0
    """How many selected entries did not fit in `capacity`, which only a GPU enforces."""


Selected = Pending[Selection | None]
"""A selection on its way to the host. It is None if a surplus is NaN or past `MAX_VALUE`."""


class Terms(NamedTuple):
    """The terms of one chunk's surplus. `quantize` and `gate` need a residual, and no decay."""

    anchor: Tensor
    local: Tensor
    residual: Tensor
    """Empty if there is none."""
    decay: float = 1.0
    capacity: int = 0
    """How many selected entries a GPU should make room for."""

    def surplus(self) -> Tensor:
        moved = self.anchor - self.local
        return moved + self.residual * self.decay if len(self.residual) else moved


class SgdParams(NamedTuple):
    """One step of SGD with momentum on the gradient `total / divisor`."""

    divisor: float
    lr: float
    momentum: float
    nesterov: bool


def quantize(terms: Terms, phases: Tensor, lead: int, step: float) -> Selected:
    """Select the non-zero levels, `floor(surplus / step + dither)`.

    The first weight lies `lead` places into its group.
    """
    surplus = terms.surplus()
    levels = rule.rounded(surplus, step, dither(phases)[lead : lead + len(surplus)])
    positions = levels.nonzero()[:, 0]
    clamped = levels[positions].clamp(-MAX_LEVEL, MAX_LEVEL)
    return selection_to_host(surplus, positions, clamped.int())


def dither(phases: Tensor) -> Tensor:
    """Each weight's dither in [0, 1): its group's phase, plus `STRIDE` times its index there."""
    indices = torch.arange(GROUP, device=phases.device)
    fractions = (phases[:, None].long() + (indices * STRIDE << 24)) & 0xFFFFFFFF
    return (fractions >> 8).flatten().float() * 2.0**-24


def gate(terms: Terms, mantissa: int, smallest: float) -> Selected:
    """Find the surpluses that change their anchor when it is rounded to `mantissa` bits.

    `smallest` is the format's smallest normal number, or 0 if it has the range of FP32.
    Only a baseline uses this, so it has no compiled form.
    """
    anchor, surplus = terms.anchor, terms.surplus()
    changed = _round(anchor, mantissa, smallest) != _round(anchor - surplus, mantissa, smallest)
    positions = changed.nonzero()[:, 0]
    return selection_to_host(surplus, positions, surplus[positions])


def selection_to_host(surplus: Tensor, positions: Tensor, values: Tensor) -> Selected:
    extremes = torch.stack(surplus.aminmax()) if len(surplus) else surplus
    extremes, positions, values = map(device.download, (extremes, positions.int(), values))
    return lambda: Selection(positions, values) if (extremes.abs() <= MAX_VALUE).all() else None


def accumulate(total: Tensor, positions: Tensor | None, values: Tensor, scale: float) -> None:
    """Add `scale * values` to `total`, at distinct positions or everywhere."""
    if positions is None:
        total += values * scale
    else:
        total[positions] += values * scale


def carry(terms: Terms) -> None:
    """Add the island's displacement to its decayed residual."""
    terms.residual.copy_(terms.surplus())


def commit(terms: Terms, momentum: Tensor | None, total: Tensor, sgd: SgdParams) -> Pending[int]:
    """`carry`, take the outer step, restart `local` from the new anchor, and clear `total`.

    Returns the new anchor's `checksum`.
    """
    anchor, local, residual, *_ = terms
    if len(residual):
        carry(terms)
    # Dividing by a Python number would let CUDA multiply by its reciprocal.
    direction = total / total.new_tensor(sgd.divisor)
    if momentum is not None:
        momentum.copy_(momentum * sgd.momentum + direction)
        direction = direction + momentum * sgd.momentum if sgd.nesterov else momentum
    anchor -= direction * sgd.lr
    local.copy_(anchor)
    total.zero_()
    return checksum(anchor)


def checksum(anchor: Tensor) -> Pending[int]:
    """The sum, in 32 bits, of a one-to-one hash of each weight's bits and position.

    Unlike a running hash, a sum can be taken in any order, so the anchor need not leave its GPU.
    One changed weight always changes it.
    """
    positions = torch.arange(len(anchor), dtype=torch.int32, device=anchor.device)
    x = anchor.view(torch.int32) + positions * MIXERS[0]
    x = (x ^ x >> 16 & 0xFFFF) * MIXERS[1]
    x = (x ^ x >> 15 & 0x1FFFF) * MIXERS[0]
    return later((x ^ x >> 16 & 0xFFFF).sum().int())


def sum_of_squares(values: Tensor) -> Pending[float]:
    """The sum of squares, for reports. The one kernel whose last bits depend on the device."""
    return later(values.square().sum())


def later(number: Tensor) -> Pending[Any]:
    """Start to send a one-element tensor to the host."""
    return device.download(number).item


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
