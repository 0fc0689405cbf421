"""How a round opens: the islands greet each other, and find whose state stands."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Annotated, NamedTuple

import msgspec

from diloco_sparse import shards
from diloco_sparse.compress import Compressor
from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.exchange.group import Group
from diloco_sparse.optimizer import admission, movement
from diloco_sparse.optimizer.admission import Conflict
from diloco_sparse.optimizer.movement import CLAIM_SIZE, Claim
from diloco_sparse.optimizer.outer import Settings, show
from diloco_sparse.optimizer.state import RUN_ID_SIZE, State
from diloco_sparse.wire import envelope, tree
from diloco_sparse.wire.buffers import Bytes, digest, pack, unpack
from diloco_sparse.wire.envelope import Place

GREETING_VERSION = 2
MIN_WEIGHT, MAX_WEIGHT = 2.0**-30, 2.0**40
_MAX_GREETING, _MAX_TERMS = 2**13, 2**24


class Stage(IntEnum):
    TRAINING = 0
    FINISHING = 1
    """In `finish()`, with fragments still to send."""
    DONE = 2


class Greeting(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """The envelope adds the island's name, its round, its state's digest and its seniority."""

    weight: Annotated[float, msgspec.Meta(ge=0, le=MAX_WEIGHT)]
    """Of the island's update in the mean. 0 means that it has none to send."""
    stage: Stage
    ahead: bool
    """It is in the middle of its inner steps, so it can neither heal nor be healed."""
    trouble: Annotated[str, msgspec.Meta(max_length=1024)]
    """The tensor in which it found non-finite values, if any."""
    missed: int = 0
    constants: bytes = b""
    team: tuple[int, bytes] | None = None
    """Of an island with several ranks: their lowest round, and the digest of all their states."""
    run: Annotated[bytes, msgspec.Meta(max_length=RUN_ID_SIZE)] = b""
    """The id of its run, or a random proposal if it has joined none."""
    joined: bool = False
    """Whether it has joined a run."""
    reloaded: bool = False
    """Whether weights were loaded into it as a new start since its last round."""
    claim: Annotated[bytes, msgspec.Meta(min_length=CLAIM_SIZE, max_length=CLAIM_SIZE)] = bytes(
        CLAIM_SIZE
    )
    """How far it moved."""
    terms: bytes = b""
    """The digest of its `Terms`, which travel only when these differ."""


class Terms(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    fixed: dict[str, str]
    """What must be the same on every island."""
    outer: bytes
    """The outer settings for this round, which schedulers change."""


class Member(NamedTuple):
    rank: int
    place: Place
    greeting: Greeting

    @property
    def name(self) -> str:
        return self.place.sender

    @property
    def seniority(self) -> int:
        """It travels as the envelope's part, which an island with another key can read too."""
        return self.place.part

    @property
    def round(self) -> int:
        return self.place.round

    @property
    def claim(self) -> Claim:
        return Claim.unpack(self.greeting.claim)

    @property
    def side(self) -> tuple[int, bytes]:
        """The round and the state of its whole island, so that all its ranks heal or none does."""
        return self.greeting.team or (self.place.round, self.place.base)


class Meeting(NamedTuple):
    members: list[Member]
    """In the order of their names."""
    leaders: list[Member]
    """Those whose state stands."""
    settings: Settings | None
    """The outer settings that all use in this round, if their own differ."""
    run: bytes
    """The id of the run that they all belong to from now on."""
    outliers: dict[str, float]
    """The islands whose updates are left out, and how many times larger than usual these are."""

    @property
    def laggards(self) -> list[Member]:
        return [member for member in self.members if member not in self.leaders]

    @property
    def contributors(self) -> list[Member]:
        return [m for m in self.leaders if m.greeting.weight and m.name not in self.outliers]


def fixed_terms(state: State, compressor: Compressor, ranks: int) -> dict[str, str]:
    terms = {"compressor": type(compressor).__name__.lower()}
    for field, value in dataclasses.asdict(compressor).items():  # type: ignore[call-overload]
        terms[f"compressor's {field}"] = repr(value)
    terms["number of ranks"] = str(ranks)
    terms["number of fragments"] = str(len(state.fragments))
    for name, weight in state.weights.items():
        terms[f"shape of {name!r}"] = shards.describe(weight.parameter)
    for name, parameter in state.frozen.items():
        terms[f"shape of frozen {name!r}"] = shards.describe(parameter)
    for name, buffer in state.buffers.items():
        terms[f"type of buffer {name!r}"] = f"{buffer.spec.dtype} {list(buffer.spec.shape)}"
    terms["order of tensors (digest)"] = digest(pack([*state.weights, *state.buffers])).hex()
    for index, outer in enumerate(state.outers):
        label = "outer optimizer's" if len(state.outers) == 1 else f"outer optimizer {index}'s"
        terms |= {f"{label} {key}": value for key, value in outer.describe().items()}
        terms[f"{label} grouping (digest)"] = digest(pack(list(outer.group_of.values()))).hex()
    return terms


def meet(
    group: Group,
    place: Place,
    greeting: Greeting,
    terms: Terms,
    key: bytes | None,
    require_room: Callable[[Meeting], None],
) -> Meeting:
    """Exchange greetings. Every island sees the same ones, so all decide alike.

    Islands that cannot train together all raise `Conflict`, which says who has to leave.
    `require_room` raises `MismatchError` if the round cannot hold so many islands.
    """
    packed = pack(terms)
    greeting = msgspec.structs.replace(greeting, terms=digest(packed)[:8])
    message = envelope.wrap(pack(greeting), place, key, GREETING_VERSION)
    members = sorted(_read_all(group.gather(message, _MAX_GREETING), key), key=lambda m: m.name)
    _require_unique_names(members)
    _require_one_run(members)
    _require_same_start(members)

    settings = None
    if any(member.greeting.terms != greeting.terms for member in members):
        messages = group.gather(envelope.wrap(packed, _for("terms", place), key), _MAX_TERMS)
        theirs = {}
        for member in members:
            body = envelope.expect(messages[member.rank], _for("terms", member.place), key)
            theirs[member.name] = unpack(body, Terms, "terms")
        _require_same(members, {name: other.fixed for name, other in theirs.items()})
        settings = read_settings(_agree_on_outer(members, theirs))
    leaders = _leaders(members)
    outliers = movement.outliers({member.name: member.claim for member in leaders})
    meeting = Meeting(members, leaders, settings, _run_of(members), outliers)
    try:
        require_room(meeting)
    except MismatchError as error:
        raise Conflict(str(error), admission.juniors(members)) from None
    return meeting


def read_settings(skeleton: bytes) -> Settings:
    settings = tree.unflatten(skeleton, {})
    if not isinstance(settings, list) or not all(isinstance(group, dict) for group in settings):
        raise FormatError("malformed outer settings")
    return settings


def _read_all(messages: list[Bytes], key: bytes | None) -> list[Member]:
    """Open the greetings. Those of another version or key show only their headers."""
    try:
        return [_read(rank, message, key) for rank, message in enumerate(messages)]
    except MismatchError as error:
        heads = dict(enumerate(map(envelope.peek, messages)))
        unread = Greeting(0.0, Stage.TRAINING, ahead=False, trouble="")
        members = [Member(rank, place, unread) for rank, (*_, place) in heads.items()]
        camps = {rank: (version, key_id) for rank, (version, key_id, _) in heads.items()}
        raise Conflict(str(error), admission.losers(members, camps)) from None


def _read(rank: int, message: Bytes, key: bytes | None) -> Member:
    place, body = envelope.unwrap(message, key, GREETING_VERSION)
    if place.purpose != "greeting":
        raise FormatError(f"a message is out of place: its purpose is {place.purpose!r}")
    greeting = unpack(body, Greeting, "greeting")
    if 0 < greeting.weight < MIN_WEIGHT:
        raise FormatError(f"{place.sender!r} claims a weight of {greeting.weight}")
    return Member(rank, place, greeting)


def _require_unique_names(members: list[Member]) -> None:
    name, count = Counter(member.name for member in members).most_common(1)[0]
    if count > 1:
        refused = admission.juniors([member for member in members if member.name == name])
        if not any(member.seniority for member in members):
            refused = list(members)
        cause = f"{count} islands have the name {name!r}; give each its own with name="
        raise Conflict(cause, refused)


def _require_one_run(members: list[Member]) -> None:
    """Refuse islands that have trained in another run. A fresh island can join any."""
    trained = [member for member in members if member.seniority]
    runs: dict[bytes, list[Member]] = {}
    for member in trained:
        runs.setdefault(member.greeting.run, []).append(member)
    if len(runs) > 1:
        sides = " and ".join(
            f"{_names(side)} in run {run.hex()} up to round {max(m.round for m in side)}"
            for run, side in runs.items()
        )
        raise Conflict(
            f"the islands have trained in different runs: {sides}. Give each run a lighthouse of "
            "its own, or start the islands of the unwanted run again with no state",
            admission.losers(trained, {member.rank: member.greeting.run for member in trained}),
        )


def _require_same_start(members: list[Member]) -> None:
    """Refuse weights that only some islands loaded. As a fork, they could replace the others'."""
    trained = [member for member in members if member.seniority]
    newest = max((member.side[0] for member in trained), default=0)
    current = [member for member in trained if member.side[0] == newest]
    loaders = [member for member in current if member.greeting.reloaded]
    if loaders and len({member.side for member in current}) > 1:
        raise Conflict(
            f"{_names(loaders)} loaded weights after round {newest} that the other islands do not "
            "have; load the same weights on every island",
            loaders,
        )


def _names(members: list[Member]) -> str:
    return ", ".join(repr(member.name) for member in members)


def _run_of(members: list[Member]) -> bytes:
    """The run of an island that has trained; else one that has been agreed on; else a new one.

    The id is agreed on before the first commit, so that both sides of an early fork have it.
    """
    return max(members, key=lambda member: (member.seniority, member.greeting.joined)).greeting.run


def _for(purpose: str, place: Place) -> Place:
    return msgspec.structs.replace(place, purpose=purpose, part=0)


def _leaders(members: list[Member]) -> list[Member]:
    """The islands whose state stands.

    That is a trained state, then the highest round, then the most members, then the lowest name.
    """
    sides: dict[tuple[int, bytes], list[Member]] = {}
    for member in members:
        sides.setdefault(member.side, []).append(member)
    return max(sides.values(), key=lambda s: (s[0].seniority > 0, s[0].side[0], len(s)))


def _agree_on_outer(members: list[Member], terms: Mapping[str, Terms]) -> bytes:
    """The scheduler of an island that has finished, or missed rounds, may lag. It follows."""

    def lag(member: Member) -> tuple[bool, int]:
        return member.greeting.stage > Stage.TRAINING, member.greeting.missed

    furthest = _leaders(members)[0].place.round
    current = [member for member in members if member.place.round == furthest]
    _require_same(
        members,
        {
            member.name: {
                f"outer {key} of group {index}": show(value)
                for index, group in enumerate(read_settings(terms[member.name].outer))
                for key, value in group.items()
            }
            for member in current
            if not any(lag(member))
        },
    )
    return terms[min(current, key=lag).name].outer


def _require_same(members: list[Member], fields: Mapping[str, Mapping[str, str]]) -> None:
    """Refuse islands whose fields differ, and name the first difference.

    `fields` may leave members out. Those have to leave only if all the others do.
    """
    compared = [member for member in members if member.name in fields]
    camps = {member.rank: frozenset(fields[member.name].items()) for member in compared}
    if len(set(camps.values())) <= 1:
        return
    refused = admission.losers(compared, camps)
    first = compared[0].name
    other = next(member.name for member in compared if fields[member.name] != fields[first])
    ours, theirs = fields[first], fields[other]
    differing = [field for field in {**ours, **theirs} if ours.get(field) != theirs.get(field)]
    field = min(differing, key=lambda field: field.endswith("(digest)"))  # Digests say the least.
    raise Conflict(
        f"the islands differ in the {field}: {ours.get(field, 'absent')} on {first!r}, "
        f"{theirs.get(field, 'absent')} on {other!r}",
        members if len(refused) == len(compared) else refused,
    )
