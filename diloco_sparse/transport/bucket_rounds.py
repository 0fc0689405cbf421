"""Rounds through a `Bucket`: an island offers its update, and closes the round or finds it closed.

The store is outwaited, so no attempt fails and none is repeated.
"""

import math
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial

from msgspec import Struct

from diloco_sparse.errors import DiLoCoError, FormatError, MismatchError
from diloco_sparse.ranks import RankGroup
from diloco_sparse.transport import quorum as admission
from diloco_sparse.transport.base import Behind, Bid, Deadline, Ended, Outcome, Replica, Transport
from diloco_sparse.transport.bucket import Bucket, Session
from diloco_sparse.transport.bucket_log import Log, Offer, Seat, StoredRecord, record_path
from diloco_sparse.transport.quorum import Outlook, Quorum, Stage, assign_slots, listed
from diloco_sparse.transport.roster import LONGEST_PAUSE, Lockstep, StoreClock
from diloco_sparse.wire.primitives import digest, pack

_GRACES_AT_THE_END = 10
"""An island that the others finish without loses its last steps, so it is given longer."""


class BucketTransport(Transport):
    """Islands that never reach one another."""

    has_log = True

    def __init__(self, bucket: Bucket, ranks: RankGroup) -> None:
        super().__init__(ranks)
        self._bucket = bucket
        self._session: Session | None = None
        self._decided: StoredRecord | None = None
        self._missed: list[Deadline] = []
        """The attempts whose updates have come too late, since the island last took a step."""

    def decide(self, replica: Replica, bid: Bid, deadline: Deadline) -> Outcome:
        if self._bucket.read_only:
            raise RuntimeError("an island whose Bucket is read_only cannot take part in a round")
        missed, self._missed = self._missed, []
        with self.ranks.failing_together():
            if len(missed) > 1 and bid.member.hello.weight:
                missed[0].check("a round that its update reaches in time: raise grace at all sites")
        with replica.clock("join"):
            session = self._enter(replica, deadline)
        outcome, self._decided = _Meeting(session, bid).run()
        if isinstance(outcome, Behind) and bid.member.hello.weight:
            self._missed = [*missed, deadline]
        session.roster.says["is_late"] = len(self._missed) > 1
        return outcome

    def note_commit(self) -> None:
        if (session := self._session) and (record := self._decided):
            session.advance(record, session.round + 1)
            session.at_end = time.monotonic()
            session.snapshots.serve(record.names, record, session.first_round)

    def catch_up(self, replica: Replica, deadline: Deadline) -> bool:
        return self._enter(replica, deadline).catch_up()

    def read_plans(self, replica: Replica, deadline: Deadline) -> dict[str, Outlook]:
        """Wait for as many islands as a round needs, and read the plans in their heartbeats."""
        session, outlooks = self._enter(replica, deadline), {}
        needed = 0 if self._bucket.read_only else self._bucket.min_islands or 1
        session.roster.says["outlook"] = replica.standing().outlook
        while len(seats := session.steps.first(session.roster.look, dict[int, Seat])) + 1 < needed:
            session.steps.wait(f"more islands ({len(seats) + 1} of the {needed} needed are here)")
        for seat in seats.values():
            if seat.outlook and (said := Outlook(*seat.outlook)).is_valid:
                since = (session.round - seat.round) * said.period
                outlooks[seat.name] = said._replace(steps=max(said.steps - since, 0))
        return outlooks

    def fork(self, key: bytes | None) -> tuple[bytes, int] | None:
        found = None
        with suppress(DiLoCoError):  # The island meets the cause again when it enters.
            manifest = Log(self._bucket.url, key, self._bucket.store_options).manifest()
            if manifest and manifest.fork is not None:
                found = manifest.run, manifest.first_round
        return self.ranks.all_gather(found, tuple[bytes, int] | None)[0]

    def note_step(self) -> None:
        self._missed = []
        if self._session:
            says = self._session.roster.says
            says.update(steps=says.get("steps", 0) + 1, stepped=time.time(), is_late=False)

    def flush(self, deadline: Deadline) -> None:
        steps = Lockstep(self.ranks, deadline, self._bucket.lease)
        while self._session and self._session.snapshots.is_busy():
            steps.wait("the upload of a snapshot")

    def leave(self) -> None:
        if self._session:
            self._session.snapshots.cancelled.set()
            self._session.roster.leave()

    def _enter(self, replica: Replica, deadline: Deadline) -> Session:
        bucket, steps = self._bucket, Lockstep(self.ranks, deadline, self._bucket.lease)
        if self._session is None:
            log = Log(bucket.url, replica.key, bucket.store_options)
            log.writer, log.traffic = replica.name, self.traffic
            self._session = Session(bucket, replica, log, steps)
        self._session.enter(steps)
        return self._session


class _Meeting:
    """An attempt at a round, which all ranks of the island make together."""

    def __init__(self, session: Session, bid: Bid) -> None:
        self._session, self._steps, self._bid = session, session.steps, bid
        self._log, self._clock = session.log, session.replica.clock
        self._closing = _Closing(session, bid.spare_seconds)
        self._offer, self._is_posted = self._make_offer({}), False

    @property
    def _path(self) -> str:
        return record_path(self._session.round, self._session.sitting)

    def run(self) -> tuple[Outcome, StoredRecord | None]:
        """The outcome, and the stored form of its record if the island can take that."""
        with suppress(FormatError):  # The record is bad or gone. Only a snapshot leads past it.
            record = self._await_record()
            if record and record.all_done and self._bid.member.hello.stage is Stage.DONE:
                return Ended(Quorum()), None
            if record and not record.all_done and self._can_take(record):
                return self._session.as_record(record), record
        return Behind(), None

    def _await_record(self) -> StoredRecord | None:
        """The round's record, or a mark that ends the island's `finish`. None means catch up."""
        session = self._session
        while session.round >= session.first_round:
            if not (record := self._read_record() or self._poll()):
                continue
            if not record.all_done:
                return record
            session.sitting += 1
            self._is_posted, self._closing = False, _Closing(session, self._bid.spare_seconds)
            if self._ends_with(record):
                if self._bid.member.hello.stage is not Stage.DONE:
                    session.sitting -= 1  # It meets the mark again, once it has dropped its steps.
                return record
        return None

    def _read_record(self) -> StoredRecord | None:
        read = partial(self._log.read, self._path, StoredRecord)
        with self._clock("join"):
            return self._steps.first(read, StoredRecord | None)

    def _can_take(self, record: StoredRecord) -> bool:
        """Whether a record has this island's offer, or its like, and its updates can be had."""
        own = self._offer.name, self._offer.base, self._offer.parts
        if all((offer.name, offer.base, offer.parts) != own for offer in record.offers):
            return False
        return self._steps.patiently(lambda: not self._fetch(record.taken), "the round's updates")

    def _ends_with(self, mark: StoredRecord) -> bool:
        """Whether this island's `finish` ends at a mark that all had finished.

        A latecomer's does too, unless the others have gone on training since.
        """
        stage, session = self._bid.member.hello.stage, self._session
        if stage is Stage.TRAINING or mark.base != self._offer.base:
            return False
        if self._offer.name in mark.names:
            return stage is Stage.DONE
        if stage is Stage.FINISHING and session.sitting <= session.ends_seen:
            return False
        return self._steps.first(lambda: len(self._closing.collect(self._offer)) == 1, bool)

    def _poll(self) -> StoredRecord | None:
        """Offer, read the other offers, and close the round if that is due. Else wait a moment."""
        session, steps, log = self._session, self._steps, self._log
        if not self._is_posted:
            with self._clock("exchange"):
                session.post(self._offer)
            self._is_posted = True
        with self._clock("join"):
            offers = steps.first(lambda: self._closing.collect(self._offer), list[Offer])
        flaws = self._fetch(offers)
        verdict = steps.first(lambda: self._closing.decide(flaws), _Verdict)
        if self._offer.parts and self._closing.slot(verdict.contributors) != self._offer.slot:
            self._offer, self._is_posted = self._make_offer(verdict.contributors), False
            return None
        with self._clock("join"):
            if verdict.is_overtaken:
                if record := steps.patiently(self._read_record, "the record of a closed round"):
                    return record
                raise FormatError(f"{log.describe(self._path)} is missing")
            if verdict.record and steps.first(lambda: log.create(self._path, verdict.record), bool):
                return verdict.record
            session.snapshots.serve(self._closing.keepers(), session.previous, session.first_round)
            steps.wait("; ".join([verdict.waiting_for or "the round's record", *flaws.values()]))
        return None

    def _make_offer(self, contributors: Mapping[str, float]) -> Offer:
        """Make an update with the dither of this island's slot among these contributors."""
        session, own, ranks = self._session, self._bid.member, self._steps.ranks
        # An update is uploaded once, so a budget is divided as if there were one peer.
        among = admission.Participants({**contributors, own.name: own.hello.weight}, members=2)
        base, own = session.base(), session.whole.member(own) if session.whole else own
        parts = session.add_own(self._bid, among) if own.hello.weight else ()
        # The model's settings were compared on entry.
        settings = digest(*session.digests(admission.comparable([own.terms.fixed, {}])[0]))[:8]
        first_ranks = max(session.roster.seat, 0), own.terms.outer
        seat, outer = ranks.all_gather(first_ranks, tuple[int, bytes])[0]
        hello, slot = pack(own.hello), self._closing.slot(contributors)
        return Offer(own.name, seat, base, int(own.seniority), hello, settings, outer, slot, parts)

    def _fetch(self, offers: list[Offer]) -> dict[str, str]:
        with self._clock("exchange"):
            return self._session.fetch(offers)


class _Verdict(Struct):
    """What follows from the offers so far."""

    contributors: dict[str, float]
    """The weights of those who would be averaged. They decide each newcomer's slot."""
    record: StoredRecord | None = None
    """The round's record, if this island may close it now."""
    waiting_for: str = ""
    is_overtaken: bool = False
    """Whether the run has gone past this round, though its record was not found."""


class _Closing:
    """The first rank's view of one round. Other islands' views may differ, and need not agree."""

    def __init__(self, session: Session, spare_seconds: float) -> None:
        self._session, self._roster, self._log = session, session.roster, session.log
        self._name, self._slots = session.replica.name, session.replica.standing().slots
        # An island with a short plan is early, which must not make the others late.
        self._grace = session.bucket.grace + spare_seconds
        self._patience = session.bucket.grace + session.bucket.lease
        """An island that shows no progress for so long may hang."""
        self._waited: StoreClock | None = None
        self._offers: dict[str, Offer] = {}
        self._doubtful: set[str] = set()
        """The islands whose offers could not be used, and so are read again."""

    def slot(self, contributors: Collection[str]) -> int:
        return assign_slots(self._slots, {*contributors, self._name})[self._name]

    def keepers(self) -> set[str]:
        """The islands that could write a snapshot, and that do not seem to hang."""
        awake = {self._name, *self._offers, *self._live(self._patience)}
        return self._regulars() & awake or self._expected() & awake

    def collect(self, own: Offer) -> list[Offer]:
        """Read the live islands' offers, and return those that build on this island's state."""
        session, roster = self._session, self._roster
        last = {offer.seat for offer in session.previous.offers} if session.previous else set()
        if not self._offers and last - {roster.seat, *roster.live()}:
            roster.look()  # A member of the last round may have come since the roster was read.
        roster.require_own_name()
        offers = {name: each for name, each in self._offers.items() if name not in self._doubtful}
        offers[self._name] = own
        unread = {number: seat for number, seat in roster.live().items() if seat.name not in offers}
        found = self._log.offers(session.round, session.sitting, unread)
        self._offers = offers = offers | {offer.name: offer for offer in found}
        self._doubtful = {name for name, offer in offers.items() if offer.base != own.base}
        return [offer for offer in offers.values() if offer.base == own.base]

    def decide(self, flawed: Collection[str]) -> _Verdict:
        """Judge the offers, except those whose updates are `flawed`."""
        self._doubtful.update(flawed)
        sound = (offer for name, offer in self._offers.items() if name not in flawed)
        quorum = Quorum.of(offer.member(self._session.round) for offer in sound)
        contributors = dict(quorum.participants.weights)
        if self._name in (member.name for member in quorum.behind):
            return _Verdict({}, waiting_for=f"{quorum.up_to_date[0].name!r} to close the round")
        misplaced = self._misplaced(contributors)
        self._doubtful |= misplaced
        waiting_for = self._reason_to_wait(quorum, misplaced)
        if self._is_overtaken(thorough=not waiting_for):
            return _Verdict(contributors, is_overtaken=True)
        if waiting_for:
            return _Verdict(contributors, waiting_for=waiting_for)
        try:
            return _Verdict(contributors, self._draft(admission.admit(quorum.members), misplaced))
        except admission.Conflict as conflict:
            if self._name in (refused := [member.name for member in conflict.refused]):
                raise MismatchError(str(conflict)) from None
            self._log.warn(f"the run goes on without {listed(refused)}, because {conflict}")
            return self.decide([*flawed, *refused])

    def _live(self, idle: float = math.inf) -> dict[str, Seat]:
        return {seat.name: seat for seat in self._roster.live(idle).values()}

    def _regulars(self) -> set[str]:
        """The members of the last round that are still there, which may include this island."""
        there = {name for name, seat in self._live().items() if not seat.needs_snapshot}
        previous = self._session.previous
        return previous.names & {self._name, *there} if previous else set()

    def _expected(self) -> set[str]:
        """Whom a round waits for: its regulars, and those that are level or keep coming late."""
        level = [seat for seat in self._live().values() if seat.round == self._session.round]
        late = [seat for seat in self._live(self._patience).values() if seat.is_late]
        ready = (seat.name for seat in level + late if not seat.needs_snapshot)
        return self._regulars() | {self._name, *ready}

    def _is_overtaken(self, *, thorough: bool) -> bool:
        """Whether the round's record has been there and is gone. To write it would fork the run.

        The heartbeats tell that for free. Only after a wait that could have cost the island a
        round is it worth the requests to search the bucket.
        """
        session, bucket = self._session, self._session.bucket
        since = time.monotonic() - (session.at_end or -math.inf)
        looks = thorough and since >= min(bucket.grace, bucket.lease)
        round, _ = place = session.round, session.sitting
        return self._roster.is_past(round) or (looks and self._log.horizon(round) > place)

    def _misplaced(self, contributors: Collection[str]) -> set[str]:
        """The newcomers that guessed their slots wrongly. Each offers again once it sees that."""
        placed: list[str] = []
        for name in sorted(contributors):
            if self._offers[name].slot == assign_slots(self._slots, [*placed, name])[name]:
                placed.append(name)
        return {*contributors} - {*placed}

    def _reason_to_wait(self, quorum: Quorum, misplaced: set[str]) -> str:
        """What the round still waits for, if anything."""
        bucket = self._session.bucket
        present = {member.name for member in quorum.members} - misplaced
        if len(present) < (needed := bucket.min_islands or 1):
            names = listed(self._live().keys() - present) or "more islands"
            return f"{names} ({len(present)} of the {needed} needed are here)"
        if quorum.all_done:
            working = self._live(_GRACES_AT_THE_END * bucket.grace + bucket.lease)
            return listed(working.keys() - present)
        # An island that came late for the last round must not close this one early.
        regulars = self._regulars()
        if not regulars & present and (awaited := regulars & self._live(self._patience).keys()):
            return listed(awaited)
        self._waited = self._waited or StoreClock(2 * LONGEST_PAUSE)
        missing = self._expected() - present | misplaced
        return listed(missing) if self._waited.tick() < self._grace else ""

    def _draft(self, quorum: Quorum, misplaced: set[str]) -> StoredRecord:
        session, own = self._session, self._offers[self._name]
        previous, members = session.previous or StoredRecord(), quorum.members
        offers = tuple(self._offers[m.name] for m in quorum.up_to_date if m.name not in misplaced)
        taken = [offer for offer in offers if offer.name not in quorum.outliers]
        size = sum(part.size for offer in taken for part in offer.parts)
        # If two untrained islands have the same weights, a third can build or load them too.
        is_known = session.round > session.first_round or (len(members) > 1 and not self._slots)
        is_known |= session.manifest.fork is not None  # It begins with a snapshot.
        is_broken = quorum.behind or any(member.hello.reloaded for member in members)
        return StoredRecord(
            base=own.base,
            offers=offers,
            outer=quorum.outer or own.outer,
            outliers=dict(quorum.outliers),
            all_done=quorum.all_done and not quorum.behind,
            total_bytes=previous.total_bytes + size,
            replay_from=previous.replay_from if is_known and not is_broken else session.round + 1,
            time=time.time(),
        )
