"""The second pass over a fragment's weights: add up the updates, and take the outer step."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diloco_sparse import kernels
from diloco_sparse.compress import Compressor
from diloco_sparse.compress.rule import Sent
from diloco_sparse.kernels import device
from diloco_sparse.kernels.reference import Measure, Pending
from diloco_sparse.optimizer.outer import Outer
from diloco_sparse.optimizer.propose import Proposal
from diloco_sparse.optimizer.weight import Piece, Weight, sweep
from diloco_sparse.wire.payload import Payload


class Share(NamedTuple):
    """One island's part in a round."""

    payload: Payload
    slot: int
    weight: float


class Commit:
    """One round's step. `own` is this island's proposal, if it is among the shares."""

    def __init__(
        self,
        compressor: Compressor,
        weights: Sequence[Weight],
        shares: Sequence[Share],
        own: Proposal | None,
    ) -> None:
        self._compressor, self._weights, self._shares, self._own = compressor, weights, shares, own
        self._pieces = [piece for weight in weights for piece in weight.pieces]
        self._places = {piece: index for index, piece in enumerate(self._pieces)}
        self._divisor = sum(share.weight for share in shares)
        self._scratch = threading.local()
        self.sent: dict[Piece, Sent] = {}
        """What has left the residual."""

    def step_fused(self, outer: Outer, alpha: float) -> list[Measure]:
        """Do everything to a piece while it is in cache, or on the GPU."""
        steps = {weight: outer.descent(weight, self._divisor) for weight in self._weights}
        lives = {weight: weight.local for weight in self._weights}
        sources = self._own.source.weights if self._own else lives

        def step(home: Piece) -> Pending[Measure]:
            parameter, (descent, momentum) = lives[home.weight], steps[home.weight]
            piece = home.near(parameter)
            anchor, backend = piece.chunk.anchor, kernels.on(piece.chunk.anchor)
            kept = None if momentum is None else momentum[piece.span]
            velocity = None if kept is None else device.upload(kept, anchor.device)
            total = self._zeros(anchor)
            sent = self._add_up(home, piece, total)
            live = piece.read(parameter).clone() if alpha else None
            local = piece.read(sources[piece.weight])
            residual = None if sent is None else piece.residual
            decay = self._compressor.retention or 0.0
            backend.commit(anchor, local, residual, velocity, total, decay, descent)
            if residual is not None and sent is not None:
                backend.accumulate(residual, *sent, -1.0)
            piece.write(parameter, local if live is None else local.lerp_(live, alpha))
            home.keep(piece)
            device.write_back(kept, velocity)
            return backend.measure(anchor, piece.residual)

        return [pending() for pending in sweep(step, self._pieces)]

    def step_any(self, outer: Outer, alpha: float) -> None:
        """Any other optimizer may need whole tensors, so the gradient is built whole."""
        gradients = {weight: torch.zeros_like(weight.anchor) for weight in self._weights}

        def add_up(piece: Piece) -> None:
            total = gradients[piece.weight].view(-1)[piece.span]
            sent = self._add_up(piece, piece, total)
            total /= total.new_full((), self._divisor)
            if sent is not None:
                self._leave_behind(piece, sent)

        sweep(add_up, self._pieces)
        outer.step(gradients)
        for weight in self._weights:
            live, shared = weight.local, weight.anchor
            live.copy_(shared.lerp(live.to(shared), alpha) if alpha else shared)

    def settle(self) -> None:
        """Update the residual alone, as the other islands have committed this island's update."""
        own = self._own
        assert own is not None

        def settle(piece: Piece) -> None:
            block = own.payload.blocks[self._places[piece]]
            self._leave_behind(piece, self._compressor.expand(piece.chunk, block, own.slot))

        sweep(settle, self._pieces)

    def _add_up(self, home: Piece, piece: Piece, total: Tensor) -> Sent | None:
        """Add each share in turn, and return this island's own if a residual must lose it."""
        for share in self._shares:
            block = share.payload.blocks[self._places[home]]
            sent = self._compressor.expand(piece.chunk, block, share.slot)
            kernels.on(total).accumulate(total, *sent, share.weight)
            if self._own and share.payload is self._own.payload and piece.residual is not None:
                self.sent[home] = sent
        return self.sent.get(home)

    def _leave_behind(self, piece: Piece, sent: Sent) -> None:
        """Set the residual to the surplus less what was sent."""
        decay, residual = self._compressor.retention, piece.residual
        if self._own is not None and residual is not None and decay is not None:
            local = piece.read(self._own.source.weights[piece.weight])
            kernels.on(residual).carry(piece.chunk.anchor, local, residual, decay)
            kernels.on(residual).accumulate(residual, *sent, -1.0)

    def _zeros(self, like: Tensor) -> Tensor:
        """The commit kernel clears what it has read, so each thread can use one tensor for all."""
        totals = vars(self._scratch)
        if len(totals.get(key := str(like.device), ())) < len(like):
            totals[key] = torch.zeros_like(like)
        total: Tensor = totals[key][: len(like)]
        return total
