"""Error feedback: what an island does not send in one round is added to its next update."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from diloco_sparse.compress.chunks import Chunk, Param, kernels_for, sweep
from diloco_sparse.compress.delta import WeightedDeltas, add, subtract
from diloco_sparse.kernels import device
from diloco_sparse.kernels.reference import Pending


class Transfer(NamedTuple):
    """What one round moves into and out of a chunk's residual, beside the island's own movement."""

    absorbed: WeightedDeltas
    """What other islands handed to this one to pass on, in a relayed round."""
    sent: WeightedDeltas

    def map(self, move: Callable[[Tensor], Tensor]) -> "Transfer":
        absorbed, sent = ([(delta.map(move), weight) for delta, weight in side] for side in self)
        return Transfer(absorbed, sent)


class ErrorFeedback:
    """The residuals of one rank's parameters. No other object writes to them.

    `decay` multiplies the residual in each round. If it is None, no residual is kept.
    """

    def __init__(
        self, params: Sequence[Param], decay: float | None, zeros: Callable[[torch.Size], Tensor]
    ) -> None:
        self.decay = 1.0 if decay is None else decay
        kept = [] if decay is None else params
        self.residuals = {param.name: zeros(param.anchor.shape) for param in kept}
        self._views = {
            chunk: self.residuals[param.name].view(-1)[chunk.span]
            for param in kept
            for chunk in param.chunks
        }
        self._squares: dict[Chunk, Pending[float]] = {}
        self._last_transfers: dict[Chunk, Transfer] = {}

    @property
    def norm(self) -> float:
        """The L2 norm of all that is held back."""
        return self.norm_of(self._squares)

    def norm_of(self, chunks: Iterable[Chunk]) -> float:
        """The L2 norm of what is held back for these chunks."""
        return math.sqrt(sum(self._squares[chunk]() for chunk in chunks if chunk in self._squares))

    def read(self, chunk: Chunk) -> Tensor | None:
        """A chunk's residual, which the caller must not change."""
        return self._views.get(chunk)

    def begin_update(self) -> None:
        """Start on an accepted update. From now on, the one before it cannot be undone."""
        self._last_transfers = {}

    def accept(self, chunk: Chunk, local: Tensor, transfer: Transfer) -> None:
        """Keep what the accepted update left out of a chunk. The anchor must not have moved yet."""
        with self.accepting(chunk, local.device, transfer) as residual:
            kernels_for(local).carry(chunk.anchor, local, residual, self.decay)

    @contextmanager
    def accepting(self, chunk: Chunk, where: torch.device, transfer: Transfer) -> Iterator[Tensor]:
        """Set a chunk's residual to `surplus - sent`, in place.

        This yields the old residual. The caller's kernel must turn it into the surplus,
        `(anchor - local) + decay * residual`, which it can do in one pass with the outer step.
        """
        surplus = device.upload(self._views[chunk], where)
        yield surplus
        surplus = add(surplus, transfer.absorbed)
        residual = subtract(surplus, transfer.sent)
        device.write_back(self._views[chunk], residual)
        self._squares[chunk] = kernels_for(residual).sum_of_squares(residual)
        self._last_transfers[chunk] = transfer.map(device.download)

    def undo(self) -> None:
        """Take back the last update, because the history that took it has been abandoned."""
        for chunk, transfer in self._last_transfers.items():
            residual = self._views[chunk]
            absorbed, sent = transfer.map(partial(device.upload, device=residual.device))
            add(subtract(residual, absorbed), sent)
        self._measure()

    def reset(self, params: Iterable[Param]) -> None:
        """Drop what is held back for these parameters."""
        for param in params:
            if param.name in self.residuals:
                self.residuals[param.name].zero_()
        self._measure()

    def load(self, residuals: Mapping[str, Tensor]) -> None:
        for name, residual in self.residuals.items():
            residual.copy_(residuals[name])
        self._measure()

    def _measure(self) -> None:
        def squares(chunk: Chunk) -> Pending[float]:
            residual = self._views[chunk]
            pending: Pending[float] = kernels_for(residual).sum_of_squares(residual)
            return pending

        self._squares = dict(zip(self._views, sweep(squares, list(self._views)), strict=True))
        self._last_transfers = {}
