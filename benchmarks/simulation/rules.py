"""The two forms of `Visible`, and other rules of their kind."""

from dataclasses import dataclass

import torch

from diloco_sparse.compress.visible.policy import adaptive

BF16_SPACING = 2.0**-7
VECTOR_BITS = 2.2
"""What the product spends on a weight of a vector. Here vectors are sent exactly."""


@dataclass(frozen=True)
class Rule:
    """With no argument, this is the fixed rule without its row and column scales."""

    displacements: float = 24.0
    spacings: float = 8.0
    hold: float = 1.0
    """A step size is kept until its aim is this many octaves away."""
    shrink: bool = False
    """Whether the residual shrinks with the step size.

    Training has made up for most of the rounding noise that a residual stands for. Sent in a burst
    when the step size falls, it is a new error.
    """
    hysteresis: float = 0.0
    """A weight that was sent must come back this share of `displacements` to be sent again.

    Only the residual's part in the decision is scaled down for that. New movement counts in full.
    """
    short_rounds: bool = False
    """Whether `displacements` grows in short rounds, as the product's does."""
    threshold: bool = False
    """Whether to round toward zero, with no dither."""
    view: bool = False
    """Whether an island starts its next round from `anchor - residual`."""


RULES = {
    "fixed": Rule(),
    "adaptive": Rule(4.5, hold=0.7, shrink=True, hysteresis=0.2, short_rounds=True),
}


class Compressor:
    """All islands' state under a rule. Every tensor has the islands as its first dimension."""

    def __init__(self, rule, shapes, islands, sync_every):
        self.rule, self.bits, self.steps = rule, 0.0, {}
        self.sync_every, self.turn = sync_every if rule.short_rounds else 32, 0
        matrices = {name: shape for name, shape in shapes.items() if len(shape) == 2}
        self.residuals = {name: torch.zeros(islands, *shape) for name, shape in matrices.items()}
        shifts = torch.tensor([int(f"{slot:08b}"[::-1], 2) / 256 for slot in range(islands)])
        generator = torch.Generator().manual_seed(5)
        self.dithers = {
            name: (torch.rand(shape, generator=generator) + shifts[:, None, None]) % 1
            for name, shape in matrices.items()
        }

    def send(self, anchors, movements):
        """What the islands send of each tensor."""
        sent = dict(movements)
        for name, movement in movements.items():
            if name in self.residuals:
                sent[name] = self._quantize(name, anchors[name], movement)
            else:
                self.bits += VECTOR_BITS * movement.numel()
        self.turn += 1
        return sent

    def _quantize(self, name, anchor, movement):
        rule, residual = self.rule, self.residuals[name]
        growth = adaptive(0, self.sync_every, self.turn).displacements / 4.5
        by_movement = growth * rule.displacements * rms(movement)
        aim = torch.maximum(by_movement, rule.spacings * BF16_SPACING * rms(anchor))
        step = 2 ** aim.log2().round()
        if (held := self.steps.get(name)) is not None:
            step = torch.where((aim / held).log2().abs() <= rule.hold, held, step)
            if rule.shrink:
                residual = residual * (step / held).clamp(max=1)
        fade = by_movement / aim
        feedback = (1 - fade * rule.hysteresis * by_movement / step).clamp(min=0.5)
        steps = (movement + feedback * residual) / step
        levels = steps.trunc() if rule.threshold else (steps + self.dithers[name]).floor()
        self.bits += sum(map(entropy, levels))
        self.steps[name], self.residuals[name] = step, movement + residual - levels * step
        return levels * step


def rms(matrices):
    return matrices.square().mean((1, 2), keepdim=True).sqrt()


def entropy(levels):
    """The bits that an ideal coder with no context takes."""
    counts = levels.unique(return_counts=True)[1].double()
    return float(-(counts * (counts / counts.sum()).log2()).sum())
