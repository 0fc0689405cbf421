"""The first pass over a fragment's weights: choose what to send, and to whom.

It leaves all state as it is, so a failed attempt at a round has nothing to undo.

A few islands send their updates to each other. With many, the round is **relayed**, and each chunk
has an **owner**. The others hand it their entries for that chunk, it adds them to its own surplus,
and its update carries them on. So their sum crosses each link once, and what the owner rounds off
stays in its residual.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from diloco_sparse.compress.base import Assignment, State
from diloco_sparse.compress.surplus import NonFinite, Samples, Surplus
from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.kernels.device import wait
from diloco_sparse.optimizer.buffers import is_finite
from diloco_sparse.optimizer.fragment import Contribution, Fragment, LocalWeights
from diloco_sparse.optimizer.state import PrivateState, SharedState, update_id
from diloco_sparse.transport import quorum as admission
from diloco_sparse.transport.base import Stopwatch, Update
from diloco_sparse.transport.quorum import Claim, Member, Participants, Quorum
from diloco_sparse.wire.payload import Blocks, Payload
from diloco_sparse.wire.primitives import Bytes, digest, pack, tensor_bytes

_MAX_IMBALANCE = 4
"""The largest ratio of two islands' weights at which a round is relayed.

An owner with a small weight would have to hold back too much for those with large ones.
"""
_MAX_LOAD = 1.1
"""An owner takes at most this many times an even share of the fragment."""
_OUTLIER_FACTOR = 20.0
"""An outlier is this many times larger than what is usual.

However large a spike in the gradient is, it lengthens a step of Adam about 14 times at most.
"""
_HARMLESS = 2.0**-6
"""A movement below this share of the weights' norm, two BF16 spacings, is never an outlier."""
_DRASTIC, _DRASTIC_FACTOR = 0.5, 4.0
"""A movement over this share of the weights' norm is an outlier from this smaller factor on."""
_MEMORY = 0.98
"""What is usual is the largest past movement, and it fades by this factor in each round."""


class Movement(NamedTuple):
    """Estimates of `anchor - local` over a fragment, or over one rank's part of it."""

    norm: float = 0.0
    weights_norm: float = 0.0
    """The norm of the anchor itself."""
    learned: bool = False
    """Whether gradients caused it. Weight decay alone says nothing of how far training moves."""
    direction: int = 0
    """The signs of some sums over the movement. Movements that are nearly parallel share them."""

    @classmethod
    def of(cls, samples: Samples, peaks: float = 0.0) -> "Movement":
        """A sample would miss one corrupted weight, so the squares of the `peaks` are added."""
        sizes, anchor, movement, product, _, folds = samples
        moved, weights = peaks + sizes @ movement**2, sizes @ anchor**2
        # Weight decay moves a tensor along itself.
        decayed = sizes @ (product / np.where(anchor, anchor, 1)) ** 2
        direction = int.from_bytes(np.packbits(folds > 0).tobytes())
        return cls(math.sqrt(moved), math.sqrt(weights), bool(decayed < 0.75 * moved), direction)

    @classmethod
    def of_ranks(cls, parts: Sequence["Movement"]) -> "Movement":
        norms, weights_norms, learned, _ = zip(*parts, strict=True)
        direction = max(parts, key=lambda part: part.norm).direction
        return cls(math.hypot(*norms), math.hypot(*weights_norms), any(learned), direction)

    @property
    def is_drastic(self) -> bool:
        return self.norm > _DRASTIC * self.weights_norm

    def tolerance(self, usual: float) -> float:
        """The factor beyond the island's past that marks this as an outlier, or else infinity.

        `usual` is 0 until one of the island's updates has been accepted.
        """
        is_harmless = not self.weights_norm or self.norm <= _HARMLESS * self.weights_norm
        if is_harmless or not (usual or self.is_drastic):
            return math.inf
        factor = _DRASTIC_FACTOR if self.is_drastic else _OUTLIER_FACTOR
        return factor if self.norm > factor * usual else math.inf

    def claim(self, usual: float, steps: int) -> Claim:
        """What an island with this movement and this past tells the others."""
        factor = self.tolerance(usual)
        typical = max(usual, self.norm if self.learned or factor < math.inf else 0.0)
        return Claim(self.norm, factor, typical, steps, self.direction if self.learned else 0)

    def remembered(self, usual: float) -> float:
        """What is usual for an island once this movement counts as sound."""
        return max(_MEMORY * usual, self.norm) if self.learned else usual


class Proposal(NamedTuple):
    """This island's update for one round."""

    surplus: Surplus
    assignment: Assignment
    state: State
    """The compressor's, should the round take the update."""
    movement: Movement
    sent: Payload
    """All that then leaves the residual."""
    broadcast: Payload
    """What goes to every island: `sent`, or in a relayed round only the owned chunks."""
    body: Bytes
    """`broadcast` as it crosses the wire."""
    absorbed: Sequence[Contribution] = ()
    """What the others handed over for the owned chunks, weighted relative to this island."""

    @property
    def transfer(self) -> list[Contribution]:
        """What the residual gains beside the surplus."""
        return [*self.absorbed, Contribution(self.sent, self.assignment.slot, -1.0)]


class OwnUpdate:
    """What an island brings to a round. A transport knows it as a `Bid`.

    `local` is None if the island has nothing to send. `weight` is the update's weight in the mean.
    """

    member: Member
    """What the island says of itself in the attempt under way."""
    spare_seconds = pace = 0.0

    def __init__(
        self, shared: SharedState, private: PrivateState, local: LocalWeights | None, weight: float
    ) -> None:
        self._shared, self._private, self.local, self.weight = shared, private, local, weight
        self.clock, self.quorum = Stopwatch(), Quorum()
        self.proposal: Proposal | None = None
        self._surplus: Surplus | None = None
        self._sent: dict[tuple[str, ...], Proposal] = {}
        """What went out to each set of contributors. Some of them may have committed it."""
        self.bodies: dict[bytes, Bytes] = {}
        self.movement = Movement()
        """How far the whole island moved, over all its ranks."""

    @property
    def in_flight(self) -> bool:
        """Whether an update waits that was made from a snapshot, and so outlasts inner steps."""
        return self.local is not None and self.local.is_snapshot

    def find(self, id: bytes) -> Proposal | None:
        """After a restart, a proposal that was made again may be one that went out before."""
        made = [*self._sent.values(), *([self.proposal] if self.proposal else [])]
        base, body = self._shared.digest(), self.bodies.get(id)
        return next((p for p in made if p.body is body or update_id(base, p.body) == id), None)

    def withdraw(self) -> None:
        self.local, self.proposal, self._surplus, self._sent = None, None, None, {}

    def prepare(self, participants: Participants | None = None) -> None:
        """Make the proposal, unless there is one that suits these participants.

        Before the handshake, those of the last round are assumed. Raises `NonFinite`.
        """
        if (local := self.local) is None:
            return
        private, fragment = self._private, self._shared.fragment
        last = private.participants
        guess = last._replace(weights={private.name: self.weight, **last.weights})
        assignment = self._assignment(participants or guess)
        if self.proposal is not None and self.proposal.assignment == assignment:
            return
        with self.clock("propose"):
            buffers, statistics = _raw_buffers(fragment, local), local.preparation.statistics

            def encode(blocks: Blocks) -> Bytes:
                return fragment.encode(Payload(blocks, buffers, statistics))

            self._surplus = surplus = self._surplus or self._measure(local, encode)
            rule, state = fragment.compressor, private.compressor_state
            blocks, following = rule.encode(surplus, assignment, state)
            if not private.has_proposed:
                _check_blocks(fragment, blocks)
            moved = Movement.of(surplus.samples, math.fsum(surplus.peaks.values()))
        with self.clock("encode"):
            sent, body = Payload(blocks, buffers, statistics), encode(blocks)
        private.has_proposed = True
        self.proposal = Proposal(surplus, assignment, following, moved, sent, sent, body)

    def anticipate(self, updates: Sequence[Update]) -> None:
        """Do all of a round's commit that changes nothing yet, and so can run behind training."""
        fragment = self._shared.fragment
        fragment.terms(self._shared.contributions(updates))
        for own in (p for p in self._sent.values() if any(u.body is p.body for u in updates)):
            own.surplus.residual.settle(own.surplus, fragment.terms(own.transfer))
        wait([fragment.layout.device])

    def admit(self, members: Iterable[Member]) -> Quorum:
        quorum = admission.admit(members)
        now, count = quorum.participants.weights, len(quorum.members)
        joining = {member.name: max(now.values(), default=1.0) for member in quorum.behind}
        try:
            for fragment, weights in product(self._shared.fragments, (now, {**now, **joining})):
                if fragment.budget is not None:
                    relayed = _is_relayed(fragment, Participants(weights, count, connected=True))
                    fragment.budget.require(weights, count - 1, relayed)
        except MismatchError as error:
            raise admission.Conflict(str(error), admission.juniors(quorum.members)) from None
        # The id is agreed on before the first commit, so that both sides of an early fork have it.
        self.quorum, self._private.run = quorum, quorum.run
        return quorum

    def propose(self, participants: Participants) -> Update:
        return self._send(self._proposal_for(participants))

    def hand_over(self, participants: Participants) -> dict[str, Bytes] | None:
        name, fragment = self._private.name, self._shared.fragment
        if not _is_relayed(fragment, participants):
            return None
        if name not in participants.weights:
            return {}
        sent, others = self._proposal_for(participants).sent, participants.weights.keys() - {name}
        with self.clock("encode"):
            parts = {n: sent.blocks.over(None, self._owned(participants, n)) for n in others}
            return {n: fragment.encode(Payload(blocks, {})) for n, blocks in parts.items()}

    def relay(self, received: Mapping[str, Bytes], spent: int) -> Update:
        """Compress the owned chunks again, from a surplus that holds the other islands' entries."""
        name, fragment, first = self._private.name, self._shared.fragment, self.proposal
        assert first is not None
        (weights, members, _), assignment = self._private.participants, first.assignment
        slots, absorbed = self._shared.slots(weights), []
        with self.clock("decode"):
            for sender, body in received.items():
                payload = fragment.decode(body)
                if not assignment.owned.issuperset(np.flatnonzero(payload.blocks.filled)):
                    raise FormatError(f"{sender!r} handed over chunks that {name!r} does not own")
                weight = weights[sender] / weights[name]
                absorbed.append(Contribution(payload, slots[sender], weight))
        if fragment.budget is not None:
            max_bytes = fragment.budget.per_peer(name, members - 1, spent)
            assignment = assignment._replace(max_bytes=max_bytes)
        try:
            with self.clock("propose"):
                extra = fragment.terms(absorbed)
                surplus = replace(first.surplus, wanted=assignment.owned, absorbed=extra)
                blocks = fragment.compressor.relay(surplus, assignment, first.state)
        except NonFinite as error:
            raise FormatError(f"the sum of the updates of {str(error)!r} is too large") from None
        with self.clock("encode"):
            broadcast = first.sent._replace(blocks=blocks)
            sent = first.sent._replace(blocks=blocks.over(first.sent.blocks, assignment.owned))
            relayed = first._replace(sent=sent, broadcast=broadcast, absorbed=absorbed)
            return self._send(relayed._replace(body=fragment.encode(broadcast)))

    def _proposal_for(self, participants: Participants) -> Proposal:
        self._private.participants = participants
        self.prepare(participants)
        assert self.proposal is not None
        return self.proposal

    def _send(self, proposal: Proposal) -> Update:
        name, weights = self._private.name, self._private.participants.weights
        self._sent[tuple(weights)] = proposal
        return Update(name, weights[name], proposal.body, proposal.broadcast)

    def _assignment(self, participants: Participants) -> Assignment:
        name, fragment, max_bytes = self._private.name, self._shared.fragment, None
        slot = self._shared.slots(participants.weights)[name]
        relayed = _is_relayed(fragment, participants)
        if fragment.budget is not None:
            peers = participants.members - 1
            # An update that is relayed leaves once, and then about twice as much goes out in sums.
            max_bytes = fragment.budget.per_peer(name, peers) * (peers // 3 if relayed else 1)
        if not relayed:
            return Assignment(slot, max_bytes=max_bytes)
        # The sum of R updates in steps of R / 2 rounds the mean as finely as two islands do.
        coarser = len(participants.weights) / 2
        return Assignment(slot, self._owned(participants, name), coarser, max_bytes)

    def _owned(self, participants: Participants, name: str) -> frozenset[int]:
        slots = self._shared.slots(participants.weights)
        present = tuple(sorted(slots[each] for each in participants.weights))
        return assign_owners(self._shared.fragment.sizes, present)[slots[name]]

    def _measure(self, local: LocalWeights, encode: Callable[[Blocks], Bytes]) -> Surplus:
        fragment, private = self._shared.fragment, self._private
        fragment.storage.wait()
        return Surplus(
            layout=fragment.layout,
            weights=local.weights,
            preparation=local.preparation,
            residual=private.residuals[self._shared.fragment_index],
            loop=private.loop,
            gains=fragment.outer.gains(fragment.layout),
            size_of=lambda blocks: len(encode(blocks)),
            wanted=range(len(fragment.sizes)),
        )


def _is_relayed(fragment: Fragment, participants: Participants) -> bool:
    weights = participants.weights.values()
    many = participants.connected and len(weights) >= fragment.compressor.relayed_from
    return many and max(weights) <= _MAX_IMBALANCE * min(weights)


@lru_cache(maxsize=64)
def assign_owners(sizes: tuple[int, ...], slots: tuple[int, ...]) -> dict[int, frozenset[int]]:
    """The chunks of each slot, by rendezvous hashing with bounded loads.

    A chunk that changes hands sets off a burst of sends, so most must stay where they are when an
    island comes or goes.
    """
    loads, max_load = dict.fromkeys(slots, 0), _MAX_LOAD * sum(sizes) / len(slots)
    owners = {}
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        with_room = [slot for slot in slots if loads[slot] + sizes[index] <= max_load]
        candidates = with_room or [min(loads, key=loads.__getitem__)]
        owners[index] = max(candidates, key=lambda slot: digest(pack([index, slot])))
        loads[owners[index]] += sizes[index]
    return {slot: frozenset(i for i, owner in owners.items() if owner == slot) for slot in slots}


def _check_blocks(fragment: Fragment, blocks: Blocks) -> None:
    """Refuse a compressor's malformed blocks here. To a peer they would look like damage."""
    rule, layout, kind = fragment.compressor, fragment.layout, type(fragment.compressor).__name__
    if not isinstance(blocks, Blocks) or len(blocks.filled) != len(layout.chunks):
        raise ValueError(f"{kind} made no `Blocks` for all chunks, as `surplus.blocks` would")
    for chunk, block, limit in zip(layout.chunks, blocks, rule.key_limits(layout), strict=True):
        if flaw := block.flaw(limit):
            raise ValueError(f"{kind} made a bad block for {chunk.param.name!r}: {flaw}")
    if not rule.accepts(blocks, layout):
        raise ValueError(f"{kind} made blocks that its own `accepts` refuses")


def _raw_buffers(fragment: Fragment, local: LocalWeights) -> dict[int, bytes]:
    for index, value in local.buffers.items():
        if not is_finite(value):
            raise NonFinite(fragment.buffers[index].name)
    return {index: tensor_bytes(value).tobytes() for index, value in local.buffers.items()}
