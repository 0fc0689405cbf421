"""How the updates cross the link: an all-gather, and in a relayed round a reduce-scatter first."""

from msgspec.structs import replace

from diloco_sparse.compress.surplus import NonFinite
from diloco_sparse.errors import FormatError
from diloco_sparse.exchange.communicator import Communicator
from diloco_sparse.optimizer.fragment.contribution import Contribution
from diloco_sparse.optimizer.fragment.propose import Proposal
from diloco_sparse.optimizer.protocol.attempt import Attempt
from diloco_sparse.optimizer.protocol.island import Island
from diloco_sparse.optimizer.protocol.own_update import OwnUpdate
from diloco_sparse.optimizer.protocol.quorum import Member, Quorum
from diloco_sparse.optimizer.report import Stopwatch
from diloco_sparse.optimizer.state.replay_log import Update
from diloco_sparse.wire import envelope
from diloco_sparse.wire.byte_arrays import Bytes, as_bytes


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
