"""Finds the rows and columns of a matrix in which rounding noise costs the most loss.

Noise in a weight costs in proportion to its mean squared gradient. In a transformer that is far
from even: a few features are tens of times larger than the rest, and so are the gradients of the
rows and columns that touch them. Finer steps there take few bytes, and let all others be larger.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from diloco_sparse.kernels import device, marks
from diloco_sparse.optimizer.weight import Weight

_ROUNDS = 16
"""In this many of a fragment's rounds, each of its tensors is looked at once."""


def refocus(
    weights: Sequence[Weight], turn: int, squares: Callable[[nn.Parameter], Tensor | None]
) -> None:
    """Mark the tensors that have not sent yet, and a share of the others."""
    due, sums = [], []
    for index, weight in enumerate(weights):
        if weight.marks is None or (weight.exponent is not None and (index - turn) % _ROUNDS):
            continue
        if (squared := squares(weight.parameter)) is not None:
            matrix = squared.flatten(end_dim=-2)
            sums += [matrix.sum(axis, dtype=torch.float32) for axis in (1, 0)]
            due.append(weight)
    sums = device.fetch(sums)
    for weight, rows, columns in zip(due, sums[::2], sums[1::2], strict=True):
        assert weight.marks is not None
        aim = torch.cat([_aim(rows), _aim(columns)])
        # As with the step itself, a new mark sets off a burst, so one that is near enough is held.
        off = (aim - weight.marks).abs() > (0.5 if weight.exponent is None else 0.9)
        weight.marks.copy_(torch.where(off, aim.round(), weight.marks))


def _aim(squares: Tensor) -> Tensor:
    """The best step falls as the gradient grows. Up to twice the mean is not worth a mark."""
    sizes = squares.sqrt()
    return ((sizes / sizes.mean()).log2() - 1).clamp(0, marks.MOST)
