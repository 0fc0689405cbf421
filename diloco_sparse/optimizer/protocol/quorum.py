"""The islands in one attempt at a round, and what each says of itself in the handshake."""

import logging
from enum import IntEnum
from typing import Annotated, NamedTuple

import msgspec

from diloco_sparse.errors import FormatError
from diloco_sparse.optimizer.fragment.movement import CLAIM_SIZE, Claim
from diloco_sparse.optimizer.fragment.outer import Settings
from diloco_sparse.optimizer.fragment.plan import Participants
from diloco_sparse.optimizer.loop.step_plan import Outlook
from diloco_sparse.optimizer.state.private import RUN_ID_SIZE
from diloco_sparse.wire.envelope import MessageId
from diloco_sparse.wire.primitives import BytesLike, pack, unpack

logger = logging.getLogger("diloco_sparse")

MIN_WEIGHT, MAX_WEIGHT = 2.0**-30, 2.0**40

_PackedClaim = Annotated[bytes, msgspec.Meta(min_length=CLAIM_SIZE, max_length=CLAIM_SIZE)]


class Stage(IntEnum):
    """How far an island's training has come."""

    TRAINING = 0
    FINISHING = 1
    """It is in `finish()`, with fragments still to send."""
    DONE = 2
    MEETING = 3
    """It has planned its steps, and comes to hear the others' plans before it takes the first."""


class Seniority(IntEnum):
    """An island's claim to the run, by which conflicts between islands are decided."""

    FRESH = 0
    """Its shared state has taken no update."""
    RESTORED = 1
    """It has loaded a trained state, and has not taken a round since."""
    ACTIVE = 2
    """It has taken a round since it was started."""


class Hello(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """An island's first message in a round. The order of the fields is part of the wire format.

    The envelope adds the island's name, its round, its state's digest and its seniority.
    """

    weight: Annotated[float, msgspec.Meta(ge=0, le=MAX_WEIGHT)]
    """The weight of the island's update in the mean. 0 means that it has none to send."""
    stage: Stage
    overlapping: bool
    """Whether the island is training meanwhile, so that it can neither heal nor be healed."""
    nonfinite_tensor: Annotated[str, msgspec.Meta(max_length=1024)]
    """The name of a tensor in which it found non-finite values, if there is one."""
    missed: int = 0
    """How many rounds went by without it."""
    constants_digest: bytes = b""
    """The digest of its frozen parameters, as they were and are, and of its initial buffers."""
    state_of_ranks: tuple[int, bytes] | None = None
    """If it has several ranks: their lowest round, and the digest of all their states."""
    run: Annotated[bytes, msgspec.Meta(max_length=RUN_ID_SIZE)] = b""
    """The id of its run, or a random proposal if it has joined none."""
    joined: bool = False
    """Whether it has joined a run."""
    reloaded: bool = False
    """Whether weights were loaded into it as a new start since its last round."""
    claim: _PackedClaim = bytes(CLAIM_SIZE)
    """How far it moved."""
    config_digest: bytes = b""
    """The digest of its `SharedConfig`. The configs themselves travel only if these differ."""
    pace: Annotated[float, msgspec.Meta(ge=0, le=1e9)] = 0.0
    """With `balance_steps`: the seconds that all of a round's steps would take it."""
    outlook: Outlook | None = None
    """If it has planned its steps: what is left of that plan."""
    batches: Annotated[str, msgspec.Meta(max_length=256)] = ""
    """After `require_own_batches`: a digest of its data."""

    def pack(self) -> bytes:
        """The hello as it travels. The last three fields are left out as far as they are unused."""
        *fields, pace, outlook, batches = msgspec.structs.astuple(self)
        optional = [pace or 0, outlook, batches]  # An integer takes one byte, a float nine.
        while optional and not optional[-1]:
            optional.pop()
        return pack(fields + optional)

    @classmethod
    def unpack(cls, body: BytesLike, sender: str) -> "Hello":
        hello = unpack(body, cls, "hello")
        if 0 < hello.weight < MIN_WEIGHT:
            raise FormatError(f"{sender!r} claims a weight of {hello.weight}")
        if hello.outlook and not hello.outlook.is_valid:
            raise FormatError(f"{sender!r} claims the plan {hello.outlook}")
        return hello


class Member(NamedTuple):
    """One island in a quorum."""

    rank: int
    """Its rank in the communicator, or its seat in the bucket."""
    message_id: MessageId
    hello: Hello

    @property
    def name(self) -> str:
        return self.message_id.sender

    @property
    def seniority(self) -> int:
        """The `Seniority`. It travels as the unsealed `part`, readable even with another key."""
        return self.message_id.part

    @property
    def round(self) -> int:
        return self.message_id.round

    @property
    def claim(self) -> Claim:
        return Claim.unpack(self.hello.claim)

    @property
    def state_id(self) -> tuple[int, bytes]:
        """The round and the digest of the whole island, so that all its ranks heal or none does."""
        return self.hello.state_of_ranks or (self.round, self.message_id.base)


class Quorum(NamedTuple):
    """The result of a handshake, which is the same on every island."""

    members: list[Member]
    """All islands, in the order of their names."""
    up_to_date: list[Member]
    """The members that hold the canonical state."""
    outer_settings: Settings | None
    """The settings that all use for this round's outer step, if their own differ."""
    outliers: dict[str, float]
    """The islands whose updates are left out, and how many times larger than usual these are."""

    @property
    def behind(self) -> list[Member]:
        """The members that need a heal."""
        return [member for member in self.members if member not in self.up_to_date]

    @property
    def contributors(self) -> list[Member]:
        """The members whose updates are averaged."""
        return [m for m in self.up_to_date if m.hello.weight and m.name not in self.outliers]

    @property
    def participants(self) -> Participants:
        weights = {member.name: member.hello.weight for member in self.contributors}
        return Participants(weights, len(self.members))

    @property
    def all_done(self) -> bool:
        """Whether all have finished, or all only meet, so that there is no round to take."""
        return {member.hello.stage for member in self.members} in ({Stage.DONE}, {Stage.MEETING})

    @property
    def paces(self) -> dict[str, float]:
        return {member.name: member.hello.pace for member in self.members if member.hello.pace}

    @property
    def outlooks(self) -> dict[str, Outlook]:
        return {m.name: m.hello.outlook for m in self.members if m.hello.outlook}

    def log_who_sits_out(self) -> None:
        for member in self.members:
            if tensor := member.hello.nonfinite_tensor:
                cause = f"it has non-finite values in {tensor!r}"
            elif member.name in self.outliers:
                cause = describe_outlier(self.outliers[member.name])
            else:
                continue
            logger.warning("%r sits out round %d: %s", member.name, member.round + 1, cause)


def describe_outlier(ratio: float) -> str:
    return f"its update is an outlier, {ratio:.3g} times the size of its peers'"


def canonical(members: list[Member]) -> list[Member]:
    """The members that hold the canonical state.

    That is a trained state, then the highest round, then the most members, then the lowest name.
    """
    groups: dict[tuple[int, bytes], list[Member]] = {}
    for member in members:
        groups.setdefault(member.state_id, []).append(member)
    # Members are in the order of their names, and `max` returns the first of equals.
    return max(groups.values(), key=lambda g: (g[0].seniority > 0, g[0].state_id[0], len(g)))


def names(members: list[Member]) -> str:
    """The members' names as a list for a message."""
    return ", ".join(repr(member.name) for member in members)
