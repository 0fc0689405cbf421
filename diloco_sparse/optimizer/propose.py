"""The first pass over a fragment's weights: choose what to send. It changes no state."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from diloco_sparse import kernels
from diloco_sparse.compress import Compressor
from diloco_sparse.kernels.reference import Found, Pending
from diloco_sparse.optimizer.weight import Piece, Weight, samples, sweep
from diloco_sparse.wire.payload import Block, Payload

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
    slot: int
    exponents: dict[Weight, int]
    payload: Payload


class Selector:
    def __init__(self, compressor: Compressor, pieces: Sequence[Piece]) -> None:
        self._compressor, self._pieces = compressor, pieces
        self._expected = {piece: piece.size // 64 for piece in pieces}
        """How many entries each piece had last. A GPU is given room for twice that."""

    def exponents(self, source: Source) -> dict[Weight, int]:
        return {
            weight: self._compressor.exponent(weight.pieces[0].chunk, sample, weight.exponent)
            for weight, sample in samples(source.weights).items()
            if weight.pieces
        }

    def select(
        self, source: Source, exponents: Mapping[Piece, int], slot: int
    ) -> dict[Piece, Block]:
        """The blocks of these pieces. A second sweep takes those that outgrew their room."""
        compressor, blocks = self._compressor, dict[Piece, Block]()

        def start(home: Piece) -> Pending[Found | None]:
            tensor, room = source.weights[home.weight], 2 * self._expected[home] + _SPARE_ROOM
            piece = home.near(tensor)
            local = piece.read(tensor)
            residual = local[:0] if piece.residual is None else piece.residual
            return compressor.select(
                piece.chunk, local, residual, exponents[home], slot, min(room, piece.size)
            )

        def finish(piece: Piece, pending: Pending[Found | None]) -> None:
            if (found := pending()) is None:
                raise NonFinite(piece.weight.name)
            self._expected[piece] = len(found.values) + found.missed
            if not found.missed:
                blocks[piece] = compressor.block(piece.chunk, found, exponents[piece], slot)

        while left := [piece for piece in exponents if piece not in blocks]:
            started = list(zip(left, sweep(start, left), strict=True))
            kernels.parallel_map(lambda pair: finish(*pair), started)
        return {piece: blocks[piece] for piece in exponents}
