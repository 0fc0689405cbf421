"""The first pass over a fragment's weights: choose what to send.

It leaves the anchor, the residual and the encoder as they are, so a failed attempt at a round has
nothing to undo.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from diloco_sparse.compress import Compressor
from diloco_sparse.compress.base import Assignment, Encoder, Encoding, Request
from diloco_sparse.compress.chunks import Chunk
from diloco_sparse.compress.delta import WeightedDeltas
from diloco_sparse.compress.feedback import ErrorFeedback
from diloco_sparse.compress.surplus import NonFinite, Surplus
from diloco_sparse.optimizer.fragment import movement
from diloco_sparse.optimizer.fragment.buffers import is_finite
from diloco_sparse.optimizer.fragment.fragment import (
    Contribution,
    Fragment,
    LocalWeights,
    decode_chunk,
)
from diloco_sparse.optimizer.fragment.movement import Movement
from diloco_sparse.optimizer.report import Stopwatch
from diloco_sparse.wire.payload import Block, Payload
from diloco_sparse.wire.primitives import Bytes, tensor_bytes


class Proposal(NamedTuple):
    """This island's update for one round."""

    local: LocalWeights
    assignment: Assignment
    encoding: Encoding
    movement: Movement
    sent: Payload
    """All that leaves the residual if the update is accepted."""
    broadcast: Payload
    """What goes to every island: `sent`, or in a relayed round only the owned chunks."""
    body: Bytes
    """`broadcast` as it crosses the wire."""
    absorbed: Sequence[Contribution] = ()
    """What the others handed over for the owned chunks, weighted relative to this island."""


class Proposer:
    """Makes one rank's proposals."""

    def __init__(self, feedback: ErrorFeedback, encoder: Encoder) -> None:
        self._feedback, self._encoder = feedback, encoder
        self._counts: dict[Chunk, int] = {}
        self._checked = False

    def propose(
        self, fragment: Fragment, local: LocalWeights, assignment: Assignment, clock: Stopwatch
    ) -> Proposal:
        """Compress the surplus, or raise `NonFinite`."""
        with clock("propose"):
            bare = Payload([], _raw_buffers(fragment, local), local.preparation.statistics)
            surplus, gains = self._surplus(fragment, local), fragment.outer.gains()
            size_of = partial(_size_of, fragment, bare)
            request = Request(surplus, fragment.chunks, assignment, gains, size_of)
            encoding = self._encoder.encode(request)
            if not self._checked:
                _check_blocks(fragment.compressor, encoding.blocks)
                self._checked = True
            moved = movement.measure(surplus.samples, surplus.peak_movements())
        with clock("encode"):
            sent = fragment.filled(bare, encoding.blocks)
            return Proposal(local, assignment, encoding, moved, sent, sent, fragment.encode(sent))

    def relay(
        self,
        fragment: Fragment,
        first: Proposal,
        absorbed: Sequence[Contribution],
        max_bytes: int | None,
        clock: Stopwatch,
    ) -> Proposal:
        """Compress the owned chunks again, from a surplus that holds the other islands' entries."""

        def handed_over(chunk: Chunk) -> WeightedDeltas:
            return decode_chunk(fragment, chunk, absorbed)[0]

        with clock("propose"):
            surplus = replace(self._surplus(fragment, first.local), absorbed=handed_over)
            owned = [chunk for chunk in fragment.chunks if chunk.index in first.assignment.owned]
            assignment = first.assignment._replace(max_bytes=max_bytes)
            request = Request(
                surplus, owned, assignment, {}, partial(_size_of, fragment, first.sent)
            )
            blocks = self._encoder.relay(request, first.encoding)
        with clock("encode"):
            broadcast = fragment.filled(first.sent, blocks)
            return first._replace(
                sent=fragment.filled(first.sent, {**first.encoding.blocks, **blocks}),
                broadcast=broadcast,
                body=fragment.encode(broadcast),
                absorbed=absorbed,
            )

    def _surplus(self, fragment: Fragment, local: LocalWeights) -> Surplus:
        feedback, counts = self._feedback, self._counts
        return Surplus(fragment.params, local.tensors, local.preparation, feedback, counts)


def _check_blocks(compressor: Compressor, blocks: Mapping[Chunk, Block]) -> None:
    """Refuse a compressor's malformed blocks here. To a peer they would look like damage."""
    for chunk, block in blocks.items():
        flaw = block.flaw(compressor.key_limit(chunk))
        if flaw or not (block.is_empty or compressor.accepts(chunk, block)):
            raise ValueError(
                f"{type(compressor).__name__} made a bad block for {chunk.name!r}: "
                f"{flaw or 'its own `accepts` refuses it'}"
            )


def _size_of(fragment: Fragment, payload: Payload, blocks: Mapping[Chunk, Block]) -> int:
    return len(fragment.encode(fragment.filled(payload, blocks)))


def _raw_buffers(fragment: Fragment, local: LocalWeights) -> dict[int, bytes]:
    for index, value in local.buffers.items():
        if not is_finite(value):
            raise NonFinite(fragment.buffers[index].name)
    return {index: tensor_bytes(value).tobytes() for index, value in local.buffers.items()}
