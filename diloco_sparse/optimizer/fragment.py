"""The weights and buffers that one round syncs."""

import struct
from collections.abc import Mapping, Sequence

from diloco_sparse import kernels
from diloco_sparse.compress import Compressor
from diloco_sparse.compress.rule import Sent
from diloco_sparse.errors import FormatError
from diloco_sparse.kernels import device
from diloco_sparse.kernels.reference import Measure, Pending
from diloco_sparse.optimizer.buffers import Buffer, is_finite
from diloco_sparse.optimizer.commit import Commit, Share
from diloco_sparse.optimizer.outer import Outer
from diloco_sparse.optimizer.propose import NonFinite, Proposal, Selector, Source
from diloco_sparse.optimizer.weight import Piece, Weight, sweep
from diloco_sparse.wire import payload as wire
from diloco_sparse.wire.buffers import Bytes, digest, tensor_bytes
from diloco_sparse.wire.payload import Payload


class Fragment:
    def __init__(
        self, weights: list[Weight], buffers: list[Buffer], outer: Outer, compressor: Compressor
    ) -> None:
        self.weights, self.buffers, self.outer = weights, buffers, outer
        self._compressor = compressor
        self._pieces = [piece for weight in weights for piece in weight.pieces]
        self._selector = Selector(compressor, self._pieces)
        self._sizes = [piece.size for piece in self._pieces]
        self._buffer_sizes = [buffer.spec.nbytes for buffer in buffers]
        self.size = sum(self._sizes)
        self.max_payload = wire.max_size(self._sizes, self._buffer_sizes)
        self.digest = b""
        """Of the anchor."""
        self.energy = 0.0
        """The residual's sum of squares."""

    def source(self, *, snapshot: bool) -> Source:
        weights = {w: w.copy_of(w.local) if snapshot else w.local for w in self.weights}
        if snapshot:
            device.wait(weight.parameter.device for weight in self.weights)
        changes = {index: buffer.change() for index, buffer in enumerate(self.buffers)}
        changed = {index: value for index, value in changes.items() if value is not None}
        return Source(weights, changed, snapshot)

    def propose(self, source: Source, slot: int) -> Proposal:
        """Choose what to send. It changes nothing, so a failed round has nothing to undo."""
        exponents = self._selector.exponents(source)
        blocks = self._selector.select(source, {p: exponents[p.weight] for p in self._pieces}, slot)
        for index, value in source.buffers.items():
            if not is_finite(value):
                raise NonFinite(self.buffers[index].name)
        buffers = {index: tensor_bytes(value).tobytes() for index, value in source.buffers.items()}
        return Proposal(source, slot, exponents, Payload(list(blocks.values()), buffers))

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

    def commit(
        self, shares: Sequence[Share], own: Proposal | None, alpha: float
    ) -> dict[Piece, Sent]:
        """Step the anchor along the shares' mean, and restart the model from it.

        `own` is this island's proposal if it is among the shares. Its residual is then updated
        too, and what it sent is returned. `alpha` of the local weights is kept.
        """
        if own is not None:
            self._hold(own)
        commit = Commit(self._compressor, self.weights, shares, own)
        if not shares:
            self.restart()
        elif self.outer.fusable:
            self.outer.step_fused(lambda: self._record(commit.step_fused(self.outer, alpha)))
        else:
            commit.step_any(self.outer, alpha)
            self.measure()
        for index, buffer in enumerate(self.buffers):
            if senders := [share for share in shares if index in share.payload.buffers]:
                values = [buffer.parse(share.payload.buffers[index]) for share in senders]
                buffer.merge(values, [share.weight for share in senders])
            buffer.restart()
        return commit.sent

    def settle(self, proposal: Proposal) -> None:
        """Update the residual for a proposal that other islands committed. The anchor stays."""
        self._hold(proposal)
        Commit(self._compressor, self.weights, [], proposal).settle()

    def take_back(self, sent: Mapping[Piece, Sent]) -> None:
        """Return to the residual what `commit` sent into a history that was abandoned."""
        for piece, (positions, values) in sent.items():
            assert piece.residual is not None
            home = piece.residual.device
            at = None if positions is None else positions.to(home)
            kernels.on(piece.residual).accumulate(piece.residual, at, values.to(home), 1.0)

    def restart(self) -> None:
        """Give the model the shared weights."""
        for weight in self.weights:
            weight.local.copy_(weight.anchor)
        for buffer in self.buffers:
            buffer.restart()

    def measure(self) -> None:
        """Bring the digest and the energy up to date."""

        def measure(piece: Piece) -> Pending[Measure]:
            return kernels.on(piece.chunk.anchor).measure(piece.chunk.anchor, piece.residual)

        self._record([pending() for pending in sweep(measure, self._pieces)])

    def _hold(self, proposal: Proposal) -> None:
        for weight, exponent in proposal.exponents.items():
            weight.exponent = exponent

    def _record(self, measures: Sequence[Measure]) -> None:
        self.digest = digest(*(struct.pack("<q", measure.checksum) for measure in measures))
        self.energy = sum(measure.energy for measure in measures)
