"""An island's payload as one term of a weighted sum."""

from collections.abc import Iterable
from typing import NamedTuple

from diloco_sparse.compress.chunks import Chunk
from diloco_sparse.compress.delta import Delta, WeightedDeltas
from diloco_sparse.optimizer.fragment.fragment import Fragment
from diloco_sparse.wire.payload import Payload


class Contribution(NamedTuple):
    """What the island in `slot` sent, and its weight in the sum."""

    payload: Payload
    slot: int
    weight: float


def decode_chunk(
    fragment: Fragment, chunk: Chunk, *sums: Iterable[Contribution]
) -> list[WeightedDeltas]:
    """The terms that each sum has for a chunk. A block that is in several is decoded once."""
    decoded: dict[int, Delta] = {}
    results: list[WeightedDeltas] = [[] for _ in sums]
    for contributions, deltas in zip(sums, results, strict=True):
        for payload, slot, weight in contributions:
            block = payload.blocks[chunk.index]
            if block.is_empty:
                continue
            if id(block) not in decoded:
                decoded[id(block)] = fragment.reader(payload).decode(chunk, block, slot)
            deltas.append((decoded[id(block)], weight))
    return results
