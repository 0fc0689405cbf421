"""The second pass over a fragment's weights: add up the updates, and take the outer step."""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from diloco_sparse import kernels
from diloco_sparse.compress import Compressor
from diloco_sparse.kernels import device
from diloco_sparse.optimizer import share
from diloco_sparse.optimizer.outer import Outer
from diloco_sparse.optimizer.propose import Proposal
from diloco_sparse.optimizer.share import Addends, Share
from diloco_sparse.optimizer.weight import Measure, Piece, Weight, sweep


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
        self._divisor = sum(weight for *_, weight in shares)
        self._sources = own.source.weights if own else {w: w.local for w in weights}
        self._scratch = threading.local()
        self._flows = own.flows if own and compressor.retention is not None else []
        self.receipt: dict[Piece, Addends] = {}
        """What has entered and left the residual, beside the island's own movement."""
        self._expanded: dict[Piece, list[Addends]] = {}

    def step_fused(self, outer: Outer, alpha: float) -> list[Measure]:
        """Do everything to a piece while it is in cache, or on the GPU."""
        steps = {weight: outer.descent(weight, self._divisor) for weight in self._weights}
        lives = {weight: weight.local for weight in self._weights}
        # Python runs several times slower after a kernel has swept the caches, so this comes first.
        early = [piece for piece in self._pieces if lives[piece.weight].is_cpu]
        self._expanded.update(zip(early, kernels.parallel_map(self._expand, early), strict=True))

        def step(home: Piece) -> Measure:
            parameter, (descent, momentum) = lives[home.weight], steps[home.weight]
            piece = home.near(parameter)
            anchor, backend = piece.chunk.anchor, kernels.on(piece.chunk.anchor)
            kept = None if momentum is None else momentum[piece.span]
            velocity = None if kept is None else device.upload(kept, anchor.device)
            total = self._zeros(anchor)
            flows = self._add_up(home, piece, total)
            live = piece.read(parameter).clone() if alpha else None
            local = piece.read(self._sources[piece.weight])
            residual = piece.residual if self._own else None
            decay = self._compressor.retention or 0.0
            checksum = backend.commit(anchor, local, residual, velocity, total, decay, descent)
            if residual is not None:
                share.add(residual, flows)
            piece.write(parameter, local if live is None else local.lerp_(live, alpha))
            home.keep(piece)
            device.write_back(kept, velocity)
            return piece.measure(checksum)

        return sweep(step, self._pieces, lives)

    def step_any(self, outer: Outer, alpha: float) -> None:
        """Any other optimizer may need whole tensors, so the gradient is built whole."""
        gradients = {weight: torch.zeros_like(weight.anchor) for weight in self._weights}

        def add_up(piece: Piece) -> None:
            total = gradients[piece.weight].view(-1)[piece.span]
            self._leave_behind(piece, self._add_up(piece, piece, total))
            total /= total.new_full((), self._divisor)

        sweep(add_up, self._pieces, self._sources)
        outer.step(gradients)
        for weight in self._weights:
            live, shared = weight.local, weight.anchor
            live.copy_(shared.lerp(live.to(shared), alpha) if alpha else shared)

    def settle(self) -> None:
        """Update the residual alone, as the other islands have committed this island's update."""

        def settle(piece: Piece) -> None:
            self._leave_behind(piece, *share.expand(self._compressor, piece, self._flows))

        sweep(settle, self._pieces, self._sources)

    def _expand(self, piece: Piece) -> list[Addends]:
        """The shares and the residual's flows. Both depend on the anchor."""
        return share.expand(self._compressor, piece, self._shares, self._flows)

    def _add_up(self, home: Piece, piece: Piece, total: Tensor) -> Addends:
        """Add the shares to `total`, and return the residual's flows."""
        addends, flows = self._expanded.pop(home, None) or self._expand(piece)
        share.add(total, addends)
        if flows:
            self.receipt[home] = [(sent.map(device.download), weight) for sent, weight in flows]
        return flows

    def _leave_behind(self, piece: Piece, flows: Addends) -> None:
        """Set the residual to the surplus less what was sent."""
        if self._own is not None and (residual := piece.residual) is not None:
            local = piece.read(self._sources[piece.weight])
            kernels.on(residual).carry(
                piece.chunk.anchor, local, residual, self._compressor.retention
            )
            share.add(residual, flows)

    def _zeros(self, like: Tensor) -> Tensor:
        """The commit kernel clears what it has read, so each thread can use one tensor for all."""
        totals, key, size = vars(self._scratch), str(like.device), like.numel()
        if key not in totals or totals[key].numel() < size:
            totals[key] = torch.zeros_like(like)
        total: Tensor = totals[key][:size]
        return total
