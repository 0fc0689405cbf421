"""The default rule in plain torch: dithered quantization with error feedback.

A test holds the product to these bits. The product adds three refinements: it keeps a step size
while that stays near its aim, it halves the step in sensitive rows and columns, and it doubles the
step to meet `max_bytes`.
"""

import torch
from torch import Tensor

BF16_SPACING = 2.0**-7
"""The gap between neighbouring BF16 values, for a weight of 1."""


def visible(
    anchor: Tensor,
    local: Tensor,
    residual: Tensor,
    dither: Tensor,
    spacings: float = 8.0,
    displacements: float = 24.0,
) -> tuple[Tensor, Tensor]:
    """What an island sends of a matrix in one round, and the residual that it keeps.

    `dither` lies in [0, 1), and is fixed for each weight and island.
    """
    movement = anchor - local
    aim = max(spacings * BF16_SPACING * rms(anchor), displacements * rms(movement))
    step = 2 ** aim.log2().round()
    # A step below a weight's own spacing would be invisible to the forward pass.
    step = torch.maximum(step, BF16_SPACING * 2 ** anchor.abs().log2().floor())

    surplus = movement + residual
    sent = torch.floor(surplus / step + dither) * step
    residual = surplus - sent
    return sent, residual


def rms(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()
