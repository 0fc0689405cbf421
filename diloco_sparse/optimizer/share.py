"""Payloads as the parts of a sum."""

from collections.abc import Iterable, Iterator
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


def expand(compressor: Compressor, piece: Piece, *sums: Iterable[Share]) -> list[Addends]:
    """What each sum of shares holds for a piece, on its device. They may have blocks in common."""
    expanded: dict[int, Sent] = {}

    def addends(shares: Iterable[Share]) -> Iterator[tuple[Sent, float]]:
        for payload, slot, weight in shares:
            if not (block := payload.blocks[piece.index]).is_empty:
                if id(block) not in expanded:
                    expanded[id(block)] = compressor.expand(piece.chunk, block, slot)
                yield expanded[id(block)], weight

    return [list(addends(shares)) for shares in sums]


def add(total: Tensor, addends: Addends) -> None:
    for sent, weight in addends:
        kernels.on(total).accumulate(total, *sent, weight)
