"""The two passes over a fragment's weights: propose, and commit."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from diloco_sparse import kernels
from diloco_sparse.compress import Compressor
from diloco_sparse.compress.rule import Sent
from diloco_sparse.errors import FormatError
from diloco_sparse.optimizer.buffers import Buffer, is_finite
from diloco_sparse.optimizer.outer import Outer
from diloco_sparse.optimizer.weight import Piece, Weight
from diloco_sparse.wire import payload as wire
from diloco_sparse.wire.buffers import Bytes, digest, tensor_bytes
from diloco_sparse.wire.payload import Payload

T = TypeVar("T")


class NonFinite(Exception):
    """Names a tensor that holds NaN, infinity or an absurd value."""


class Source(NamedTuple):
    """What an update is made from: the live parameters, or with overlap a snapshot of them."""

    weights: Mapping[Weight, Tensor]
    buffers: Mapping[int, Tensor]
    """Those that changed."""
    snapshot: bool


class Proposal(NamedTuple):
    source: Source
    slot: int
    exponents: dict[Weight, int]
    payload: Payload


class Share(NamedTuple):
    """One island's part in a round."""

    payload: Payload
    slot: int
    weight: float


class Fragment:
    def __init__(
        self, weights: list[Weight], buffers: list[Buffer], outer: Outer, compressor: Compressor
    ) -> None:
        self.weights, self.buffers, self.outer = weights, buffers, outer
        self._compressor = compressor
        self._pieces = [piece for weight in weights for piece in weight.pieces]
        self._sizes = [piece.size for piece in self._pieces]
        self._buffer_sizes = [buffer.spec.nbytes for buffer in buffers]
        self.size = sum(self._sizes)
        self.max_payload = wire.max_size(self._sizes, self._buffer_sizes)
        self.digest = b""
        """Of the anchor."""
        self.energy = 0.0
        """The residual's sum of squares."""

    def source(self, *, snapshot: bool) -> Source:
        weights = {
            weight: weight.local.to(weight.anchor.device, copy=True) if snapshot else weight.local
            for weight in self.weights
        }
        changes = {index: buffer.change() for index, buffer in enumerate(self.buffers)}
        changed = {index: value for index, value in changes.items() if value is not None}
        return Source(weights, changed, snapshot)

    def propose(self, source: Source, slot: int) -> Proposal:
        """Choose what to send. It changes nothing, so a failed round has nothing to undo."""
        exponents = {
            weight: self._compressor.exponent(
                weight.pieces[0].chunk, partial(weight.sample, local), weight.exponent
            )
            for weight, local in source.weights.items()
            if weight.pieces
        }

        def select(index: int, piece: Piece) -> wire.Block:
            local = piece.read(source.weights[piece.weight])
            residual = local[:0] if piece.residual is None else piece.residual
            exponent = exponents[piece.weight]
            block = self._compressor.select(piece.chunk, local, residual, exponent, slot)
            if block is None:
                raise NonFinite(piece.weight.name)
            return block

        blocks = self._each(select)
        for index, value in source.buffers.items():
            if not is_finite(value):
                raise NonFinite(self.buffers[index].name)
        buffers = {index: tensor_bytes(value).tobytes() for index, value in source.buffers.items()}
        return Proposal(source, slot, exponents, Payload(blocks, buffers))

    def density(self, payload: Payload) -> float:
        return sum(map(self._compressor.count, payload.blocks)) / max(self.size, 1)

    def encode(self, payload: Payload) -> Bytes:
        return wire.encode(payload, self._sizes)

    def decode(self, body: Bytes) -> Payload:
        """Decode a peer's update, and check all that `commit` relies on."""
        payload = wire.decode(body, self._sizes, self._buffer_sizes)
        for piece, block in zip(self._pieces, payload.blocks, strict=True):
            if not self._compressor.fits(piece.chunk, block):
                raise FormatError(f"the update of {piece.weight.name!r} is not this compressor's")
        for index, raw in payload.buffers.items():
            if not is_finite(self.buffers[index].parse(raw)):
                raise FormatError(f"buffer {self.buffers[index].name!r} is not finite")
        return payload

    def commit(self, shares: Sequence[Share], own: Proposal | None, alpha: float) -> list[Sent]:
        """Step the anchor along the shares' mean, and restart the model from it.

        `own` is this island's proposal if it is among the shares. Its residual is then updated
        too, and what it sent is returned. `alpha` of the local weights is kept.
        """
        if own is not None:
            self._hold(own)
        commit = _Commit(self._compressor, shares, own, alpha)
        if not shares:
            self.restart()
        elif self.outer.fusable:
            self.outer.step_fused(lambda: self._commit_fused(commit))
        else:
            self._commit_any(commit)
        for index, buffer in enumerate(self.buffers):
            if senders := [share for share in shares if index in share.payload.buffers]:
                values = [buffer.parse(share.payload.buffers[index]) for share in senders]
                buffer.merge(values, [share.weight for share in senders])
            buffer.restart()
        return [commit.sent[index] for index in sorted(commit.sent)]

    def settle(self, proposal: Proposal) -> None:
        """Update the residual for a proposal that other islands committed. The anchor stays."""
        self._hold(proposal)

        def settle(index: int, piece: Piece) -> None:
            block = proposal.payload.blocks[index]
            sent = self._compressor.expand(piece.chunk, block, proposal.slot)
            _leave_behind(piece, proposal, sent, self._compressor)

        self._each(settle)

    def take_back(self, sent: Sequence[Sent]) -> None:
        """Return to the residual what `commit` sent into a history that was abandoned."""
        for piece, part in zip(self._pieces, sent, strict=False):
            kernels.on(part.values).accumulate(piece.residual, *part, 1.0)

    def restart(self) -> None:
        """Give the model the shared weights."""
        for weight in self.weights:
            weight.local.copy_(weight.anchor)
        for buffer in self.buffers:
            buffer.restart()

    def measure(self) -> None:
        """Bring the digest and the energy up to date."""
        self._record(self._each(lambda _, piece: _measure(piece)))

    def _commit_fused(self, commit: "_Commit") -> None:
        steps = {weight: self.outer.descent(weight, commit.divisor) for weight in self.weights}
        lives = {weight: weight.local for weight in self.weights}
        scratch, longest = threading.local(), max(self._sizes, default=0)

        def step(index: int, piece: Piece) -> tuple[bytes, float]:
            anchor, parameter = piece.chunk.anchor, lives[piece.weight]
            if not hasattr(scratch, "total"):
                scratch.total = anchor.new_zeros(longest)
            total, backend = scratch.total[: piece.size], kernels.on(anchor)
            sent = commit.add_up(index, piece, total)
            live = piece.read(parameter).clone() if commit.alpha else None
            local = piece.read(commit.own.source.weights[piece.weight] if commit.own else parameter)
            descent, velocity = steps[piece.weight]
            backend.commit(
                anchor,
                local,
                None if sent is None else piece.residual,
                None if velocity is None else velocity[piece.span],
                total,
                self._compressor.retention or 0.0,
                descent,
            )
            if sent is not None:
                backend.accumulate(piece.residual, *sent, -1.0)
            piece.write(parameter, local if live is None else local.lerp_(live, commit.alpha))
            return _measure(piece)

        self._record(self._each(step))

    def _commit_any(self, commit: "_Commit") -> None:
        """Any other optimizer may need whole tensors, so the gradient is built whole."""
        gradients = {weight: torch.zeros_like(weight.anchor) for weight in self.weights}

        def add_up(index: int, piece: Piece) -> None:
            total = gradients[piece.weight].view(-1)[piece.span]
            sent = commit.add_up(index, piece, total)
            total /= total.new_tensor(commit.divisor)
            if commit.own is not None and sent is not None:
                _leave_behind(piece, commit.own, sent, self._compressor)

        self._each(add_up)
        self.outer.step(gradients)
        for weight in self.weights:
            live, shared = weight.local, weight.anchor
            live.copy_(shared.lerp(live.to(shared), commit.alpha) if commit.alpha else shared)
        self.measure()

    def _hold(self, proposal: Proposal) -> None:
        for weight, exponent in proposal.exponents.items():
            weight.exponent = exponent

    def _record(self, measures: list[tuple[bytes, float]]) -> None:
        self.digest = digest(*(chunk_digest for chunk_digest, _ in measures))
        self.energy = sum(energy for _, energy in measures)

    def _each(self, work: Callable[[int, Piece], T]) -> list[T]:
        pieces = self._pieces
        # Other threads would not see this one's CUDA device and stream.
        on_host = all(w.anchor.is_cpu and w.parameter.is_cpu for w in self.weights)
        return kernels.parallel_map(lambda i: work(i, pieces[i]), range(len(pieces)), wide=on_host)


class _Commit:
    """The shares of a round, summed a chunk at a time."""

    def __init__(
        self, compressor: Compressor, shares: Sequence[Share], own: Proposal | None, alpha: float
    ) -> None:
        self._compressor, self._shares, self.own, self.alpha = compressor, shares, own, alpha
        self.divisor = sum(share.weight for share in shares)
        self.sent: dict[int, Sent] = {}

    def add_up(self, index: int, piece: Piece, total: Tensor) -> Sent | None:
        """Add each share in turn, and return this island's own if a residual must lose it."""
        for share in self._shares:
            sent = self._compressor.expand(piece.chunk, share.payload.blocks[index], share.slot)
            kernels.on(total).accumulate(total, *sent, share.weight)
            if self.own and share.payload is self.own.payload and piece.residual is not None:
                self.sent[index] = sent
        return self.sent.get(index)


def _leave_behind(piece: Piece, proposal: Proposal, sent: Sent, compressor: Compressor) -> None:
    """Set the residual to the surplus less what was sent."""
    if piece.residual is not None:
        backend, local = (
            kernels.on(piece.residual),
            piece.read(proposal.source.weights[piece.weight]),
        )
        backend.carry(piece.chunk.anchor, local, piece.residual, compressor.retention)
        backend.accumulate(piece.residual, *sent, -1.0)


def _measure(piece: Piece) -> tuple[bytes, float]:
    residual = piece.residual
    energy = 0.0 if residual is None else kernels.on(residual).energy(residual)
    return digest(tensor_bytes(piece.chunk.anchor)), energy
