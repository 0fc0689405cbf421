"""Payloads as the parts of a sum."""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from diloco_sparse import kernels
from diloco_sparse.compress import Compressor
from diloco_sparse.compress.rule import Sent
from diloco_sparse.optimizer.weight import Piece
from diloco_sparse.wire.payload import Payload


class Share(NamedTuple):
    """What the island in `slot` sent, and how much it counts."""

    payload: Payload
    slot: int
    weight: float


Addends = list[tuple[Sent, float]]


def expand(compressor: Compressor, piece: Piece, shares: Iterable[Share]) -> Addends:
    """What the shares hold for one piece, on its device."""
    return [
        (compressor.expand(piece.chunk, block, slot), weight)
        for payload, slot, weight in shares
        if not (block := payload.blocks[piece.index]).is_empty
    ]


def add(total: Tensor, addends: Addends) -> None:
    for sent, weight in addends:
        kernels.on(total).accumulate(total, *sent, weight)
