"""Downloads and checks the updates that offers name, and turns a record into a round."""

from collections.abc import Iterable

from diloco_sparse.bucket import formats
from diloco_sparse.bucket.formats import Offer, Part, Record
from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.optimizer.bucket.session import Lockstep, Session
from diloco_sparse.optimizer.fragment.fragment import Contribution
from diloco_sparse.optimizer.fragment.propose import Proposal
from diloco_sparse.optimizer.protocol.quorum import Hello, Member, Quorum
from diloco_sparse.optimizer.protocol.shared_config import read_settings
from diloco_sparse.optimizer.state.ledger import update_id
from diloco_sparse.optimizer.state.replay_log import Update
from diloco_sparse.store import at_once
from diloco_sparse.wire.envelope import MessageId
from diloco_sparse.wire.payload import Payload
from diloco_sparse.wire.primitives import Bytes

_AT_ONCE = 8


def member_of(offer: Offer, round: int) -> Member:
    hello = Hello.unpack(offer.hello, offer.name)
    if bool(hello.weight) != bool(offer.parts):
        raise FormatError(f"the offer of {offer.name!r} has a weight or an update, but not both")
    message_id = MessageId("offer", round, 0, offer.name, offer.base, offer.seniority)
    return Member(offer.seat, message_id, hello)


class Updates:
    """This rank's part of the updates for the island's next round."""

    def __init__(self, session: Session, steps: Lockstep) -> None:
        self._objects, self._island, self._outwait = session.objects, session.island, steps.outwait
        self._shared = session.island.shared
        self._base = self._shared.digest()
        self._checked: dict[Part, tuple[Bytes, Payload]] = {}

    def add_own(self, proposal: Proposal) -> Part:
        part = Part(update_id(self._base, proposal.body), len(proposal.body))
        self._checked[part] = proposal.body, proposal.broadcast
        return part

    def fetch(self, offers: Iterable[Offer]) -> dict[str, str]:
        """Download what these offers name. Returns why it cannot be used, by the island's name."""
        wanted = [offer for offer in offers if offer.parts]
        flaws = at_once(self._fetch, wanted, _AT_ONCE)
        return {offer.name: flaw for offer, flaw in zip(wanted, flaws, strict=True) if flaw}

    def quorum(self, record: Record) -> Quorum:
        """The round that a record describes, once it has passed every check."""
        shared = self._shared
        try:
            members = [member_of(offer, shared.round) for offer in record.offers]
            settings = read_settings(record.outer)
            shared.fragment.outer.check_settings(settings)
        except (FormatError, MismatchError) as error:
            raise FormatError(f"the record of round {shared.round + 1}: {error}") from None
        return Quorum(members, members, settings, record.outliers)

    def terms(self, record: Record, quorum: Quorum) -> tuple[list[Update], list[Contribution]]:
        """The arguments of a commit. `fetch` must have found no flaw in the record's offers."""
        weights, updates, payloads = quorum.participants.weights, [], {}
        for offer in record.taken:
            body, payloads[offer.name] = self._checked[offer.parts[self._island.ranks.rank]]
            updates.append(Update(offer.name, weights[offer.name], body.data))
        return updates, self._shared.decode(updates, known=payloads)

    def _fetch(self, offer: Offer) -> str | None:
        ranks, fragment = self._island.ranks, self._shared.fragment
        if len(offer.parts) != ranks.size:
            return f"{offer.name!r} has {len(offer.parts)} ranks"
        if (part := offer.parts[ranks.rank]) in self._checked:
            return None
        path = formats.update_path(self._shared.round, part)
        try:
            body = self._objects.download(path, min(part.size, fragment.max_payload), self._outwait)
            if body is None:
                return f"{self._objects.describe(path)} is missing"
            with self._objects.naming(path):
                if update_id(self._base, body) != part.id:
                    raise FormatError(f"it is not the update that {offer.name!r} offered")
                self._checked[part] = body, fragment.decode(body)
        except FormatError as error:
            self._objects.warn(f"{error}; it is not applied")
            return str(error)
        return None
