"""Collects the offers for a round, and decides when and with whom it closes."""

import time
from collections.abc import Collection

from msgspec import Struct

from diloco_sparse.bucket import formats
from diloco_sparse.bucket.formats import Offer, Record, Seat
from diloco_sparse.bucket.roster import StoreClock
from diloco_sparse.errors import FormatError, MismatchError
from diloco_sparse.optimizer.bucket.session import LONGEST_PAUSE, Session
from diloco_sparse.optimizer.bucket.updates import member_of
from diloco_sparse.optimizer.fragment import movement
from diloco_sparse.optimizer.protocol import admission, shared_config
from diloco_sparse.optimizer.protocol.admission import Conflict
from diloco_sparse.optimizer.protocol.quorum import Member, Quorum, canonical
from diloco_sparse.optimizer.protocol.shared_config import SharedConfig
from diloco_sparse.optimizer.state.ledger import slots
from diloco_sparse.wire import pytree


class Verdict(Struct):
    """What follows from the offers so far."""

    contributors: dict[str, float]
    """The weights of those who would be averaged. They decide each newcomer's slot."""
    record: Record | None = None
    """The round's record, if this island may close it now."""
    waiting_for: str = ""


class Closing:
    """The first rank's view of one round. Other islands' views may differ, and need not agree."""

    def __init__(self, session: Session) -> None:
        self._session, self._shared = session, session.island.shared
        self._round, self._name = self._shared.round, session.island.name
        self._offers: dict[str, Offer] = {}
        self._doubtful: set[str] = set()
        """The islands whose offers could not be used, and so are read again."""
        self._grace: StoreClock | None = None
        self._looked = False

    def collect(self, own: Offer) -> list[Offer]:
        """Read the live islands' offers, and return those that build on this island's state."""
        session, live = self._session, self._live()
        session.roster.require_own_name()
        self._offers = {n: o for n, o in self._offers.items() if n not in self._doubtful}
        self._offers[self._name] = own
        unread = {n: seat.name for n, seat in live.items() if seat.name not in self._offers}
        paths = [formats.offer_path(self._round, session.sitting, seat) for seat in unread]
        offers = session.objects.read_sound(paths, Offer)
        for path, name, offer in zip(paths, unread.values(), offers, strict=True):
            if offer is not None and self._is_sound(offer, name, path):
                self._offers[name] = offer
        self._doubtful = {name for name, offer in self._offers.items() if offer.base != own.base}
        return [offer for offer in self._offers.values() if offer.base == own.base]

    def decide(self, flawed: Collection[str]) -> Verdict:
        """Judge the offers, except those whose updates are `flawed`."""
        self._doubtful.update(flawed)
        names = sorted(self._offers.keys() - flawed)
        members = [member_of(self._offers[name], self._round) for name in names]
        up_to_date = canonical(members)
        outliers = movement.outliers({member.name: member.claim for member in up_to_date})
        quorum = Quorum(members, up_to_date, None, outliers)
        contributors = dict(quorum.participants.weights)
        if self._name not in [member.name for member in up_to_date]:
            return Verdict({}, waiting_for=f"{up_to_date[0].name!r} to close the round")
        misplaced = self._misplaced(contributors)
        self._doubtful |= misplaced
        if waiting_for := self._reason_to_wait(quorum, misplaced):
            return Verdict(contributors, waiting_for=waiting_for)
        try:
            return Verdict(contributors, self._draft(quorum, misplaced))
        except Conflict as conflict:
            if self._name in conflict.refused.values():
                raise MismatchError(str(conflict)) from None
            refused = ", ".join(map(repr, sorted(conflict.refused.values())))
            self._session.objects.warn(f"the run goes on without {refused}, because {conflict}")
            return self.decide([*flawed, *conflict.refused.values()])

    def _live(self) -> dict[int, Seat]:
        """The live islands. A member of the last round may have come since the roster was read."""
        roster, previous = self._session.roster, self._session.previous
        last = {offer.seat for offer in previous.offers} if previous else set()
        if not self._looked and last - {roster.seat, *roster.live()}:
            roster.look()
        self._looked = True
        return roster.live()

    def _is_sound(self, offer: Offer, name: str, path: str) -> bool:
        try:
            with self._session.objects.naming(path):
                if member_of(offer, self._round).name != name:
                    raise FormatError(f"it is by {offer.name!r}, in the seat of {name!r}")
                shared_config.read_settings(offer.outer)
        except FormatError as error:
            self._session.objects.warn(f"{error}; it is ignored")
            return False
        return True

    def _misplaced(self, contributors: Collection[str]) -> set[str]:
        """The newcomers that guessed their slots wrongly. Each offers again once it sees that."""
        placed: list[str] = []
        for name in sorted(contributors):
            if self._offers[name].slot == slots(self._shared.ledger, [*placed, name])[name]:
                placed.append(name)
        return {*contributors} - {*placed}

    def _reason_to_wait(self, quorum: Quorum, misplaced: set[str]) -> str:
        """What the round still waits for, if anything."""
        bucket, live = self._session.bucket, self._session.roster.live().values()
        present = {member.name for member in quorum.members} - misplaced
        if len(present) < (needed := bucket.min_islands or 1):
            absent = _listed({seat.name for seat in live} - present) or "more islands"
            return f"{absent} ({len(present)} of the {needed} needed are here)"
        regulars = regulars_among(live, self._session)
        missing = expected_among(live, self._session) - present | misplaced
        # Otherwise an island that came late for the last round would close this one early.
        only_latecomers = regulars and not regulars & present
        if missing and (quorum.all_done or only_latecomers):
            return _listed(missing)
        if quorum.all_done:  # Those that are behind may be stuck, so they get only the grace.
            missing = {seat.name for seat in live} - present
        self._grace = self._grace or StoreClock(2 * LONGEST_PAUSE)
        # An island with a short plan is early, which must not make the others late.
        grace = bucket.grace + self._session.island.balance.spare_seconds
        return _listed(missing) if self._grace.tick() < grace else ""

    def _draft(self, quorum: Quorum, misplaced: set[str]) -> Record:
        previous, members = self._session.previous, quorum.members
        admission.require_sound_training(members)
        settings = shared_config.agree(members, {m.name: self._config(m) for m in members})
        offers = tuple(self._offers[m.name] for m in quorum.up_to_date if m.name not in misplaced)
        taken = [offer for offer in offers if offer.name not in quorum.outliers]
        size = sum(part.size for offer in taken for part in offer.parts)
        replay_from = previous.replay_from if previous else 0
        return Record(
            base=self._offers[self._name].base,
            offers=offers,
            outer=pytree.flatten(settings)[0],
            outliers=quorum.outliers,
            all_done=quorum.all_done and not quorum.behind,
            total_bytes=size + (previous.total_bytes if previous else 0),
            replay_from=replay_from if self._others_can_reach_base(quorum) else self._round + 1,
            time=time.time(),
        )

    def _others_can_reach_base(self, quorum: Quorum) -> bool:
        """Whether a new island can come to this round's weights without a snapshot of them.

        If two untrained islands have the same weights, a third can build or load them too.
        """
        if quorum.behind or any(member.hello.reloaded for member in quorum.members):
            return False
        if self._round > self._session.first_round:
            return True
        return len(quorum.members) > 1 and not self._shared.ledger

    def _config(self, member: Member) -> SharedConfig:
        offer = self._offers[member.name]
        return SharedConfig({"settings (digest)": offer.settings.hex()}, offer.outer)


def regulars_among(live: Collection[Seat], session: Session) -> set[str]:
    """The members of the last round that are still there, which may include this island."""
    last = {offer.name for offer in session.previous.offers} if session.previous else set()
    return last & {session.island.name, *(seat.name for seat in live if not seat.needs_snapshot)}


def expected_among(live: Collection[Seat], session: Session) -> set[str]:
    """The islands that a round waits for: its regulars, and those that have caught up with it."""
    round = session.island.shared.round
    level = {seat.name for seat in live if seat.round == round and not seat.needs_snapshot}
    return regulars_among(live, session) | level | {session.island.name}


def _listed(names: Collection[str]) -> str:
    return ", ".join(map(repr, sorted(names)))
