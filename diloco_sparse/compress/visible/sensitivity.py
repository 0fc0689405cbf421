"""Finds the rows and columns of a matrix in which rounding noise costs the most loss.

Noise in a weight costs in proportion to its mean squared gradient. In a transformer that is far
from even: a few features are tens of times larger than the rest, and so are the gradients of the
rows and columns that touch them. Finer steps there take few bytes, and let all others be larger.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from diloco_sparse.compress.base import SquaredGradients
from diloco_sparse.compress.chunks import Chunk, Param
from diloco_sparse.compress.visible.quantizer import RowsAndColumns, has_scales
from diloco_sparse.kernels import device
from diloco_sparse.kernels.scales import MAX_HALVINGS

_PERIOD = 16
"""In this many of a fragment's rounds, the scales of each of its tensors are updated once."""


class Scales:
    """How many times the step size is halved in each row and column of one rank's matrices."""

    def __init__(self, params: Sequence[Param]) -> None:
        shapes = {p.name: p.anchor.shape for p in params if has_scales(p.anchor.shape)}
        self.halvings = {
            name: torch.zeros(shape[:-1].numel() + shape[-1], dtype=torch.uint8, device="cpu")
            for name, shape in shapes.items()
        }
        """For each matrix by name, the rows' and then the columns'."""

    def of(self, chunk: Chunk) -> RowsAndColumns | None:
        if chunk.name not in self.halvings:
            return None
        halvings, width = self.halvings[chunk.name].numpy(), chunk.shape[-1]
        return halvings[chunk.span.start // width : chunk.span.stop // width], halvings[-width:]

    def update(
        self, params: Sequence[Param], turn: int, squares: SquaredGradients, sent: Collection[str]
    ) -> None:
        """Update the tensors whose turn it is, and all those that have not `sent` an update yet."""
        due, sums = [], []
        for index, param in enumerate(params):
            waits = param.name in sent and index % _PERIOD != turn % _PERIOD
            if waits or param.name not in self.halvings:
                continue
            if (squared := squares(param.parameter)) is not None:
                matrix = squared.flatten(end_dim=-2)
                sums += [matrix.sum(axis, dtype=torch.float32) for axis in (1, 0)]
                due.append(param.name)
        sums = device.fetch(sums)
        for name, rows, columns in zip(due, sums[::2], sums[1::2], strict=True):
            held, aim = self.halvings[name], torch.cat([_aim(rows), _aim(columns)])
            # A new scale sets off a burst of sends, so one that is in use and near enough is held.
            too_far = (aim - held).abs() > (0.9 if name in sent else 0.5)
            held.copy_(torch.where(too_far, aim.round(), held))


def _aim(squares: Tensor) -> Tensor:
    """The best number of halvings. Gradients of up to twice the mean size get none."""
    sizes = squares.sqrt()
    return ((sizes / sizes.mean()).log2() - 1).clamp(0, MAX_HALVINGS)
