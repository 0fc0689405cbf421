"""The first pass over a fragment's weights: choose what to send. It changes no state."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from diloco_sparse import kernels
from diloco_sparse.compress import Compressor
from diloco_sparse.kernels import device
from diloco_sparse.kernels.reference import Found, Pending
from diloco_sparse.optimizer import movement, share
from diloco_sparse.optimizer.budget import Draft, Exponents
from diloco_sparse.optimizer.movement import Movement
from diloco_sparse.optimizer.plan import Seat
from diloco_sparse.optimizer.share import Share
from diloco_sparse.optimizer.weight import Piece, Weight, samples, sweep
from diloco_sparse.wire.buffers import Bytes
from diloco_sparse.wire.payload import EMPTY, MAX_EXPONENT, Block, Payload

_SPARE_ROOM = 1024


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
    seat: Seat
    exponents: dict[Weight, int]
    """Of the steps that the rule asks for."""
    used: Exponents
    """Of those that were taken, which a budget may have made larger."""
    payload: Payload
    absorbed: Sequence[Share] = ()
    """What the others handed over for the pieces that this island owns, in units of its weight."""
    movement: Movement = Movement()

    @property
    def flows(self) -> list[Share]:
        """What enters and leaves the residual, beside the island's own movement."""
        return [*self.absorbed, Share(self.payload, self.seat.slot, -1.0)]


class Proposer:
    def __init__(
        self, compressor: Compressor, pieces: Sequence[Piece], encode: Callable[[Payload], Bytes]
    ) -> None:
        self._compressor, self._pieces, self._encode = compressor, pieces, encode
        self._expected = {piece: piece.size // 64 for piece in pieces}
        """How many entries each piece had last. A GPU is given room for twice that."""
        self._peaks: dict[Piece, int] = {}
        """Where each piece had its largest entry last."""

    def propose(self, source: Source, seat: Seat, buffers: dict[int, bytes], turn: int) -> Proposal:
        sampled = samples(source.weights)
        exponents = {
            weight: self._compressor.exponent(weight.pieces[0].chunk, sample, weight.exponent)
            for weight, sample in sampled.items()
            if weight.pieces
        }
        wanted = {piece: exponents[piece.weight] for piece in self._pieces}
        payload = Payload([EMPTY] * len(self._pieces), buffers)
        proposal = Proposal(source, seat, exponents, wanted, payload)
        if seat.limit is None:
            draft = self._draft(proposal, wanted)
        else:
            held = {p: max(e, p.weight.budgeted.get(p.index, e)) for p, e in wanted.items()}
            draft = self._draft(proposal, held)
            draft.refine(wanted, seat.limit, turn)
            draft.coarsen(wanted, seat.limit)
        sized = [(sample, weight.anchor.numel()) for weight, sample in sampled.items()]
        moved = movement.measure(sized, self._peak_movements(source))
        return _with(proposal, draft.blocks)._replace(used=draft.exponents, movement=moved)

    def relay(self, proposal: Proposal, absorbed: Sequence[Share], limit: int | None) -> Proposal:
        """Choose the owned pieces' blocks again, from a surplus that holds the others' entries."""
        proposal = proposal._replace(absorbed=absorbed)
        owned = {p: e for p, e in proposal.used.items() if p.index in proposal.seat.owned}
        draft = self._draft(proposal, owned)
        if limit is not None:  # These steps are not held: they depend on what the others send.
            draft.coarsen(owned, limit)
        return _with(proposal, draft.blocks)

    def _peak_movements(self, source: Source) -> list[float]:
        """How far the island moved the weight with the largest entry in each piece."""
        ends = [
            tensor.reshape(-1)[piece.span.start + self._peaks[piece]]
            for piece in self._pieces
            for tensor in (piece.weight.anchor, source.weights[piece.weight])
        ]
        ends = device.fetch(ends)
        return [
            anchor.to(local.dtype).item() - local.item()
            for anchor, local in zip(ends[::2], ends[1::2], strict=True)
        ]

    def _draft(self, proposal: Proposal, exponents: Exponents) -> Draft:
        seat = proposal.seat

        def select(chosen: Exponents) -> dict[Piece, Block]:
            lifted = {p: e + seat.lift * (p.index in seat.owned) for p, e in chosen.items()}
            return self._select(proposal, {p: min(e, MAX_EXPONENT) for p, e in lifted.items()})

        def measure(blocks: Mapping[Piece, Block]) -> int:
            listed = [blocks.get(piece, EMPTY) for piece in self._pieces]
            return len(self._encode(proposal.payload._replace(blocks=listed)))

        return Draft(exponents, select, measure)

    def _select(self, proposal: Proposal, exponents: Exponents) -> dict[Piece, Block]:
        """The blocks of these pieces. A second sweep takes those that outgrew their room."""
        compressor, slot, blocks = self._compressor, proposal.seat.slot, dict[Piece, Block]()

        def start(home: Piece) -> Pending[Found | None]:
            tensor = proposal.source.weights[home.weight]
            piece = home.near(tensor)
            local, residual = piece.read(tensor), piece.residual
            (absorbed,) = share.expand(compressor, piece, proposal.absorbed)
            if absorbed:
                residual = torch.zeros_like(local) if residual is None else residual.clone()
                share.add(residual, absorbed)
            room = min(2 * self._expected[home] + _SPARE_ROOM, piece.size)
            residual = local[:0] if residual is None else residual
            return compressor.select(piece.chunk, local, residual, exponents[home], slot, room)

        def finish(piece: Piece, pending: Pending[Found | None]) -> None:
            if (found := pending()) is None:
                raise NonFinite(piece.weight.name)
            self._expected[piece] = len(found.values) + found.missed
            if not found.missed:
                self._peaks[piece] = _peak(found)
                blocks[piece] = compressor.block(piece.chunk, found, exponents[piece], slot)

        while left := [piece for piece in exponents if piece not in blocks]:
            started = list(zip(left, sweep(start, left, proposal.source.weights), strict=True))
            kernels.parallel_map(lambda pair: finish(*pair), started)
        return {piece: blocks[piece] for piece in exponents}


def _peak(found: Found) -> int:
    """The position of the largest entry, or any position if there is none."""
    if not len(values := found.values.numpy()):
        return 0
    entry = max(values.argmax(), values.argmin(), key=lambda entry: abs(values[entry]))
    return int(found.positions[entry] if len(found.positions) else entry)


def _with(proposal: Proposal, blocks: Mapping[Piece, Block]) -> Proposal:
    listed = list(proposal.payload.blocks)
    for piece, block in blocks.items():
        listed[piece.index] = block
    return proposal._replace(payload=proposal.payload._replace(blocks=listed))
