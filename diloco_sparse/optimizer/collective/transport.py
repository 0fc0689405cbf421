"""An attempt at a round among islands that are connected to one another.

join -> handshake -> (heal) -> exchange -> vote
"""

from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from diloco_sparse.compress.surplus import NonFinite
from diloco_sparse.errors import ExchangeError, FormatError, MismatchError
from diloco_sparse.exchange.coordinator import Coordinator
from diloco_sparse.exchange.deadline import Deadline
from diloco_sparse.optimizer.collective.heal import Heal, HealDeferred, UserState
from diloco_sparse.optimizer.fragment import movement
from diloco_sparse.optimizer.fragment.fragment import Contribution
from diloco_sparse.optimizer.fragment.propose import Proposal
from diloco_sparse.optimizer.protocol import admission, shared_config
from diloco_sparse.optimizer.protocol.admission import Conflict
from diloco_sparse.optimizer.protocol.island import Island, OwnUpdate
from diloco_sparse.optimizer.protocol.quorum import Hello, Member, Quorum, Stage, canonical
from diloco_sparse.optimizer.protocol.shared_config import SharedConfig
from diloco_sparse.optimizer.protocol.transport import Attempt, Bid, Transport
from diloco_sparse.optimizer.report import Stopwatch
from diloco_sparse.optimizer.state.replay_log import Update
from diloco_sparse.wire import envelope
from diloco_sparse.wire.communicator import Communicator
from diloco_sparse.wire.primitives import Bytes, as_bytes, digest, pack, unpack

HELLO_VERSION = 2
_HELLO, _CONFIG = "greeting", "terms"
"""The purposes of the two messages, as the wire format spells them."""
_MAX_HELLO, _MAX_CONFIG = 2**13, 2**24


class CollectiveTransport(Transport):
    """Islands that a coordinator brings together, and that heal one another."""

    def __init__(self, coordinator: Coordinator) -> None:
        self.name, self.ranks = coordinator.name, coordinator.ranks
        self._coordinator = coordinator
        self._peers: Communicator
        """The islands of the last attempt that met any."""

    def exchange(self, island: Island, bid: Bid, deadline: Deadline, attempt: Attempt) -> None:
        try:
            with attempt.clock("join"):
                peers = self._peers = self._coordinator.join(island.shared.round, deadline)
                peers.traffic, attempt.met = attempt.traffic, True
                quorum = attempt.quorum = handshake(island, self._coordinator, peers, bid)
        except Conflict as conflict:
            raise self._part_ways(conflict) from None
        bid.own.withdraw_if_outlier(quorum)
        if quorum.behind:
            heal = Heal(island, quorum, UserState(island, self._coordinator))  # It may defer.
            with attempt.clock("heal"), self._healing():
                attempt.healed = heal.run(peers, bid.own)
        attempt.all_done = quorum.all_done
        if not attempt.all_done:
            exchange_updates(island, peers, quorum, bid.own, attempt)

    def vote(self, attempt: Attempt) -> None:
        if attempt.all_done:
            self._peers.barrier()
        elif attempt.met and not self._coordinator.vote(attempt.error):
            attempt.error = attempt.error or ExchangeError("the Manager voted against the round")

    def can_retry(self, error: Exception) -> bool:
        survives = self._coordinator.survives_faults
        return isinstance(error, ExchangeError | FormatError if survives else HealDeferred)

    def check(self, island: Island) -> None:
        with self._healing():
            UserState(island, self._coordinator).flatten()

    def first_round(self) -> int:
        return self._coordinator.first_round()

    @contextmanager
    def _healing(self) -> Iterator[None]:
        self.healing = True
        try:
            yield
        finally:
            self.healing = False

    def _part_ways(self, conflict: Conflict) -> Exception:
        """This island's error: a final one if it has to leave, or else one to retry after."""
        self._peers.barrier()
        self._coordinator.dismiss(conflict.refused)
        if self._peers.rank in conflict.refused or not self._coordinator.survives_faults:
            return MismatchError(str(conflict))
        names = ", ".join(map(repr, sorted(conflict.refused.values())))
        return ExchangeError(f"the run goes on without {names}, because {conflict}")


def handshake(island: Island, coordinator: Coordinator, peers: Communicator, bid: Bid) -> Quorum:
    """Exchange hellos. Every island sees the same ones, so all of them decide alike.

    Islands that cannot train together all raise `Conflict`, which says who has to leave.
    """
    _, hello, config = bid
    weight = 0.0 if coordinator.spare else hello.weight
    hello = replace(hello, weight=weight, config_digest=digest(pack(config))[:8])
    members = _gather_hellos(island, peers, hello)
    admission.require_unique_names(members)
    admission.require_one_run(members)
    admission.require_sound_training(members)
    outer_settings = None
    if any(member.hello.config_digest != hello.config_digest for member in members):
        configs = _gather_configs(island, peers, members, config)
        outer_settings = shared_config.agree(members, configs)

    up_to_date = canonical(members)
    outliers = movement.outliers({member.name: member.claim for member in up_to_date})
    quorum = Quorum(members, up_to_date, outer_settings, outliers)
    admission.require_budget(quorum, island.shared.fragments)
    island.private.run = _run_of(members)
    coordinator.note_members([member.name for member in members])
    quorum.log_who_sits_out()
    return quorum


def _gather_hellos(island: Island, peers: Communicator, hello: Hello) -> list[Member]:
    """Every island's hello, in the order of their names."""
    message_id = island.message_id(_HELLO, part=island.seniority.value)
    message = envelope.wrap(hello.pack(), message_id, island.key, HELLO_VERSION)
    messages = peers.all_gather(message, _MAX_HELLO)
    try:
        members = [_read_hello(rank, each, island.key) for rank, each in enumerate(messages)]
    except MismatchError as error:
        raise Conflict(str(error), _losers_by_header(messages)) from None
    return sorted(members, key=lambda member: member.name)


def _read_hello(rank: int, message: Bytes, key: bytes | None) -> Member:
    message_id, body = envelope.unwrap(message, key, HELLO_VERSION)
    if message_id.purpose != _HELLO:
        raise FormatError(f"a message is out of place: its purpose is {message_id.purpose!r}")
    return Member(rank, message_id, Hello.unpack(body, message_id.sender))


def _losers_by_header(messages: list[Bytes]) -> list[Member]:
    """Who has to leave when versions or keys differ, so that only the headers can be read."""
    unread = Hello(0.0, Stage.TRAINING, overlapping=False, nonfinite_tensor="")
    members, camps = [], {}
    for rank, (version, key_id, message_id) in enumerate(map(envelope.peek, messages)):
        members.append(Member(rank, message_id, unread))
        camps[rank] = version, key_id
    return admission.losers(members, camps)


def _gather_configs(
    island: Island, peers: Communicator, members: list[Member], config: SharedConfig
) -> dict[str, SharedConfig]:
    message = envelope.wrap(pack(config), island.message_id(_CONFIG), island.key)
    messages, configs = peers.all_gather(message, _MAX_CONFIG), {}
    for member in members:
        expected = replace(member.message_id, purpose=_CONFIG, part=0)
        body = envelope.expect(messages[member.rank], expected, island.key)
        configs[member.name] = unpack(body, SharedConfig, "settings")
    return configs


def _run_of(members: list[Member]) -> bytes:
    """The id of a trained island's run; else one that has been agreed on; else a new one.

    The id is agreed on before the first commit, so that both sides of an early fork have it.
    """
    return max(members, key=lambda member: (member.seniority, member.hello.joined)).hello.run


def exchange_updates(
    island: Island, peers: Communicator, quorum: Quorum, own: OwnUpdate, attempt: Attempt
) -> None:
    """Give `attempt` every contributor's update. Members that send nothing take part too."""
    participants = island.private.participants = quorum.participants
    exchange, proposal = _Exchange(island, peers, quorum, attempt.clock), None
    if island.name in participants.weights:
        own.propose(attempt.clock, participants)
        proposal = own.proposal
        assert proposal is not None
    if exchange.plan.relayed:
        proposal = exchange.reduce_scatter(proposal)
    if proposal is not None:
        attempt.proposal = own.sent[tuple(participants.weights)] = proposal
    attempt.updates = exchange.all_gather(proposal)
    with attempt.clock("decode"):
        known = {island.name: proposal.broadcast} if proposal else {}
        attempt.contributions = island.shared.decode(attempt.updates, known)


class _Exchange:
    """This island's side of the two collectives."""

    def __init__(
        self, island: Island, peers: Communicator, quorum: Quorum, clock: Stopwatch
    ) -> None:
        self._island, self._peers, self._clock = island, peers, clock
        self._fragment, self.plan = island.shared.fragment, island.shared.plan(quorum.participants)
        self._contributors = quorum.contributors
        self._others = [member for member in quorum.contributors if member.name != island.name]
        self._limit = self._fragment.max_payload + envelope.MAX_OVERHEAD

    def reduce_scatter(self, proposal: Proposal | None) -> Proposal | None:
        """Hand each owner its chunks, and propose the sums of those that this island owns."""
        with self._clock("encode"):
            messages = {m.rank: self._handover(proposal, m) for m in self._others if proposal}
        with self._clock("exchange"):
            received = self._peers.all_to_all(messages, self._limit) or {}
        if proposal is None:
            return None
        with self._clock("decode"):
            absorbed = [self._absorb(member, received[member.rank]) for member in self._others]
        max_bytes = None
        if (budget := self._fragment.budget) is not None:
            spent = sum(map(len, messages.values()))
            max_bytes = budget.per_peer(
                self._island.name, self.plan.participants.members - 1, spent
            )
        try:
            proposer = self._island.private.proposer
            return proposer.relay(self._fragment, proposal, absorbed, max_bytes, self._clock)
        except NonFinite as error:
            raise FormatError(f"the sum of the updates of {str(error)!r} is too large") from None

    def all_gather(self, proposal: Proposal | None) -> list[Update]:
        """Send the proposal to all, and return every contributor's update."""
        island, message, updates = self._island, as_bytes(b""), []
        if proposal is not None:
            with self._clock("encode"):
                message = envelope.wrap(proposal.body, island.message_id("update"), island.key)
        with self._clock("exchange"):
            messages = self._peers.all_gather(message, self._limit)
        with self._clock("decode"):
            for member in self._contributors:
                if proposal is not None and member.name == island.name:
                    body = proposal.body
                else:
                    body = self._open(messages[member.rank], member, "update")
                updates.append(Update(member.name, member.hello.weight, body.data))
        return updates

    def _handover(self, proposal: Proposal, owner: Member) -> Bytes:
        body = self._fragment.encode(proposal.sent.only(self.plan.owned(owner.name)))
        message_id = self._island.message_id("handover", part=self.plan.slots[owner.name])
        return envelope.wrap(body, message_id, self._island.key)

    def _absorb(self, sender: Member, message: Bytes) -> Contribution:
        name, slots, weights = self._island.name, self.plan.slots, self.plan.participants.weights
        payload = self._fragment.decode(self._open(message, sender, "handover", slots[name]))
        if not payload.is_within(self.plan.owned(name)):
            raise FormatError(f"{sender.name!r} handed over chunks that {name!r} does not own")
        return Contribution(payload, slots[sender.name], weights[sender.name] / weights[name])

    def _open(self, message: Bytes, sender: Member, purpose: str, part: int = 0) -> Bytes:
        expected = replace(self._island.message_id(purpose, part), sender=sender.name)
        return envelope.expect(message, expected, self._island.key)
