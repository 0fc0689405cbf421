"""The weights and buffers that one round syncs."""

import struct
from collections.abc import Mapping, Sequence
from functools import partial

from diloco_sparse.compress import Compressor
from diloco_sparse.errors import FormatError
from diloco_sparse.kernels import device
from diloco_sparse.optimizer import share
from diloco_sparse.optimizer.budget import Budget
from diloco_sparse.optimizer.buffers import Buffer, is_finite
from diloco_sparse.optimizer.commit import Commit
from diloco_sparse.optimizer.ledger import Ledger
from diloco_sparse.optimizer.outer import Outer
from diloco_sparse.optimizer.plan import Company, Plan, Seat
from diloco_sparse.optimizer.propose import NonFinite, Proposal, Proposer, Source
from diloco_sparse.optimizer.share import Addends, Share
from diloco_sparse.optimizer.weight import Measure, Piece, Weight, sweep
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
        self._sizes = tuple(piece.size for piece in self._pieces)
        self._keys = [piece.chunk.keys for piece in self._pieces]
        self.encode = partial(wire.encode, sizes=self._keys)
        self.proposer = Proposer(compressor, self._pieces, self.encode)
        self._buffer_sizes = [buffer.spec.nbytes for buffer in buffers]
        self.size = sum(self._sizes)
        self.max_payload = wire.max_size(self._keys, self._buffer_sizes)
        self.least_payload = wire.bare_size(self._sizes, self._buffer_sizes) + self.size // 4096
        """Below this, steps would have to be absurd."""
        self.budget: Budget | None = None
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

    def plan(self, company: Company, ledger: Ledger) -> Plan:
        return Plan(company, ledger, self._compressor, self._sizes)

    def seat(self, plan: Plan, name: str) -> Seat:
        limit = None
        if self.budget is not None:
            peers = plan.company.members - 1
            # An update that is relayed leaves once, and then about twice as much goes out in sums.
            limit = self.budget.per_peer(name, peers) * (peers // 3 if plan.relayed else 1)
        return Seat(plan.slots[name], plan.owned(name), plan.lift, limit)

    def propose(self, source: Source, seat: Seat, turn: int) -> Proposal:
        """Choose what to send. It changes nothing, so a failed round has nothing to undo."""
        for index, value in source.buffers.items():
            if not is_finite(value):
                raise NonFinite(self.buffers[index].name)
        buffers = {index: tensor_bytes(value).tobytes() for index, value in source.buffers.items()}
        return self.proposer.propose(source, seat, buffers, turn)

    def density(self, payload: Payload) -> float:
        chunks = (piece.chunk for piece in self._pieces)
        return sum(map(self._compressor.count, chunks, payload.blocks)) / max(self.size, 1)

    def decode(self, body: Bytes) -> Payload:
        """Decode a peer's update, and check all that `commit` relies on."""
        payload = wire.decode(body, self._keys, self._buffer_sizes)
        for piece, block in zip(self._pieces, payload.blocks, strict=True):
            if not block.is_empty and not self._compressor.fits(piece.chunk, block):
                raise FormatError(f"the update of {piece.weight.name!r} is not this compressor's")
        for index, raw in payload.buffers.items():
            if not is_finite(self.buffers[index].parse(raw)):
                raise FormatError(f"buffer {self.buffers[index].name!r} is not finite")
        return payload

    def commit(
        self, shares: Sequence[Share], own: Proposal | None, alpha: float
    ) -> dict[Piece, Addends]:
        """Step the anchor along the shares' mean, and restart the model from it.

        `own` is this island's proposal if it is among the shares. Its residual is then updated
        too, and its flows are returned. `alpha` of the local weights is kept.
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
            if senders := [one for one in shares if index in one.payload.buffers]:
                values = [buffer.parse(sender.payload.buffers[index]) for sender in senders]
                buffer.merge(values, [sender.weight for sender in senders])
            buffer.restart()
        return commit.receipt

    def settle(self, proposal: Proposal) -> None:
        """Update the residual for a proposal that other islands committed. The anchor stays."""
        self._hold(proposal)
        Commit(self._compressor, self.weights, [], proposal).settle()

    def take_back(self, flows: Mapping[Piece, Addends]) -> None:
        """Undo in the residual what `commit` sent into a history that was abandoned."""
        for piece, addends in flows.items():
            assert piece.residual is not None
            home = partial(device.upload, device=piece.residual.device)
            share.add(piece.residual, [(sent.map(home), -weight) for sent, weight in addends])

    def restart(self) -> None:
        """Give the model the shared weights."""
        for weight in self.weights:
            weight.local.copy_(weight.anchor)
        for buffer in self.buffers:
            buffer.restart()

    def measure(self) -> None:
        """Bring the digest and the energy up to date."""
        self._record(sweep(Piece.measure, self._pieces, {}))

    def _hold(self, proposal: Proposal) -> None:
        for weight, exponent in proposal.exponents.items():
            weight.exponent = exponent
            used = ((piece.index, proposal.used[piece]) for piece in weight.pieces)
            weight.budgeted = {index: own for index, own in used if own > exponent}

    def _record(self, measures: Sequence[Measure]) -> None:
        self.digest = digest(*(struct.pack("<i", measure.checksum()) for measure in measures))
        self.energy = sum(measure.energy() for measure in measures)
