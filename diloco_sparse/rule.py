"""The default rule in plain torch: the library's own outer step, and the compressor `visible`.

The aim is pooled training, in which one optimizer takes the batches of all islands. Its gradients
are less noisy than an island's, so Adam's steps come out longer than the mean of the islands'.
Each island makes up for that before it sends, and the shared weights take the plain mean:

    learned = (anchor - local) - decay
    update = decay + row_weights * (learned / sqrt(stretch) + sqrt(stretch^2 - 1) * flat(learned))
    sent = floor((update + residual) / step + dither) * step
    residual += update - sent
    anchor -= mean(sent)

The product runs the heavy pieces as compiled kernels. A test holds it to these, as they are put
together in `tests/support/plain_island.py`.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

BLOCK = 64
"""A matrix is flattened in blocks of this many rows."""
DAMPING, MAX_GAIN = 0.5, 8.0
"""Flattening treats all directions below this share of the mean energy alike, and raises none by
more than this factor. With more, blocks whose few directions are all sharp would overshoot."""
SMOOTHING = 12
"""A round's movement averages the noise of about this many gradients."""
SPAN, SPACINGS = 22.0, 4.0
"""A wide matrix's step size in movements of an 8-step round, and its least in BF16 spacings."""
MAX_UNDOING = 0.1
"""The most `undoing` at which step sizes are held. A language model's is mostly under 0.03."""
MAX_LOUDNESS = 15
"""Second moments are told apart up to this many factors of 4 from an island's typical one."""


def stretch(share: float, agreement: float) -> float:
    """How much longer pooled steps are, for an island whose batch is this share of theirs.

    `agreement` is the mean product of two islands' signs of movement. Where they share nothing, the
    stretch is `1 / sqrt(share)`. It falls to 1 as they agree, which also ends any overshooting.
    """
    correlation = math.sin(math.pi / 2 * min(max(agreement, 0.0), 1.0))
    common = correlation / (correlation + SMOOTHING * (1 - correlation))
    return max((common + (1 - common) * share) ** -0.5, 1.0)


def columns(shape: torch.Size) -> int:
    """The length of a tensor's rows. A convolution has one row for each output channel."""
    return shape[1:].numel() if len(shape) > 2 and shape[-1] < BLOCK else shape[-1:].numel()


def as_blocks(matrix: Tensor) -> Tensor:
    """A matrix as blocks of rows. A last, short block is filled up with zeros."""
    height = min(len(matrix), BLOCK)
    if missing := -len(matrix) % height:
        matrix = torch.nn.functional.pad(matrix, (0, 0, 0, missing))
    return matrix.view(-1, height, matrix.shape[1])


def mixers(blocks: Tensor, stretch: float, row_weights: Tensor) -> Tensor:
    """For each block of learned movement, the small matrix that turns it into the update.

    A few sharp directions hold most of a movement, and an island has gone far enough in those.
    So what is added is the block with its singular values evened out, or whitened, and its length
    kept. A block that has only sharp directions, as a vector has, adds next to nothing.
    """
    identity = torch.eye(blocks.shape[1], dtype=blocks.dtype, device=blocks.device)
    gram = blocks @ blocks.mT
    gram /= gram.diagonal(dim1=1, dim2=2).sum(1).clamp(min=1e-37)[:, None, None]
    factor = torch.linalg.cholesky_ex(identity + gram * (BLOCK / DAMPING)).L
    root = torch.linalg.solve_triangular(factor, identity, upper=False, left=False)
    flat = root.mT @ root  # The inverse of the damped Gram matrix.
    flat /= ((flat @ gram) * flat).sum((1, 2), keepdim=True).clamp(min=MAX_GAIN**-2).sqrt()
    mixed: Tensor = identity / math.sqrt(stretch) + flat * math.sqrt(stretch**2 - 1)
    return mixed * as_blocks(row_weights[:, None])


def loudness(squares: Tensor, rows: Sequence[int], sizes: Sequence[int]) -> Tensor:
    """Each row's mean `exp_avg_sq`, as a logarithm to the base 4 of its ratio to the typical one.

    Each tensor has so many `rows` and weights. Islands may scale their losses differently.
    """
    means = torch.segment_reduce(squares, "mean", lengths=torch.tensor(rows, device=squares.device))
    weights = means.new_tensor(sizes) * (means > 0)
    typical = (means.clamp(min=1e-37).log2() * weights).sum() / weights.sum().clamp(min=1)
    return ((squares.log2() - typical) / 2).clamp(-MAX_LOUDNESS, MAX_LOUDNESS - 1)


def levels(loudness: Tensor, told: Tensor) -> Tensor:
    """The integers that stand for an island's loudness. They seldom change, and 0 means unknown."""
    near = (told != 0) & ((loudness - _loudness_of(told)).abs() <= 0.75)
    return torch.where(near, told, (loudness.floor() + (loudness >= 0)).to(told.dtype))


def row_weights(loudness: Tensor, others: Sequence[tuple[Tensor, float]]) -> Tensor:
    """The root of each row's second moment over the islands' mean, given their levels and shares.

    Adam takes full steps in a row that an island's data barely touches. In a plain mean, those
    would outvote the island that has the signal.
    """
    mean = torch.full_like(loudness, max(1 - sum(share for _, share in others), 1e-6))
    for told, share in others:
        mean += share * torch.where(told != 0, (2 * (_loudness_of(told) - loudness)).exp2(), 1.0)
    return mean.rsqrt()


def _loudness_of(levels: Tensor) -> Tensor:
    return levels.float() - levels.float().sign() / 2


def span(shape: torch.Size, sync_every: int) -> float:
    """A tensor's step size, in RMS movements of a round.

    The loss that rounding adds depends on the step size itself, so a short round's step spans more
    movements. Most noise falls in directions that a wide matrix does not use, but a vector or a
    LoRA adapter has none of those.
    """
    return SPAN * _width(shape) * max((8 / sync_every) ** 0.75, 1 / 4)


def longest_movement(lr: Any, sync_every: int) -> Any:
    """The most RMS movement that a step size follows: a little over Adam's on pure noise.

    A run that moves straight ahead needs no larger step size. And undoing the rounding is movement
    too, by which the step size could feed on itself.
    """
    return 0.4 * lr * math.pow(sync_every, 0.75)


def least_step(shape: torch.Size, spacing: float) -> float:
    """The least step size that the forward pass can see, in RMS weights. Vectors have none."""
    return max(SPACINGS * _width(shape), 1) * spacing * (len(shape) > 1)


def _width(shape: torch.Size) -> float:
    narrowest = min(columns(shape), shape.numel() // max(columns(shape), 1))
    return min(max(narrowest / 128, 1 / 8), 1)


def undoing(cosines: Sequence[float], sizes: Sequence[int]) -> float:
    """The cosine between a round's movement and the residual, averaged over tensors by size.

    Dither keeps it near 0, unless training spends its steps on correcting the rounding error.
    A step size that grows quickly also raises it a little, which slows that growth.
    """
    return math.fsum(c * n for c, n in zip(cosines, sizes, strict=True)) / max(sum(sizes), 1)


class StepSize(NamedTuple):
    """A tensor's step size. It does not follow the pace down: training adapts to its rounding.

    Fields and arguments are numbers, or arrays with one for each tensor.
    """

    held: Any = 0.0
    path: Any = 0.0
    """The sum of the RMS movements so far."""
    rounds: Any = 0

    def refined(self, movement: Any, undoing: float) -> "StepSize":
        """Half this step size if training mostly corrects the rounding error, or else this one."""
        divisor = 1 + ((undoing > MAX_UNDOING) & (movement > 0) & (movement < self.held / 2))
        return self._replace(held=self.held / divisor, path=self.path / divisor)

    def after(self, movement: Any, weights: Any, span: Any, least: Any) -> "StepSize":
        """The step size after a round with this RMS movement, of weights with this RMS."""
        # A spike would leave the step size large for good.
        movement = np.minimum(movement, np.where(self.rounds, 8 * self.held / span, np.inf))
        path, rounds = self.path + movement, self.rounds + (movement > 0)
        step = span * path / np.maximum(rounds, 1)
        # Weights that have not moved far still hold what they knew, which noise would destroy.
        step = np.where(path < weights, np.clip(weights / 4, 0.4 * step, step), step)
        return StepSize(np.max([self.held, step, least * weights], 0), path, rounds)
