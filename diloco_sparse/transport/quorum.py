"""Who is in a round: what each island says of itself, and what all conclude from that.

`admit` is a pure function of the hellos, so islands that see the same ones decide alike.
"""

import math
import statistics
import struct
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct

from diloco_sparse import naming
from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.wire import pytree
from diloco_sparse.wire.primitives import BytesLike, digest, unpack

MIN_WEIGHT, MAX_WEIGHT, MAX_STEPS = 2.0**-30, 2.0**40, 2**40
RUN_ID_SIZE, MAX_INTRO = 8, 256
_CLAIM = struct.Struct("<fffII")

_Fixed = Mapping[str, str]
OuterSettings = list[dict[str, Any]]
"""The values in each parameter group that decide an outer step, such as the learning rate."""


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


class Outlook(NamedTuple):
    """What an island tells the others of its plan."""

    steps: int
    """The inner steps that it has still to take after the round."""
    period: int
    """The most that it takes in one round."""
    batch_size: int

    @property
    def is_valid(self) -> bool:
        return self.steps >= 0 and min(self.period, self.batch_size) > 0 and max(self) <= MAX_STEPS


class Claim(NamedTuple):
    """What an island tells the others of its movement."""

    norm: float = 0.0
    tolerance: float = math.inf
    """The multiple of its peers' norm that makes it an outlier; infinite if it is like its past."""
    typical: float = 0.0
    """The norm that peers may take as normal: this round's or the usual one, if that is larger."""
    steps: int = 1
    """The inner steps in which the island syncs every fragment once."""
    direction: int = 0
    """Bits that nearly parallel movements share, or 0 if gradients did not cause the movement."""

    def pack(self) -> bytes:
        """The claim in few bytes, so that a sealed hello still needs only one trip."""
        return _CLAIM.pack(*self._replace(steps=min(self.steps, 2**32 - 1)))


class Hello(Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """An island's first message in a round. Buckets store it, so fields are only ever appended."""

    weight: Annotated[float, Meta(ge=0, le=MAX_WEIGHT)] = 0
    """The weight of the island's update in the mean. 0 means that it has none to send."""
    stage: Stage = Stage.TRAINING
    overlapping: bool = False
    """Whether the island is training meanwhile, so that it can neither heal nor be healed."""
    nonfinite_tensor: Annotated[str, Meta(max_length=1024)] = ""
    """The name of a tensor in which it found non-finite values, if there is one."""
    missed: int = 0
    """How many rounds went by without it."""
    constants_digest: bytes = b""
    """The digest of its frozen parameters, as they were and are, and of its initial buffers."""
    state_of_ranks: tuple[int, bytes] | None = None
    """If it has several ranks: their lowest round, and the digest of all their states."""
    run: Annotated[bytes, Meta(max_length=RUN_ID_SIZE)] = b""
    """The id of its run, or a random proposal if it has joined none."""
    joined: bool = False
    reloaded: bool = False
    """Whether weights were loaded into it as a new start since its last round."""
    claim: Annotated[bytes, Meta(min_length=_CLAIM.size, max_length=_CLAIM.size)] = Claim().pack()
    terms_digest: bytes = b""
    """The digest of its `Terms`. Connected islands send those only if the digests differ."""
    pace: Annotated[float, Meta(ge=0, le=1e9)] = 0
    """With `balance_steps`: the seconds that all of a round's steps would take it."""
    outlook: Outlook | None = None
    introduction: Annotated[str, Meta(max_length=MAX_INTRO)] = ""
    partners: list[bytes] | None = None
    """None unless it has loaded a trained state. Until its next round, the `tag`s in its ledger."""

    @classmethod
    def unpack(cls, body: BytesLike, sender: str) -> "Hello":
        hello = unpack(body, cls, "hello")
        if 0 < hello.weight < MIN_WEIGHT:
            raise FormatError(f"{sender!r} claims a weight of {hello.weight}")
        if hello.outlook and not hello.outlook.is_valid:
            raise FormatError(f"{sender!r} claims the plan {hello.outlook}")
        return hello


class Terms(Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """An island's settings for one round."""

    fixed: dict[str, str]
    """What must be the same on every island, as text by label."""
    outer: bytes
    """The flattened `OuterSettings`, which schedulers change from round to round."""


class Member(NamedTuple):
    """One island in a quorum."""

    name: str
    round: int
    base: bytes
    """The digest of its shared state."""
    seniority: int
    hello: Hello
    terms: Terms
    rank: int = 0
    """Where the transport finds it: its rank in a communicator, or its seat in a bucket."""

    @property
    def claim(self) -> Claim:
        return Claim(*_CLAIM.unpack(self.hello.claim))

    @property
    def state(self) -> tuple[int, bytes]:
        """The round and the digest of the whole island, so that all its ranks heal or none does."""
        return self.hello.state_of_ranks or (self.round, self.base)


class Participants(NamedTuple):
    """What an island's update depends on, of the round that it is for."""

    weights: Mapping[str, float]
    """Each contributor's weight in the mean, by name."""
    members: int
    """The number of islands, counting those that send nothing."""
    connected: bool = False
    """Whether they can send to one another, as relaying needs."""


class Quorum(NamedTuple):
    """The islands of one round."""

    members: Sequence[Member] = ()
    """All of them, in the order of their names."""
    behind: Sequence[Member] = ()
    """Those that do not hold the canonical state."""
    outliers: Mapping[str, float] = {}
    """Those whose updates are left out, and how many times larger than usual these are."""
    outer: bytes | None = None
    """The settings that all use for the outer step, unless each uses its own."""

    @classmethod
    def of(cls, members: Iterable[Member]) -> "Quorum":
        """Find the canonical state and the outliers, among islands that may yet be refused."""
        members = sorted(members, key=lambda member: member.name)
        current = _canonical(members)
        behind = [member for member in members if member not in current]
        return cls(members, behind, _outliers({member.name: member.claim for member in current}))

    @property
    def up_to_date(self) -> list[Member]:
        return [member for member in self.members if member not in self.behind]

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

    @property
    def run(self) -> bytes:
        """The id of a trained island's run; else one that has been agreed on; else a new one."""
        return max(self.members, key=lambda m: (m.seniority, m.hello.joined)).hello.run


class Conflict(MismatchError):
    """A difference between islands, and the ones that have to leave for it."""

    def __init__(self, cause: str, refused: Iterable[Member]) -> None:
        super().__init__(cause)
        self.refused = list(refused)


def admit(members: Iterable[Member]) -> Quorum:
    """Decide a round from its islands' hellos, or raise `Conflict` if they cannot train together.

    The islands then fall into camps, such as one for each value of a setting. The camp with the
    most seniority stays. If no camp is ahead, as at the start of a run, all are refused.
    """
    members = _recall_restarted(sorted(members, key=lambda member: member.name))
    _require_unique_names(members)
    _require_one_run(members)
    _require_one_model(members)
    fixed = comparable([member.terms.fixed for member in members])
    _require_same(members, dict(zip((member.name for member in members), fixed, strict=True)))
    quorum = Quorum.of(members)
    return quorum._replace(outer=_agree_on_outer(quorum))


def assign_slots(known: Mapping[str, int], names: Iterable[str]) -> dict[str, int]:
    """The slot of each contributor. Newcomers take the next ones, in the order of their names."""
    slots = dict(known)
    for name in sorted(names):
        slots.setdefault(name, len(slots))
    return slots


def comparable(settings: Collection[Mapping[str, str]]) -> list[dict[str, str]]:
    """These fixed settings, without those of the model that only some of the islands have."""
    first, *others = settings
    uneven = set().union(*(first.keys() ^ each.keys() for each in others if each != first))
    ignored = {label for label in uneven if label.startswith(naming.SETTING)}
    return [{label: each[label] for label in each if label not in ignored} for each in settings]


def difference(ours: _Fixed, here: str, theirs: _Fixed, there: str, why_paired: str) -> str:
    """Name the first setting that differs. Digests come last, as they say the least."""
    labels = [label for label in {**ours, **theirs} if ours.get(label) != theirs.get(label)]
    label = min(labels, key=lambda label: label.endswith("(digest)"))
    first, second = ours.get(label, "absent"), theirs.get(label, "absent")
    is_of_ranks = any(text.endswith(" ranks") for text in (label, first, second))
    cure = f". They need the same ranks and sharding, {why_paired}" * is_of_ranks
    return f"the islands differ in the {label}: {first} {here}, {second} {there}{cure}"


def read_outer(flattened: bytes) -> OuterSettings:
    settings = pytree.unflatten(flattened, {})
    if not isinstance(settings, list) or not all(isinstance(group, dict) for group in settings):
        raise FormatError("malformed outer settings")
    return settings


def show(setting: object) -> str:
    """A setting as text, by which islands compare it: 1 and 1.0 are the same."""
    return repr(float(setting) if type(setting) is int else setting)


def tag(name: str) -> bytes:
    """A name in few bytes."""
    return digest(name.encode())[:4]


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(names)))


def losers(members: Iterable[Member], camps: Iterable[Hashable]) -> list[Member]:
    """The islands outside the winning camp, given the camp of each."""

    def strength(camp: list[Member]) -> tuple[int, int, int]:
        active = [member.round for member in camp if member.seniority == Seniority.ACTIVE]
        restored = [member for member in camp if member.seniority == Seniority.RESTORED]
        return max(active, default=0), len(active), len(restored)

    winner, *others = sorted(_grouped(members, camps), key=strength, reverse=True)
    tied = others and strength(winner) == strength(others[0])
    return [member for camp in ([winner, *others] if tied else others) for member in camp]


def juniors(members: Collection[Member]) -> list[Member]:
    """The islands with less seniority than another; or all of them, if they are equal."""
    most = max(member.seniority for member in members)
    return [member for member in members if member.seniority < most] or list(members)


def _grouped(members: Iterable[Member], keys: Iterable[Hashable]) -> list[list[Member]]:
    groups: dict[Hashable, list[Member]] = {}
    for member, key in zip(members, keys, strict=True):
        groups.setdefault(key, []).append(member)
    return list(groups.values())


def _canonical(members: list[Member]) -> list[Member]:
    """Those whose state is trained, then furthest on, then the most held, then the first name's."""
    groups = _grouped(members, (member.state for member in members))
    return max(groups, key=lambda group: (group[0].seniority > 0, group[0].state[0], len(group)))


def _outliers(claims: Mapping[str, Claim]) -> dict[str, float]:
    """The islands that are far outside both their own past and their peers, with the ratio."""
    found = {}
    for name, own in claims.items():
        others = [peer for other, peer in claims.items() if other != name and peer.typical]
        peers = [peer.typical * max(own.steps / max(peer.steps, 1), 1) for peer in others]
        # The low median lets one healthy peer outvote a second corrupted one.
        if peers and (ratio := own.norm / statistics.median_low(peers)) > own.tolerance:
            found[name] = ratio
    return found


def _recall_restarted(members: list[Member]) -> list[Member]:
    """Count as fresh the islands that lost their state and began anew, once their run is back.

    They are known by their names in its ledger. So it does not matter which sites restart first.
    """
    for old in (member for member in members if member.hello.partners):
        young = [m for m in members if m.seniority and m.hello.run != old.hello.run]
        known = any(tag(member.name) in (old.hello.partners or ()) for member in young)
        alike = all(m.hello.partners is None and m.terms.fixed == old.terms.fixed for m in young)
        if known and alike and all(m.round < old.round for m in young):
            return [m._replace(seniority=Seniority.FRESH) if m in young else m for m in members]
    return members


def _require_unique_names(members: list[Member]) -> None:
    name, count = Counter(member.name for member in members).most_common(1)[0]
    if count > 1:
        namesakes = [member for member in members if member.name == name]
        has_trained = any(member.seniority for member in members)
        cause = f"{count} islands have the name {name!r}; give each its own with name="
        raise Conflict(cause, juniors(namesakes) if has_trained else members)


def _require_one_run(members: list[Member]) -> None:
    """Refuse islands that have trained in another run. A fresh island can join any."""
    trained = [member for member in members if member.seniority]
    runs = [member.hello.run for member in trained]
    if len(set(runs)) > 1:
        ends = [(camp, max(camp, key=lambda m: m.round)) for camp in _grouped(trained, runs)]
        said = [f"{_names(c)} in run {m.hello.run.hex()} up to round {m.round}" for c, m in ends]
        raise Conflict(
            f"the islands have trained in different runs: {' and '.join(said)}. Give each run a "
            "lighthouse of its own, or start the islands of the unwanted run again with no state",
            losers(trained, runs),
        )


def _require_one_model(members: list[Member]) -> None:
    """Refuse weights that only some islands loaded, or frozen ones that only some changed.

    As a fork, the first could replace the others' weights. The second would differ to the end.
    """
    trained = [member for member in members if member.seniority]
    newest = max((member.state[0] for member in trained), default=0)
    current = [member for member in trained if member.state[0] == newest]
    loaders = [member for member in current if member.hello.reloaded]
    if loaders and len({member.state for member in current}) > 1:
        raise Conflict(
            f"{_names(loaders)} loaded weights after round {newest} that the other islands do not "
            "have; load the same weights on every island",
            loaders,
        )
    frozen = [member.hello.constants_digest for member in current]
    if len(set(frozen)) > 1:
        raise Conflict(
            f"the frozen parameters of {_names(current)} have come to differ. Leave them as they "
            "are, or change them alike on every island, or register them as buffers",
            losers(current, frozen),
        )


def _require_same(members: Sequence[Member], settings: Mapping[str, Mapping[str, str]]) -> None:
    """Refuse islands whose settings differ. One without any leaves only if all the others do."""
    compared = [member for member in members if member.name in settings]
    camps = [frozenset(settings[member.name].items()) for member in compared]
    if len(set(camps)) > 1:
        first, refused = compared[0].name, losers(compared, camps)
        other = next(name for name in settings if settings[name] != settings[first])
        sides = settings[first], f"on {first!r}", settings[other], f"on {other!r}"
        cause = difference(*sides, "unless they meet through a Bucket")
        raise Conflict(cause, members if len(refused) == len(compared) else refused)


def _agree_on_outer(quorum: Quorum) -> bytes | None:
    """An island that has finished, or has missed rounds, may have a scheduler that lags.

    It takes the others' outer settings. Any other difference in those is refused.
    """

    def lag(member: Member) -> tuple[bool, int]:
        return member.hello.stage > Stage.TRAINING, member.hello.missed

    def by_label(member: Member) -> dict[str, str]:
        groups = enumerate(read_outer(member.terms.outer))
        return {f"outer {k} of group {i}": show(v) for i, group in groups for k, v in group.items()}

    if len({member.terms.outer for member in quorum.members}) == 1:
        return None
    current = [m for m in quorum.members if m.round == quorum.up_to_date[0].round]
    _require_same(quorum.members, {m.name: by_label(m) for m in current if not any(lag(m))})
    return min(current, key=lag).terms.outer


def _names(members: Iterable[Member]) -> str:
    return listed(member.name for member in members)
