"""Rounds among islands that are connected to one another, and that heal one another.

join -> handshake -> a heal, or the exchange of updates -> vote
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from diloco_sparse.errors import ExchangeError, FormatError, MismatchError
from diloco_sparse.ranks import RankGroup
from diloco_sparse.transport import base
from diloco_sparse.transport.base import Behind, Bid, Deadline, Ended, Record, Replica, Update
from diloco_sparse.transport.quorum import Conflict, Hello, Member, Quorum, Terms, listed, losers
from diloco_sparse.wire import envelope, pytree
from diloco_sparse.wire.communicator import NOTHING, Communicator
from diloco_sparse.wire.envelope import MessageId
from diloco_sparse.wire.primitives import Bytes, BytesLike, digest, pack, unpack

HELLO_VERSION = 3
_MAX_HELLO, _MAX_TERMS = 2**15, 2**24


class Collective(base.Transport):
    """A transport whose subclass finds the islands for each attempt, and connects them."""

    spare = False
    """Whether this island is in the current quorum only to keep up, and must not contribute."""
    failure: Exception | None = None
    """Why the current quorum's group did not connect. The attempt still ends with a vote."""

    def __init__(self, ranks: RankGroup) -> None:
        super().__init__(ranks)
        self._peers: Communicator | None = None
        """The islands of the attempt under way, once it has met them."""
        self._known: set[str] = set()
        """The names of all that it has met, so that a wait can say who is missing."""
        self._refused: list[int] = []
        self._heal: Any = None

    @abstractmethod
    def join(self, round: int, deadline: Deadline) -> Communicator:
        """Wait for enough islands."""

    def commit(self, error: Exception | None, refused: Sequence[int]) -> bool:
        """Whether an attempt stands. The members with the `refused` ranks will not come back."""
        return True

    def decide(self, replica: Replica, bid: Bid, deadline: Deadline) -> base.Outcome:
        self._peers, self._refused, self._heal = None, [], None
        try:
            with replica.clock("join"):
                peers = self._peers = self.join(bid.member.round, deadline)
                if self.failure is not None:
                    raise ExchangeError(f"the exchange failed: {self.failure}")
                peers.traffic, link = self.traffic, _Link(replica, bid, peers)
                quorum = bid.admit(link.handshake(spare=self.spare))
        except Conflict as conflict:
            peers.barrier()
            self._refused = [member.rank for member in conflict.refused]
            if peers.rank in self._refused or not self.survives_faults:
                raise MismatchError(str(conflict)) from None
            names = listed(member.name for member in conflict.refused)
            raise ExchangeError(f"the run goes on without {names}, because {conflict}") from None
        self._known.update(member.name for member in quorum.members)
        if not quorum.behind:
            return Ended(quorum) if quorum.all_done else Record(quorum, link.exchange(quorum))
        if not any(member.hello.overlapping for member in quorum.members):
            with replica.clock("heal"):
                self._heal = link.heal(quorum)
        return Behind()

    def vote(self, result: base.Outcome | Exception) -> bool:
        if isinstance(result, Exception):
            self._heal = None
        if self._peers is not None and isinstance(result, Ended):
            self._peers.barrier()
        if self._peers is None or isinstance(result, Behind | Ended):
            return True
        return self.commit(result if isinstance(result, Exception) else None, self._refused)

    def catch_up(self, replica: Replica, deadline: Deadline) -> bool:
        heal, self._heal = self._heal, None
        if heal is not None:
            replica.take(heal)
        return False


class _Link:
    """One attempt's messages. Each is bound to its sender, the round and the state."""

    def __init__(self, replica: Replica, bid: Bid, peers: Communicator) -> None:
        self._replica, self._bid, self._peers = replica, bid, peers
        self._own, self._key, self._clock = bid.member, replica.key, replica.clock

    def handshake(self, *, spare: bool) -> list[Member]:
        """Exchange hellos, and the terms too if their digests differ."""
        own, terms = self._own, pack(self._own.terms)
        weight = 0 if spare else own.hello.weight
        hello = replace(own.hello, weight=weight, terms_digest=digest(terms)[:8])
        # The seniority travels in the header, which can be read even with another key.
        message_id = _id(own, "greeting", int(own.seniority))
        message = envelope.wrap(pack(hello), message_id, self._key, HELLO_VERSION)
        members = self._read_hellos(self._peers.all_gather(message, _MAX_HELLO))
        if all(member.hello.terms_digest == hello.terms_digest for member in members):
            return members
        messages = self._peers.all_gather(self._seal(terms, "terms"), _MAX_TERMS)
        bodies = [self._open(messages[member.rank], member, "terms") for member in members]
        return [m._replace(terms=unpack(bodies[m.rank], Terms, "settings")) for m in members]

    def exchange(self, quorum: Quorum) -> list[Update]:
        """Return every contributor's update. Members that send nothing take part too."""
        limit = self._replica.standing().max_update + envelope.MAX_OVERHEAD
        own = self._own_update(quorum, limit)
        with self._clock("encode"):
            message = self._seal(own.body, "update") if own else NOTHING
        with self._clock("exchange"):
            messages = self._peers.all_gather(message, limit)

        def update_of(member: Member) -> Update:
            if own is not None and member.name == own.island:
                return own
            body = self._open(messages[member.rank], member, "update")
            return Update(member.name, member.hello.weight, body, self._replica.decode(body))

        with self._clock("decode"):
            return list(map(update_of, quorum.contributors))

    def heal(self, quorum: Quorum) -> Any:
        """Send or receive in step with all islands. Returns what this one is to take, if any."""
        # The live model of an island that sits out may not be fit to copy.
        sound = [m for m in quorum.up_to_date if not m.hello.nonfinite_tensor]
        donors = [m for m in sound if m.name not in quorum.outliers] or quorum.up_to_date
        streams, own_donor, heal = {}, None, None
        for index, receiver in enumerate(quorum.behind):
            if (donor := donors[index % len(donors)]).rank == self._peers.rank:
                pieces, heal_id = self._replica.write(receiver), _heal_id(donor, receiver)
                streams[receiver.rank] = envelope.wrap_pieces(pieces, heal_id, self._key)
            elif receiver.rank == self._peers.rank:
                own_donor = donor

        def arrivals() -> Iterator[Bytes]:
            while True:
                messages = {rank: next(stream, NOTHING) for rank, stream in streams.items()}
                if (received := self._peers.all_to_all(messages, pytree.MAX_PIECE)) is None:
                    return
                yield received[own_donor.rank] if own_donor else NOTHING

        messages = arrivals()
        if own_donor is not None:
            opened = envelope.expect_pieces(messages, _heal_id(own_donor, self._own), self._key)
            try:
                heal = self._replica.read(opened)
            except FormatError as error:
                raise FormatError(f"the heal from {own_donor.name!r} is bad: {error}") from None
        for _ in messages:  # Other islands' heals may take longer.
            pass
        return heal

    def _read_hellos(self, messages: list[Bytes]) -> list[Member]:
        """The members by rank, as yet with this island's terms."""
        heads, terms, members = list(map(envelope.peek, messages)), self._own.terms, []
        for rank, (_, _, sent) in enumerate(heads):
            if sent.purpose != "greeting":
                raise FormatError(f"a message is out of place: its purpose is {sent.purpose!r}")
            members += [Member(sent.sender, sent.round, sent.base, sent.part, Hello(), terms, rank)]
        try:
            bodies = [envelope.unwrap(each, self._key, HELLO_VERSION)[1] for each in messages]
        except MismatchError as error:  # The versions or the keys differ.
            raise Conflict(str(error), losers(members, (head[:2] for head in heads))) from None
        return [m._replace(hello=Hello.unpack(bodies[m.rank], m.name)) for m in members]

    def _own_update(self, quorum: Quorum, limit: int) -> Update | None:
        """In a relayed round, hand each owner its chunks first."""
        participants = quorum.participants._replace(connected=True)
        contributes = self._own.name in participants.weights
        if (handovers := self._bid.hand_over(participants)) is None:
            return self._bid.propose(participants) if contributes else None
        others = [member for member in quorum.contributors if member.name in handovers]
        with self._clock("encode"):
            messages = {m.rank: self._seal(handovers[m.name], "handover", m.rank) for m in others}
        with self._clock("exchange"):
            received = self._peers.all_to_all(messages, limit) or {}
        if not contributes:
            return None
        rank = self._peers.rank
        bodies = {m.name: self._open(received[m.rank], m, "handover", rank) for m in others}
        return self._bid.relay(bodies, spent=sum(map(len, messages.values())))

    def _seal(self, body: BytesLike, purpose: str, part: int = 0) -> Bytes:
        return envelope.wrap(body, _id(self._own, purpose, part), self._key)

    def _open(self, message: Bytes, sender: Member, purpose: str, part: int = 0) -> Bytes:
        return envelope.expect(message, _id(sender, purpose, part), self._key)


def _id(sender: Member, purpose: str, part: int = 0) -> MessageId:
    return MessageId(purpose, sender.round, 0, sender.name, sender.base, part)


def _heal_id(donor: Member, receiver: Member) -> MessageId:
    """An id that binds a heal to its receiver and to both islands' states."""
    both = digest(donor.base, receiver.base, receiver.name.encode())
    return _id(donor._replace(base=both), "heal")
