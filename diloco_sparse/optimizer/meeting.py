"""How a round opens: the islands greet each other, and find whose state stands."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from enum import IntEnum
from typing import Annotated, NamedTuple

import msgspec

from diloco_sparse import shards
from diloco_sparse.compress import Compressor
from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.exchange.group import Group
from diloco_sparse.optimizer.outer import Settings, show
from diloco_sparse.optimizer.state import State
from diloco_sparse.wire import envelope, tree
from diloco_sparse.wire.buffers import Bytes, digest, pack, unpack
from diloco_sparse.wire.envelope import Place

MIN_WEIGHT, MAX_WEIGHT = 2.0**-30, 2.0**40
_MAX_GREETING, _MAX_TERMS = 2**13, 2**24


class Stage(IntEnum):
    TRAINING = 0
    FINISHING = 1
    """In `finish()`, with fragments still to send."""
    DONE = 2


class Greeting(msgspec.Struct, array_like=True, frozen=True, forbid_unknown_fields=True):
    """The envelope adds the island's name, its round and the digest of its state."""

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
    veteran: bool = False
    """Its state has taken a round. One that has only a Manager's step has not, whatever that is."""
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

    @property
    def laggards(self) -> list[Member]:
        return [member for member in self.members if member not in self.leaders]

    @property
    def contributors(self) -> list[Member]:
        return [member for member in self.leaders if member.greeting.weight]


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
    group: Group, place: Place, greeting: Greeting, terms: Terms, key: bytes | None
) -> Meeting:
    """Every island sees the same greetings, so all decide alike, or all raise."""
    packed = pack(terms)
    greeting = msgspec.structs.replace(greeting, terms=digest(packed)[:8])
    messages = group.gather(envelope.wrap(pack(greeting), place, key), _MAX_GREETING)
    members = sorted((_read(*pair, key) for pair in enumerate(messages)), key=lambda m: m.name)
    name, count = Counter(member.name for member in members).most_common(1)[0]
    if count > 1:
        raise MismatchError(f"{count} islands have the name {name!r}; give each its own with name=")

    settings = None
    if any(member.greeting.terms != greeting.terms for member in members):
        messages = group.gather(envelope.wrap(packed, _for("terms", place), key), _MAX_TERMS)
        theirs = {}
        for member in members:
            body = envelope.expect(messages[member.rank], _for("terms", member.place), key)
            theirs[member.name] = unpack(body, Terms, "terms")
        _require_same({name: other.fixed for name, other in theirs.items()})
        settings = read_settings(_agree_on_outer(members, theirs))
    return Meeting(members, _leaders(members), settings)


def read_settings(skeleton: bytes) -> Settings:
    settings = tree.unflatten(skeleton, {})
    if not isinstance(settings, list) or not all(isinstance(group, dict) for group in settings):
        raise FormatError("malformed outer settings")
    return settings


def _read(rank: int, message: Bytes, key: bytes | None) -> Member:
    place, body = envelope.unwrap(message, key)
    if place.purpose != "greeting":
        raise FormatError(f"a message is out of place: its purpose is {place.purpose!r}")
    greeting = unpack(body, Greeting, "greeting")
    if 0 < greeting.weight < MIN_WEIGHT:
        raise FormatError(f"{place.sender!r} claims a weight of {greeting.weight}")
    return Member(rank, place, greeting)


def _for(purpose: str, place: Place) -> Place:
    return msgspec.structs.replace(place, purpose=purpose)


def _leaders(members: list[Member]) -> list[Member]:
    """The furthest round stands. Of a fork, a trained side wins, the larger, the lowest name."""
    sides: dict[tuple[int, bytes], list[Member]] = {}
    for member in members:
        sides.setdefault(member.side, []).append(member)
    return max(sides.values(), key=lambda s: (s[0].side[0], s[0].greeting.veteran, len(s)))


def _agree_on_outer(members: list[Member], terms: Mapping[str, Terms]) -> bytes:
    """The scheduler of an island that has finished, or missed rounds, may lag. It follows."""

    def lag(member: Member) -> tuple[bool, int]:
        return member.greeting.stage > Stage.TRAINING, member.greeting.missed

    furthest = max(member.place.round for member in members)
    current = [member for member in members if member.place.round == furthest]
    _require_same(
        {
            member.name: {
                f"outer {key} of group {index}": show(value)
                for index, group in enumerate(read_settings(terms[member.name].outer))
                for key, value in group.items()
            }
            for member in current
            if not any(lag(member))
        }
    )
    return terms[min(current, key=lag).name].outer


def _require_same(fields: Mapping[str, Mapping[str, str]]) -> None:
    """Name the first field that differs. Digests come last, as they say the least."""
    names = list(fields)
    for name in names[1:]:
        first, other = fields[names[0]], fields[name]
        for field in sorted({**first, **other}, key=lambda field: field.endswith("(digest)")):
            if first.get(field) != other.get(field):
                raise MismatchError(
                    f"the islands differ in the {field}: {first.get(field, 'absent')} on "
                    f"{names[0]!r}, {other.get(field, 'absent')} on {name!r}"
                )
