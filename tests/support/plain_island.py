"""The pieces of `rule.py` put together, for islands that take equal numbers of steps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from diloco_sparse import rule
from diloco_sparse.rule import StepSize


def rounded(surplus: Tensor, step: float, dither: Tensor) -> Tensor:
    """The whole steps in a surplus. The dither, in [0, 1), is fixed for each weight and island."""
    return (surplus * (1 / step) + dither).floor()


@dataclass
class ReferenceIsland:
    """One island's side of the rule, for matrices of at least `BLOCK` columns, in BF16."""

    sync_every: int
    dithers: Mapping[str, Tensor]
    told: Tensor
    """The levels of all its rows, as the other islands know them."""
    residuals: dict[str, Tensor] = field(default_factory=dict)
    steps: dict[str, StepSize] = field(default_factory=dict)

    def send(
        self,
        anchors: Mapping[str, Tensor],
        movements: Mapping[str, Tensor],
        squares: Mapping[str, Tensor],
        lr: float,
        decay: float,
        others: Sequence[tuple[Tensor, float]],
        agreement: float,
    ) -> dict[str, Tensor]:
        """What the island sends, given `anchor - local` and Adam's `exp_avg_sq` for each matrix.

        `decay` is the share of each weight that weight decay took. The last two arguments are from
        the last round: the other islands' `told` and shares, and how far the signs agreed.
        """
        longer = rule.stretch(1 - sum(share for _, share in others), agreement)
        means, heights = [v.mean(1) for v in squares.values()], list(map(len, squares.values()))
        loud = rule.loudness(
            torch.cat(means), heights, [anchor.numel() for anchor in anchors.values()]
        )
        weights = rule.row_weights(loud, others).split(heights)
        self.told, sent = rule.levels(loud, self.told), {}
        cosines = [_cosine(movements[name], kept) for name, kept in self.residuals.items()]
        undone = rule.undoing(cosines, [kept.numel() for kept in self.residuals.values()])
        for (name, anchor), rows in zip(anchors.items(), weights, strict=True):
            learned = rule.as_blocks(movements[name] - decay * anchor)
            mixed = (rule.mixers(learned, longer, rows) @ learned).flatten(0, 1)[: len(anchor)]
            surplus = decay * anchor + mixed + self.residuals.get(name, 0)

            movement = min(_rms(movements[name]), rule.longest_movement(lr, self.sync_every))
            step = self.steps.get(name, StepSize()).refined(_rms(movements[name]), undone)
            step = self.steps[name] = step.after(
                movement=math.sqrt(longer) * movement,
                weights=_rms(anchor),
                span=rule.span(anchor.shape, self.sync_every),
                least=rule.least_step(anchor.shape, 2.0**-7),
            )
            sent[name] = rounded(surplus, step.held, self.dithers[name]) * step.held
            self.residuals[name] = surplus - sent[name]
        return sent


def _cosine(first: Tensor, second: Tensor) -> float:
    return float((first * second).mean()) / (_rms(first) * _rms(second) or 1)


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())
