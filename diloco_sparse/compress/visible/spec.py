"""The default rule in plain torch: dithered quantization with error feedback.

A test holds the product to these bits. The product only refines the choice of the step size. It
keeps one that is near its aim, halves it in sensitive rows and columns, and doubles it to meet
`max_bytes`. When a step size falls, the product also shrinks the residual with it. In short rounds
it raises `displacements` as the run goes on.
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
    displacements: float = 4.5,
    hysteresis: float = 0.2,
) -> tuple[Tensor, Tensor]:
    """What an island sends of a matrix in one round, and the residual that it keeps.

    `dither` lies in [0, 1), and is fixed for each weight and island. The defaults are those for
    rounds of 32 inner steps or more.
    """
    movement = anchor - local
    by_movement = displacements * rms(movement).item()
    aim = max(spacings * BF16_SPACING * rms(anchor), torch.tensor(by_movement))
    step = 2 ** aim.log2().round()
    # With a little of the residual left out, a weight that was just sent must come back about
    # `hysteresis` steps before it is sent again. In fine-tuning that fades away.
    fade = by_movement / aim.item()
    feedback = max(1 - fade * hysteresis * by_movement / step.item(), 0.5)
    # A step below a weight's own spacing would be invisible to the forward pass.
    step = torch.maximum(step, BF16_SPACING * 2 ** anchor.abs().log2().floor())

    sent = torch.floor((movement + feedback * residual) / step + dither) * step
    surplus = movement + residual
    residual = surplus - sent
    return sent, residual


def rms(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()
