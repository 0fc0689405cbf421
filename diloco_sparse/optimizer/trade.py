"""How the updates cross the link, once the islands have met."""

import msgspec

from diloco_sparse.errors import FormatError
from diloco_sparse.exchange.group import Group
from diloco_sparse.optimizer.history import Update
from diloco_sparse.optimizer.meeting import Meeting, Member
from diloco_sparse.optimizer.plan import Plan
from diloco_sparse.optimizer.propose import NonFinite
from diloco_sparse.optimizer.report import Stopwatch
from diloco_sparse.optimizer.share import Share
from diloco_sparse.optimizer.state import Offer, State
from diloco_sparse.wire import envelope
from diloco_sparse.wire.buffers import Bytes, as_bytes
from diloco_sparse.wire.payload import Payload


class Trade:
    """One island's part. Every member makes the same calls, with an offer if it contributes."""

    def __init__(
        self, state: State, group: Group, meeting: Meeting, key: bytes | None, clock: Stopwatch
    ) -> None:
        self._state, self._fragment, self._group = state, state.fragment, group
        self._contributors, self._key, self._clock = meeting.contributors, key, clock
        self._others = [member for member in meeting.contributors if member.name != state.name]
        self._limit = state.fragment.max_payload + envelope.MAX_OVERHEAD

    def relay(self, plan: Plan, offer: Offer | None) -> Offer | None:
        """Hand each owner its pieces, and return an offer for the pieces that this island owns."""
        with self._clock("encode"):
            messages = self._hand_over(plan, offer.proposal.payload) if offer else {}
        with self._clock("exchange"):
            received = self._group.swap(messages, self._limit) or {}
        if offer is None:
            return None
        with self._clock("decode"):
            absorbed = [self._absorb(plan, m, received[m.rank]) for m in self._others]
        fragment, name = self._fragment, self._state.name
        spent, peers = sum(map(len, messages.values())), plan.company.members - 1
        limit = fragment.budget.per_peer(name, peers, spent) if fragment.budget else None
        try:
            with self._clock("propose"):
                proposal = fragment.proposer.relay(offer.proposal, absorbed, limit)
        except NonFinite as error:
            raise FormatError(f"the sum of the updates of {str(error)!r} is too large") from None
        with self._clock("encode"):
            payload = Payload(
                proposal.payload.only(plan.owned(name)).blocks, proposal.payload.buffers
            )
            return Offer(proposal, payload, fragment.encode(payload))

    def gather(self, offer: Offer | None) -> list[Update]:
        """Send the offer to all, and return every contributor's."""
        message, updates = as_bytes(b""), []
        if offer is not None:
            with self._clock("encode"):
                message = envelope.wrap(offer.body, self._state.place("update"), self._key)
        with self._clock("exchange"):
            messages = self._group.gather(message, self._limit)
        with self._clock("decode"):
            for member in self._contributors:
                if offer is not None and member.name == self._state.name:
                    body = offer.body
                else:
                    body = self._open(messages[member.rank], member, "update")
                updates.append(Update(member.name, member.greeting.weight, body.data))
        return updates

    def _hand_over(self, plan: Plan, payload: Payload) -> dict[int, Bytes]:
        messages = {}
        for owner in self._others:
            body = self._fragment.encode(payload.only(plan.owned(owner.name)))
            place = self._state.place("handover", part=plan.slots[owner.name])
            messages[owner.rank] = envelope.wrap(body, place, self._key)
        return messages

    def _absorb(self, plan: Plan, sender: Member, message: Bytes) -> Share:
        name, weights = self._state.name, plan.company.weights
        payload = self._fragment.decode(self._open(message, sender, "handover", plan.slots[name]))
        if not payload.is_within(plan.owned(name)):
            raise FormatError(f"{sender.name!r} handed over pieces that {name!r} does not own")
        return Share(payload, plan.slots[sender.name], weights[sender.name] / weights[name])

    def _open(self, message: Bytes, sender: Member, purpose: str, part: int = 0) -> Bytes:
        place = msgspec.structs.replace(self._state.place(purpose, part), sender=sender.name)
        return envelope.expect(message, place, self._key)
